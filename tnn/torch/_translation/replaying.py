"""Nodes that were made once, made again from other arguments: a whole step, or an `autograd.Function`'s backward."""

from collections.abc import Sequence
from dataclasses import dataclass

from tnn import ops
from tnn._primitives.arithmetic import Where, compute, widen
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node, Primitive
from tnn._primitives.slicing import Slice, slice_of
from tnn._primitives.time import Found
from tnn._primitives.value import node_of, value_of


def remade(builder: Builder, primitive: Primitive, args: Sequence[Node]) -> Node:
    return (
        slice_of(args[0], primitive.start, primitive.width)
        if isinstance(primitive, Slice)
        else builder.make(primitive, *args)
    )


@dataclass(frozen=True)
class Replayed:
    """The rule of an `OwnGradient`. Its nodes are numbered: the seeds, those that are kept, and then its steps."""

    seeds: tuple[int, ...]  # Their widths.
    kept: int
    steps: tuple[tuple[Primitive, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @staticmethod
    def of(seeds: list[Node], gradients: list[Node]) -> tuple["Replayed", list[Node]]:
        """With what it needs of the forward pass."""
        seeded = dict.fromkeys(seeds)
        for node in Dataflow(seeds[0].builder).ancestors(gradients):
            if any(argument in seeded for argument in node.args):
                seeded[node] = None
        steps = list(seeded)[len(seeds) :]
        read = dict.fromkeys([*(argument for node in steps for argument in node.args), *gradients])
        kept = [node for node in read if node not in seeded]
        numbers = {node: number for number, node in enumerate([*seeds, *kept, *steps])}
        listed = tuple((node.primitive, tuple(map(numbers.__getitem__, node.args))) for node in steps)
        return Replayed(
            tuple(seed.width for seed in seeds), len(kept), listed, tuple(map(numbers.__getitem__, gradients))
        ), kept

    def __call__(self, gradient: Node, y: Node, number: int) -> Node:
        nodes = [slice_of(gradient, sum(self.seeds[:part]), width) for part, width in enumerate(self.seeds)]
        nodes += y.args[len(y.args) - self.kept :]
        for primitive, args in self.steps:
            nodes.append(remade(y.builder, primitive, [nodes[argument] for argument in args]))
        found, seed = value_of(widen(nodes[self.results[number]], y.args[1 + number].width)), value_of(gradient)
        # Padding gets no gradient, whatever the backward makes of 0. Nor does a step that nothing uses get a NaN.
        is_unused = seed == 0 if seed.width == found.width else ~ops.any(seed)
        is_kept = ~(is_unused & (found != found)) * value_of(y.builder.make(Found(0)))
        return compute(Where(), node_of(is_kept), node_of(found), 0.0)

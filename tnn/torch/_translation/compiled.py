"""A graph as a network of one layer. It knows nothing of the rows, nor of where a call's tensors come from."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from tnn import ops
from tnn._engine import Model
from tnn._engine.model import ModelOptions
from tnn._errors import ConfigError
from tnn._graph import wire
from tnn._graph.type_choice import PinnedTable
from tnn._primitives.by_row import Context
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Gather, Parameter, Vector
from tnn._primitives.slicing import concat_of, slice_of
from tnn._primitives.time import Input, Seed
from tnn._primitives.types import Type
from tnn._primitives.value import (
    FLOAT,
    WHOLE,
    Value,
    as_bool,
    as_whole,
    from_limbs,
    is_large,
    limbs_in,
    node_of,
    value_of,
)
from tnn._primitives.whole import LIMBS
from tnn.layers._registry import LayerType
from tnn.layers._step import Step
from tnn.ops._indexing import MOST_LOOKUPS, unchecked
from tnn.torch._refusals import Obstacle, Refusal
from tnn.torch._runner import Runner
from tnn.torch._translation.expressions import Expression
from tnn.torch._translation.lowering import Lowering
from tnn.torch._translation.places import Source
from tnn.torch._translation.replaying import remade

LAYER, NUMBERS = "cell", "numbers"


class Interface(NamedTuple):
    """A graph's leaves and results. Two graphs that match place for place can share a network."""

    order: list[Expression]
    xs: list[Expression]
    state: list[tuple[Expression | None, Expression]]
    ys: list[Expression]
    contexts: list[Expression]
    weights: list[Expression]
    numbers: list[Expression]


class Weight(NamedTuple):
    number: int
    part: tuple[slice, slice, int] | None = None  # Some rows and columns, with rows this long.


def limbs_for(dtype: torch.dtype) -> int:
    return 1 if dtype.is_floating_point or dtype is torch.bool else LIMBS


def _floats_in(each: Expression) -> int:
    return math.prod(each.shape) * limbs_for(each.dtype)


class Compiled:
    def __init__(self, graph: Interface, options: ModelOptions, is_exported: bool) -> None:
        self._is_exported = is_exported
        self.orders = [list(range(len(new.shape))) for _, new in graph.state]  # Of each state's axes in memory.
        if (best := self._lower(graph)) != self.orders:
            self.orders = best
            self._lower(graph)
        self.draws = any(each.name in ("rand", "randn") for each in graph.order)
        inputs, states = {key: node.width for key, node in self._inputs.items() if key[0] == "x"}, len(graph.state)
        outputs, loops = list(self._outputs), {f"state{number}_prev": f"state{number}" for number in range(states)}
        widths = [node.width for node in self._outputs.values()]
        kind = LayerType(
            name="Cell",
            define=self._define,
            inputs=(*inputs, *loops),
            outputs=lambda _: tuple(outputs),
            options={},
            loops=dict(loops.items()),
            indices=(),
            loss=False,
            same_width=False,
            widths=lambda _: widths,
        )
        # An output that is a state shares its store.
        ports = {node: key for key, node in reversed(self._outputs.items())}
        connections = [[f"<input>.{key}", f"{LAYER}.{key}"] for key in inputs]
        connections += [[f"{LAYER}.{ports[self._outputs[key]]}", f"<output>.{key}"] for key in outputs[states:]]
        frozen = {own.name.partition(".")[2]: True for own in self._parameters if not own.learned}
        table = {
            "inputs": inputs,
            "layers": {LAYER: {"type": kind.name} | ({"frozen": frozen} if frozen else {})},
            "connections": connections,
        }
        self.runner = Runner(
            Model(table, options, wire(table, pins=PinnedTable(table, (), is_saved=False, own=[kind])))
        )

    def _lower(self, graph: Interface) -> list[list[int]]:
        """Returns the order that each state's axes come out in, which is the one to keep them in."""
        self.weights: dict[str, Weight] = {}
        self.contexts: dict[str, int] = {}
        self._graph, self._builder = graph, Builder(push_slices=True)
        self._parameters: dict[Parameter, None] = {}
        self._contexts: list[Context] = []
        olds = {old: number for number, (old, _) in enumerate(graph.state) if old}
        widths = {f"x{n}": math.prod(x.shape) if self._is_exported else _floats_in(x) for n, x in enumerate(graph.xs)}
        widths |= {f"state{number}_prev": _floats_in(new) for number, (_, new) in enumerate(graph.state)}
        self._inputs = {key: self._builder.make(Input(Type(width), key)) for key, width in widths.items()}
        lowering, best = Lowering(self._builder, partial(self._leaf, olds), self._table_for), []
        lowering.run(graph.order, list(olds))
        try:
            self._outputs, places = {}, lowering.places
            for number, (_, new) in enumerate(graph.state):
                best.append(places.order([table := lowering.table(new)]))
                self._outputs[f"state{number}"] = _joined(places.value(table.transpose(self.orders[number])), True)
            self.y_orders = [places.order([lowering.table(y)]) for y in graph.ys]
            for number, (y, order) in enumerate(zip(graph.ys, self.y_orders, strict=True)):
                value = places.value(lowering.table(y).transpose(sorted(order) if self._is_exported else order))
                self._outputs[f"y{number}"] = _joined(value.astype(FLOAT) if self._is_exported else value, False)
        except ConfigError as error:
            lowering.obstacles.append(Obstacle("a result is beyond TNN's sizes", str(error)))
        if lowering.obstacles:
            raise Refusal.of(lowering.obstacles)
        return best

    def _leaf(self, olds: dict[Expression, int], each: Expression) -> tuple[Source, Sequence[int]]:
        graph, width, order = self._graph, math.prod(each.shape), range(len(each.shape))
        if each.name == "number":
            place = graph.numbers.index(each)
            return Source(lambda: self._vector(NUMBERS, len(graph.numbers), False)[place], 1), ()
        if each in olds:
            return Source(lambda: _typed(self._inputs[f"state{olds[each]}_prev"], each), width), self.orders[olds[each]]
        if each.name == "input":
            return Source(lambda: _typed(self._inputs[f"x{graph.xs.index(each)}"], each), width), order
        floats = _floats_in(each)
        if each in graph.contexts:
            return Source(lambda: _typed(self._context(graph.contexts.index(each), floats), each), width), order
        number, part = graph.weights.index(each), partial(self._part, each) if each.dtype.is_floating_point else None
        weight = partial(self._weight, f"w{number}", Weight(number), floats)
        return Source(lambda: _typed(node_of(weight()), each), width, part=part), order

    def _context(self, number: int, width: int) -> Node:
        self.contexts[f"c{number}"] = number
        self._contexts.append(Context(f"c{number}", width))
        return self._builder.make(self._contexts[-1])

    def _vector(self, name: str, width: int, learns: bool) -> Value:
        self._parameters[parameter := Parameter(f"{LAYER}.{name}", (width,), learns)] = None
        return value_of(self._builder.make(Vector(parameter, 0, width)))

    def _weight(self, name: str, weight: Weight, width: int) -> Value:
        self.weights[f"{LAYER}.{name}"] = weight
        return self._vector(name, width, self._graph.weights[weight.number].learns)

    def _part(self, each: Expression, rows: slice, columns: slice, pitch: int) -> Value:
        number = self._graph.weights.index(each)
        name = f"w{number}_{rows.start}_{rows.stop}_{columns.start}_{columns.stop}_of_{pitch}"
        return self._weight(
            name, Weight(number, (rows, columns, pitch)), (rows.stop - rows.start) * (columns.stop - columns.start)
        )

    def _table_for(self, embedding: Expression) -> Callable[[Value], Value] | None:
        """A weight's rows are looked up, so that its gradient costs only those rows."""
        table = embedding.source
        while table.name == "view" or (
            table.name == "_to_copy"
            and table.source.dtype == table.dtype
            and math.prod(table.source.shape) == math.prod(table.shape)
        ):
            table = table.source
        if (
            table not in self._graph.weights
            or not table.dtype.is_floating_point
            or math.prod(embedding.shape[:-1]) > MOST_LOOKUPS
        ):
            return None
        number = self._graph.weights.index(table)
        parameter = Parameter(
            f"{LAYER}.w{number}_in_{embedding.source.shape[0]}_rows", embedding.source.shape, table.learns
        )
        self._parameters[parameter], self.weights[parameter.name] = None, Weight(number)
        return partial(unchecked, Gather(parameter))

    def _define(self, step: Step, *ports: Value) -> list[Value]:
        builder, new = step._builder, dict(zip(self._inputs.values(), map(node_of, ports), strict=True))
        for parameter in self._parameters:
            step._declare_array(parameter.name.partition(".")[2], parameter.shape)
        for context in self._contexts:
            builder.make(context)
        flow = Dataflow(self._builder)
        checks = [
            check
            for check in self._builder.checks
            if not any(isinstance(node.primitive, Seed) for node in flow.ancestors([check.failed]))
        ]
        for node in flow.ancestors([*self._outputs.values(), *(check.failed for check in checks)]):
            new[node] = new.get(node) or remade(builder, node.primitive, [new[argument] for argument in node.args])
        builder.checks += [check._replace(failed=new[check.failed], guarded=None) for check in checks]
        return [value_of(new[node]) for node in self._outputs.values()]


def _typed(node: Node, each: Expression) -> Value:
    if limbs_for(each.dtype) > 1 and node.width == math.prod(each.shape):
        return as_whole(value_of(node), 2**24)
    if limbs_for(each.dtype) > 1:
        width = node.width // LIMBS
        bound = 2 ** torch.iinfo(each.dtype).bits // 2 if each.dtype.is_signed else 255
        return from_limbs([slice_of(node, start, width) for start in range(0, node.width, width)], (width,), bound)
    value = value_of(node) if each.learns or each.name == "given" else ops.stop_gradient(value_of(node))
    return as_bool(value) if each.dtype is torch.bool else value


def _joined(value: Value, with_all_limbs: bool) -> Node:
    return (
        concat_of(limbs_in(value)) if value.dtype == WHOLE and (with_all_limbs or is_large(value)) else node_of(value)
    )

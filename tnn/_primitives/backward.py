"""Reverse-mode differentiation: extends a program with the values of its backward pass.

Parameter gradients are values with no readers:

| op | args | attr | adds, over all steps and rows |
|---|---|---|---|
| matrix_gradient | gradient, x | Matrix | their outer product, leaving out rows whose gradient is all 0 |
| vector_gradient | gradient | Span | the gradient |
| embedding_gradient | gradient, ids | Parameter | the gradient, to the row that each id names |
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise

from tnn._primitives.derivatives import RULES, differentiable_positions
from tnn._primitives.program import Key, Program
from tnn._primitives.value import Shift, Value

Piece = tuple[int, Value]  # A gradient for the columns from this one on.


@dataclass
class Backward:
    parameters: list[Value] = field(default_factory=list)
    inputs: dict[Key, Value] = field(default_factory=dict)
    ports: dict[str, Value] = field(default_factory=dict)


def differentiate(program: Program, seeds: Iterable[Key], inputs: Iterable[Key]) -> Backward:
    """Gradients of the seeded outputs, for the learned parameters and the given inputs."""
    builder, backward, inputs = program.builder, Backward(), set(inputs)
    seeded = {key: program.outputs[key] for key in seeds}
    active = _active_values(program, seeded.values(), inputs)
    pieces: dict[Value, list[Piece]] = defaultdict(list)
    for key, output in seeded.items():
        builder.owner = output.owner
        pieces[output].append((0, builder.make("seed", (), output.width, key)))
    for value in active:
        if value.op == "shift":
            source = program.taps[value.attr.tap]
            builder.owner = source.owner
            shift = Shift(f"d {value!r}", -value.attr.offset, crosses_chunks=False)
            pieces[source].append((0, builder.make("shift", (), value.width, shift)))

    for value in reversed(active):
        builder.owner = value.owner
        gradient = _join(pieces.pop(value), value.width)
        if value.op == "copy" and value.attr and not builder.share:
            gradient = backward.ports[value.attr] = builder.make("copy", (gradient,), value.width, f"d {value.attr}")
        if value.op == "shift":
            program.taps[f"d {value!r}"] = gradient
        elif value.op == "input":
            backward.inputs[value.attr] = gradient
        elif _learns(value):
            op = {"product": "matrix_gradient", "vector": "vector_gradient", "gather": "embedding_gradient"}[value.op]
            backward.parameters.append(builder.make(op, (gradient, *value.args), value.width, value.attr))
        for position in differentiable_positions(value):
            if (argument := value.args[position]) in active:
                pieces[argument].append(_piece(gradient, value, position))
    return backward


def _piece(gradient: Value, value: Value, position: int) -> Piece:
    if value.op == "slice":
        return value.attr, gradient
    passed = RULES[value.op](gradient, value, position)
    if passed.width != value.args[position].width:
        passed = value.builder.make("row_sum", (passed,), 1)
    return 0, passed


def _join(pieces: list[Piece], width: int) -> Value:
    """Add up pieces that may overlap and may leave gaps."""
    builder = pieces[0][1].builder
    edges = sorted({0, width}.union(*((start, start + piece.width) for start, piece in pieces)))
    position = {edge: index for index, edge in enumerate(edges)}
    terms: list[list[Value]] = [[] for _ in edges[1:]]
    for start, piece in pieces:
        for index in range(position[start], position[start + piece.width]):
            terms[index].append(builder.slice(piece, edges[index] - start, edges[index + 1] - edges[index]))
    return builder.concat(
        [
            reduce(Value.__add__, found) if found else builder.constant(0, stop - start)
            for found, (start, stop) in zip(terms, pairwise(edges), strict=True)
        ]
    )


def _learns(value: Value) -> bool:
    if value.op == "product":
        return any(weight.parameter.learned for weight in value.attr.weights)
    if value.op == "vector":
        return value.attr.parameter.learned
    return value.op == "gather" and value.attr.learned


def _active_values(program: Program, outputs: Iterable[Value], inputs: set[Key]) -> dict[Value, None]:
    """The values on a differentiable path from a parameter or wanted input to an output, in order."""
    readers: dict[Value, list[Value]] = {output: [] for output in outputs}
    stack = list(readers)
    while stack:
        value = stack.pop()
        passing = [value.args[position] for position in differentiable_positions(value)]
        for source in program.sources(value) if value.op == "shift" else passing:
            if source not in readers:
                stack.append(source)
            readers.setdefault(source, []).append(value)
    stack = [value for value in readers if _learns(value) or (value.op == "input" and value.attr in inputs)]
    active = set(stack)
    while stack:
        fresh = set(readers[stack.pop()]) - active
        active |= fresh
        stack += fresh
    return dict.fromkeys(sorted(active, key=lambda value: value.number))

"""Checks that raise once a call has ended, as for an index out of range."""

from collections.abc import Sequence
from typing import NamedTuple

from tnn._primitives.arithmetic import Where, compute
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Check, Node
from tnn._primitives.reductions import RowMax
from tnn._primitives.time import Emitted
from tnn._primitives.types import Key
from tnn._primitives.value import Value, node_of


class Problem(NamedTuple):
    layer: str
    text: str


class Faults(NamedTuple):
    """Each of these outputs is 0 or, where a check failed, 1 + the number of its problem."""

    outputs: tuple[Key, ...] = ()
    problems: tuple[Problem, ...] = ()


def refuse_where(failed: Value, problem: str, guarded: Value | None = None) -> None:
    """`failed` holds bools, and `problem` goes on from "At step 3 of row 1, "."""
    node = node_of(failed)
    anywhere = compute(RowMax(), node) if node.width > 1 else node
    node.builder.checks.append(Check(anywhere, problem, None if guarded is None else node_of(guarded)))


def add_faults(dataflow: Dataflow, roots: Sequence[Node], owner: str) -> Faults:
    """Give the dataflow an output for each rate that has checks behind these nodes."""
    builder = dataflow.builder
    live = set(dataflow.ancestors(roots) if builder.checks else ())
    checks = [check for check in dict.fromkeys(builder.checks) if check.guarded is None or check.guarded in live]
    first: dict[int, Node | float] = {}
    for number, check in reversed(list(enumerate(checks, 1))):
        builder.owner, builder.rate = owner, check.failed.type.rate or 1
        first[builder.rate] = compute(Where(), check.failed, number, first.get(builder.rate, 0.0))
    for builder.rate, node in first.items():
        dataflow.outputs[_key(builder.rate)] = compute(Where(), builder.make(Emitted()), node, 0.0)
    return Faults(tuple(map(_key, first)), tuple(Problem(check.failed.owner, check.problem) for check in checks))


def _key(rate: int) -> str:
    return f"<faults at rate {rate}>"

"""A chain is one kernel that makes several calls in turn, as a single team. A small feed then takes one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tnn._backends.opencl.calls import Call, Grid
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.operands import Operands, block, literal
from tnn._backends.opencl.sources import names_for, signatures, source_of


class Link(NamedTuple):
    call: Call
    rounds: str = "{steps}"  # How many steps or rounds it covers, given those that its feed holds.


def chain(family: Family, links: Sequence[Link]) -> Call:
    calls, operands = [link.call for link in links], Operands()
    names, lines = names_for(calls), []
    parts = "".join(dict.fromkeys(source_of(family, call, names) for call in calls))
    for link in links:
        name = names.get(link.call.kernel, link.call.kernel)
        arguments = (_argument(link, key, kind, operands) for key, kind in signatures(parts)[name].items())
        lines.append(f"{name}({', '.join(arguments)});")
    spaces = {f"space{number}": space for number, space in enumerate(operands.spaces)}
    signature = f"(__global const long *at{''.join(f', __global float *{name}' for name in spaces)})"
    args = {"at": np.array(operands.table, np.int64), **spaces}
    return Call("\n".join(block(signature, lines)), args, lambda rows, steps: Grid(1), generated=True, parts=parts)


def _argument(link: Link, name: str, kind: str, operands: Operands) -> str:
    args = link.call.args
    if name == "span":
        steps = f"((Chunk){operands.space(args['chunk'])})[STEPS]"
        return f"(int4)(0, {link.rounds.format(steps=steps)}, 1, 0)"
    if isinstance(value := args[name], str):
        return f"(__global void *){operands.space(value)}"
    if isinstance(value, np.ndarray):
        return f"(__global void *)(at + {operands.numbers((link.call, name), *value.view(np.int64).flat)})"
    return literal(value) if kind == "float" else f"at[{operands.numbers((link.call, name), value)}]"

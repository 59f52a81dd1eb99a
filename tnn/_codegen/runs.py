"""The calls of the kernels that go between two rates."""

import math
from typing import Any, get_args

from tnn._codegen import library
from tnn._codegen.calls import TEMPORARY, Call, Grid, operand
from tnn._codegen.families import Family
from tnn._plan.commands import Align, OverRuns, Plan, Retime
from tnn._plan.stores import FEED, aligned, feed_at
from tnn._primitives.rates import Mode
from tnn._primitives.time import SPAN
from tnn._primitives.types import PER_SEQUENCE

_SHORTEST_SEGMENT = 128  # frames
_MOST_SCRATCH = 32 << 20  # floats, unless one work-group needs more


def retime(stage: Retime, family: Family, plan: Plan) -> Call:
    args = _arguments(stage, plan) | {"mode": get_args(Mode).index(stage.mode)}
    floats = stage.x.width * (plan.capacity.steps if stage.rate == PER_SEQUENCE else args["every"])

    def grid(rows: int, steps: int) -> Grid:
        return family.work_groups(rows * steps, rows * steps * floats)

    return Call(library.POOL if stage.pools else library.UNPOOL, args, grid)


def align(stage: Align, family: Family, plan: Plan) -> Call:
    frames, loss = plan.extent.at(stage.fine), stage.loss
    segment = min(frames, max(_SHORTEST_SEGMENT, math.isqrt(frames)))
    work_group_size = aligned((segment + frames // segment + 7) * 2 * (frames + family.tiles.v + 2))
    most = family.work_groups(plan.capacity.rows * plan.extent.sequences, _MOST_SCRATCH).work_groups
    most = max(1, min(most, _MOST_SCRATCH // work_group_size))
    args = _arguments(stage, plan) | operand("ids", stage.labels) | operand("seed", stage.seed or stage.x)
    args |= {"ids_every": stage.labels.store.rate, "goes_back": stage.seed is not None}
    args |= {"blank": loss.blank, "zero_infinity": loss.zero_infinity}
    args |= {"scratch": TEMPORARY, "work_group_size": work_group_size, "segment": segment}
    return Call(
        library.CTC, args, lambda rows, steps: Grid(min(most, rows * steps)), temporaries=most * work_group_size
    )


def _arguments(stage: OverRuns, plan: Plan) -> dict[str, Any]:
    if stage.rate == PER_SEQUENCE:
        runs = {"every": stage.fine, "spans": plan.layout.feeds[PER_SEQUENCE].views[SPAN].origin}
    else:
        runs = {"every": stage.rate // stage.fine, "spans": 0}
    feeds = {"chunk": FEED, "fine": feed_at(stage.fine)}
    return feeds | runs | {"width": stage.x.width} | operand("x", stage.x) | operand("y", stage.y)

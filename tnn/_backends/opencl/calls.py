"""A kernel launch, as data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._plan.stores import Store, View

STEP = object()  # Stands for the step argument, which is set at each launch.
PACKED, SCRATCH = "packed", "scratch"  # The spaces that this backend adds to a plan's.

_PARAMETER_JOB = np.dtype([("origin size width seen", "i8", 4), ("lr_scale", "f4"), ("unused", "f4")])
_DENSE_ROW = 4096


@dataclass(eq=False)
class Call:
    """In `args`, a str names a space, an int is a `long`, and an array is a table to upload."""

    kernel: str  # A library kernel's name or, if `generated`, a kernel's source after its name.
    args: list[Any]
    teams: int
    generated: bool = False


def operand(view: View) -> list[Any]:
    """The buffer, origin and pitch."""
    return [view.store.space, view.origin, view.store.pitch]


def stepping_operand(view: View) -> list[Any]:
    return [*operand(view), view.store.step_stride]


def jobs(rows: list[Any]) -> list[Any]:
    """A table of one of the structs in kernels/jobs.cl, and its length."""
    return [np.array(rows, np.int64), len(rows)]


def parameter_jobs(stores: list[tuple[Store, Store | None, float]]) -> list[Any]:
    """The same for ParameterJob, from each store with its seen rows and lr_scale."""
    rows = [
        ((store.offset, store.size, store.width if seen else _DENSE_ROW, seen.offset if seen else -1), lr_scale, 0)
        for store, seen, lr_scale in stores
    ]
    return [np.array(rows, _PARAMETER_JOB), len(rows)]


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)

"""A kernel launch, as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tnn._codegen.kernels import Kernel
from tnn._plan.stores import Learned, View

# The spaces that kernels add to a plan's: packed weights, and what a kernel uses only while it runs.
PACKED, TEMPORARY = "packed", "temporary"

_PARAMETER_JOB = np.dtype([("origin size width seen", "i8", 4), ("lr_scale", "f4"), ("decays", "i4")])
_DENSE_ROW = 4096


class Grid(NamedTuple):
    work_groups: int
    across: int = 1  # How many of them share a product's columns.

    def within(self, work_groups: int) -> "Grid":
        """With no more than these. On a CPU, a kernel shares its work among any number."""
        across = min(self.across, work_groups)
        return Grid(across * min(self.work_groups // self.across, work_groups // across), across)


@dataclass(eq=False)
class Call:
    """`args` go by the names in the kernel's signature."""

    kernel: Kernel
    args: dict[str, Any]
    grid: Callable[[int, int], Grid]  # From the rows and steps that a launch covers.
    divisible: bool = False  # Its steps can be spread over several launches.
    adds_up: bool = False  # So can its steps, if those launches run in order.
    temporaries: int = 0  # floats

    def __post_init__(self) -> None:
        types = dict(self.kernel.signature)
        if wrong := self.args.keys() ^ types.keys():
            raise TypeError(f"The call of {self.kernel.name} and its signature disagree about {sorted(wrong)}.")
        for name, value in self.args.items():
            if not types[name].takes(value):
                raise TypeError(f"{self.kernel.name} takes {types[name].declare(name)}, not {value!r}.")

    @property
    def uses_temporaries(self) -> bool:
        """A product needs them only to pack its weights."""
        is_handed = any(isinstance(value, str) and value == TEMPORARY for value in self.args.values())
        return is_handed and self.args.get("w_pitch") != 0


class Launch(NamedTuple):
    call: Call
    span: range  # The steps that it covers or, for a whole loop, the rounds.
    grid: Grid
    after: tuple[int, ...] | None = None  # How far back those lie that it waits for. By default it waits for all.
    home: int = 0  # The thread that should take its first work-group.


def operand(name: str, view: View) -> dict[str, Any]:
    return {name: view.store.space, f"{name}_origin": view.origin, f"{name}_pitch": view.store.pitch}


def stepping_operand(name: str, view: View) -> dict[str, Any]:
    """For a kernel that may run inside a loop, where a store can hold one step only."""
    return operand(name, view) | {f"{name}_has_steps": not view.store.transient}


def jobs(rows: list[Any]) -> dict[str, Any]:
    """A table of one of the structs in kernels/jobs.cl."""
    return {"jobs": np.array(rows, np.int64), "count": len(rows)}


def parameter_jobs(learned: Sequence[Learned]) -> dict[str, Any]:
    """The same for ParameterJob."""
    rows = [
        ((store.offset, store.size, store.width if seen else _DENSE_ROW, seen.offset if seen else -1), scale, decays)
        for store, seen, scale, decays in learned
    ]
    return {"jobs": np.array(rows, _PARAMETER_JOB), "count": len(rows)}


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)

"""The launches of an optimiser's step."""

from collections.abc import Sequence

from tnn._codegen import library
from tnn._codegen.calls import Call, Launch, parameter_jobs
from tnn._codegen.families import Family
from tnn._plan.stores import GRADIENTS, PARAMETERS, Learned

SETTINGS, SUMS = "settings", "sums"
MOMENTS = "first", "second"
MOST_WORK_GROUPS = 512  # Each work-group adds up every work-group's part of the norm.


def update_launches(family: Family, learned: Sequence[Learned], slots: int) -> list[Launch]:
    """The norm is left in SUMS, after a float for each work-group."""
    grid = family.work_groups(MOST_WORK_GROUPS, sum(each.store.size for each in learned))
    shared = parameter_jobs(learned) | {"gradients": GRADIENTS, "sums": SUMS}
    own = {"settings": SETTINGS, "parameters": PARAMETERS, "slots": slots}
    own |= {name: name if number < slots else SUMS for number, name in enumerate(MOMENTS)}  # Any buffer, if unused.
    calls = Call(library.SUM_SQUARES, shared, lambda *_: grid), Call(library.UPDATE, shared | own, lambda *_: grid)
    return [Launch(call, range(0), grid) for call in calls]

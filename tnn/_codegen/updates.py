"""The launches of an optimiser's step."""

from collections.abc import Sequence

from tnn._codegen import library
from tnn._codegen.calls import Call, Launch, parameter_jobs
from tnn._codegen.families import Family
from tnn._plan.stores import GRADIENTS, PARAMETERS, Store

SETTINGS, SUMS = "settings", "sums"
MOMENTS = "first", "second"
MOST_TEAMS = 512  # Each team adds up every team's part of the norm.


def update_launches(family: Family, stores: Sequence[tuple[Store, Store | None, float]], slots: int) -> list[Launch]:
    """`stores` is as for `parameter_jobs`. The norm is left in SUMS, after a float for each team."""
    grid = family.teams(MOST_TEAMS, sum(store.size for store, _, _ in stores))
    shared = parameter_jobs(stores) | {"gradients": GRADIENTS, "sums": SUMS}
    own = {"settings": SETTINGS, "parameters": PARAMETERS, "slots": slots}
    own |= {name: name if number < slots else SUMS for number, name in enumerate(MOMENTS)}  # Any buffer, if unused.
    calls = Call(library.SUM_SQUARES, shared, lambda *_: grid), Call(library.UPDATE, shared | own, lambda *_: grid)
    return [Launch(call, range(0), grid) for call in calls]

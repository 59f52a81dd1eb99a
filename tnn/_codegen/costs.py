"""How long work takes on one core of a CPU, in nanoseconds. It is rough, and only chooses between right ways."""

from tnn._plan.commands import Align, AtStep, Command, Fusions, Loop, OuterProducts, OverRuns, Product, Stage, stages_of
from tnn._plan.layout import Extent

LAUNCH, LAUNCH_BY_A_DRIVER = 400, 15_000
VECTOR_MULTIPLY_ADD = 0.25
FLOAT_FROM_L2, FLOAT_FROM_FURTHER = 0.05, 0.35
FLOAT_PACKED = 0.5
L2_FLOATS, L3_FLOATS = 220_000, 1_200_000
_FLOAT_IN_A_FUSION, _VECTOR_OPERATION, _STATE_OF_A_LATTICE = 0.15, 0.3, 1.0


def on_a_feed(command: Command, rows: int, extent: Extent, v: int) -> float:
    if isinstance(command, AtStep):
        return sum(on_one_core(stage, rows, len(command.span(extent.at(stage.rate))), v) for stage in command.stages)
    return on_one_core(command, rows, extent.at(command.fine if isinstance(command, OverRuns) else command.rate), v)


def on_one_core(command: Command, rows: int, steps: int, v: int, fetch: float = FLOAT_FROM_L2) -> float:
    if isinstance(command, Loop):
        fetch = FLOAT_FROM_L2 if weights_in(command) <= L2_FLOATS else FLOAT_FROM_FURTHER
        return steps * sum(on_one_core(stage, rows, 1, v, fetch) for stage in command.stages)
    if isinstance(command, Product | OuterProducts):
        return weights_of(command) * max(rows * steps / v * VECTOR_MULTIPLY_ADD, fetch)
    if isinstance(command, Align):  # With as many labels as can be.
        return rows * steps * (steps * _STATE_OF_A_LATTICE + floats_per_row(command) * _FLOAT_IN_A_FUSION)
    sites = 1 if isinstance(command, Fusions) and command.once else rows * steps
    fusions = command.fusions if isinstance(command, Fusions) else []
    arithmetic = sum(-(-fusion.width // v) * len(fusion.nodes) for fusion in fusions) * _VECTOR_OPERATION
    return sites * max(sum(map(floats_per_row, stages_of(command))) * _FLOAT_IN_A_FUSION, arithmetic)


def weights_in(loop: Loop) -> int:
    return sum(weights_of(stage) for stage in loop.stages if isinstance(stage, Product))


def weights_of(stage: Product | OuterProducts) -> int:
    """Each counts as often as it is used at a site."""
    return sum(block.size for block in stage.blocks) * stage.parts.repeats


def floats_per_row(stage: Stage) -> int:
    if not isinstance(stage, Fusions):
        return sum(view.width for view in (*stage.reads(), *stage.writes()))
    return sum(fusion.width * (len(fusion.reads()) + len(fusion.writes)) for fusion in stage.fusions)

"""How long work takes on one core of a CPU, in nanoseconds. It is rough, and only chooses between right ways."""

from tnn._plan.commands import Command, Loop, OuterProducts, Product, Stage, Sweeps, stages_of

LAUNCH, LAUNCH_BY_A_DRIVER = 1_000, 15_000
VECTOR_MULTIPLY_ADD = 0.25
FLOAT_FROM_L2, FLOAT_FROM_FURTHER = 0.05, 0.35
FLOAT_PACKED = 0.5
L2_FLOATS, L3_FLOATS = 220_000, 1_200_000
_FLOAT_IN_A_SWEEP = 0.15


def on_one_core(command: Command, rows: int, steps: int, v: int, fetch: float = FLOAT_FROM_L2) -> float:
    if isinstance(command, Loop):
        fetch = FLOAT_FROM_L2 if weights_in(command) <= L2_FLOATS else FLOAT_FROM_FURTHER
        return steps * sum(on_one_core(stage, rows, 1, v, fetch) for stage in command.stages)
    if isinstance(command, Product | OuterProducts):
        return weights_of(command) * max(rows * steps / v * VECTOR_MULTIPLY_ADD, fetch)
    sites = 1 if isinstance(command, Sweeps) and command.once else rows * steps
    return sites * sum(map(floats_per_row, stages_of(command))) * _FLOAT_IN_A_SWEEP


def weights_in(loop: Loop) -> int:
    return sum(weights_of(stage) for stage in loop.stages if isinstance(stage, Product))


def weights_of(stage: Product | OuterProducts) -> int:
    """Each counts as often as it is used at a site."""
    return sum(block.size for block in stage.blocks) * stage.parts.repeats


def floats_per_row(stage: Stage) -> int:
    if not isinstance(stage, Sweeps):
        return sum(view.width for view in (*stage.reads(), *stage.writes()))
    return sum(sweep.width * (len(sweep.reads()) + len(sweep.writes)) for sweep in stage.sweeps)

"""A plan's commands in a few words each."""

from tnn._plan import commands as plan
from tnn._plan.commands import AtStep, Command, Loop, Stage, stages_of
from tnn._text_table import counted, listing


def summary(command: Command, brief: bool = False) -> str:
    """`brief` leaves out what a loop holds."""
    match command:
        case Loop():
            text = f"loop {'forward' if command.direction > 0 else 'backward'} in time"
            weights = [name for stage in command.stages if isinstance(stage, plan.Product) for name in _weights(stage)]
            if brief:
                return f"{text}, in one kernel where the sizes suit the device"
            return f"{text}, {counted(len(command.stages), 'stage')}{': ' * bool(weights)}{listing(weights, 4)}"
        case AtStep():
            return f"layer {command.layer}"
        case plan.Product():
            return f"product {command.x.width} -> {command.y.width}: {listing(_weights(command), 4)}"
        case plan.OuterProducts():
            return f"weight gradient {command.left.width} x {command.right.width}: {listing(_weights(command), 4)}"
        case plan.ColumnSums():
            return f"vector gradients: {_written(command)}"
        case plan.Sweeps():
            owners = (node.owner for sweep in command.sweeps for node in sweep.computed() if node.args)
            sources = (view.store.owner for view in command.reads())
            return f"pointwise: {names}" if (names := listing(owners)) else f"copy: {listing(sources, 4)}"
        case plan.Scatter():
            return f"embedding gradient: {_written(command)}"
        case plan.SumRows():
            return f"sum over the rows of the {'chunk' if command.over_steps else 'step'}: {command.y.store.owner}"
        case plan.DropWeights():
            return f"drop-connect: {_written(command)}"
        case plan.Clear():
            return f"clear gradients: {_written(command)}"
        case plan.Carry():
            return (
                f"{'save' if command.saves else 'restore'} state: {listing(store.name for store, _ in command.pairs)}"
            )
    return f"running statistic: {_written(command)}"


def operations(command: Command, steps: int, rows: int) -> int:
    """The floating-point operations in a command's matrix products."""
    per_row = sum(
        stage.x.width * stage.y.width if isinstance(stage, plan.Product) else stage.left.width * stage.right.width
        for stage in stages_of(command)
        if isinstance(stage, plan.Product | plan.OuterProducts)
    )
    return 2 * per_row * rows * (1 if isinstance(command, AtStep) and command.step is not None else steps)


def _weights(stage: plan.Product | plan.OuterProducts) -> list[str]:
    return [block.store.owner for block in stage.blocks]


def _written(stage: Stage) -> str:
    return listing((view.store.owner for view in stage.writes()), 4)

"""A plan's commands in a few words each."""

from collections.abc import Hashable, Iterable

from tnn._plan import commands as plan
from tnn._plan.commands import AtStep, Command, Loop, Stage, stages_of
from tnn._plan.layout import Extent
from tnn._primitives.types import PER_SEQUENCE
from tnn._text_table import counted, listing


def summary(command: Command, brief: bool = False) -> str:
    """`brief` leaves out what a loop holds."""
    return rate_mark(command) + _summary(command, brief)


def rate_mark(command: Command) -> str:
    return f"({rate_in_words(rate)}) " if (rate := rate_of(command)) != 1 else ""


def line_of(command: Command) -> Hashable:
    """Equal for the commands that are shown as one: a layer's steps at one rate."""
    return (command.layer, rate_of(command)) if isinstance(command, AtStep) else command


def rate_of(command: Command) -> int:
    """For one that goes between two rates, the slower."""
    return slowest_last(stage.rate for stage in stages_of(command))[-1]


def slowest_last(rates: Iterable[int]) -> list[int]:
    return sorted(set(rates), key=lambda rate: (rate == PER_SEQUENCE, rate))


def rate_in_words(rate: int) -> str:
    return "per sequence" if rate == PER_SEQUENCE else f"rate {rate}"


def _summary(command: Command, brief: bool) -> str:
    match command:
        case Loop():
            text = f"loop {'forward' if command.direction > 0 else 'backward'} in time"
            weights = [name for stage in command.stages if isinstance(stage, plan.Product) for name in _weights(stage)]
            if isinstance(command, plan.ScanLoop):
                text = f"scan {text[5:]}" + f", in {command.parts} parts for each row" * (command.parts > 1)
                text += ", replaying each segment" * bool(command.replay)
            if brief:
                return f"{text}, in one kernel where the sizes suit the device"
            return f"{text}, {counted(len(command.stages), 'stage')}{': ' * bool(weights)}{listing(weights, 4)}"
        case AtStep():
            return f"layer {command.layer}"
        case plan.Product():
            return f"product {_parts(command)}{command.depth} -> {command.width}: {listing(_weights(command), 4)}"
        case plan.OuterProducts():
            height, width = (view.width // command.parts.number for view in (command.left, command.right))
            return f"weight gradient {_parts(command)}{height} x {width}: {listing(_weights(command), 4)}"
        case plan.Checkpoint():
            return f"{'save' if command.saves else 'load'} a checkpoint: {command.state.store.name}"
        case plan.ColumnSums():
            return f"vector gradients: {_written(command)}"
        case plan.Fusions():
            owners = (node.owner for fusion in command.fusions for node in fusion.computed() if node.args)
            sources = (view.store.owner for view in command.reads())
            return (
                f"pointwise{', once' * command.once}: {names}"
                if (names := listing(owners))
                else f"copy: {listing(sources, 4)}"
            )
        case plan.Scatter():
            return f"embedding gradient: {_written(command)}"
        case plan.SumRows():
            return f"sum over the rows of the {'chunk' if command.over_steps else 'step'}: {command.y.store.owner}"
        case plan.Retime():
            return f"{'pool' if command.pools else 'unpool'}, {command.mode}: {command.y.store.owner}"
        case plan.Align():
            return f"CTC {'gradient' if command.seed else 'loss'}: {command.y.store.owner}"
        case plan.DropWeights():
            return f"drop-connect: {_written(command)}"
        case plan.Clear():
            return f"clear gradients: {_written(command)}"
        case plan.Ages():
            return str(command)
        case plan.Carry():
            return (
                f"{'save' if command.saves else 'restore'} state: {listing(store.name for store, _ in command.pairs)}"
            )
    return f"running statistic: {_written(command)}"


def operations(command: Command, steps: int, rows: int) -> int:
    """The floating-point operations in a command's matrix products."""
    total = 0
    for stage in stages_of(command):
        if isinstance(stage, plan.Product | plan.OuterProducts):
            own = Extent(steps).at(stage.rate)
            own = len(command.span(own)) if isinstance(command, AtStep) else own
            total += 2 * sum(block.size for block in stage.blocks) * stage.parts.repeats * rows * own
    return total


def _parts(stage: plan.Product | plan.OuterProducts) -> str:
    return f"in {stage.parts.number} parts of " * (stage.parts.number > 1)


def _weights(stage: plan.Product | plan.OuterProducts) -> list[str]:
    return [block.store.owner for block in stage.blocks]


def _written(stage: Stage) -> str:
    return listing((view.store.owner for view in stage.writes()), 4)

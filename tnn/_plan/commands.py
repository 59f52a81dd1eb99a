"""A plan is plain data: stores, and the commands that fill them.

A stage runs over every step fed, unless a `Loop` or `AtStep` holds it. Each says what it reads and writes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tnn._plan.layout import Capacity, Extent, Layout, SideBySide
from tnn._plan.stores import SEGMENT, Store, View, segments
from tnn._primitives.by_row import Context
from tnn._primitives.checks import Faults
from tnn._primitives.dataflow import ends
from tnn._primitives.node import Node, Primitive, Work, require_forms
from tnn._primitives.parameters import Mask, Parts
from tnn._primitives.rates import CtcLoss, Mode
from tnn._primitives.small_weights import SmallWeights
from tnn._primitives.types import Key


@dataclass(eq=False)
class Fusion:
    """One pass along a row: pointwise arithmetic in registers, from loads to writes and row reductions."""

    width: int
    writes: list[tuple[Node, View]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # Arguments first.
    loads: dict[Node, View] = field(default_factory=dict)  # Those of the nodes that are not computed here.
    gathered: dict[Node, View] = field(default_factory=dict)  # The arguments that the others gather from.
    operands: dict[Node, View] = field(default_factory=dict)  # For each that stands for a parameter or a context.

    def reads(self) -> list[View]:
        """A window reads at both its ends."""
        views = list(self.loads.values())
        for node in self.computed() if self.gathered else ():
            offsets, crosses_chunks = ends(node.primitive.offsets), node.primitive.crosses_chunks
            gathered = (self.gathered[argument] for argument in node.gathered)
            views += [view._replace(shift=k, crosses_chunks=crosses_chunks) for view in gathered for k in offsets]
        return views

    def only(self, writes: list[tuple[Node, View]]) -> Fusion:
        """With just the nodes that these of its writes need."""
        needed = {node for node, _ in writes}
        for node in reversed(self.nodes):
            if node in needed and node not in self.loads:
                needed.update(node.inline)
        loads, operands = ({n: view for n, view in own.items() if n in needed} for own in (self.loads, self.operands))
        return Fusion(
            self.width, writes, [node for node in self.nodes if node in needed], loads, self.gathered, operands
        )

    @property
    def routine(self) -> Node | None:
        """A routine has a fusion to itself."""
        node = self.writes[0][0]
        return node if node.primitive.work is Work.ROUTINE and node not in self.loads else None

    def computed(self) -> list[Node]:
        return [node for node in self.nodes if node not in self.loads]

    def __str__(self) -> str:
        names = dict.fromkeys(node.primitive.name for node in self.computed() if node.args or node in self.operands)
        writes = ", ".join(str(view) for _, view in self.writes)
        return f"{writes} = {{{' '.join(names) or 'copy'}}}({', '.join(dict.fromkeys(map(str, self.reads())))})"


@dataclass(eq=False)
class Stage:
    lag: int = field(default=0, kw_only=True)  # In a loop, how many steps it trails.
    rate: int = field(default=1, kw_only=True)  # Of the steps that it runs over.

    def reads(self) -> list[View]:
        return []

    def writes(self) -> list[View]:
        return []


@dataclass(eq=False)
class Ages(Stage):
    """Complete a feed from its flags: each site's age and label, blanks at padding, and each row's next age and half.

    A slower rate takes its ages and labels from the full rate's.
    """

    def __str__(self) -> str:
        return "ages from the flags"


@dataclass(eq=False)
class Fusions(Stage):
    """Fusions run one after another on each row."""

    fusions: list[Fusion]
    once: bool = False  # They are loop-invariant, so one step of one row does for all.

    def reads(self) -> list[View]:
        return [view for fusion in self.fusions for view in fusion.reads()]

    def writes(self) -> list[View]:
        return [view for fusion in self.fusions for _, view in fusion.writes]

    def __str__(self) -> str:
        return "fusion " + "; ".join(map(str, self.fusions))


@dataclass(eq=False)
class ColumnSums(Fusions):
    """Fusions whose writes are summed over all steps and rows, and added to their views."""

    of_segments: bool = False  # They read stores that have a step for each segment.

    def __str__(self) -> str:
        return "sum " + "; ".join(map(str, self.fusions))


@dataclass(eq=False)
class StepSums(Fusions):
    """Fusions whose writes are summed over each row's steps."""

    of_segments: bool = False

    def __str__(self) -> str:
        return "sum by row " + "; ".join(map(str, self.fusions))


class Block(NamedTuple):
    """A run of a parameter, or of a loop-invariant store, seen as rows of some width."""

    store: Store
    start: int
    rows: int
    width: int

    @property
    def origin(self) -> int:
        return self.store.offset + self.start

    @property
    def size(self) -> int:
        return self.rows * self.width


@dataclass(eq=False)
class Product(Stage):
    """y = x @ W.T, or x @ W when transposed, for each of x's parts. W is the blocks, stacked."""

    x: View  # It may be shifted.
    blocks: tuple[Block, ...]
    transposed: bool
    parts: Parts
    y: View

    @property
    def depth(self) -> int:
        """The columns in a part of x."""
        return self.x.width // self.parts.number

    @property
    def width(self) -> int:
        """The same of y."""
        return self.y.width // self.parts.number

    def reads(self) -> list[View]:
        return [self.x, *(block.store.view() for block in self.blocks)]

    def writes(self) -> list[View]:
        return [self.y]

    def __str__(self) -> str:
        weights = f"[{'; '.join(block.store.name for block in self.blocks)}]{'' if self.transposed else '.T'}"
        return f"product {self.y} = {self.x} @ {weights}" + f", in {self.parts.number} parts" * (self.parts.number > 1)


@dataclass(eq=False)
class SumRows(Stage):
    """Give every row the sum of the rows with input: at its own step or, with `over_steps`, at all."""

    x: View
    y: View
    over_steps: bool = False
    only_emitted: bool = False

    def reads(self) -> list[View]:
        return [self.x]

    def writes(self) -> list[View]:
        return [self.y]

    def __str__(self) -> str:
        return f"total {self.y} = {self.x} over the {'chunk' if self.over_steps else 'step'}"


@dataclass(eq=False)
class OverRuns(Stage):
    """It goes between its own rate and a faster one."""

    x: View
    y: View
    fine: int

    def reads(self) -> list[View]:
        return [self.x]

    def writes(self) -> list[View]:
        return [self.y]


@dataclass(eq=False)
class Retime(OverRuns):
    mode: Mode
    pools: bool  # x is the faster one. Otherwise y is.

    def __str__(self) -> str:
        return f"{'pool' if self.pools else 'unpool'} {self.y} = {self.mode} of {self.x}"


@dataclass(eq=False)
class Align(OverRuns):
    """y is each sequence's CTC loss or, given the `seed` of that, the gradient of x."""

    labels: View
    loss: CtcLoss
    seed: View | None

    def reads(self) -> list[View]:
        return [self.x, self.labels, *filter(None, [self.seed])]

    def __str__(self) -> str:
        return f"align {self.y} = ctc({', '.join(map(str, self.reads()))})"


@dataclass(eq=False)
class OuterProducts(Stage):
    """blocks += left.T @ right, over the steps, rows and repeats where the gradient is not all zeros."""

    gradient: View
    x: View  # It may be shifted.
    gradient_is_left: bool
    blocks: tuple[Block, ...]
    parts: Parts
    overwrites: list[bool] = field(default_factory=list)  # Per block: nothing is added unless gradients accumulate.

    @property
    def left(self) -> View:
        return self.gradient if self.gradient_is_left else self.x

    @property
    def right(self) -> View:
        return self.x if self.gradient_is_left else self.gradient

    def reads(self) -> list[View]:
        return [self.left, self.right]

    def writes(self) -> list[View]:
        return [block.store.view() for block in self.blocks]

    def __str__(self) -> str:
        return f"outer {', '.join(block.store.name for block in self.blocks)} += {self.left}.T @ {self.right}"


@dataclass(eq=False)
class Scatter(Stage):
    gradient: View
    ids: View
    target: Store
    seen: Store | None

    def reads(self) -> list[View]:
        return [self.gradient, self.ids]

    def writes(self) -> list[View]:
        return [self.target.view()]

    def __str__(self) -> str:
        return f"scatter {self.target.name}[{self.ids}] += {self.gradient}"


@dataclass(eq=False)
class DropWeights(Stage):
    """target = mask * source, or target += that on the way back."""

    source: Store
    mask: Mask
    target: Store
    adds: bool

    def reads(self) -> list[View]:
        return [self.source.view()]

    def writes(self) -> list[View]:
        return [self.target.view()]

    def __str__(self) -> str:
        return f"drop {self.target.name} {'+=' if self.adds else '='} mask * {self.source.name}"


@dataclass(eq=False)
class Clear(Stage):
    """Zero some gradients, unless they accumulate; `always` is for a plan's own. Each has its `seen` rows, or None."""

    stores: list[tuple[Store, Store | None]]
    always: bool = False

    def writes(self) -> list[View]:
        return [store.view() for store, _ in self.stores]

    def __str__(self) -> str:
        return "clear " + ", ".join(store.name for store, _ in self.stores)


@dataclass(eq=False)
class Carry(Stage):
    """Copy the carried state into the stores' left margins or, with `saves`, their last steps back to it."""

    pairs: list[tuple[Store, Store]]  # store, state
    saves: bool

    def reads(self) -> list[View]:
        return [store.view() for store, _ in self.pairs if self.saves]

    def writes(self) -> list[View]:
        return [store.view() for store, _ in self.pairs if not self.saves]

    def __str__(self) -> str:
        return ("save " if self.saves else "restore ") + ", ".join(store.name for store, _ in self.pairs)


@dataclass(eq=False)
class Assign(Stage):
    """Set a running statistic to step 0, row 0 of a view."""

    source: View
    target: Store

    def reads(self) -> list[View]:
        return [self.source]

    def writes(self) -> list[View]:
        return [self.target.view()]

    def __str__(self) -> str:
        return f"assign {self.target.name} = {self.source}"


@dataclass(eq=False)
class Checkpoint(Stage):
    """Copy the state that a segment starts from out of its ring or, unless it `saves`, back into one."""

    state: View  # Shifted to the step before.
    saved: View  # It has a step for each segment.
    saves: bool

    def reads(self) -> list[View]:
        return [self.state if self.saves else self.saved]

    def writes(self) -> list[View]:
        return [self.saved if self.saves else self.state]

    def __str__(self) -> str:
        return f"checkpoint {self.writes()[0]} = {self.reads()[0]}"


@dataclass(eq=False)
class Loop:
    """Round i runs each stage at step i - lag, counted from the first step fed or, with direction -1, the last."""

    direction: int
    stages: list[Stage]

    @property
    def rate(self) -> int:
        return self.stages[-1].rate

    def rounds(self, steps: int) -> int:
        return steps + max(stage.lag for stage in self.stages)

    def schedule(self, steps: int) -> Iterator[tuple[int, int]]:
        """The number of the stage to run and its step, in order."""
        for position in range(self.rounds(steps)):
            for number, stage in enumerate(self.stages):
                if 0 <= (step := position - stage.lag) < steps:
                    yield number, step if self.direction > 0 else steps - 1 - step


@dataclass(eq=False)
class ScanLoop(Loop):
    """A round is a segment: its checkpoints, then a replay of its steps the other way round, then the body's steps.

    `stages` holds all three, in that order.
    """

    checkpoints: list[Stage]
    replay: list[Stage]
    body: list[Stage]
    parts: int  # Each fusion is this many equal runs of columns, which can go through all the steps on their own.

    def rounds(self, steps: int) -> int:
        return segments(steps)

    def schedule(self, steps: int) -> Iterator[tuple[int, int]]:
        replay = range(len(self.checkpoints), len(self.checkpoints) + len(self.replay))
        for first in range(0, steps, SEGMENT)[:: self.direction]:
            span = range(first, min(first + SEGMENT, steps))[:: self.direction]
            yield from ((number, span[-1 if replay else 0]) for number in range(replay.start))
            yield from ((number, step) for step in reversed(span) for number in replay)
            yield from ((number, step) for step in span for number in range(replay.stop, len(self.stages)))


@dataclass(eq=False)
class AtStep:
    """One layer at one step, if that step was fed; at step None, over the whole chunk."""

    layer: str
    step: int | None
    stages: list[Stage]

    def span(self, steps: int) -> range:
        return range(steps) if self.step is None else range(self.step, min(self.step + 1, steps))

    def __str__(self) -> str:
        return f"{self.layer} at {'every step' if self.step is None else f'step {self.step}'}"


Command = Stage | Loop | AtStep


def opens_segment(step: int, steps: int, direction: int) -> bool:
    return step % SEGMENT == 0 if direction > 0 else (step + 1) % SEGMENT == 0 or step + 1 == steps


def stages_of(command: Command) -> Sequence[Stage]:
    return [command] if isinstance(command, Stage) else command.stages


def unrolled(command: Command, extent: Extent) -> Iterator[tuple[Stage, range]]:
    """The stages that a command runs on a feed this long, in order, each with its steps."""
    if isinstance(command, Loop):
        for number, step in command.schedule(extent.at(command.rate)):
            yield command.stages[number], range(step, step + 1)
    elif isinstance(command, AtStep):
        yield from ((stage, span) for stage in command.stages if (span := command.span(extent.at(stage.rate))))
    else:
        yield command, range(extent.at(command.rate))


def require_complete(runtime: str, forms: Collection[type], stages: Collection[type]) -> None:
    """A runtime needs a form of each primitive that fusions compute, and of each kind of stage."""

    def in_fusions(primitive: type[Primitive]) -> bool:
        return primitive.work in (Work.POINTWISE, Work.REDUCTION, Work.ROUTINE)

    require_forms(runtime, forms, in_fusions)
    kinds = Stage.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind not in stages and kind is not OverRuns:
            raise NotImplementedError(f"{runtime} has no form of the stage {kind.__name__}. Add it to the table.")


@dataclass(eq=False)
class Plan:
    """The plans of one request differ only in their backward pass, so any of those can follow a forward pass."""

    layout: Layout
    capacity: Capacity
    intake: list[Command] = field(default_factory=list)  # What completes the feed. A second run leaves it out.
    forward: list[Command] = field(default_factory=list)
    commit: list[Command] = field(default_factory=list)  # What moves the network on. It leaves this out too.
    backward: list[Command] = field(default_factory=list)
    outputs: dict[Key, View] = field(default_factory=dict)
    faults: Faults = field(default_factory=Faults)  # Which of the outputs tell of checks.
    keeps_subnormals: bool = False  # Kernels otherwise take them for 0, which is far faster on some processors.
    small: SmallWeights = field(default_factory=SmallWeights)
    seeds: SideBySide[Key] | None = None
    input_gradients: dict[Key, View] = field(default_factory=dict)
    delay_gradients: list[tuple[Node, View]] = field(default_factory=list)  # Of the reads of the carried state.
    context_gradients: list[tuple[Context, View]] = field(default_factory=list)
    ports: dict[str, View] = field(default_factory=dict)  # With `dfs`, every port
    port_gradients: dict[str, View] = field(default_factory=dict)  # and the gradients that reach them.
    stores: list[Store] = field(default_factory=list)
    kept: dict[str, int] = field(default_factory=dict)  # Floats in each space that a frame keeps for itself,
    scratch: dict[str, int] = field(default_factory=dict)  # and in each that is free again after every pass.
    stored: list[Node] = field(default_factory=list)  # Of the nodes that several fusions need: those given a store,
    recomputed: list[Node] = field(default_factory=list)  # and those that are worked out again.

    @property
    def phases(self) -> dict[str, list[Command]]:
        return {"intake": self.intake, "forward": self.forward, "commit": self.commit, "backward": self.backward}

    @property
    def extent(self) -> Extent:
        return self.layout.extent(self.capacity.steps)

    @property
    def spaces(self) -> dict[str, int]:
        return self.kept | self.scratch

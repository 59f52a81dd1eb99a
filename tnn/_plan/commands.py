"""A plan is plain data: stores, and the commands that fill them.

A stage runs over every step fed, unless a `Loop` or `AtStep` holds it. Each says what it reads and writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tnn._plan.layout import ChunkLayout
from tnn._plan.stores import Store, View
from tnn._primitives.program import Key
from tnn._primitives.value import Mask, Matrix, Value

Read = tuple[View, int]  # The view at step t - offset.


@dataclass(eq=False)
class Sweep:
    """One pass along a row: pointwise arithmetic in registers, from loads to writes and row reductions."""

    width: int
    values: list[Value] = field(default_factory=list)  # Arguments first.
    loads: dict[Value, View] = field(default_factory=dict)  # For a shift or regroup, the view is of its source.
    tables: dict[Value, View] = field(default_factory=dict)  # The parameters that vectors and gathers read.
    writes: list[tuple[Value, View]] = field(default_factory=list)
    # Shifts and regroups that are loaded as they were stored earlier, not worked out from their source.
    stored: set[Value] = field(default_factory=set)

    def reads(self) -> list[Read]:
        return [
            (view, value.attr.offset if value.op == "shift" and value not in self.stored else 0)
            for value, view in self.loads.items()
        ]

    def __str__(self) -> str:
        ops = dict.fromkeys(value.op for value in self.values if value not in self.stored and value.op != "constant")
        reads = dict.fromkeys(f"{view}{f'(t{-offset:+})' if offset else ''}" for view, offset in self.reads())
        writes = ", ".join(str(view) for _, view in self.writes)
        return f"{writes} = {{{' '.join(ops) or 'copy'}}}({', '.join(reads)})"


@dataclass(eq=False)
class Stage:
    lag: int = field(default=0, kw_only=True)  # In a loop, how many steps it trails.

    def reads(self) -> list[Read]:
        return []

    def writes(self) -> list[View]:
        return []


@dataclass(eq=False)
class _Sweeps(Stage):
    sweeps: list[Sweep]

    def reads(self) -> list[Read]:
        return [read for sweep in self.sweeps for read in sweep.reads()]

    def writes(self) -> list[View]:
        return [view for sweep in self.sweeps for _, view in sweep.writes]


class Rows(_Sweeps):
    """Sweeps run one after another on each row."""

    def __str__(self) -> str:
        return "rows " + "; ".join(map(str, self.sweeps))


class VectorGradients(_Sweeps):
    """Sweeps whose writes are summed over all steps and rows, and added to their views."""

    def __str__(self) -> str:
        return "sum " + "; ".join(map(str, self.sweeps))


@dataclass(frozen=True)
class Block:
    """Some rows of a parameter-shaped store."""

    store: Store
    first_row: int
    rows: int

    @property
    def origin(self) -> int:
        return self.store.offset + self.first_row * self.store.width


@dataclass(eq=False)
class Product(Stage):
    x: View
    matrix: Matrix
    blocks: tuple[Block, ...]
    y: View

    def reads(self) -> list[Read]:
        return [(self.x, 0), *((block.store.view(), 0) for block in self.blocks)]

    def writes(self) -> list[View]:
        return [self.y]

    def __str__(self) -> str:
        return f"product {self.y} = {self.x} @ {self.matrix}"


@dataclass(eq=False)
class Pool(Stage):
    x: View
    over: str
    y: View

    def reads(self) -> list[Read]:
        return [(self.x, 0)]

    def writes(self) -> list[View]:
        return [self.y]

    def __str__(self) -> str:
        return f"pool {self.y} = {self.x} over the {self.over}"


@dataclass(eq=False)
class MatrixGradient(Stage):
    """blocks += left.T @ right, over the steps and rows where `gradient`, one of the two, is not all zeros."""

    left: View
    right: View
    gradient: View
    blocks: tuple[Block, ...]
    overwrites: list[bool] = field(default_factory=list)  # Per block: nothing is added unless gradients accumulate.

    def reads(self) -> list[Read]:
        return [(self.left, 0), (self.right, 0)]

    def writes(self) -> list[View]:
        return [block.store.view() for block in self.blocks]

    def __str__(self) -> str:
        return f"outer {', '.join(block.store.name for block in self.blocks)} += {self.left}.T @ {self.right}"


@dataclass(eq=False)
class EmbeddingGradient(Stage):
    gradient: View
    ids: View
    target: Store
    seen: Store | None

    def reads(self) -> list[Read]:
        return [(self.gradient, 0), (self.ids, 0)]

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

    def reads(self) -> list[Read]:
        return [(self.source.view(), 0)]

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
    """Copy the carried state into the stores' left margins or, with `keeps`, their last steps back to it."""

    pairs: list[tuple[Store, Store]]  # store, state
    keeps: bool

    def reads(self) -> list[Read]:
        return [(store.view(), 0) for store, _ in self.pairs if self.keeps]

    def writes(self) -> list[View]:
        return [store.view() for store, _ in self.pairs if not self.keeps]

    def __str__(self) -> str:
        return ("keep " if self.keeps else "restore ") + ", ".join(store.name for store, _ in self.pairs)


@dataclass(eq=False)
class Assign(Stage):
    """Set a running statistic to step 0, row 0 of a view."""

    source: View
    target: Store

    def reads(self) -> list[Read]:
        return [(self.source, 0)]

    def writes(self) -> list[View]:
        return [self.target.view()]

    def __str__(self) -> str:
        return f"assign {self.target.name} = {self.source}"


@dataclass(eq=False)
class Loop:
    """Round i runs each stage at step i - lag, counted from the first step fed or, with direction -1, the last."""

    direction: int
    stages: list[Stage]

    def schedule(self, steps: int) -> Iterator[tuple[int, int]]:
        """The number of the stage to run and its step, in order."""
        for position in range(steps + max(stage.lag for stage in self.stages)):
            for number, stage in enumerate(self.stages):
                if 0 <= (step := position - stage.lag) < steps:
                    yield number, step if self.direction > 0 else steps - 1 - step

    def __str__(self) -> str:
        body = "".join(f"\n  {f'(lag {stage.lag}) ' if stage.lag else ''}{stage}" for stage in self.stages)
        return f"loop {'forward' if self.direction > 0 else 'backward'} in time{body}"


@dataclass(eq=False)
class AtStep:
    """One layer at one step, if that step was fed; at step None, over the whole chunk."""

    layer: str
    step: int | None
    stages: list[Stage]

    def __str__(self) -> str:
        return f"{self.layer} at {'every step' if self.step is None else f'step {self.step}'}"


Command = Stage | Loop | AtStep


def stages_of(command: Command) -> Sequence[Stage]:
    return [command] if isinstance(command, Stage) else command.stages


def unrolled(command: Command, steps: int) -> Iterator[tuple[Stage, range]]:
    """The stages that a command runs on a feed of this many steps, in order, each with its steps."""
    if isinstance(command, Loop):
        for number, step in command.schedule(steps):
            yield command.stages[number], range(step, step + 1)
    elif isinstance(command, AtStep):
        span = range(steps) if command.step is None else range(command.step, min(command.step + 1, steps))
        yield from ((stage, span) for stage in command.stages if span)
    else:
        yield command, range(steps)


@dataclass(eq=False)
class Plan:
    layout: ChunkLayout
    forward: list[Command] = field(default_factory=list)
    commit: list[Command] = field(default_factory=list)  # What moves the network on. A recomputation leaves it out.
    backward: list[Command] = field(default_factory=list)
    outputs: dict[Key, View] = field(default_factory=dict)
    seeds: dict[Key, Store] = field(default_factory=dict)
    input_gradients: dict[Key, View] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    spaces: dict[str, int] = field(default_factory=dict)  # Floats in each space that is the plan's own.

    @property
    def phases(self) -> dict[str, list[Command]]:
        return {"forward": self.forward, "commit": self.commit, "backward": self.backward}

    def __str__(self) -> str:
        lines = ["stores", *(f"  {store.name} {store.shape} at {store.space}+{store.offset}" for store in self.stores)]
        for name, commands in self.phases.items():
            lines += [name] * bool(commands) + ["  " + str(command).replace("\n", "\n  ") for command in commands]
        return "\n".join(lines)

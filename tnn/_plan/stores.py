"""Stores: where nodes, parameters and carried state lie in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# Spaces are flat buffers. A plan's own stores lie in "work0", "work1" and so on or, if the forward pass leaves them
# for the backward pass, in "kept0" and so on.
FEED, SEEDS, PARAMETERS, GRADIENTS, STATE = "feed", "seeds", "parameters", "gradients", "state"
CONTEXTS, STATE_SEEDS = "contexts", "state seeds"

ALIGNMENT = 16  # floats in a cache line
SEGMENT = 16  # steps from one checkpoint of a scan to the next


def feed_at(rate: int) -> str:
    return FEED if rate == 1 else f"{FEED} {rate}"


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Store:
    """Room for a time-major array (left + steps, rows, width) whose rows are `pitch` floats apart.

    A feed with fewer rows lies closer together: step 0 stays where it is, and step t, row b is `t * rows fed + b`
    pitches further on. That number is a *site*. A parameter is one step that always has all its rows.
    """

    name: str  # Only for showing.
    width: int
    rows: int = 1
    steps: int = 1  # The chunk and its right margin.
    left: int = 0
    pitch: int = 0
    transient: bool = False  # It has one step: the one that its loop is at, or one that stands for all.
    space: str = ""
    offset: int = 0
    owner: str = ""  # The layer or the parameter whose numbers, or their gradient, it holds.
    rolls: bool = False  # Its steps, margin included, are a ring: each new one takes the place of the oldest.
    invariant: bool = False  # One step of one row stands for all.
    rate: int = 1

    def __post_init__(self) -> None:
        self.pitch = self.pitch or self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.left + self.steps, self.rows, self.width

    @property
    def size(self) -> int:
        return (self.left + self.steps) * self.rows * self.pitch

    def slot(self, step: int) -> int:
        """The step at whose place this one lies."""
        if self.transient or self.invariant:
            return 0
        return (step + self.left) % (self.left + self.steps) - self.left if self.rolls else step

    def view(self) -> View:
        return View(self, 0, self.width)


class View(NamedTuple):
    """Some of a store's columns. With a `shift`, step t shows step t - shift, or zeros where that finds nothing."""

    store: Store
    column: int
    width: int
    shift: int = 0
    crosses_chunks: bool = True  # Whether the shift may find the left margin.

    @property
    def origin(self) -> int:
        """Where the store's step 0, row 0 has this column, in its space."""
        store = self.store
        return store.offset + store.left * store.rows * store.pitch + self.column

    def part(self, column: int, width: int) -> View:
        return self._replace(column=self.column + column, width=width)

    def __str__(self) -> str:
        columns = "" if self.width == self.store.width else f"[{self.column}:{self.column + self.width}]"
        return self.store.name + columns + (f"(t{-self.shift:+})" if self.shift else "")


class Place(NamedTuple):
    """Where an array of the caller's goes to, or comes from. The array may lack last axes of size 1, or all axes."""

    space: str
    origin: int
    shape: tuple[int, int, int]
    strides: tuple[int, int]  # Of the first two axes. The last one's is 1.
    is_whole: bool = False  # It holds 32-bit integers, not floats.

    @staticmethod
    def of(view: View, steps: int, rows: int) -> Place:
        store = view.store
        return Place(store.space, view.origin, (steps, rows, view.width), (rows * store.pitch, store.pitch))

    @staticmethod
    def dense(space: str, origin: int, *sizes: int, is_whole: bool = False) -> Place:
        first, second, third = (*sizes, 1, 1)[:3]
        return Place(space, origin, (first, second, third), (second * third, third), is_whole)

    @property
    def end(self) -> int:
        (first, second, third), (outer, inner) = self.shape, self.strides
        return self.origin + (first - 1) * outer + (second - 1) * inner + third


class Space:
    """Lays stores out one after another."""

    def __init__(self, name: str, reserved: int = 0) -> None:
        self.name = name
        self.size = aligned(reserved)

    def add(self, store: Store) -> Store:
        store.space, store.offset = self.name, self.size
        self.size += aligned(store.size)
        return store


def segments(steps: int) -> int:
    return -(-steps // SEGMENT)


def segment_of(step: int) -> range:
    """Its step in a store that has one for each segment."""
    return range(step // SEGMENT, step // SEGMENT + 1)


class Learned(NamedTuple):
    """A parameter, as an optimiser sees it."""

    store: Store
    seen: Store | None  # Which of an embedding's rows have a gradient.
    lr_scale: float = 1.0
    decays: bool = True

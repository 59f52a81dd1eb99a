"""Stores: where values, parameters and carried state lie in memory."""

from __future__ import annotations

from dataclasses import dataclass

# Spaces are flat buffers. A plan's own stores lie in "work0", "work1" and so on.
FEED, SEEDS, PARAMETERS, GRADIENTS, STATE = "feed", "seeds", "parameters", "gradients", "state"

ALIGNMENT = 16  # floats in a cache line


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Store:
    """A time-major array (left + steps, rows, width) whose rows are `pitch` floats apart."""

    name: str
    width: int
    rows: int = 1
    steps: int = 1  # The chunk and its right margin.
    left: int = 0
    pitch: int = 0
    transient: bool = False  # It holds only the step that its loop is at.
    space: str = ""
    offset: int = 0

    def __post_init__(self) -> None:
        self.pitch = self.pitch or self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.left + self.steps, self.rows, self.width

    @property
    def size(self) -> int:
        return (self.left + self.steps) * self.rows * self.pitch

    @property
    def step_stride(self) -> int:
        return 0 if self.transient else self.rows * self.pitch

    def view(self) -> View:
        return View(self, 0, self.width)


@dataclass(frozen=True)
class View:
    """Some of a store's columns."""

    store: Store
    column: int
    width: int

    @property
    def origin(self) -> int:
        """Where step 0, row 0 starts in the store's space."""
        return self.store.offset + self.store.left * self.store.step_stride + self.column

    def part(self, column: int, width: int) -> View:
        return View(self.store, self.column + column, width)

    def __str__(self) -> str:
        whole = self.width == self.store.width
        return self.store.name + ("" if whole else f"[{self.column}:{self.column + self.width}]")


class Space:
    """Lays stores out one after another."""

    def __init__(self, name: str, reserved: int = 0) -> None:
        self.name = name
        self.size = aligned(reserved)

    def add(self, store: Store) -> Store:
        store.space, store.offset = self.name, self.size
        self.size += aligned(store.size)
        return store

"""What generated source is built from: numbers, blocks, and the addresses of stores.

Source holds widths and pitches, but no names, positions or numbers of rows: those come at run time, from the table `at`
and the feed. So equal layers share a kernel, and nothing that a user wrote reaches the compiler.

An address may use the step `t`, the row `b`, and `site`, which is t * rows + b.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from tnn._plan.stores import SEGMENT, View


def literal(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isfinite(single):
        return f"{float(single):.9e}f"
    return "NAN" if np.isnan(single) else "-INFINITY" if single < 0 else "INFINITY"


@dataclass
class Operands:
    """The buffers and run-time numbers that one kernel's source refers to."""

    spaces: list[str] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    _positions: dict[Hashable, int] = field(default_factory=dict)

    def numbers(self, key: Hashable, *numbers: int) -> int:
        if key not in self._positions:
            self._positions[key] = len(self.table)
            self.table += numbers
        return self._positions[key]

    def space(self, space: str) -> str:
        if space not in self.spaces:
            self.spaces.append(space)
        return f"space{self.spaces.index(space)}"

    def pointer(self, key: Hashable, space: str, origin: int) -> str:
        return f"{self.space(space)} + at[{self.numbers(key, origin)}]"

    def start(self, view: View) -> str:
        """The address of the view's first element."""
        return f"{self.pointer(view.store, view.store.space, view.origin - view.column)} + {view.column}"

    def row(self, view: View) -> str:
        """Its address for this site."""
        store = view.store
        if store.invariant:
            return self.start(view)
        site = "(long)b" if store.transient else f"(site - {view.shift}L * rows)" if view.shift else "site"
        if store.rolls:
            ring = store.left + store.steps
            step = "min(t, row_stop(chunk, b))" if store.left else "t"  # Padding must not go round over the state.
            site = f"(((long)((uint)({step} + {ring + store.left - view.shift}) % {ring}) - {store.left}) * rows + b)"
        return f"{self.start(view)} + {site} * {store.pitch}"

    def row_of_segment(self, view: View) -> str:
        """The same in a store that has a step for each segment."""
        return f"{self.start(view)} + ((long)((uint)t / {SEGMENT}) * rows + b) * {view.store.pitch}"

    def earlier(self, view: View, start: int, name: str, back: str) -> str:
        """The address of the column `start`, which `name` has for this site, so many steps back."""
        return f"{name} - (long){back} * rows * {view.store.pitch}"

    def finds(self, shift: object, crosses_chunks: bool = True) -> str:
        return f"finds(chunk, site, {shift}, {int(crosses_chunks)})"

    def guard(self, shift: object, least: int, crosses_chunks: bool) -> str | None:
        """What must hold for a shifted read, if anything. The shift is never below `least`."""
        return self.finds(shift, crosses_chunks)

    def is_emitted(self) -> str:
        return "is_emitted(chunk, site)"

    def whole_numbers(self, key: Hashable, numbers: list[int]) -> str:
        """The address of a table."""
        return f"at + {self.numbers(key, *numbers)}"

    def floats(self, key: Hashable, numbers: np.ndarray) -> str:
        pairs = np.pad(numbers, (0, len(numbers) % 2)).view(np.int64)
        return f"(__global const float *)({self.whole_numbers(key, pairs.tolist())})"

    def row_bits(self, name: int, locked: bool, row: str | None) -> str:
        return (
            f"row_bits(chunk, at[{self.numbers(name, name)}], {0 if locked else 't'}, {row or 'global_row(chunk, b)'})"
        )


def block(opening: str, lines: list[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *(f"    {line}" for line in lines), "}"]

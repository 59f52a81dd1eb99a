"""Tables for a terminal. They are plain text, so a layer's name is never read as markup."""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from tnn._errors import printable

COLUMNS = 100


def paragraph(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    hanging = indent if hanging is None else hanging
    return textwrap.wrap(
        printable(text), COLUMNS, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> list[str]:
    """Indented lines. The columns numbered in `right` are right-aligned, and long cells wrap."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(*header, box=None, show_header=bool(header), padding=(0, 0, 0, 2))
    for row in rows:
        grid.add_row(*map(printable, row))
    for number, column in enumerate(grid.columns):
        column.justify, column.overflow = "right" if number in right else "left", "fold"
    console = Console(width=COLUMNS, markup=False, emoji=False, highlight=False)
    return ["".join(part.text for part in line).rstrip() for line in console.render_lines(grid)]


def listing(names: Iterable[object], most: int = 8) -> str:
    """Each name once, cut after `most` if there are several more."""
    distinct = list(dict.fromkeys(map(str, names)))
    if len(distinct) <= most + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:most])} and {len(distinct) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Tables for a terminal. They are plain text, so a layer's name is never read as markup."""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from tnn._errors import printable

COLUMNS = 100
_WIDEST_CELL = 36
_LEAST_ROOM = 24


def paragraph(text: str, indent: str = "", hanging: str | None = None) -> list[str]:
    hanging = indent if hanging is None else hanging
    return textwrap.wrap(
        printable(text), COLUMNS, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> list[str]:
    """Indented lines. The columns numbered in `right` are right-aligned, and the last one wraps."""
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(len, column)), _WIDEST_CELL) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        *start, last = (
            cell.rjust(width) if number in right else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        head = "  " + "".join(cell + "  " for cell in start)
        if len(head + last.rstrip()) <= COLUMNS:
            lines.append((head + last).rstrip())
        elif len(head) <= COLUMNS - _LEAST_ROOM:
            lines += paragraph(last, head, " " * len(head))
        else:
            lines += paragraph(head.strip(), "  ") + paragraph(last, " " * (COLUMNS // 2))
    return lines


def listing(names: Iterable[object], most: int = 8) -> str:
    """Each name once, cut after `most` if there are several more."""
    distinct = list(dict.fromkeys(map(str, names)))
    if len(distinct) <= most + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:most])} and {len(distinct) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""What a run shows on standard error: a bar on a terminal, and plain lines elsewhere."""

import datetime
import os
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, TextIO, cast

from tnn._errors import printable
from tnn._log import Log

if TYPE_CHECKING:
    import rich.progress

_PLAIN_LINE_SECONDS = 10


class Progress:
    def __init__(self, step: int, total_steps: int, frames_are: str, *, visible: bool) -> None:
        self._step, self._total_steps, self._visible = step, total_steps, visible
        self._frames_are = frames_are
        self._log = cast(TextIO, Log(sys.stderr))
        self._recent: deque[tuple[int, int, float, float]] = deque(maxlen=50)
        self._first_step = step + 1
        self._last_line = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> "Progress":
        if self._visible and self._log.isatty() and os.environ.get("TERM") != "dumb":
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(file=self._log),
                refresh_per_second=4,
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("starting", total=self._total_steps, completed=self._step)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(printable(text), highlight=False)
        elif self._visible:
            self._log.write(printable(text) + "\n")
        self._last_line = time.monotonic()

    def show_validating(self) -> None:
        if self._bar and self._recent:
            self._bar.update(self._task, description=f"{self._status()}  validating")

    def advance(self, step: int, frames: int, counted: int, loss: float, seconds: float) -> None:
        """Count one step, with its loss summed over the places that counted."""
        self._step = step
        if step == self._first_step:  # It may have compiled the kernels, so it says nothing about the speed.
            self._last_line = time.monotonic()
            return
        self._recent.append((frames, counted, loss, seconds))
        if self._bar:
            self._bar.update(self._task, completed=step, description=self._status())
        elif time.monotonic() - self._last_line >= _PLAIN_LINE_SECONDS:
            self.say(self._status())

    def _status(self) -> str:
        frames, counted, loss, seconds = map(sum, zip(*self._recent, strict=True))
        # Shuffling can make later epochs longer than the one that the total was taken from.
        total = max(self._total_steps, self._step)
        left = datetime.timedelta(seconds=round(min((total - self._step) * seconds / len(self._recent), 1e12)))
        mean = f"  loss {loss / counted:.3f}" if counted else ""
        return f"step {self._step}/{total}{mean}  {frames / seconds:,.0f} {self._frames_are}/s  {left} left"

"""The lines of metrics.jsonl, and what is shown and drawn from them."""

import gc
import importlib.util
import io
import math
import time
import warnings
from pathlib import Path

from tnn._model_file.atomic import write_atomically
from tnn._mpi import Job
from tnn._training.run_folder import Record, RunFolder, series
from tnn._training.task import Figures, Task

_PLOT_SECONDS = 60


class Metrics:
    def __init__(self, folder: RunFolder, task: Task, job: Job) -> None:
        self._folder, self._task, self._job = folder, task, job
        self._position = position = task.run.position
        self._speed_key = f"{task.frames_are}_per_second"
        # Before the first step and validation, any line is from a run that this one replaced.
        last_step = position.step - position.validation_due if position.step else position.validated_step
        earlier_seconds = job.on_first(lambda: series(folder.rewind(last_step), "seconds")[1][-1:])
        self._started = time.monotonic() - sum(earlier_seconds)
        self._timed_frames, self._timed_seconds = 0, 0.0
        self._grad_norm: float | None = None
        self.can_plot = importlib.util.find_spec("matplotlib") is not None
        self._plot_is_stale, self._plotted_at = True, -math.inf

    def count_step(
        self, frames: int, counted: int, loss: float, penalty: float, grad_norm: float, seconds: float
    ) -> None:
        self._position.tokens += counted
        self._position.loss += loss
        self._position.penalty += penalty
        self._grad_norm = grad_norm
        self._timed_frames += frames
        self._timed_seconds += seconds

    def write(self, epoch: float, lr: float, figures: Figures | None = None) -> Record:
        """Write one line, with the training figures averaged since the line before."""
        position = self._position
        record: Record = {"step": position.step, "epoch": round(epoch, 4), "lr": lr}
        if position.tokens:
            record["train_loss"] = position.loss / position.tokens
            if "penalty" in self._task.objective:
                record["penalty"] = position.penalty / position.tokens
        record |= figures or {}
        if self._timed_frames:
            record["grad_norm"] = self._grad_norm
            record[self._speed_key] = round(self._timed_frames / self._timed_seconds, 1)
        record["seconds"] = round(time.monotonic() - self._started, 2)
        self._job.on_first(lambda: self._append(record))
        position.tokens, position.loss, position.penalty = 0, 0.0, 0.0
        self._timed_frames, self._timed_seconds = 0, 0.0
        return record

    def summary(self, record: Record, figures: Figures) -> str:
        """A record as one line for people."""
        parts = [f"epoch {record['epoch']:.2f}", f"step {record['step']}", f"lr {record['lr']:.3g}"]
        if "train_loss" in record:
            parts.append(f"train loss {record['train_loss']:.4g}")
        parts += self._task.describe_figures(figures)
        if self._speed_key in record:
            parts.append(f"{record[self._speed_key]:,.0f} {self._task.frames_are}/s")
        return "  ".join(parts)

    def plot(self) -> None:
        """Bring the picture up to date."""
        self._job.on_first(self._draw)

    def _append(self, record: Record) -> None:
        self._folder.append(record)
        self._plot_is_stale = True
        if time.monotonic() - self._plotted_at >= _PLOT_SECONDS:
            self._draw()

    def _draw(self) -> None:
        if self.can_plot and self._plot_is_stale:
            try:
                if records := self._folder.records():
                    plot_curves(records, self._folder.curves)
            except Exception as error:  # A picture is not worth a run.
                warnings.warn(f"The curves were not plotted. {error}", stacklevel=1)
            gc.collect()  # A figure is full of cycles, and a long run would pile them up.
        self._plot_is_stale, self._plotted_at = False, time.monotonic()


def plot_curves(records: list[Record], path: Path) -> None:
    """The picture of a run's losses, metric and learning rate. It needs matplotlib."""
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and looks for a display

    figure = Figure(figsize=(7, 5), layout="constrained")
    heights = [3, 2, 1] if series(records, "metric")[0] else [3, 1]
    losses, *metrics, rates = panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    losses.plot(*series(records, "train_loss"), ".-", markersize=3, linewidth=1, label="training")
    if series(records, "valid_loss")[0]:
        losses.plot(*series(records, "valid_loss"), "o-", label="validation")
    losses.set_ylabel("loss")
    losses.legend()
    for axes in metrics:
        axes.plot(*series(records, "metric"), "o-", color="green")
        axes.set_ylabel("metric")
    rates.plot(*series(records, "lr"), ".-", markersize=3, drawstyle="steps-pre", color="grey")
    rates.set(xlabel="step", ylabel="learning rate", ylim=(0, 1.1 * max(series(records, "lr")[1], default=0) or 1))
    for axes in panels:
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    write_atomically(path, picture.getvalue())

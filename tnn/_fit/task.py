"""A network and its data sets of sequences, as the training loop sees them."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat

import numpy as np

from tnn._engine import COUNTED, beside, model_of
from tnn._errors import TNNError, quoted
from tnn._fit.batching import Batches
from tnn._fit.data_set import DataSet
from tnn._fit.settings import FitSettings
from tnn._model_file import ModelFile
from tnn._mpi import Job
from tnn._network import Network
from tnn._training.position import Run
from tnn._training.task import Figures, Propagated, Task

Metric = Callable[[Network], SupportsFloat]


class SequenceTask(Task):
    """An offset counts feeds."""

    def __init__(
        self,
        net: Network,
        run: Run[FitSettings],
        job: Job,
        train: DataSet,
        valid: DataSet | None,
        metric: Metric | None,
        checkpoint: ModelFile | None = None,
    ) -> None:
        super().__init__(net, run, checkpoint)
        self._settings, self._job, self._metric = run.settings, job, metric
        self._train = Batches(train, net, run.settings)
        self._valid = None if valid is None else Batches(valid, net, run.settings)
        for batches in filter(None, (self._valid, self._train)):  # So the one to validate on is known to fit too.
            _make_room(net, batches)

    def lay_out(self, epoch: int) -> int:
        self._feeds = self._train.lay_out(epoch)
        return len(self._feeds)

    def propagate(self, offset: int) -> Propagated:
        net = self.net
        feed, flags = self._train.fill(net, self._feeds[offset])
        outputs = net.propagate(feed, flags, train=True, outputs=[*self.objective, COUNTED])
        counted = int(outputs[COUNTED].sum(dtype=np.float64))
        everywhere = float(self._job.sum(counted))
        weight = 1 / everywhere if everywhere else 0.0
        return Propagated(outputs, weight, counted, int(np.count_nonzero(flags[: net.chunk_size])))

    def validate(self, before_chunk: Callable[[], None]) -> Figures:
        figures = {} if self._valid is None else {"valid_loss": self._mean_loss(self._valid, before_chunk)}
        if self._metric is not None and all(map(math.isfinite, figures.values())):
            before_chunk()
            figures["metric"] = _checked_metric(self._metric(self._stand_in()))
        return figures

    def introduce(self) -> Iterator[str]:
        padding = f"; {self._train.padding(self._feeds):.0%} of the chunks is padding"
        for name, batches, more in ("Training", self._train, padding), ("Validation", self._valid, ""):
            if batches is not None:
                lengths = batches.data.lengths
                frames = f"{lengths.sum():,} frames, up to {lengths.max():,} each"
                yield f"{name} data: {len(lengths):,} sequences, {frames}{more}"
        yield f"Model: {model_of(self.net).wiring.parameter_count:,} parameters"

    def describe_step(self) -> str:
        return f"{self._settings.batch_size} rows x up to {self.net.chunk_size} frames"

    def describe_figures(self, figures: Figures) -> list[str]:
        names = {"valid_loss": "validation loss", "metric": "metric"}
        return [f"{names[key]} {value:.4g}" for key, value in figures.items()]

    def _mean_loss(self, batches: Batches, before_chunk: Callable[[], None]) -> float:
        # Always the same order and noise, so the figure is the weights' alone.
        net = beside(self.net, self._settings.batch_size, batches.chunk_size, noise_counter=0)
        total = counted = 0.0
        for pieces in batches.lay_out(0):
            before_chunk()
            feed, flags = batches.fill(net, pieces)
            outputs = net.propagate(feed, flags, outputs=["loss", COUNTED])
            total += float(outputs["loss"].sum(dtype=np.float64))
            counted += float(outputs[COUNTED].sum(dtype=np.float64))
        if not counted:
            raise TNNError('The output "loss" counts nowhere in valid. Check that its labels are not all -1.')
        return total / counted

    def _stand_in(self) -> Network:
        """The same weights with a state, sizes and counters of their own, so that no use of it changes the run."""
        net = copy.copy(self.net)
        net.resize(batch_size=self._settings.batch_size)
        net.reset()
        return net


def _make_room(net: Network, batches: Batches) -> None:
    try:
        net.resize(chunk_size=batches.chunk_size)
    except TNNError as error:
        data = batches.data
        raise TNNError(
            f"This network takes each sequence whole, and {data.name}[{data.lengths.argmax()}] has "
            f"{data.lengths.max():,} steps. Shorten it, or leave it out. {error}"
        ) from error


def _checked_metric(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise TNNError(f"metric returned {quoted(value)}. Make it return one finite number, then use resume=True.")
    return number

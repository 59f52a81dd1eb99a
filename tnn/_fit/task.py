"""A network and its data sets of sequences, as the training loop sees them."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat

import numpy as np

from tnn._engine import COUNTED, BaseNetwork, beside, model_of
from tnn._errors import TNNError, quoted
from tnn._fit.batching import Batches
from tnn._fit.data_set import DataSet
from tnn._fit.settings import FitSettings
from tnn._mpi import Job
from tnn._network import Network
from tnn._training.position import Run
from tnn._training.task import Chunk, Figures, Propagated, Task

Metric = Callable[[Network], SupportsFloat]


class SequenceTask(Task):
    """An offset counts feeds."""

    runs_users_code = True

    def __init__(
        self,
        net: Network,
        run: Run[FitSettings],
        job: Job,
        train: DataSet,
        valid: DataSet | None,
        metric: Metric | None,
    ) -> None:
        super().__init__(net, run)
        self._settings, self._job, self._metric = run.settings, job, metric
        self._train = Batches(train, net, run.settings)
        self._valid = None if valid is None else Batches(valid, net, run.settings)
        for batches in filter(None, (self._valid, self._train)):  # So the one to validate on is known to fit too.
            _make_room(net, batches)

    def agree(self, job: Job) -> None:
        """Data that is augmented at random reads differently on each rank, which is no reason to refuse it."""
        first, *others = job.gather(self.run.digests)
        for digests in others if job.rank == 0 else ():
            warn_of_other_values(digests, first, "on one rank than on another")
        self.run.digests |= {key: digest for key, digest in first.items() if key.endswith(" values")}

    def lay_out(self, epoch: int) -> int:
        self._feeds = self._train.lay_out(epoch)
        return len(self._feeds)

    def read(self, offset: int) -> Chunk:
        return self._train.fill(self.net, self._feeds[offset])

    def propagate(self, chunk: Chunk) -> Propagated:
        feed, flags = chunk
        net = _front_for(self.net, flags)
        outputs = net.propagate(feed, flags, train=True, outputs=[*self.objective, COUNTED])
        self.net.train_steps = net.train_steps
        counted = int(outputs[COUNTED].sum(dtype=np.float64))
        everywhere = float(self._job.sum(counted))
        weight = 1 / everywhere if everywhere else 0.0
        return Propagated(net, outputs, weight, counted, int(np.count_nonzero(flags[: net.chunk_size])))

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
        return f"{self._settings.batch_size} rows x up to {self._train.tallest} frames"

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
            front = _front_for(net, flags)
            outputs = front.propagate(feed, flags, outputs=["loss", COUNTED])
            net.noise_counter = front.noise_counter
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


def warn_of_other_values(digests: Mapping[str, Any], others: Mapping[str, Any], when: str) -> None:
    for name in "train", "valid":
        if digests.get(name) == others.get(name) and digests.get(f"{name} values") != others.get(f"{name} values"):
            warnings.warn(
                f"The sequences of {name} have the same lengths but other values {when}. "
                "Unless they are augmented at random, this is the wrong data.",
                stacklevel=1,
            )


def _front_for(net: BaseNetwork, flags: np.ndarray) -> BaseNetwork:
    """The network, or one beside it for a batch that is taller than its chunk, with just the rows of that."""
    steps, rows = flags.shape
    if not model_of(net).wants_whole_sequences or (steps <= net.chunk_size and rows == net.batch_size):
        return net
    front = beside(net, rows, steps, net.noise_counter)
    front.train_steps = net.train_steps
    return front


def _make_room(net: Network, batches: Batches) -> None:
    try:
        model_of(net).sizes(1, batches.tallest)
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
        raise TNNError(f"metric returned {quoted(value)}. Make it return one finite number.")
    return number

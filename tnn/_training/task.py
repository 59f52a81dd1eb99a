"""What the training loop needs from the code that knows the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tnn._engine import BaseNetwork
from tnn._mpi import Job
from tnn._network import Network
from tnn._primitives.types import Key
from tnn._training.position import Run

Figures = dict[str, float]
Chunk = tuple[Mapping[Any, np.ndarray], np.ndarray]  # A feed and its flags.


class Propagated(NamedTuple):
    """One step's forward pass, on this rank's rows."""

    net: BaseNetwork  # That made it: the task's own, or one beside that.
    outputs: dict[Key, np.ndarray]
    weight: float  # The seed of the objective. With 0 there is nothing to learn from, on any rank.
    counted: int  # Places where the loss counts.
    frames: int  # Sites that are not padding.


class Task(ABC):
    """A network with its data, read and checked. Nothing has been written yet."""

    frames_are = "frames"
    runs_users_code = False
    """Whether `read` does, and so may fail on one rank alone."""
    stride = 1
    """How far a step moves a position's offset."""

    def __init__(self, net: Network, run: Run) -> None:
        self.net, self.run = net, run
        self.objective: list[Key] = [name for name in ("loss", "penalty") if name in net.outputs]

    def agree(self, job: Job) -> None:  # noqa: B027
        """Settle what may differ between the ranks' runs. Every rank calls it."""

    @abstractmethod
    def lay_out(self, epoch: int) -> int:
        """Take up this epoch, whose order depends on its number and the seed alone. Return the offset of its end."""

    @abstractmethod
    def read(self, offset: int) -> Chunk:
        """This rank's rows of the chunk at this offset. It changes nothing of the network or the run."""

    @abstractmethod
    def propagate(self, chunk: Chunk) -> Propagated:
        """Its training pass. Every rank calls it."""

    @abstractmethod
    def validate(self, before_chunk: Callable[[], None]) -> Figures:
        """What to log, if anything: "metric", or else "valid_loss", chooses the best model. Rank 0 alone calls it."""

    @abstractmethod
    def introduce(self) -> Iterator[str]:
        """Lines on the data and the model."""

    @abstractmethod
    def describe_step(self) -> str:
        """What one step takes in."""

    @abstractmethod
    def describe_figures(self, figures: Figures) -> list[str]: ...

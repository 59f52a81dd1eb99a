"""What the training loop needs from the code that knows the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tnn._model_file import ModelFile
from tnn._network import Network
from tnn._primitives.types import Key
from tnn._training.position import Run

Figures = dict[str, float]


class Propagated(NamedTuple):
    """One step's forward pass, on this rank's rows."""

    outputs: dict[Key, np.ndarray]
    weight: float  # The seed of the objective. With 0 there is nothing to learn from, on any rank.
    counted: int  # Places where the loss counts.
    frames: int  # Sites that are not padding.


class Task(ABC):
    """A network with its data, read and checked. Nothing has been written yet."""

    frames_are = "frames"
    stride = 1
    """How far a step moves a position's offset."""

    def __init__(self, net: Network, run: Run, checkpoint: ModelFile | None) -> None:
        self.net, self.run, self.checkpoint = net, run, checkpoint
        self.objective: list[Key] = [name for name in ("loss", "penalty") if name in net.outputs]

    @abstractmethod
    def lay_out(self, epoch: int) -> int:
        """Take up this epoch, whose order depends on its number and the seed alone. Return the offset of its end."""

    @abstractmethod
    def propagate(self, offset: int) -> Propagated:
        """The training pass of the chunk at this offset. Every rank calls it."""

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

"""What the engine asks of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Extent
from tnn._plan.stores import Learned, Place

Buffer = Any  # A flat array of the runtime's own kind.
Buffers = Mapping[str, Buffer]  # By space. The caller leaves one unchanged once it has handed it over.

Replay = Callable[[Buffers, list[np.ndarray], int], None]
"""It takes an array for each place that it reads and then each that it writes, and the version of the parameters.

Arrays have a dtype of VIEW_TYPES, and any strides. It may return before the end, unless it writes some.
"""
VIEW_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64")))


@dataclass(frozen=True)
class Update:
    """One optimiser step. With g the clipped gradient plus weight_decay * parameter:

    no slots: parameter -= lr * g
    one slot: m = decay1 * m + g; parameter -= lr * m
    two slots: m and v are averages of g and g * g; parameter -= lr * m / (sqrt(v) * correction + eps)

    Before that, parameter *= 1 - shrink. A parameter's lr_scale multiplies lr and shrink.
    For one that is exempt from decay, weight_decay and shrink are 0.
    """

    lr: float
    weight_decay: float
    clip_norm: float | None
    decay1: float = 0.0
    decay2: float = 0.0
    correction: float = 1.0
    eps: float = 0.0
    shrink: float = 0.0


class Updater(ABC):
    @abstractmethod
    def step(self, update: Update) -> None: ...

    @abstractmethod
    def gradient_norm(self) -> float:
        """Of the last step, before clipping."""


class Executable(ABC):
    """Some phases of a plan, ready to run on any frame's memory."""

    compiles = False  # Whether preparing may take long.

    @abstractmethod
    def prepare(
        self, commands: Sequence[Command], rows: int, extent: Extent, reads: Sequence[Place], writes: Sequence[Place]
    ) -> Replay:
        """What reads the caller's arrays into their places, runs commands on a feed of this size, and writes others.

        What lies between the places that are read into one space is lost.
        """


class Runtime(ABC):
    name: str
    dtype: np.dtype
    largest_buffer: int  # bytes
    memory: int  # bytes
    launches = 0

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        """`values` is contiguous, and the caller leaves it unchanged from now on."""

    @abstractmethod
    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        """A copy of each (buffer, offset, size), with one wait for them all."""

    def use_threads(self, count: int, lender: str | None) -> bool:
        """For what is loaded from now on. Returns whether that changes anything.

        `lender` is a loaded library whose OpenMP threads are to be used, since they spin after its own work.
        """
        return False

    def has_idle_cores(self, rows: int) -> bool:
        """Whether it would run commands side by side, for so few rows."""
        return False

    @abstractmethod
    def wait(self) -> None:
        """For all that has been started."""

    @abstractmethod
    def mapped(self, buffer: Buffer, size: int) -> AbstractContextManager[np.ndarray]:
        """The buffer's first floats as an array to change in place. On a CPU nothing is copied."""

    @abstractmethod
    def load(self, plan: Plan, phases: Sequence[str], disabled: Collection[str] = ()) -> Executable: ...

    @abstractmethod
    def updater(
        self, learned: Sequence[Learned], parameters: Buffer, gradients: Buffer, slots: Sequence[Buffer]
    ) -> Updater: ...

"""What the engine asks of a backend."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Extent
from tnn._plan.stores import Store

Buffer = Any  # A flat array of the backend's own kind.


def hash_name(name: object) -> int:
    """31 bits that stand for a seed or a mask's name."""
    return int.from_bytes(hashlib.sha256(str(name).encode(errors="surrogatepass")).digest()[:4]) >> 1


@dataclass(frozen=True)
class Segment:
    """A learned parameter, as an optimiser sees it."""

    store: Store
    lr_scale: float
    seen: Store | None


@dataclass(frozen=True)
class Update:
    """One optimiser step. With g the clipped gradient plus weight_decay * parameter:

    no slots: parameter -= lr * g
    one slot: m = decay1 * m + g; parameter -= lr * m
    two slots: m and v are averages of g and g * g; parameter -= lr * m / (sqrt(v) * correction + eps)

    Before that, parameter *= 1 - shrink. A segment's lr_scale multiplies lr and shrink.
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

    @abstractmethod
    def run(
        self, commands: tuple[Command, ...], buffers: Mapping[str, Buffer], rows: int, extent: Extent, version: int
    ) -> None:
        """Start commands on a feed of this size. `version` is that of the parameters. Reading a buffer waits.

        The caller leaves `buffers` unchanged from now on.
        """


class Backend(ABC):
    name: str
    description: str
    dtype: np.dtype
    largest_buffer: int  # bytes
    memory: int  # bytes
    launches = 0

    @abstractmethod
    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        """`values` is contiguous, and the caller leaves it unchanged from now on."""

    @abstractmethod
    def filling(self, buffer: Buffer, size: int) -> AbstractContextManager[np.ndarray]:
        """An array of garbage that becomes the buffer's first floats. On a CPU a large one is not copied."""

    @abstractmethod
    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        """A copy of each (buffer, offset, size), with one wait for them all."""

    def peek(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        """The same, but an array that does not own its data is the buffer's own memory."""
        return self.read(parts)

    def on_host(self, buffer: Buffer) -> np.ndarray | None:
        """The buffer's own memory, if the host can use that directly once it has waited."""
        return None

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
        self, segments: Sequence[Segment], parameters: Buffer, gradients: Buffer, slots: Sequence[Buffer]
    ) -> Updater: ...

"""The NumPy runtime: slow, plain, and able to work in float64."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._plan.commands import Plan
from tnn._plan.stores import Learned
from tnn._primitives.node import Node
from tnn._runtimes.host import memory_size
from tnn._runtimes.interface import Buffer, Executable, Runtime, Update, Updater
from tnn._runtimes.numpy.executable import NumpyExecutable
from tnn._runtimes.numpy.forms import Place, evaluate
from tnn._runtimes.numpy.runs import Largest


class NumpyRuntime(Runtime):
    name = "numpy"

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        # `tnn.check` puts its own here, to watch nodes or to hold their choices.
        self.evaluate: Callable[[Node, Place, list[np.ndarray]], Any] = evaluate
        self.largest: Largest = lambda run, terms: terms.max(0)
        self.memory = self.largest_buffer = memory_size()

    @property
    def description(self) -> str:
        return f"NumPy {np.__version__}"

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        return np.zeros(size, self.dtype)

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        buffer[offset : offset + values.size].view(np.uint8)[:] = values.reshape(-1).view(np.uint8)

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        return [buffer[offset : offset + size].copy() for buffer, offset, size in parts]

    def wait(self) -> None:
        pass

    def mapped(self, buffer: Buffer, size: int) -> AbstractContextManager[np.ndarray]:
        return nullcontext(buffer[:size])

    def load(self, plan: Plan, phases: Sequence[str], disabled: Collection[str] = ()) -> Executable:
        return NumpyExecutable(self, plan)

    def updater(
        self, learned: Sequence[Learned], parameters: Buffer, gradients: Buffer, slots: Sequence[Buffer]
    ) -> Updater:
        return NumpyUpdater(learned, parameters, gradients, slots)


@dataclass
class NumpyUpdater(Updater):
    learned: Sequence[Learned]
    parameters: np.ndarray
    gradients: np.ndarray
    slots: Sequence[np.ndarray]
    norm: float = 0.0

    @np.errstate(all="ignore")
    def step(self, update: Update) -> None:
        spans = [slice(each.store.offset, each.store.offset + each.store.size) for each in self.learned]
        self.norm = math.sqrt(sum(np.square(self.gradients[span]).sum(dtype=np.float64) for span in spans))
        clip = 1.0 if update.clip_norm is None else float(np.minimum(1, update.clip_norm / (self.norm + 1e-6)))
        for each, span in zip(self.learned, spans, strict=True):
            change = clip * self.gradients[span]
            if update.weight_decay and each.decays:
                change += update.weight_decay * self.parameters[span]
            moments = [slot[span] for slot in self.slots]
            if len(moments) == 1:
                change = moments[0][:] = update.decay1 * moments[0] + change
            elif moments:
                moments[0] += (1 - update.decay1) * (change - moments[0])
                moments[1] += (1 - update.decay2) * (change * change - moments[1])
                change = moments[0] / (np.sqrt(moments[1]) * update.correction + update.eps)
            if update.shrink and each.decays:
                self.parameters[span] *= 1 - update.shrink * each.lr_scale
            self.parameters[span] -= update.lr * each.lr_scale * change

    def gradient_norm(self) -> float:
        return self.norm

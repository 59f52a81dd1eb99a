"""The optimisers' update, in NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnn._backends.interface import Segment, Update, Updater


@dataclass
class NumpyUpdater(Updater):
    segments: Sequence[Segment]
    parameters: np.ndarray
    gradients: np.ndarray
    slots: Sequence[np.ndarray]
    norm: float = 0.0

    @np.errstate(all="ignore")
    def step(self, update: Update) -> None:
        spans = [slice(segment.store.offset, segment.store.offset + segment.store.size) for segment in self.segments]
        self.norm = math.sqrt(sum(np.square(self.gradients[span]).sum(dtype=np.float64) for span in spans))
        clip = 1.0 if update.clip_norm is None else float(np.minimum(1, update.clip_norm / (self.norm + 1e-6)))
        for segment, span in zip(self.segments, spans, strict=True):
            change = clip * self.gradients[span]
            if update.weight_decay:
                change += update.weight_decay * self.parameters[span]
            moments = [slot[span] for slot in self.slots]
            if len(moments) == 1:
                change = moments[0][:] = update.decay1 * moments[0] + change
            elif moments:
                moments[0] += (1 - update.decay1) * (change - moments[0])
                moments[1] += (1 - update.decay2) * (change * change - moments[1])
                change = moments[0] / (np.sqrt(moments[1]) * update.correction + update.eps)
            self.parameters[span] -= update.lr * segment.lr_scale * change

    def gradient_norm(self) -> float:
        return self.norm

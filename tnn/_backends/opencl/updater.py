"""The optimisers' update, on the device."""

from collections.abc import Sequence

import numpy as np

from tnn._backends.interface import Buffer, Segment, Update, Updater
from tnn._backends.opencl.calls import Call, parameter_jobs
from tnn._backends.opencl.executable import Device
from tnn._backends.opencl.launches import bind
from tnn._backends.opencl.sharing import Sharing

_MOST_TEAMS = 512  # Each team adds up every team's part of the norm.


class OpenCLUpdater(Updater):
    def __init__(
        self,
        device: Device,
        sharing: Sharing,
        segments: Sequence[Segment],
        parameters: Buffer,
        gradients: Buffer,
        slots: Sequence[Buffer],
    ) -> None:
        self._device = device
        self._teams = sharing.teams(_MOST_TEAMS, sum(segment.store.size for segment in segments))
        self._sums = device.allocate(self._teams + 1)
        table = parameter_jobs([(segment.store, segment.seen, segment.lr_scale) for segment in segments])
        first, second, *_ = *slots, self._sums, self._sums  # A slot that is not used still needs some buffer.
        calls = [
            Call("sum_squares", [gradients, self._sums, *table], self._teams),
            Call("update", [None, parameters, gradients, first, second, len(slots), self._sums, *table], self._teams),
        ]
        self._launches = [(launch, -1) for launch in bind(device.context, sharing.tiles, calls, {}).values()]

    def step(self, update: Update) -> None:
        settings = [update.lr, update.weight_decay, update.clip_norm or 0, update.decay1]
        settings += [1 - update.decay1, 1 - update.decay2, update.correction, update.eps]
        self._launches[1][0].kernel.set_arg(0, np.array(settings, np.float32).tobytes())
        self._device.launch(self._launches)

    def gradient_norm(self) -> float:
        return float(self._device.read([(self._sums, self._teams, 1)])[0][0])

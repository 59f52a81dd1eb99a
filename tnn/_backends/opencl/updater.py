"""The optimisers' update, on the device."""

from collections.abc import Sequence

from tnn._backends.interface import Buffer, Segment, Update, Updater
from tnn._backends.opencl.calls import Call, parameter_jobs
from tnn._backends.opencl.executable import Device
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.launches import Launch, bind

_MOST_TEAMS = 512  # Each team adds up every team's part of the norm.


class OpenCLUpdater(Updater):
    def __init__(
        self,
        device: Device,
        family: Family,
        segments: Sequence[Segment],
        parameters: Buffer,
        gradients: Buffer,
        slots: Sequence[Buffer],
    ) -> None:
        self._device = device
        grid = family.teams(_MOST_TEAMS, sum(segment.store.size for segment in segments))
        self._teams, self._sums = grid.teams, device.allocate(grid.teams + 1)
        shared = parameter_jobs([(segment.store, segment.seen, segment.lr_scale) for segment in segments])
        shared |= {"gradients": gradients, "sums": self._sums}
        first, second, *_ = *slots, self._sums, self._sums  # A slot that is not used still needs some buffer.
        own = {"parameters": parameters, "first": first, "second": second, "slots": len(slots)}
        own |= {"settings": [0] * 8, "shrink": 0.0}
        calls = [Call("sum_squares", shared, lambda *_: grid), Call("update", shared | own, lambda *_: grid)]
        kernels = bind(device.context, family, calls)
        self._update = kernels[calls[1]]
        self._launches = [Launch.of(kernels[call], call, family.tiles, 0, range(0)) for call in calls]

    def step(self, update: Update) -> None:
        settings = [update.lr, update.weight_decay, update.clip_norm or 0, update.decay1]
        self._update.set("settings", [*settings, 1 - update.decay1, 1 - update.decay2, update.correction, update.eps])
        self._update.set("shrink", update.shrink)
        self._device.launch(self._launches)

    def gradient_norm(self) -> float:
        return float(self._device.read([(self._sums, self._teams, 1)])[0][0])

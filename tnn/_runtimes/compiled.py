"""What the runtimes that compile kernels share. Such a runtime adds memory and a `Linker`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from tnn._codegen import updates
from tnn._codegen.calls import PACKED, TEMPORARY, Call
from tnn._codegen.families import Family
from tnn._codegen.tiles import Tiles, with_each_step_tile
from tnn._codegen.translation import Schedule, Translation
from tnn._errors import DeviceError, printable
from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Extent
from tnn._plan.stores import GRADIENTS, PARAMETERS, Learned, Place
from tnn._runtimes.cache import read_entry, write_entry
from tnn._runtimes.interface import Buffer, Buffers, Executable, Replay, Runtime, Update, Updater

Built = TypeVar("Built")
Recording = Callable[[Buffers, list[np.ndarray]], None]


class DoesNotFit(Exception):
    """A kernel needs more work-items or local memory than the device has for it."""


class Linker(ABC):
    """Calls, with their kernels built."""

    @abstractmethod
    def add(self, calls: Sequence[Call]) -> None:
        """Build those that are new. Their generated kernels are compiled together."""

    @abstractmethod
    def record(self, schedule: Schedule, packs: bool, reads: Sequence[Place], writes: Sequence[Place]) -> Recording:
        """What reads the caller's arrays, packs if it is to, launches, and writes the other arrays."""


class CompiledRuntime(Runtime):
    dtype = np.dtype(np.float32)
    cores: int
    candidates: list[Tiles]  # Those that fit the device, the best guess first.

    @abstractmethod
    def family(self, tiles: Tiles) -> Family: ...

    @abstractmethod
    def linker(self, tiles: Tiles, own: Buffers) -> Linker:
        """`own` has the spaces that no call brings."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """Equal for the devices that one tuning holds for."""

    @cached_property
    def tiles(self) -> list[Tiles]:
        """The candidates, with the winner of `tnn devices --tune` first."""
        winner = read_entry("tiles", self.identity).get("winner")
        known = (own for tiles in self.candidates for own in (tiles, *with_each_step_tile(tiles)))
        return list(dict.fromkeys([*(tiles for tiles in known if _spelled(tiles) == winner), *self.candidates]))

    def remember(self, tiles: Tiles) -> bool:
        """As the winner. False if the cache cannot be written."""
        return write_entry("tiles", self.identity, {"winner": _spelled(tiles)})

    def has_idle_cores(self, rows: int) -> bool:
        return self.family(self.tiles[0]).has_idle_cores(rows)

    def load(self, plan: Plan, phases: Sequence[str], disabled: Collection[str] = ()) -> Executable:
        return _Executable(self, plan, phases, disabled)

    def updater(
        self, learned: Sequence[Learned], parameters: Buffer, gradients: Buffer, slots: Sequence[Buffer]
    ) -> Updater:
        buffers = {PARAMETERS: parameters, GRADIENTS: gradients, **dict(zip(updates.MOMENTS, slots, strict=False))}
        return _Updater(self, learned, buffers, len(slots))

    def with_first_that_fits(self, tiles: list[Tiles], build: Callable[[Family], Built]) -> Built:
        """A kernel's own limits are known only once it is built. Tiles that do not fit are taken off the list."""
        while tiles:
            with suppress(DoesNotFit):
                return build(self.family(tiles[0]))
            del tiles[0]
        raise DeviceError(f"No tile size fits {printable(self.description)}. Choose another device from `tnn devices`.")


def _spelled(tiles: Tiles) -> bytes:
    return repr(tiles.defines).encode()


@dataclass
class _Kernels:
    translation: Translation
    linker: Linker
    packed_version: int | None = None


class _Executable(Executable):
    compiles = True

    def __init__(self, runtime: CompiledRuntime, plan: Plan, phases: Sequence[str], disabled: Collection[str]) -> None:
        self._runtime, self._plan, self._phases, self._disabled = runtime, plan, phases, disabled
        self._tiles = list(runtime.tiles)
        self._kernels: Mapping[Family, _Kernels] = {}

    def prepare(
        self, commands: Sequence[Command], rows: int, extent: Extent, reads: Sequence[Place], writes: Sequence[Place]
    ) -> Replay:
        kernels = self._runtime.with_first_that_fits(self._tiles, lambda family: self._built(family, rows, extent))
        schedule = kernels.translation.schedule(commands, rows, extent)
        recordings: dict[bool, Recording] = {}

        def replay(buffers: Buffers, arrays: list[np.ndarray], version: int) -> None:
            if packs := kernels.packed_version != version:
                kernels.packed_version = None  # An interrupt must not leave any weights looking packed that are not.
            if packs not in recordings:
                recordings[packs] = kernels.linker.record(schedule, packs, reads, writes)
            recordings[packs](buffers, arrays)
            kernels.packed_version = version

        return replay

    def _built(self, family: Family, rows: int, extent: Extent) -> _Kernels:
        """A loop's other form is compiled only if some feed asks for it."""
        if family not in self._kernels:
            runtime, translation = self._runtime, Translation(self._plan, self._phases, family, self._disabled)
            sizes = {PACKED: translation.products.packed_size, TEMPORARY: translation.temporaries}
            own = {space: runtime.allocate(size) for space, size in sizes.items()}
            self._kernels = {family: _Kernels(translation, runtime.linker(family.tiles, own))}
        kernels = self._kernels[family]
        kernels.linker.add(kernels.translation.calls(rows, extent))
        return kernels


class _Updater(Updater):
    """It is built at its first step, by when the network's first pass has compiled its kernels along with others."""

    def __init__(self, runtime: CompiledRuntime, learned: Sequence[Learned], buffers: Buffers, slots: int) -> None:
        self._runtime, self._slots = runtime, slots
        self._learned = learned
        own = {updates.SUMS: runtime.allocate(updates.MOST_WORK_GROUPS + 1), updates.SETTINGS: runtime.allocate(9)}
        self._buffers = {**buffers, **own}
        self._recording: Recording | None = None
        self._work_groups = 0

    def step(self, update: Update) -> None:
        self._recording = self._recording or self._runtime.with_first_that_fits(list(self._runtime.tiles), self._record)
        settings = [update.lr, update.weight_decay, update.clip_norm or 0, update.decay1, 1 - update.decay1]
        settings += [1 - update.decay2, update.correction, update.eps, update.shrink]
        self._recording(self._buffers, [np.array(settings, np.float64)])

    def gradient_norm(self) -> float:
        return float(self._runtime.read([(self._buffers[updates.SUMS], self._work_groups, 1)])[0][0])

    def _record(self, family: Family) -> Recording:
        launches = updates.update_launches(family, self._learned, self._slots)
        linker = self._runtime.linker(family.tiles, {})
        linker.add([launch.call for launch in launches])
        self._work_groups = launches[0].grid.work_groups
        # It counts as taking no time, so that Ctrl-C never leaves half the parameters updated.
        return linker.record(Schedule([], launches, 0.0), False, [Place.dense(updates.SETTINGS, 0, 9)], [])

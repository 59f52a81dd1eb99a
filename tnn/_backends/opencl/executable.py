"""Runs a plan's commands as kernel launches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
import pyopencl as cl

from tnn._backends.interface import Buffer, Executable
from tnn._backends.opencl.calls import PACKED, TEMPORARY, Call
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.launches import BoundKernel, Launch, bind
from tnn._backends.opencl.translation import Translation
from tnn._plan.commands import Command, Plan
from tnn._plan.layout import Extent

Built = TypeVar("Built")

_SIZES_REMEMBERED = 64


class Device(Protocol):
    """What the executable and the updater use of the backend."""

    context: cl.Context

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer: ...

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]: ...

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def families(self) -> list[Family]: ...

    def with_first_that_fits(self, families: list[Family], build: Callable[[Family], Built]) -> Built: ...


class _Kernels:
    """A translation on the device. A loop's other form is compiled only if some number of rows asks for it."""

    def __init__(self, device: Device, translation: Translation) -> None:
        self.translation = translation
        self.packed_version: int | None = None
        self._context = device.context
        self._own = {
            PACKED: device.allocate(translation.products.packed_size),
            TEMPORARY: device.allocate(translation.temporaries),
        }
        self._bound: dict[Call, BoundKernel] = {}
        self._buffers: dict[str, Buffer] = {}  # What the kernels' arguments point to now.

    def launches(self, commands: Sequence[Command], rows: int, extent: Extent) -> tuple[list[Launch], list[Launch]]:
        """Those that pack the parameters, and those of the commands."""
        translation = self.translation
        if lacking := [call for call in translation.calls(rows) if call not in self._bound]:
            self._buffers = {}
            self._bound |= bind(self._context, translation.family, lacking)
        packing = [(call, range(extent.steps)) for call in translation.packing]
        own = [pair for command in commands for pair in translation.launches(command, rows, extent)]
        first, second = (
            [Launch.of(self._bound[call], call, translation.family.tiles, rows, span) for call, span in pairs]
            for pairs in (packing, own)
        )
        return first, second

    def point_to(self, buffers: Mapping[str, Buffer]) -> None:
        known = self._buffers
        if known and all(known.get(space) is buffer for space, buffer in buffers.items()):
            return
        self._buffers, wanted = {}, {**buffers, **self._own}  # Empty meanwhile, in case of an interrupt.
        for bound in self._bound.values():
            for name, space in bound.spaces.items():
                if space in wanted and known.get(space) is not wanted[space]:
                    bound.set(name, wanted[space])
        self._buffers = wanted


class OpenCLExecutable(Executable):
    def __init__(self, device: Device, plan: Plan, phases: Sequence[str], loop_kernels: bool) -> None:
        self._device, self._plan, self._phases, self._loop_kernels = device, plan, phases, loop_kernels
        self._families = device.families()
        self._kernels: dict[Family, _Kernels] = {}
        self._ready: dict[object, tuple[_Kernels, list[Launch], list[Launch]]] = {}

    def run(
        self, commands: tuple[Command, ...], buffers: Mapping[str, Buffer], rows: int, extent: Extent, version: int
    ) -> None:
        key = commands, rows, extent
        if (ready := self._ready.get(key)) is None:
            if len(self._ready) >= _SIZES_REMEMBERED:
                self._ready.clear()
            ready = self._device.with_first_that_fits(self._families, lambda family: self._prepare(family, *key))
            self._ready[key] = ready
        kernels, packing, launches = ready
        kernels.point_to(buffers)
        self._device.launch(launches if kernels.packed_version == version else packing + launches)
        kernels.packed_version = version  # Only now: an interrupt must not leave old weights looking new.

    def _prepare(
        self, family: Family, commands: Sequence[Command], rows: int, extent: Extent
    ) -> tuple[_Kernels, list[Launch], list[Launch]]:
        if family not in self._kernels:
            translation = Translation(self._plan, self._phases, family, self._loop_kernels)
            self._kernels = {family: _Kernels(self._device, translation)}
        return self._kernels[family], *self._kernels[family].launches(commands, rows, extent)

"""Runs a plan's commands as kernel launches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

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
    chain_context: cl.Context

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer: ...

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]: ...

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def launch_side_by_side(self, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> None: ...

    def for_chain(self, buffer: Buffer) -> cl.Buffer: ...

    def launch_chain(self, launch: Launch) -> None: ...

    def families(self) -> list[Family]: ...

    def with_first_that_fits(self, families: list[Family], build: Callable[[Family], Built]) -> Built: ...


class _Bound:
    """Calls bound to kernels in one context, whose arguments follow a frame's buffers."""

    def __init__(
        self, context: cl.Context, family: Family, own: dict[str, Buffer], adapt: Callable[[Buffer], Buffer]
    ) -> None:
        self.kernels: dict[Call, BoundKernel] = {}
        self._context, self._family, self._own, self._adapt = context, family, own, adapt
        self._buffers: Mapping[str, Buffer] = {}  # What the arguments point to now.

    def add(self, calls: Sequence[Call]) -> None:
        if lacking := [call for call in calls if call not in self.kernels]:
            self._buffers = {}
            self.kernels |= bind(self._context, self._family, lacking)

    def launch(self, call: Call, rows: int, steps: range) -> Launch:
        return Launch.of(self.kernels[call], call, self._family.tiles, rows, steps)

    def point_to(self, buffers: Mapping[str, Buffer]) -> None:
        if buffers is (known := self._buffers):
            return
        self._buffers = {}  # Meanwhile, in case of an interrupt.
        changed = {space: buffer for space, buffer in buffers.items() if known.get(space) is not buffer}
        if changed := changed if known else changed | self._own:
            for bound in self.kernels.values():
                for name, space in bound.spaces.items():
                    if space in changed:
                        bound.set(name, self._adapt(changed[space]))
        self._buffers = buffers


class _Ready(NamedTuple):
    kernels: "_Kernels"
    packing: list[Launch]  # Of the parameters.
    launches: list[Launch]
    chain: Launch | None = None  # In place of the launches.
    waits: list[tuple[int, ...]] | None = None  # For each launch, if they need not run in order.


class _Kernels:
    """A translation on the device. A chain, or a loop's other form, is compiled only if some feed asks for it."""

    def __init__(self, device: Device, translation: Translation) -> None:
        self.translation = translation
        self.packed_version: int | None = None
        own = {
            PACKED: device.allocate(translation.products.packed_size),
            TEMPORARY: device.allocate(translation.temporaries),
        }
        self.separate = _Bound(device.context, translation.family, own, lambda buffer: buffer)
        self.chained = _Bound(device.chain_context, translation.family, own, device.for_chain)

    def ready(self, commands: Sequence[Command], rows: int, extent: Extent) -> _Ready:
        translation, separate = self.translation, self.separate
        chain = translation.as_chain(commands, rows, extent)
        separate.add(translation.packing if chain else translation.calls(rows, extent))
        packing = [separate.launch(call, rows, range(0)) for call in translation.packing]
        if chain:
            self.chained.add([chain])
            return _Ready(self, packing, [], self.chained.launch(chain, rows, range(0)))
        if ordered := translation.as_wavefront(commands, rows, extent):
            launches = [separate.launch(call, rows, span) for call, span, _ in ordered]
            return _Ready(self, packing, launches, waits=[each.after for each in ordered])
        own = (pair for command in commands for pair in translation.launches(command, rows, extent))
        return _Ready(self, packing, [separate.launch(call, rows, span) for call, span in own])


class OpenCLExecutable(Executable):
    def __init__(self, device: Device, plan: Plan, phases: Sequence[str], disabled: Collection[str]) -> None:
        self._device, self._plan, self._phases, self._disabled = device, plan, phases, disabled
        self._families = device.families()
        self._kernels: dict[Family, _Kernels] = {}
        self._ready: dict[object, _Ready] = {}

    def run(
        self, commands: tuple[Command, ...], buffers: Mapping[str, Buffer], rows: int, extent: Extent, version: int
    ) -> None:
        key = commands, rows, extent
        if (ready := self._ready.get(key)) is None:
            if len(self._ready) >= _SIZES_REMEMBERED:
                self._ready.clear()
            ready = self._device.with_first_that_fits(self._families, lambda family: self._prepare(family, *key))
            self._ready[key] = ready
        kernels, packing, launches, chain, waits = ready
        if packing and kernels.packed_version != version:
            kernels.separate.point_to(buffers)
            kernels.packed_version = None  # An interrupt must not leave any weights looking packed that are not.
            self._device.launch(packing)
            kernels.packed_version = version
        if chain:
            kernels.chained.point_to(buffers)
            self._device.launch_chain(chain)
            return
        kernels.separate.point_to(buffers)
        if waits:
            self._device.launch_side_by_side(launches, waits)
        else:
            self._device.launch(launches)

    def _prepare(self, family: Family, commands: Sequence[Command], rows: int, extent: Extent) -> _Ready:
        if family not in self._kernels:
            translation = Translation(self._plan, self._phases, family, self._disabled)
            self._kernels = {family: _Kernels(self._device, translation)}
        return self._kernels[family].ready(commands, rows, extent)

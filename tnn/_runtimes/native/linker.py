"""Calls as entries of loaded libraries, and lists of them as jobs for the pool."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tnn._codegen.calls import Call
from tnn._codegen.kernels import FLOAT, Kernel, Type
from tnn._codegen.sources import Module, modules_for, read_source
from tnn._codegen.tiles import Tiles
from tnn._codegen.translation import Schedule
from tnn._plan.stores import Place
from tnn._runtimes.compiled import Linker, Recording
from tnn._runtimes.interface import Buffers
from tnn._runtimes.native import building, pool
from tnn._runtimes.native.interrupts import Interruptible
from tnn._runtimes.native.targets import Target

_BRIEF, _LONG = 1e5, 5e7  # nanoseconds on one core, by the estimate

_entries: dict[tuple[Target, Tiles, Module], dict[Kernel, int]] = {}  # Libraries stay loaded.
_pools: list[pool.Pool] = []  # The first is used. Threads that start at once may each make one.


class Host(Protocol):
    """What the linker uses of the runtime."""

    target: Target
    cores: int
    lender: str | None
    launches: int
    busy: threading.RLock


def unit_of(module: Module, tiles: Tiles) -> building.Unit:
    source = module.source(tiles, read_source("preludes/native.cl"))
    for kernel, name in module.names.items():
        arguments = (_from_slot(kind, f"slots[{number}]") for number, (_, kind) in enumerate(kernel.signature))
        switch = "switch_subnormals(); " * kernel.keeps_subnormals
        source += f"ENTRY({name}) {{ {switch}{name}(OWN_SHARE, {', '.join(arguments)}); {switch}}}\n"
    exports = tuple(f"enter_{name}" for name in module.names.values())
    return building.Unit(source, "cl", exports, is_shared=bool(module.kernels[0].files))


def _from_slot(kind: Type, slot: str) -> str:
    return f"POINTER_IN({slot})" if kind.is_pointer else f"as_float((int){slot})" if kind is FLOAT else slot


def entries_of(target: Target, tiles: Tiles, kernels: Sequence[Kernel]) -> dict[Kernel, int]:
    """Their addresses. The pool is built beside the first."""
    modules = modules_for(kernels)
    new = [module for module in modules if (target, tiles, module) not in _entries]
    units = [unit_of(module, tiles) for module in new] + ([] if _pools else [pool.unit()])
    loaded = list(map(building.load, building.libraries(target, units)))
    if len(loaded) > len(new):
        _pools.append(pool.Pool(loaded.pop()))
    for module, library in zip(new, loaded, strict=True):
        names = module.names.items()
        _entries[target, tiles, module] = {kernel: pool.address_of(library[f"enter_{name}"]) for kernel, name in names}
    return {kernel: entry for module in modules for kernel, entry in _entries[target, tiles, module].items()}


class NativeLinker(Linker):
    """A pointer's slot holds the address of a *cell*, and that the pointer. So a new buffer changes one number."""

    def __init__(self, host: Host, tiles: Tiles, own: Buffers) -> None:
        self._host, self._tiles, self._own = host, tiles, own
        self._linked: dict[Call, pool.Linked] = {}
        self._slots: list[object] = []  # What those point to.
        self._cells: dict[str, ctypes.c_void_p] = {}
        self._buffers: Buffers | None = None  # What the cells point to now.

    def add(self, calls: Sequence[Call]) -> None:
        if (lacking := [call for call in calls if call not in self._linked]) or not _pools:
            entries = entries_of(self._host.target, self._tiles, [call.kernel for call in lacking])
            for call in lacking:
                slots = np.array([self._slot(kind, call.args[name]) for name, kind in call.kernel.signature], np.int64)
                self._slots.append(slots)
                self._linked[call] = pool.Linked(entries[call.kernel], slots.ctypes.data)

    def record(self, schedule: Schedule, packs: bool, reads: Sequence[Place], writes: Sequence[Place]) -> Recording:
        host, replay, count = self._host, _pools[0].replay, len(reads) + len(writes)
        launches = [(launch, self._linked[launch.call]) for launch in schedule.packing * packs + schedule.launches]
        is_brief = 0 < schedule.nanoseconds < _BRIEF
        settings = pool.Threading(1 if schedule.is_serial else host.cores, is_brief, pool.openmp_in(host.lender))
        job = pool.Job(_pools[0], launches, reads, writes, self._cell_of, settings)
        launched = len(launches)

        def run(buffers: Buffers, arrays: list[np.ndarray]) -> None:
            with host.busy:
                if buffers is not self._buffers:
                    self._point_to(buffers)
                if (fit := replay(job.address, arrays)) < count:
                    raise TypeError(f"{arrays[fit].dtype} {arrays[fit].shape} does not fit {[*reads, *writes][fit]}.")
                host.launches += launched

        return run if schedule.nanoseconds < _LONG else Interruptible(run, job, lambda: host.busy)

    def _slot(self, kind: Type, value: object) -> object:
        if isinstance(value, str):
            return self._cell_of(value)
        if isinstance(value, np.ndarray):
            self._slots.append(cell := ctypes.c_void_p(value.ctypes.data))  # The call keeps the table.
            return ctypes.addressof(cell)
        return np.array(value, np.float32).view(np.int32) if kind is FLOAT else value

    def _cell_of(self, space: str) -> int:
        if space not in self._cells:
            self._cells[space], self._buffers = ctypes.c_void_p(), None
        return ctypes.addressof(self._cells[space])

    def _point_to(self, buffers: Buffers) -> None:
        known, self._buffers = self._buffers or {}, None  # Meanwhile, in case of an interrupt.
        for space, buffer in (*buffers.items(), *(() if known else self._own.items())):
            if space in self._cells and known.get(space) is not buffer:
                self._cells[space].value = buffer.ctypes.data
        self._buffers = buffers

"""Calls as OpenCL kernels with their arguments, and lists of them on a queue."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import pyopencl as cl

from tnn._codegen.calls import Call
from tnn._codegen.kernels import FLOAT, Kernel
from tnn._codegen.sources import Module, modules_for, read_source
from tnn._codegen.tiles import Tiles
from tnn._codegen.translation import Schedule
from tnn._plan.stores import Place
from tnn._runtimes.compiled import DoesNotFit, Linker, Recording
from tnn._runtimes.host import view_of
from tnn._runtimes.interface import Buffer, Buffers
from tnn._runtimes.opencl.compiler import compile_source, is_pocl
from tnn._runtimes.opencl.probe_worker import kind_of

# Networks share kernel objects, whose arguments are not safe across threads. Nor is making one.
_using_kernels = threading.Lock()


class Host(Protocol):
    """What the linker uses of the runtime."""

    queue: cl.CommandQueue
    launches: int

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None: ...

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]: ...

    def reporting(self) -> AbstractContextManager[None]: ...


class OpenCLLinker(Linker):
    def __init__(self, host: Host, tiles: Tiles, own: Buffers) -> None:
        self._host, self._tiles, self._own = host, tiles, own
        self._linked: dict[Call, tuple[cl.Kernel, list[Any]]] = {}  # With a space's name in place of its buffer.

    def add(self, calls: Sequence[Call]) -> None:
        context, lacking = self._host.queue.context, [call for call in calls if call not in self._linked]
        kernels: dict[Kernel, cl.Kernel] = {}
        with self._host.reporting():
            for module in modules_for(call.kernel for call in lacking):
                kernels |= kernels_of(context, self._tiles, module)
            for call in lacking:
                _check_fit(context.devices[0], self._tiles, kernels[call.kernel])
                values = (call.args[name] for name, _ in call.kernel.signature)
                arguments = [_table(context, value) if isinstance(value, np.ndarray) else value for value in values]
                self._linked[call] = kernels[call.kernel], arguments

    def record(self, schedule: Schedule, packs: bool, reads: Sequence[Place], writes: Sequence[Place]) -> Recording:
        host, threads, launches = self._host, self._tiles.threads, schedule.packing * packs + schedule.launches
        linked = {launch.call: self._linked[launch.call] for launch in launches}

        def run(buffers: Buffers, arrays: list[np.ndarray]) -> None:
            _upload(host, buffers, reads, arrays)
            spaces = {**buffers, **self._own}
            given = {
                call: (kernel, [spaces[value] if isinstance(value, str) else value for value in arguments])
                for call, (kernel, arguments) in linked.items()
            }
            with host.reporting(), _using_kernels:
                for call, span, (work_groups, across), *_ in launches:
                    kernel, arguments = given[call]
                    kernel(host.queue, (work_groups * threads,), (threads,), span.start, len(span), across, *arguments)
                host.queue.flush()
            host.launches += len(launches)
            found = host.read([(buffers[place.space], place.origin, place.end - place.origin) for place in writes])
            with np.errstate(all="ignore"):
                for place, flat, array in zip(writes, found, arrays[len(reads) :], strict=True):
                    array[...] = view_of(flat, place, array)

        return run


@np.errstate(all="ignore")
def _upload(host: Host, buffers: Buffers, places: Sequence[Place], arrays: list[np.ndarray]) -> None:
    """One transfer for each space."""
    by_space = defaultdict(list)
    for place, array in zip(places, arrays, strict=False):
        by_space[place.space].append((place, array))
    for space, own in by_space.items():
        first = min(place.origin for place, _ in own)
        block = np.zeros(max(place.end for place, _ in own) - first, np.float32)
        for place, array in own:
            view_of(block[place.origin - first :], place, array)[...] = array
        host.write(buffers[space], first, block)


@lru_cache(maxsize=64)
def kernels_of(context: cl.Context, tiles: Tiles, module: Module) -> dict[Kernel, cl.Kernel]:
    device, made = context.devices[0], {}
    if tiles.local_bytes > device.local_mem_size:  # Some compilers crash on it.
        raise DoesNotFit(str(tiles))
    prelude = "#define CAN_PREFETCH\n" * (is_pocl(device) and kind_of(device) == "CPU") + read_source(
        "preludes/opencl.cl"
    )
    program = compile_source(context, module.source(tiles, prelude), module.keeps_subnormals)
    with _using_kernels:
        for kernel, name in module.names.items():
            types = (
                None if kind.is_pointer else np.float32 if kind is FLOAT else np.int64 for _, kind in kernel.signature
            )
            made[kernel] = cl.Kernel(program, name)
            made[kernel].set_scalar_arg_dtypes([np.int32, np.int32, np.int32, *types])
    return made


def _check_fit(device: cl.Device, tiles: Tiles, kernel: cl.Kernel) -> None:
    info = cl.kernel_work_group_info
    if (
        kernel.get_work_group_info(info.WORK_GROUP_SIZE, device) < tiles.threads
        or kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device) > device.local_mem_size
    ):
        raise DoesNotFit(kernel.function_name)


def _table(context: cl.Context, table: np.ndarray) -> cl.Buffer:
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=table if table.size else np.zeros(1, np.int64))

"""The OpenCL runtime's memory. Each network has its own queue."""

import atexit
import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import pyopencl as cl

from tnn._codegen.families import CpuFamily, Family, GpuFamily
from tnn._codegen.tiles import CpuTiles, Tiles
from tnn._errors import DeviceError, printable
from tnn._runtimes.compiled import CompiledRuntime, Linker
from tnn._runtimes.interface import Buffer, Buffers
from tnn._runtimes.opencl.devices import guard_fork
from tnn._runtimes.opencl.drivers import host_settings_kept
from tnn._runtimes.opencl.linker import OpenCLLinker
from tnn._runtimes.opencl.probe_worker import describe
from tnn._runtimes.opencl.tiles import candidates, family_of

_LARGE_UPLOAD = 8 << 20  # bytes
_runtimes: "weakref.WeakSet[OpenCLRuntime]" = weakref.WeakSet()


@cache
def context_of(device: cl.Device) -> cl.Context:
    with host_settings_kept():
        return cl.Context([device])


class OpenCLRuntime(CompiledRuntime):
    name = "opencl"

    def __init__(self, device: cl.Device) -> None:
        self._description, self._family = describe(device), family_of(device)
        self.candidates = candidates(device)
        self.largest_buffer = device.max_mem_alloc_size
        self.memory = device.global_mem_size
        self.cores = device.max_compute_units
        self.local_bytes = device.local_mem_size
        with self.reporting():
            self.queue = cl.CommandQueue(context_of(device))
        self._uploads: deque[cl.Event] = deque(maxlen=16)  # Dropping one waits for it.
        _runtimes.add(self)
        weakref.finalize(self, _finish, self.queue).atexit = False

    @property
    def description(self) -> str:
        return self._description

    @property
    def identity(self) -> str:
        return f"{self._description} {self._family}"

    def family(self, tiles: Tiles) -> Family:
        return (
            CpuFamily(tiles, self.cores)
            if isinstance(tiles, CpuTiles)
            else GpuFamily(tiles, self.cores, self.local_bytes)
        )

    def linker(self, tiles: Tiles, own: Buffers) -> Linker:
        return OpenCLLinker(self, tiles, own)

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        size = 4 * max(size, 16)
        if size > self.largest_buffer:
            raise DeviceError(
                f"The network needs a buffer of {size:,} bytes, but {printable(self.description)} allows "
                f"{self.largest_buffer:,}. Reduce the widths or the vocabulary."
            )
        with self.reporting():
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
            if zeroed:
                cl.enqueue_fill_buffer(self.queue, buffer, np.zeros(1, np.float32), 0, size)
        return buffer

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        with self.reporting():
            if values.size:
                waits = values.nbytes > _LARGE_UPLOAD  # Rather than hold so much on the host.
                upload = cl.enqueue_copy(self.queue, buffer, values, dst_offset=4 * offset, is_blocking=waits)
                self._uploads.extend([] if waits else [upload])

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        arrays = [np.empty(size, np.float32) for _, _, size in parts]
        with self.reporting():
            downloads = [
                cl.enqueue_copy(self.queue, array, buffer, src_offset=4 * offset, is_blocking=False)
                for array, (buffer, offset, size) in zip(arrays, parts, strict=True)
                if size
            ]
            if downloads:
                downloads[-1].wait()
                self._uploads.clear()
        return arrays

    def wait(self) -> None:
        with self.reporting():
            self.queue.finish()
        self._uploads.clear()

    def mapped(self, buffer: Buffer, size: int) -> contextlib.AbstractContextManager[np.ndarray]:
        return self._mapping(buffer, size)

    @contextlib.contextmanager
    def _mapping(self, buffer: Buffer, size: int) -> Iterator[np.ndarray]:
        with self.reporting():
            flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
            array = cl.enqueue_map_buffer(self.queue, buffer, flags, 0, (max(size, 1),), self.dtype)[0]
        with cast(cl.MemoryMap, array.base):
            yield array[:size]

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        return _reporting(self._description)


@contextlib.contextmanager
def _reporting(description: str) -> Iterator[None]:
    guard_fork()
    try:
        yield
    except (cl.Error, OSError) as error:
        raise DeviceError(
            f"{printable(description)} failed: {printable(error)}. If it is out of memory, reduce "
            "batch_size or chunk_size, or drop other networks. Otherwise run `tnn devices`."
        ) from error


def _finish(queue: cl.CommandQueue) -> None:
    with contextlib.suppress(DeviceError, cl.Error):
        guard_fork()
        queue.finish()


@atexit.register
def _finish_all() -> None:
    """A driver that is still compiling or running a kernel can crash the exiting process."""
    for runtime in list(_runtimes):
        _finish(runtime.queue)

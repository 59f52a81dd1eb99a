"""The OpenCL backend: each network has its own queue."""

import atexit
import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import pyopencl as cl

from tnn._backends.interface import Backend, Buffer, Executable, Segment, Updater
from tnn._backends.opencl.devices import describe, guard_fork
from tnn._backends.opencl.executable import Built, OpenCLExecutable
from tnn._backends.opencl.families import Family, family_for
from tnn._backends.opencl.launches import DoesNotFit, Launch
from tnn._backends.opencl.probe_worker import kind_of
from tnn._backends.opencl.queues import Queues
from tnn._backends.opencl.tiles import Tiles, preferred
from tnn._backends.opencl.updater import OpenCLUpdater
from tnn._errors import DeviceError, printable
from tnn._plan.commands import Plan

HUGE_PAGE = 2 << 20
WORTH_A_WAIT = 1 << 16  # floats that are then not copied
_backends: "weakref.WeakSet[OpenCLBackend]" = weakref.WeakSet()


class HostBuffer(cl.Buffer):
    """A CPU's buffer in memory of our own. Unlike its base, it can have a finalizer."""

    array: np.ndarray
    twin: "HostBuffer | None" = None  # The same memory in another context.

    @staticmethod
    def over(context: cl.Context, array: np.ndarray) -> "HostBuffer":
        buffer = HostBuffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        buffer.array = array
        return buffer


@cache
def context_of(device: cl.Device) -> cl.Context:
    return cl.Context([device])


class OpenCLBackend(Backend):
    name = "opencl"
    dtype = np.dtype(np.float32)

    def __init__(self, device: cl.Device, tiles: Sequence[Tiles] | None = None) -> None:
        self.tiles = list(tiles or preferred(device))
        self.description = describe(device)
        self.largest_buffer = device.max_mem_alloc_size
        self.memory = device.global_mem_size
        self.cores = device.max_compute_units
        self.local_bytes = device.local_mem_size
        self._is_cpu = kind_of(device) == "CPU"
        with self._reporting():
            self.context = self.chain_context = context_of(device)
            self._queues = Queues(self.context)
        self._uploads: deque[cl.Event] = deque(maxlen=16)  # Dropping one waits for it.
        _backends.add(self)
        weakref.finalize(self, _finish, self._queues).atexit = False

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        size = 4 * max(size, 16)
        if size > self.largest_buffer:
            raise DeviceError(
                f"The network needs a buffer of {size:,} bytes, but {printable(self.description)} allows "
                f"{self.largest_buffer:,}. Reduce the widths or the vocabulary."
            )
        with self._reporting():
            return self._allocate(size, zeroed)

    def _allocate(self, size: int, zeroed: bool) -> Buffer:
        if self._is_cpu and size >= HUGE_PAGE:
            return self._on_host(self._huge_pages(size))
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        if zeroed:
            cl.enqueue_fill_buffer(self._queues.in_order(), buffer, np.zeros(1, np.float32), 0, size)
        return buffer

    @staticmethod
    def _huge_pages(size: int) -> np.ndarray:
        """Zeros. Huge pages spare products that stride through memory their TLB misses."""
        private = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
        memory = mmap.mmap(-1, size, **private)
        with contextlib.suppress(OSError, AttributeError):  # The system may have none.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.float32)

    def _on_host(self, array: np.ndarray) -> Buffer:
        buffer = HostBuffer.over(self.context, array)
        weakref.finalize(buffer, _finish, self._queues, array).atexit = False
        return buffer

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        with self._reporting():
            if values.size:
                waits = values.nbytes > 4 * HUGE_PAGE  # Rather than hold so much on the host.
                upload = cl.enqueue_copy(
                    self._queues.in_order(), buffer, values, dst_offset=4 * offset, is_blocking=waits
                )
                self._uploads.extend([] if waits else [upload])

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        arrays = [np.empty(size, np.float32) for _, _, size in parts]
        with self._reporting():
            downloads = [
                cl.enqueue_copy(self._queues.in_order(), array, buffer, src_offset=4 * offset, is_blocking=False)
                for array, (buffer, offset, size) in zip(arrays, parts, strict=True)
                if size
            ]
            if downloads:
                downloads[-1].wait()
        self._uploads.clear()
        return arrays

    def wait(self) -> None:
        with self._reporting():
            self._queues.finish()
        self._uploads.clear()

    def filling(self, buffer: Buffer, size: int) -> contextlib.AbstractContextManager[np.ndarray]:
        return self.mapped(buffer, size) if self._is_cpu and size >= WORTH_A_WAIT else self._uploading(buffer, size)

    @contextlib.contextmanager
    def _uploading(self, buffer: Buffer, size: int) -> Iterator[np.ndarray]:
        yield (array := np.empty(size, self.dtype))
        self.write(buffer, 0, array)

    def mapped(self, buffer: Buffer, size: int) -> contextlib.AbstractContextManager[np.ndarray]:
        return self._mapping(buffer, size)

    @contextlib.contextmanager
    def _mapping(self, buffer: Buffer, size: int) -> Iterator[np.ndarray]:
        with self._reporting():
            flags = cast(cl.map_flags, cl.map_flags.READ | cl.map_flags.WRITE)
            array = cl.enqueue_map_buffer(self._queues.in_order(), buffer, flags, 0, (max(size, 1),), self.dtype)[0]
        with cast(cl.MemoryMap, array.base):
            yield array[:size]

    def launch(self, launches: Sequence[Launch]) -> None:
        with self._reporting():
            self._queues.launch(launches)
        self.launches += len(launches)

    def launch_side_by_side(self, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> None:
        with self._reporting():
            self._queues.launch_side_by_side(launches, waits)
        self.launches += len(launches)

    def has_idle_cores(self, rows: int) -> bool:
        return family_for(self.tiles[0], self.cores, self.local_bytes).has_idle_cores(rows)

    def for_chain(self, buffer: Buffer) -> cl.Buffer:
        return buffer

    def launch_chain(self, launch: Launch) -> None:
        self.launch([launch])

    def load(self, plan: Plan, phases: Sequence[str], disabled: Collection[str] = ()) -> Executable:
        return OpenCLExecutable(self, plan, phases, disabled)

    def updater(
        self, segments: Sequence[Segment], parameters: Buffer, gradients: Buffer, slots: Sequence[Buffer]
    ) -> Updater:
        return self.with_first_that_fits(
            self.families(), lambda family: OpenCLUpdater(self, family, segments, parameters, gradients, slots)
        )

    def families(self) -> list[Family]:
        """The kernel family with each of its tiles, the best first."""
        return [family_for(tiles, self.cores, self.local_bytes) for tiles in self.tiles]

    def with_first_that_fits(self, families: list[Family], build: Callable[[Family], Built]) -> Built:
        """A kernel's own limits are known only once it is built. Those that do not fit are taken off the list."""
        while families:
            with contextlib.suppress(DoesNotFit), self._reporting():
                return build(families[0])
            del families[0]
        raise DeviceError(f"No tile size fits {printable(self.description)}. Choose another device from `tnn devices`.")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        guard_fork()
        try:
            yield
        except (cl.Error, OSError) as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(
            f"{printable(self.description)} failed: {printable(error)}. If it is out of memory, reduce "
            "batch_size or chunk_size, or drop other networks. Otherwise run `tnn devices`."
        )


def _finish(queues: Queues, *in_use: object) -> None:
    """Wait for the kernels that may still use something that is being dropped."""
    with contextlib.suppress(DeviceError, cl.Error):
        guard_fork()
        queues.drain()


@atexit.register
def _finish_all() -> None:
    """A driver that is still compiling or running a kernel can crash the exiting process."""
    for backend in list(_backends):
        _finish(backend._queues)

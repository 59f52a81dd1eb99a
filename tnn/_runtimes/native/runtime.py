"""The native runtime's memory, which is the host's own."""

import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from tnn._codegen.families import CpuFamily, Family
from tnn._codegen.tiles import CpuTiles, Tiles
from tnn._errors import DeviceError
from tnn._runtimes import host
from tnn._runtimes.compiled import CompiledRuntime, Linker
from tnn._runtimes.interface import Buffer, Buffers
from tnn._runtimes.native import targets
from tnn._runtimes.native.linker import NativeLinker

_HUGE_PAGE, _ALIGNMENT = 2 << 20, 128  # bytes
_runtimes: "weakref.WeakSet[NativeRuntime]" = weakref.WeakSet()


class NativeRuntime(CompiledRuntime):
    name = "native"

    def __init__(self, threads: int | None = None) -> None:
        self.target = targets.this_machine()
        self.cores = threads or host.default_threads()
        self.lender: str | None = None
        self.candidates = list(self.target.tiles)
        self.memory = self.largest_buffer = host.memory_size()
        self.busy = threading.RLock()  # It is held while a job runs.
        _runtimes.add(self)

    @property
    def description(self) -> str:
        return f"{self.target} (CPU, native, {self.cores} thread{'s' * (self.cores > 1)})"

    @property
    def identity(self) -> str:
        return repr(self.target.features)

    def use_threads(self, count: int, lender: str | None) -> bool:
        before, self.cores, self.lender = (self.cores, self.lender), count, lender
        return before != (count, lender)

    def family(self, tiles: Tiles) -> Family:
        assert isinstance(tiles, CpuTiles)
        return CpuFamily(tiles, self.cores, has_pool=True)

    def linker(self, tiles: Tiles, own: Buffers) -> Linker:
        return NativeLinker(self, tiles, own)

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer:
        size = 4 * max(size, 16)
        try:
            if size >= _HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE"):
                return _aligned(_on_huge_pages(size), _HUGE_PAGE, size)
            return _aligned((np.zeros if zeroed else np.empty)(size + _ALIGNMENT, np.uint8), _ALIGNMENT, size)
        except (MemoryError, OSError) as error:
            raise DeviceError(
                f"There is no memory for {size:,} more bytes. Reduce batch_size or chunk_size, or drop other networks."
            ) from error

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        with self.busy:
            buffer[offset : offset + values.size].view(values.dtype)[:] = values.reshape(-1)

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        with self.busy:
            return [buffer[offset : offset + size].copy() for buffer, offset, size in parts]

    def wait(self) -> None:
        with self.busy:
            pass

    def mapped(self, buffer: Buffer, size: int) -> AbstractContextManager[np.ndarray]:
        self.wait()
        return nullcontext(buffer[:size])


def _on_huge_pages(size: int) -> np.ndarray:
    """Zeros. Huge pages spare products their TLB misses, and spread weights evenly over a cache's sets."""
    memory = mmap.mmap(-1, (-(-size // _HUGE_PAGE) + 1) * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # The system may have none.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _aligned(memory: np.ndarray, alignment: int, size: int) -> np.ndarray:
    start = -memory.__array_interface__["data"][0] % alignment
    return memory[start : start + size].view(np.float32)


def _free_locks() -> None:
    """The threads that held any did not come along."""
    for runtime in _runtimes:
        runtime.busy = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)

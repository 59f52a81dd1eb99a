"""The backend for PoCL on a CPU, whose kernels work on the host's own memory. So nothing is transferred.

PoCL's usual device runs kernels on its own threads, and waking those takes longer than a small call does. Such a call
goes to its `basic` device instead, which runs in the caller's thread on the same memory.
"""

import contextlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import pyopencl as cl

from tnn._backends.interface import Buffer
from tnn._backends.opencl.backend import HUGE_PAGE, WORTH_A_WAIT, HostBuffer, OpenCLBackend, context_of
from tnn._backends.opencl.devices import guard_fork, in_callers_thread, is_pocl_cpu
from tnn._backends.opencl.launches import Launch
from tnn._backends.opencl.tiles import family_of

_ALIGNMENT = 128  # bytes


def backend_for(device: cl.Device) -> OpenCLBackend:
    shares = is_pocl_cpu(device) and family_of(device) == "cpu" and _works_in_place(device)
    return SharedMemoryBackend(device) if shares else OpenCLBackend(device)


class SharedMemoryBackend(OpenCLBackend):
    def __init__(self, device: cl.Device) -> None:
        super().__init__(device)
        self._callers_queue: cl.CommandQueue | None = None
        if (twin := in_callers_thread(device)) and _works_in_place(twin):
            self.chain_context = context_of(twin)
            self._callers_queue = cl.CommandQueue(self.chain_context)

    def _allocate(self, size: int, zeroed: bool) -> Buffer:
        if size >= HUGE_PAGE:
            return self._on_host(self._huge_pages(size))
        return self._on_host(_aligned(size, zeroed))

    def write(self, buffer: Buffer, offset: int, values: np.ndarray) -> None:
        if self._queues.is_busy and values.size < WORTH_A_WAIT:
            super().write(buffer, offset, values)
        else:
            self.wait()
            buffer.array[offset : offset + values.size].view(values.dtype)[:] = values.reshape(-1)

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        return [array.copy() for array in self.peek(parts)]

    def peek(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]:
        self.wait()
        return [buffer.array[offset : offset + size] for buffer, offset, size in parts]

    def on_host(self, buffer: Buffer) -> np.ndarray:
        return buffer.array

    def filling(self, buffer: Buffer, size: int) -> contextlib.AbstractContextManager[np.ndarray]:
        return super().filling(buffer, size) if self._queues.is_busy else self.mapped(buffer, size)

    def mapped(self, buffer: Buffer, size: int) -> contextlib.AbstractContextManager[np.ndarray]:
        self.wait()
        return contextlib.nullcontext(buffer.array[:size])

    def wait(self) -> None:
        if self._queues.is_busy:
            super().wait()
        else:
            guard_fork()

    def for_chain(self, buffer: HostBuffer) -> cl.Buffer:
        if not self._callers_queue:
            return buffer
        if buffer.twin is None:
            buffer.twin = HostBuffer.over(self.chain_context, buffer.array)
        return buffer.twin

    def launch_chain(self, launch: Launch) -> None:
        if not (queue := self._callers_queue):
            self.launch([launch])
            return
        self.wait()
        try:
            cl.enqueue_nd_range_kernel(queue, launch.bound.kernel, launch.size, launch.lanes)
            queue.finish()
        except cl.Error as error:
            raise self._failure(error) from error
        self.launches += 1


def _aligned(size: int, zeroed: bool) -> np.ndarray:
    memory = (np.zeros if zeroed else np.empty)(size + _ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % _ALIGNMENT
    return memory[start : start + size].view(np.float32)


@cache
def _works_in_place(device: cl.Device) -> bool:
    """OpenCL would let a driver keep a copy."""
    array, queue = _aligned(64, zeroed=True), cl.CommandQueue(context_of(device))
    buffer = HostBuffer.over(queue.context, array)
    for number in 1, 2:
        array[0] = number
        cl.enqueue_copy(queue, buffer, buffer, byte_count=4, dst_offset=4 * number).wait()
    return array[:3].tolist() == [2, 1, 2]

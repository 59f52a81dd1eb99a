"""Compiles the source that calls need, and binds each call to a kernel, checking its arguments against the source."""

import struct
import threading
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tnn._backends.opencl.calls import Call
from tnn._backends.opencl.compiler import compile_source
from tnn._backends.opencl.devices import is_pocl_cpu
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.sources import names_for, opening, signatures, source_of
from tnn._backends.opencl.tiles import Tiles

_making_kernels = threading.Lock()  # pyopencl generates Python code for each kernel, which is not thread-safe.


class DoesNotFit(Exception):
    """A kernel needs more work-items or local memory than the device has for it."""


class BoundKernel:
    """A call's own kernel object. It sets an argument again only when that changes."""

    def __init__(self, context: cl.Context, kernel: cl.Kernel, signature: dict[str, str], call: Call) -> None:
        if wrong := call.args.keys() ^ (signature.keys() - {"span"}):
            raise TypeError(f"The call of {kernel.function_name} and its source disagree about {sorted(wrong)}.")
        self.kernel = kernel
        self.spaces: dict[str, str] = {}  # The arguments that wait for a space's buffer.
        # pyopencl's `set_arg` tries other types first, and their C++ exceptions take longer than a launch.
        self._set_bytes = getattr(kernel, "_set_arg_buf", kernel.set_arg)
        self._signature = signature
        self._positions = {name: position for position, name in enumerate(signature)}
        self._span_position = self._positions.get("span")
        self._span: bytes | None = None
        self._buffers: dict[str, cl.Buffer] = {}  # A kernel does not keep its arguments alive.
        for name, value in call.args.items():
            if signature[name] == "*" and isinstance(value, str):
                self.spaces[name] = value
            elif signature[name] == "*" and isinstance(value, np.ndarray):
                table = value if value.size else np.zeros(1, np.int64)
                self.set(name, cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=table))
            else:
                self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        kind, position = self._signature[name], self._positions[name]
        if kind == "*" and isinstance(value, cl.Buffer):
            self.kernel.set_arg(position, value)
            self._buffers[name] = value
        elif kind == "long" and isinstance(value, Integral):
            self._set_bytes(position, struct.pack("q", value))
        elif kind in ("float", "float8"):
            self._set_bytes(position, np.array(value, np.float32).tobytes())  # The driver checks the size.
        else:
            raise TypeError(f"{self.kernel.function_name} takes a {kind} for {name}, not {value!r}.")

    def start(
        self, queue: cl.CommandQueue, size: tuple[int], lanes: tuple[int], span: bytes, after: list[cl.Event] | None
    ) -> cl.Event:
        if span != self._span and self._span_position is not None:
            self._span = None  # In case of an interrupt.
            self._set_bytes(self._span_position, span)
            self._span = span
        return cl.enqueue_nd_range_kernel(queue, self.kernel, size, lanes, None, after)


class Launch(NamedTuple):
    bound: BoundKernel
    size: tuple[int]
    lanes: tuple[int]
    span: bytes

    @staticmethod
    def of(bound: BoundKernel, call: Call, tiles: Tiles, rows: int, steps: range) -> "Launch":
        teams, across = call.grid(rows, len(steps))
        return Launch(
            bound, (teams * tiles.lanes,), (tiles.lanes,), struct.pack("4i", steps.start, len(steps), across, 0)
        )


def bind(context: cl.Context, family: Family, calls: Sequence[Call]) -> dict[Call, BoundKernel]:
    """The generated kernels share a program. A chain must come alone."""
    names, bound = names_for(calls), {}
    own = "".join(dict.fromkeys(source_of(family, call, names) for call in calls if call.generated))
    for call in calls:
        source = own if call.generated else source_of(family, call, names)
        name = "chain" if call.parts else names.get(call.kernel, call.kernel)
        kernel = _kernel(context, family.tiles, compiled(context, family.tiles, source), name)
        bound[call] = BoundKernel(context, kernel, signatures(source)[name], call)
    return bound


@lru_cache(maxsize=64)
def compiled(context: cl.Context, tiles: Tiles, source: str) -> cl.Program:
    # OpenCL's own prefetch does nothing on PoCL, and clang's is not portable.
    defines = {"CAN_PREFETCH": 1} if is_pocl_cpu(context.devices[0]) else {}
    return compile_source(context, opening(tiles, defines) + source)


def _kernel(context: cl.Context, tiles: Tiles, built: cl.Program, name: str) -> cl.Kernel:
    with _making_kernels:
        kernel = cl.Kernel(built, name)
    device, info = context.devices[0], cl.kernel_work_group_info
    if (
        kernel.get_work_group_info(info.WORK_GROUP_SIZE, device) < tiles.lanes
        or kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device) > device.local_mem_size
    ):
        raise DoesNotFit(name)
    return kernel

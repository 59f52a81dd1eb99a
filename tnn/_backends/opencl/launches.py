"""Compiles the source that calls need, and binds each call to a kernel, checking its arguments against the source."""

import re
import struct
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tnn._backends.opencl.calls import Call
from tnn._backends.opencl.compiler import compile_source
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.tiles import Tiles
from tnn._plan.layout import INPUTS, Control
from tnn._resources import KERNELS

_SHARED = ["vectors.cl", "{}/team.cl", "chunk.cl", "math.cl", "random.cl", "axes.cl", "{}/tile.cl"]
_LIBRARY = ["jobs.cl", "stores.cl", "optimizer.cl"]
_OPTIONS = "-cl-std=CL1.2 -cl-denorms-are-zero -w"
_MACROS = {"CHUNK": "__global const int *chunk", "SPAN": "int4 span"}  # As in chunk.cl.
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
        kind = self._signature[name]
        if kind == "*" and isinstance(value, cl.Buffer):
            self._buffers[name] = value
        elif kind == "long" and isinstance(value, Integral):
            value = struct.pack("q", value)
        elif kind in ("float", "float8"):
            value = np.array(value, np.float32).tobytes()  # The driver checks the size.
        else:
            raise TypeError(f"{self.kernel.function_name} takes a {kind} for {name}, not {value!r}.")
        self.kernel.set_arg(self._positions[name], value)

    def start(self, queue: cl.CommandQueue, size: tuple[int], lanes: tuple[int], span: bytes) -> None:
        if span != self._span and self._span_position is not None:
            self._span = None  # In case of an interrupt.
            self.kernel.set_arg(self._span_position, span)
            self._span = span
        cl.enqueue_nd_range_kernel(queue, self.kernel, size, lanes)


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
    generated = dict.fromkeys(call.kernel for call in calls if call.generated)
    names = {source: f"generated{number}" for number, source in enumerate(generated)}
    sources = {files: "".join(map(_read, files or [*_LIBRARY, *family.library])) for files in {c.files for c in calls}}
    own = "".join(f"\nKERNEL {name}{source}\n" for source, name in names.items())
    bound = {}
    for call in calls:
        source, name = own if call.generated else sources[call.files], names.get(call.kernel, call.kernel)
        kernel = _kernel(context, family.tiles, compiled(context, family.tiles, source), name)
        bound[call] = BoundKernel(context, kernel, _signatures(source)[name], call)
    return bound


@lru_cache(maxsize=64)
def compiled(context: cl.Context, tiles: Tiles, source: str) -> cl.Program:
    numbers = tiles.defines | {control.name: int(control) for control in Control} | {"INPUTS": INPUTS}
    if "Portable Computing" in context.devices[0].platform.name and context.devices[0].type & cl.device_type.CPU:
        numbers["CAN_PREFETCH"] = 1  # OpenCL's own prefetch does nothing there, and clang's is not portable.
    opening = "".join(f"#define {name} {number}\n" for name, number in numbers.items())
    shared = "".join(_read(name.format(tiles.family)) for name in _SHARED)
    return compile_source(context, opening + shared + source, _OPTIONS)


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


@lru_cache(maxsize=8)
def _signatures(source: str) -> dict[str, dict[str, str]]:
    """For each kernel, its arguments' names and types, in order. Any pointer's type is "*"."""
    signatures = {}
    for kernel, arguments in re.findall(r"^KERNEL (\w+)\((.*?)\)", re.sub("//.*", "", source), re.M | re.S):
        declarations = [_MACROS.get(text.strip(), text) for text in arguments.split(",")]
        signatures[kernel] = {
            re.findall(r"\w+", text)[-1]: "*" if "*" in text else text.split()[0] for text in declarations
        }
    return signatures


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

"""Builds the programs that calls need, and binds each call to a kernel whose arguments are set once."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import pyopencl as cl

from tnn._backends.opencl.calls import STEP, Call
from tnn._backends.opencl.programs import build_program
from tnn._backends.opencl.tiles import Tiles, defines
from tnn._plan.layout import AGES, Control
from tnn._resources import KERNELS

_SHARED = ["vectors.cl", "chunk.cl", "{}/team.cl", "math.cl", "random.cl", "{}/tile.cl"]
_LIBRARY = {
    "cpu": ["jobs.cl", "stores.cl", "optimizer.cl", "cpu/packing.cl", "cpu/products.cl"],
    "gpu": ["jobs.cl", "stores.cl", "optimizer.cl", "gpu/products.cl"],
}
_OPTIONS = "-cl-std=CL1.2 -cl-denorms-are-zero -w"
_making_kernels = threading.Lock()  # pyopencl generates Python code for each kernel, which is not thread-safe.


class DoesNotFit(Exception):
    """A kernel needs more work-items or local memory than the device has for it."""


@dataclass
class Launch:
    kernel: cl.Kernel
    size: tuple[int]
    lanes: tuple[int]
    step_argument: int | None
    buffers: list[cl.Buffer]  # A kernel does not keep its arguments alive.
    step: int = -1

    def __call__(self, queue: cl.CommandQueue, step: int = -1) -> None:
        if step != self.step and self.step_argument is not None:
            self.step = step
            self.kernel.set_arg(self.step_argument, np.int32(step))
        cl.enqueue_nd_range_kernel(queue, self.kernel, self.size, self.lanes)


def bind(context: cl.Context, tiles: Tiles, calls: Sequence[Call], buffers: dict[str, cl.Buffer]) -> dict[Call, Launch]:
    generated = dict.fromkeys(call.kernel for call in calls if call.generated)
    names = {source: f"generated{number}" for number, source in enumerate(generated)}
    sources = {
        False: "".join(map(_read, _LIBRARY[tiles.family])),
        True: "".join(f"\nKERNEL {name}{source}\n" for source, name in names.items()),
    }
    programs = {kind: program(context, tiles, sources[kind]) for kind in sorted({call.generated for call in calls})}
    return {
        call: _bind(context, tiles, programs[call.generated], names.get(call.kernel, call.kernel), call, buffers)
        for call in calls
    }


@lru_cache(maxsize=64)
def program(context: cl.Context, tiles: Tiles, source: str) -> cl.Program:
    numbers = defines(tiles) | {control.name: int(control) for control in Control} | {"AGES": AGES}
    if "Portable Computing" in context.devices[0].platform.name and context.devices[0].type & cl.device_type.CPU:
        numbers["CAN_PREFETCH"] = 1  # OpenCL's own prefetch does nothing there, and clang's is not portable.
    opening = "".join(f"#define {name} {number}\n" for name, number in numbers.items())
    shared = "".join(_read(name.format(tiles.family)) for name in _SHARED)
    return build_program(context, opening + shared + source, _OPTIONS)


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


def _bind(
    context: cl.Context, tiles: Tiles, built: cl.Program, name: str, call: Call, buffers: dict[str, cl.Buffer]
) -> Launch:
    with _making_kernels:
        kernel = cl.Kernel(built, name)
    device, info = context.devices[0], cl.kernel_work_group_info
    if (
        kernel.get_work_group_info(info.WORK_GROUP_SIZE, device) < tiles.lanes
        or kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device) > device.local_mem_size
    ):
        raise DoesNotFit(name)
    launch = Launch(kernel, (call.teams * tiles.lanes,), (tiles.lanes,), None, [])
    for number, argument in enumerate(call.args):
        if argument is STEP:
            launch.step_argument, argument = number, np.int32(-1)
        elif isinstance(argument, str):
            argument = buffers[argument]
        elif isinstance(argument, int):
            argument = np.int64(argument)
        elif isinstance(argument, np.ndarray):
            table = argument if argument.size else np.zeros(1, np.int64)
            argument = cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=table)
        if isinstance(argument, cl.Buffer):
            launch.buffers.append(argument)
        if argument is not None:
            kernel.set_arg(number, argument)
    return launch

"""The kernel family for a device, and the tiles that fit it."""

import os
import platform

import pyopencl as cl

from tnn._codegen.tiles import GPU_TILES, Tiles, cpu_tiles
from tnn._errors import DeviceError, quoted
from tnn._runtimes.opencl.probe_worker import kind_of


def family_of(device: cl.Device) -> str:
    forced = os.environ.get("TNN_KERNELS", "").strip().lower()
    if forced not in ("", "cpu", "gpu"):
        raise DeviceError(f"TNN_KERNELS is {quoted(forced)}. Set it to cpu or gpu, or leave it unset.")
    return forced or ("cpu" if kind_of(device) == "CPU" else "gpu")


def candidates(device: cl.Device) -> list[Tiles]:
    if family_of(device) == "gpu":
        return [tiles for tiles in GPU_TILES if fits(tiles, device)]
    v = min(16, max(4, device.native_vector_width_float))
    if "LLVM 14" in device.platform.version and "AMD" in device.name and "avx512" not in device.name:
        v = min(v, 8)  # That compiler takes Zen 4 for Zen 3, and crashes on vectors that Zen 3 lacks.
    return list(cpu_tiles(v, 32 if v == 16 or platform.machine().lower() in ("aarch64", "arm64") else 16))


def fits(tiles: Tiles, device: cl.Device) -> bool:
    most_threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    return tiles.threads <= most_threads and tiles.local_bytes <= device.local_mem_size

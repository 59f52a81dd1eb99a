"""Tile sizes, as data: what each kernel family may use on a device, the best guess first."""

import os
import platform
from dataclasses import asdict, dataclass, field, replace

import pyopencl as cl

from tnn._backends.opencl.cache import read_entry, write_entry
from tnn._backends.opencl.probe_worker import describe, kind_of
from tnn._errors import DeviceError, quoted


@dataclass(frozen=True)
class CpuTiles:
    v: int  # floats in a vector
    tile_rows: int
    tile_vectors: int
    block_depth: int = 400
    block: int = 96 * 1024  # floats of the right operand that stay in the L2 cache

    family = "cpu"
    lanes = 1

    @property
    def panel(self) -> int:
        return self.tile_vectors * self.v

    @property
    def scratch(self) -> int:
        """Floats for each team: a block, a strip of the left operand and one tile."""
        return self.block + (16 * self.block_depth + 64) * self.tile_rows

    @property
    def defines(self) -> dict[str, int]:
        return _defines(self) | {"SCRATCH": self.scratch}

    def fits(self, device: cl.Device) -> bool:
        return True

    def __str__(self) -> str:
        return f"{self.tile_rows} rows x {self.tile_vectors} vectors of {self.v}, blocks of {self.block // 256} KB"


@dataclass(frozen=True)
class GpuTiles:
    tile_m: int
    tile_n: int
    tile_k: int
    each_m: int
    each_n: int
    tile_rows: int = 4
    step_m: int = field(default=8, repr=False)  # The narrow tile, for a step's few rows. It is tuned apart.
    step_n: int = field(default=16, repr=False)

    family = "gpu"
    v = 1

    @property
    def lanes(self) -> int:
        return self.tile_m // self.each_m * (self.tile_n // self.each_n)

    @property
    def defines(self) -> dict[str, int]:
        return _defines(self)

    def fits(self, device: cl.Device) -> bool:
        slabs = max(self.tile_k * (self.tile_m + 4 + self.tile_n), 4 * self.step_m * self.lanes)
        local_bytes = 4 * (slabs + self.lanes)
        most_lanes = min(device.max_work_group_size, device.max_work_item_sizes[0])
        return self.lanes <= most_lanes and local_bytes <= device.local_mem_size

    def __str__(self) -> str:
        return f"{self.tile_m} x {self.tile_n} x {self.tile_k}, {self.lanes} items of {self.each_m} x {self.each_n}"


Tiles = CpuTiles | GpuTiles

_GPU_TILES = [
    GpuTiles(32, 64, 32, 4, 4),
    GpuTiles(64, 64, 16, 4, 4, step_m=4),
    GpuTiles(128, 64, 16, 8, 4, step_m=4),
    GpuTiles(32, 32, 16, 4, 4),
    GpuTiles(16, 16, 8, 4, 4),
    GpuTiles(4, 4, 4, 4, 4),  # One work-item and 196 bytes: it fits any device.
]
STEP_TILES = [(8, 16), (4, 16), (4, 8), (8, 8), (8, 32), (2, 8)]


def _defines(tiles: Tiles) -> dict[str, int]:
    return {name.upper(): size for name, size in asdict(tiles).items()} | {"V": tiles.v, "LANES": tiles.lanes}


def family_of(device: cl.Device) -> str:
    forced = os.environ.get("TNN_KERNELS", "").strip().lower()
    if forced not in ("", "cpu", "gpu"):
        raise DeviceError(f"TNN_KERNELS is {quoted(forced)}. Set it to cpu or gpu, or leave it unset.")
    return forced or ("cpu" if kind_of(device) == "CPU" else "gpu")


def candidates(device: cl.Device) -> list[Tiles]:
    if family_of(device) == "gpu":
        return list(_GPU_TILES)
    v = min(16, max(4, device.native_vector_width_float))
    if "LLVM 14" in device.platform.version and "AMD" in device.name and "avx512" not in device.name:
        v = min(v, 8)  # That compiler takes Zen 4 for Zen 3, and crashes on vectors that Zen 3 lacks.
    # A tile's sums take three quarters of the registers: AVX-512 and NEON have 32, the others 16.
    roomy = v == 16 or platform.machine().lower() in ("aarch64", "arm64")
    shapes = [(6, 4), (8, 3), (12, 2), (6, 2)] if roomy else [(6, 2), (4, 3), (6, 4)]
    blocks = [96 * 1024, 48 * 1024] if v == 16 else [48 * 1024, 96 * 1024]
    return [CpuTiles(v, rows, vectors, block=block) for block in blocks for rows, vectors in shapes]


def preferred(device: cl.Device) -> list[Tiles]:
    """The tiles that fit the device, with the winner of `tnn devices --tune` first."""
    entry = read_entry("tiles", _key(device))
    fitting = [tiles for tiles in candidates(device) if tiles.fits(device)]
    winners = [tiles for tiles in fitting if repr(tiles).encode() == entry.get("winner")]
    tuned = [own for tiles in winners for own in with_each_step_tile(tiles) if _step(own) == entry.get("step")]
    return list(dict.fromkeys([*tuned, *winners, *fitting]))


def with_each_step_tile(tiles: Tiles) -> list[GpuTiles]:
    return [replace(tiles, step_m=m, step_n=n) for m, n in STEP_TILES] if isinstance(tiles, GpuTiles) else []


def remember(device: cl.Device, tiles: Tiles) -> bool:
    return write_entry("tiles", _key(device), {"winner": repr(tiles).encode(), "step": _step(tiles)})


def _step(tiles: Tiles) -> bytes:
    return f"{tiles.step_m} {tiles.step_n}".encode() if isinstance(tiles, GpuTiles) else b""


def _key(device: cl.Device) -> str:
    return f"{describe(device)} {family_of(device)}"

"""Tile sizes, as data: what each kernel family may use, the best guess first."""

from dataclasses import asdict, dataclass, field, replace

_SHARED = "vectors.cl", "{}/work_group.cl", "chunk.cl", "math.cl", "random.cl", "axes.cl", "{}/tile.cl"
MANY_REPEATS = 32  # A CPU takes so many of a product as its rows.


@dataclass(frozen=True)
class CpuTiles:
    v: int  # floats in a vector
    tile_rows: int
    tile_vectors: int
    block_depth: int = 400
    block: int = 96 * 1024  # floats of the right operand that stay in the L2 cache

    family = "cpu"
    threads = 1
    local_bytes = 0
    files = tuple(name.format("cpu") for name in _SHARED)  # What all its kernels are compiled with.

    @property
    def panel(self) -> int:
        return self.tile_vectors * self.v

    @property
    def scratch(self) -> int:
        """Floats for each work-group: a block, a strip of the left operand and one tile."""
        return self.block + (16 * self.block_depth + 64) * self.tile_rows

    @property
    def defines(self) -> dict[str, int]:
        return _defines(self) | {"SCRATCH": self.scratch, "MANY_REPEATS": MANY_REPEATS}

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
    files = *(name.format("gpu") for name in _SHARED), "gpu/narrow.cl", "gpu/held.cl"

    @property
    def threads(self) -> int:
        return self.tile_m // self.each_m * (self.tile_n // self.each_n)

    @property
    def defines(self) -> dict[str, int]:
        return _defines(self)

    @property
    def local_bytes(self) -> int:
        slabs = max(self.tile_k * (self.tile_m + 4 + self.tile_n), 4 * self.step_m * self.threads)
        return 4 * (slabs + self.threads)

    def __str__(self) -> str:
        return f"{self.tile_m} x {self.tile_n} x {self.tile_k}, {self.threads} items of {self.each_m} x {self.each_n}"


Tiles = CpuTiles | GpuTiles

GPU_TILES = [
    GpuTiles(32, 64, 32, 4, 4),
    GpuTiles(64, 64, 16, 4, 4, step_m=4),
    GpuTiles(128, 64, 16, 8, 4, step_m=4),
    GpuTiles(32, 32, 16, 4, 4),
    GpuTiles(16, 16, 8, 4, 4),
    GpuTiles(4, 4, 4, 4, 4),  # One work-item and 196 bytes: it fits any device.
]
STEP_TILES = [(8, 16), (4, 16), (4, 8), (8, 8), (8, 32), (2, 8)]


def _defines(tiles: Tiles) -> dict[str, int]:
    return {name.upper(): size for name, size in asdict(tiles).items()} | {"V": tiles.v, "THREADS": tiles.threads}


def cpu_tiles(v: int, registers: int) -> list[CpuTiles]:
    """A tile's sums take three quarters of the vector registers: AVX-512 and NEON have 32, and SSE and AVX2 have 16."""
    shapes = [(6, 4), (8, 3), (12, 2), (6, 2)] if registers > 16 else [(6, 2), (4, 3), (6, 4)]
    blocks = [96 * 1024, 48 * 1024] if v == 16 else [48 * 1024, 96 * 1024]
    return [CpuTiles(v, rows, vectors, block=block) for block in blocks for rows, vectors in shapes]


def with_each_step_tile(tiles: Tiles) -> list[GpuTiles]:
    return [replace(tiles, step_m=m, step_n=n) for m, n in STEP_TILES] if isinstance(tiles, GpuTiles) else []

"""All that the host must know of the two kernel families, kernels/cpu and kernels/gpu.

The figures that share work among cores are rough: they only choose between ways that are right.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from tnn._backends.opencl.calls import TEMPORARY, Grid, ceil_div
from tnn._backends.opencl.costs import (
    FLOAT_FROM_FURTHER,
    FLOAT_FROM_L2,
    L2_FLOATS,
    LAUNCH,
    VECTOR_MULTIPLY_ADD,
    weights_in,
)
from tnn._backends.opencl.operands import Operands
from tnn._backends.opencl.row_source import by_lanes, in_nests
from tnn._backends.opencl.tiles import CpuTiles, GpuTiles, Tiles
from tnn._plan.commands import Loop, Sweep
from tnn._primitives.types import LARGEST_SIZE

_WORTH_A_CORE = 8192  # floats to move: for fewer, waking another thread costs more than it saves
_GPU_TEAMS_PER_CORE = 16
_GPU_SMALL_WEIGHTS = 128 * 1024  # floats


@dataclass(frozen=True)
class Family(ABC):
    tiles: Tiles
    cores: int

    library: ClassVar[tuple[str, ...]]  # Its own files of library kernels.
    packs_in_passing: ClassVar[bool]  # Whether `multiply` can take weights that are not packed yet.
    can_chain: ClassVar[bool]  # Whether one kernel can call others, which needs them to declare no local memory.
    longest_launch: ClassVar[int] = 4 * LARGEST_SIZE  # steps

    @abstractmethod
    def teams(self, items: int, floats: int) -> Grid:
        """For independent items that move this many floats in all."""

    @abstractmethod
    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        """For `parts` products of this size, whose results lie side by side."""

    @abstractmethod
    def along_row(self, sweep: Sweep, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        """The source of a sweep at one site."""

    @abstractmethod
    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        """Whether a loop is faster with each team taking its own rows through all steps than with launches a step."""

    @abstractmethod
    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        """The floats that a packed right operand takes, and a PackJob's stride."""

    def has_idle_cores(self, rows: int) -> bool:
        """Whether launches should run beside a loop's kernel."""
        return False

    def multiply_arguments(self, unpacked_pitch: int, by_column: bool) -> dict[str, Any]:
        """What its `multiply` takes besides the operands."""
        return {}

    def gradient_arguments(self) -> dict[str, Any]:
        """The same for `multiply_transposed`."""
        return {}

    @property
    def product_temporaries(self) -> int:
        """Floats."""
        return 0

    @property
    def fused_tile(self) -> tuple[int, int] | None:
        """The rows and columns that a team makes, if one launch can do a step's product and the arithmetic on it."""
        return None


@dataclass(frozen=True)
class CpuFamily(Family):
    tiles: CpuTiles

    library = "cpu/packing.cl", "cpu/products.cl"
    packs_in_passing = can_chain = True

    def teams(self, items: int, floats: int) -> Grid:
        return Grid(max(1, min(self.cores, items, floats // _WORTH_A_CORE)))

    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        # A ragged part's last vector runs over into the next part, so one team must write them in order.
        panels = 1 if parts > 1 and width % self.tiles.v else ceil_div(width, self.tiles.panel)
        cores = self.teams(rows * panels, (rows + 8) * depth * width * parts // 64).teams

        def time(across: int) -> float:
            own_rows = ceil_div(rows, min(cores // across, rows))
            columns = min(ceil_div(panels, across) * self.tiles.panel, width)
            fetching = columns * (1 + packs) + own_rows
            return own_rows * columns / self.tiles.v * VECTOR_MULTIPLY_ADD + fetching * FLOAT_FROM_FURTHER

        across = min(range(1, min(cores, panels) + 1), key=time)
        return Grid(across * min(cores // across, rows), across)

    def along_row(self, sweep: Sweep, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        return in_nests(sweep, operands, self.tiles.v, parts, fetching)

    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        def time(own_rows: int, own_weights: float) -> float:
            fetch = FLOAT_FROM_L2 if own_weights <= L2_FLOATS else FLOAT_FROM_FURTHER
            return own_weights * max(own_rows / self.tiles.v * VECTOR_MULTIPLY_ADD, fetch)

        weights = weights_in(loop)
        return time(ceil_div(rows, self.cores), weights) <= time(rows, weights / self.cores) + LAUNCH * len(loop.stages)

    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        return ceil_div(width, self.tiles.panel) * self.tiles.panel * depth, self.tiles.panel * depth

    def has_idle_cores(self, rows: int) -> bool:
        return 2 * rows <= self.cores

    def multiply_arguments(self, unpacked_pitch: int, by_column: bool) -> dict[str, Any]:
        return {"w_pitch": unpacked_pitch, "by_column": by_column, "scratch": TEMPORARY}

    def gradient_arguments(self) -> dict[str, Any]:
        return {"scratch": TEMPORARY}

    @property
    def product_temporaries(self) -> int:
        return self.cores * self.tiles.scratch


@dataclass(frozen=True)
class GpuFamily(Family):
    tiles: GpuTiles

    library = ("gpu/products.cl",)
    packs_in_passing = can_chain = False

    def teams(self, items: int, floats: int) -> Grid:
        return Grid(max(1, min(self.cores * _GPU_TEAMS_PER_CORE, items)))

    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        across = ceil_div(width, self.tiles.tile_n)
        return Grid(ceil_div(rows, self.tiles.tile_m) * across * parts, across)

    def along_row(self, sweep: Sweep, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        return by_lanes(sweep, operands, self.tiles.lanes, parts)

    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        return weights_in(loop) <= _GPU_SMALL_WEIGHTS

    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        pitch = ceil_div(width, 4) * 4
        return depth * pitch, pitch

    @property
    def fused_tile(self) -> tuple[int, int]:
        return self.tiles.tile_m, self.tiles.tile_n


def family_for(tiles: Tiles, cores: int) -> Family:
    return CpuFamily(tiles, cores) if isinstance(tiles, CpuTiles) else GpuFamily(tiles, cores)


def weights_stay_in_cache(loop: Loop) -> bool:
    return weights_in(loop) <= L2_FLOATS

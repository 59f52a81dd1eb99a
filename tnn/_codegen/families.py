"""All that the host must know of the two kernel families, kernels/cpu and kernels/gpu.

The figures that share work among cores are rough: they only choose between ways that are right.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tnn._codegen import library
from tnn._codegen.calls import TEMPORARY, Grid, ceil_div
from tnn._codegen.costs import (
    FLOAT_FROM_FURTHER,
    FLOAT_FROM_L2,
    L2_FLOATS,
    LAUNCH,
    LAUNCH_BY_A_DRIVER,
    VECTOR_MULTIPLY_ADD,
    on_one_core,
    weights_in,
)
from tnn._codegen.kernels import Kernel
from tnn._codegen.operands import Operands
from tnn._codegen.row_source import by_threads, in_nests
from tnn._codegen.tiles import MANY_REPEATS, CpuTiles, GpuTiles, Tiles
from tnn._plan.commands import Command, Fusion, Loop, Product, ScanLoop
from tnn._plan.stores import SEGMENT
from tnn._primitives.types import LARGEST_SIZE

_WORTH_A_CORE = 8192  # floats to move: for fewer, waking another thread costs more than it saves
_WORTH_HELPERS = 8000  # nanoseconds
_GPU_WORK_GROUPS_PER_CORE = 16
_GPU_SMALL_WEIGHTS = 128 * 1024  # floats
_MOST_LOCAL_BYTES, _SPARE_LOCAL_BYTES = 64 << 10, 1 << 10
# A display's watchdog resets a GPU after a launch of two seconds. These leave room for one that is very slow.
_LAUNCH_NANOSECONDS = 5e7  # By the estimate for a CPU's core, and for every eight compute units.
_LAUNCH_SITES, _LAUNCH_ROUNDS = 1 << 16, 1 << 10  # A work-group may take them one after another.


class HeldWeights(NamedTuple):
    """In local memory, counted in vectors of four floats."""

    origins: dict[Product, int]
    size: int


@dataclass(frozen=True)
class Family(ABC):
    tiles: Tiles
    cores: int

    pack: ClassVar[Kernel]
    multiply: ClassVar[Kernel]
    multiply_transposed: ClassVar[Kernel]
    packs_in_passing: ClassVar[bool]  # Whether `multiply` can take weights that are not packed yet.
    longest_launch: ClassVar[int] = 4 * LARGEST_SIZE  # steps

    @abstractmethod
    def work_groups(self, items: int, floats: int) -> Grid:
        """For independent items that move this many floats in all."""

    @abstractmethod
    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        """For `parts` products of this size, whose results lie side by side."""

    @abstractmethod
    def along_row(self, fusion: Fusion, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        """The source of a fusion at one site."""

    @abstractmethod
    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        """Whether a loop is faster if each work-group takes its rows through all steps than with launches a step."""

    @abstractmethod
    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        """The floats that a packed right operand takes, and a PackJob's stride."""

    def has_idle_cores(self, rows: int) -> bool:
        """Whether launches should run beside a loop's kernel."""
        return False

    @property
    def small_panel(self) -> int | None:
        """The columns in a panel of weights that have fewer bits, if it has kernels for those."""
        return None

    def is_for_one_core(self, nanoseconds: float) -> bool:
        """Whether a pass that long should stay in the caller's thread."""
        return False

    def takes_repeats_as_rows(self, product: Product) -> bool:
        """Whether a loop's kernel multiplies one site at a time."""
        return False

    def held_weights(self, loop: Loop) -> HeldWeights:
        """Those that a loop's kernel loads once."""
        return HeldWeights({}, 0)

    def span_of_a_launch(self, command: Command, rows: int) -> int:
        """The most steps or, of a loop, rounds."""
        return self.longest_launch

    def splits(self, tiles: int) -> int | None:
        """Into how many runs the sites of a weight gradient with so many tiles are cut, if its kernel can."""
        return None

    def multiply_arguments(self, unpacked_pitch: int, by_column: bool) -> dict[str, Any]:
        """What its `multiply` takes besides the operands."""
        return {}

    @property
    def product_temporaries(self) -> int:
        """Floats."""
        return 0


@dataclass(frozen=True)
class CpuFamily(Family):
    tiles: CpuTiles
    has_pool: bool = False  # Its launches cost next to nothing, and wait only for those that they name.

    pack, multiply, multiply_transposed = library.CPU_PACK, library.CPU_MULTIPLY, library.CPU_MULTIPLY_TRANSPOSED
    packs_in_passing = True

    def work_groups(self, items: int, floats: int) -> Grid:
        return Grid(max(1, min(self.cores, items, floats // _WORTH_A_CORE)))

    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        # A ragged part's last vector runs over into the next part, so one work-group must write them in order.
        panels = 1 if parts > 1 and width % self.tiles.v else ceil_div(width, self.tiles.panel)
        cores = self.work_groups(
            rows * panels, (rows + 8) * depth * width * parts // (16 if self.has_pool else 64)
        ).work_groups

        def time(across: int) -> float:
            own_rows = ceil_div(rows, min(cores // across, rows))
            columns = min(ceil_div(panels, across) * self.tiles.panel, width)
            fetching = columns * (1 + packs) + own_rows
            return own_rows * columns / self.tiles.v * VECTOR_MULTIPLY_ADD + fetching * FLOAT_FROM_FURTHER

        across = min(range(1, min(cores, panels) + 1), key=time)
        return Grid(across * min(cores // across, rows), across)

    def along_row(self, fusion: Fusion, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        return in_nests(fusion, operands, self.tiles.v, parts, fetching)

    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        def time(own_rows: int, own_weights: float) -> float:
            fetch = FLOAT_FROM_L2 if own_weights <= L2_FLOATS else FLOAT_FROM_FURTHER
            return own_weights * max(own_rows / self.tiles.v * VECTOR_MULTIPLY_ADD, fetch)

        weights, launch = weights_in(loop), LAUNCH if self.has_pool else LAUNCH_BY_A_DRIVER
        return time(ceil_div(rows, self.cores), weights) <= time(rows, weights / self.cores) + launch * len(loop.stages)

    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        return ceil_div(width, self.tiles.panel) * self.tiles.panel * depth, self.tiles.panel * depth

    def has_idle_cores(self, rows: int) -> bool:
        return self.has_pool and 2 * rows <= self.cores

    @property
    def small_panel(self) -> int:
        return 4 * self.tiles.v

    def is_for_one_core(self, nanoseconds: float) -> bool:
        return self.has_pool and nanoseconds < _WORTH_HELPERS

    def takes_repeats_as_rows(self, product: Product) -> bool:
        return product.parts.repeats >= MANY_REPEATS and product.width % self.tiles.v == 0 and not product.x.shift

    def multiply_arguments(self, unpacked_pitch: int, by_column: bool) -> dict[str, Any]:
        return {"w_pitch": unpacked_pitch, "by_column": by_column, "scratch": TEMPORARY}

    @property
    def product_temporaries(self) -> int:
        return self.cores * self.tiles.scratch


@dataclass(frozen=True)
class GpuFamily(Family):
    tiles: GpuTiles
    local_bytes: int = 32 << 10

    pack, multiply, multiply_transposed = library.GPU_PACK, library.GPU_MULTIPLY, library.GPU_MULTIPLY_TRANSPOSED
    packs_in_passing = False

    def work_groups(self, items: int, floats: int) -> Grid:
        return Grid(max(1, min(self.cores * _GPU_WORK_GROUPS_PER_CORE, items)))

    def product_grid(self, rows: int, depth: int, width: int, packs: bool, parts: int = 1) -> Grid:
        across = ceil_div(width, self.tiles.tile_n)
        return Grid(ceil_div(rows, self.tiles.tile_m) * across * parts, across)

    def along_row(self, fusion: Fusion, operands: Operands, parts: int, fetching: list[str]) -> list[str]:
        return by_threads(fusion, operands, self.tiles.threads, parts)

    def prefers_one_kernel(self, loop: Loop, rows: int) -> bool:
        return weights_in(loop) <= _GPU_SMALL_WEIGHTS

    def packed_shape(self, depth: int, width: int) -> tuple[int, int]:
        pitch = ceil_div(width, 4) * 4
        return depth * pitch, pitch

    def held_weights(self, loop: Loop) -> HeldWeights:
        origins, places, size = {}, dict[object, int](), 0
        for product in (stage for stage in loop.stages if isinstance(stage, Product)):
            if (key := (product.blocks, product.transposed, product.parts.groups)) not in places:
                places[key], size = size, size + product.parts.groups * held_size(product)
            origins[product] = places[key]
        room = min(self.local_bytes, _MOST_LOCAL_BYTES) - 4 * self.tiles.threads - _SPARE_LOCAL_BYTES
        return HeldWeights(origins, size) if 16 * size <= room else HeldWeights({}, 0)

    def span_of_a_launch(self, command: Command, rows: int) -> int:
        busy = min(rows, self.cores) if isinstance(command, Loop) else self.cores
        steps = int(_LAUNCH_NANOSECONDS * ceil_div(busy, 8) / max(on_one_core(command, rows, 1, 16), 1))
        steps = min(steps, _LAUNCH_ROUNDS if isinstance(command, Loop) else _LAUNCH_SITES // rows)
        return max(1, min(steps // SEGMENT if isinstance(command, ScanLoop) else steps, self.longest_launch))

    def splits(self, tiles: int) -> int:
        return ceil_div(self.cores, tiles)


def held_size(product: Product) -> int:
    """Of one group's weights."""
    return ceil_div(product.depth, 4) * product.width


def weights_stay_in_cache(loop: Loop) -> bool:
    return weights_in(loop) <= L2_FLOATS

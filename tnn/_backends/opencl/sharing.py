"""How work is shared among a device's cores. The figures are rough: they only choose between ways that are right."""

from dataclasses import dataclass

from tnn._backends.opencl.calls import ceil_div
from tnn._backends.opencl.tiles import CpuTiles, Tiles
from tnn._plan.commands import Loop, Pool, Product

_WORTH_A_CORE = 8192  # floats to move: for fewer, waking another thread costs more than it saves
_GPU_TEAMS_PER_CORE = 16
_GPU_SMALL_WEIGHTS = 128 * 1024  # floats

# On a CPU, in nanoseconds.
_LAUNCH = 15_000
_VECTOR_MULTIPLY_ADD = 0.25
_FLOAT_FROM_L2, _FLOAT_FROM_FURTHER = 0.07, 0.35
_L2_FLOATS = 220_000


@dataclass(frozen=True)
class Sharing:
    tiles: Tiles
    cores: int

    def teams(self, items: int, floats: int) -> int:
        """For independent items that move this many floats in all."""
        if isinstance(self.tiles, CpuTiles):
            return max(1, min(self.cores, items, floats // _WORTH_A_CORE))
        return max(1, min(self.cores * _GPU_TEAMS_PER_CORE, items))

    def grid(self, rows: int, depth: int, width: int, packs: bool) -> tuple[int, int]:
        """Teams for a product: in all, and across its columns."""
        tiles = self.tiles
        if not isinstance(tiles, CpuTiles):
            return ceil_div(rows, tiles.tile_m) * ceil_div(width, tiles.tile_n), ceil_div(width, tiles.tile_n)
        panels = ceil_div(width, tiles.panel)
        cores = self.teams(rows * panels, (rows + 8) * depth * width // 64)

        def time(across: int) -> float:
            own_rows = ceil_div(rows, min(cores // across, rows))
            columns = min(ceil_div(panels, across) * tiles.panel, width)
            fetching = columns * (1 + packs) + own_rows
            return own_rows * columns / tiles.v * _VECTOR_MULTIPLY_ADD + fetching * _FLOAT_FROM_FURTHER

        across = min(range(1, min(cores, panels) + 1), key=time)
        return across * min(cores // across, rows), across

    def loop_teams(self, loop: Loop, rows: int) -> int | None:
        """Teams for one kernel in which each owns some rows throughout, or None if a launch a step is better."""
        if any(isinstance(stage, Pool) for stage in loop.stages):
            return None  # Rows depend on each other, and no barrier spans teams.
        weights, teams = _weights(loop), min(rows, self.cores)
        if not isinstance(self.tiles, CpuTiles):
            return teams if weights <= _GPU_SMALL_WEIGHTS else None

        def time(own_rows: int, own_weights: float) -> float:
            fetch = _FLOAT_FROM_L2 if own_weights <= _L2_FLOATS else _FLOAT_FROM_FURTHER
            return own_weights * max(own_rows / self.tiles.v * _VECTOR_MULTIPLY_ADD, fetch)

        stepping = time(rows, weights / self.cores) + _LAUNCH * len(loop.stages)
        return teams if time(ceil_div(rows, teams), weights) <= stepping else None

    def tile_height(self, rows: int) -> int:
        """The height that covers a team's rows with the fewest tiles, and the least to spare."""
        return ceil_div(rows, ceil_div(rows, self.tiles.tile_rows))


def weights_stay_in_cache(loop: Loop) -> bool:
    return _weights(loop) <= _L2_FLOATS


def _weights(loop: Loop) -> int:
    return sum(stage.x.width * stage.y.width for stage in loop.stages if isinstance(stage, Product))

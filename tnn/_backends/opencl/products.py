"""Launches for products and their gradients, and the packing of weights that they need."""

from collections import defaultdict
from itertools import accumulate

from tnn._backends.opencl.calls import PACKED, SCRATCH, STEP, Call, ceil_div, jobs, operand, stepping_operand
from tnn._backends.opencl.sharing import Sharing
from tnn._backends.opencl.tiles import CpuTiles
from tnn._plan.commands import Block, MatrixGradient, Product
from tnn._plan.stores import FEED, aligned


class Products:
    def __init__(self, sharing: Sharing, weights_keep_changing: bool) -> None:
        self.sharing = sharing
        self.weights_keep_changing = weights_keep_changing
        self.packed_size = 0
        self._origins: dict[tuple[tuple[Block, ...], bool], int] = {}
        self._jobs: dict[str, list[list[int]]] = defaultdict(list)

    def packed_origin(self, product: Product) -> int:
        """Where the product's packed weights are. Asking makes room for them."""
        key = product.blocks, product.matrix.transposed
        if key not in self._origins:
            origin = self._origins[key] = self.packed_size
            depth, width, tiles = product.x.width, product.y.width, self.sharing.tiles
            unit = tiles.panel if isinstance(tiles, CpuTiles) else 4
            padded = ceil_div(width, unit) * unit
            stride = depth * unit if isinstance(tiles, CpuTiles) else padded
            self.packed_size += aligned(depth * padded)
            for block, first in zip(product.blocks, _firsts(product.blocks), strict=False):
                if product.matrix.transposed:
                    job = [block.origin, width, 0, block.rows, width, origin, first, 0, stride]
                else:
                    job = [block.origin, depth, 1, depth, block.rows, origin, 0, first, stride]
                self._jobs[block.store.space].append(job)
        return self._origins[key]

    def packing(self) -> dict[str, Call]:
        """For each space that holds weights, the launch that packs them."""
        teams = self.sharing.teams(self.packed_size, self.packed_size)
        return {space: Call("pack", [space, PACKED, *jobs(own)], teams) for space, own in self._jobs.items()}

    def multiply(self, product: Product, steps: int) -> Call:
        depth, width, (block, *others) = product.x.width, product.y.width, product.blocks
        on_cpu = isinstance(self.sharing.tiles, CpuTiles)
        # Weights that are used once between updates are best packed piece by piece, straight into the cache.
        packs = on_cpu and self.weights_keep_changing and steps > 1 and not others
        weights = [block.store.space, block.origin] if packs else [PACKED, self.packed_origin(product)]
        teams, across = self.sharing.grid(steps * product.x.store.rows, depth, width, packs)
        args = [FEED, STEP, *stepping_operand(product.x), *weights, *stepping_operand(product.y), depth, width]
        if on_cpu:
            args += [block.store.width * packs, int(not product.matrix.transposed), across, SCRATCH]
        return Call("multiply", args, teams)

    def gradient(self, stage: MatrixGradient, steps: int) -> list[Call]:
        left, right = stage.left, stage.right
        teams, across = self.sharing.grid(left.width, steps * left.store.rows, right.width, packs=True)
        by_space = defaultdict(list)
        for block, first, overwrites in zip(stage.blocks, _firsts(stage.blocks), stage.overwrites, strict=False):
            by_space[block.store.space].append([first, block.rows, block.origin, overwrites])
        operands = [FEED, *operand(left), left.width, *operand(right), right.width, int(stage.gradient is left)]
        on_cpu = [across, SCRATCH] if isinstance(self.sharing.tiles, CpuTiles) else []
        return [
            Call("multiply_transposed", [*operands, space, *jobs(own), *on_cpu], teams)
            for space, own in by_space.items()
        ]


def _firsts(blocks: tuple[Block, ...]) -> list[int]:
    return list(accumulate((block.rows for block in blocks), initial=0))

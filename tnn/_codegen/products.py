"""Launches for products and their gradients, and the packing of weights that they need."""

from collections import defaultdict
from itertools import accumulate

from tnn._codegen.calls import PACKED, TEMPORARY, Call, Grid, ceil_div, jobs, operand, stepping_operand
from tnn._codegen.families import Family
from tnn._codegen.library import ADD_SPLITS, MULTIPLY_SMALL, PACK_SMALL
from tnn._plan.commands import Block, OuterProducts, Product
from tnn._plan.stores import FEED, PARAMETERS, aligned
from tnn._primitives.small_weights import SmallWeights


class Products:
    def __init__(self, family: Family, weights_keep_changing: bool, small: SmallWeights) -> None:
        self.family, self._small = family, small
        self.weights_keep_changing = weights_keep_changing
        self.packed_size = 0
        self._origins: dict[tuple[tuple[Block, ...], bool, int, int], int] = {}
        self._jobs: dict[str, list[list[int]]] = defaultdict(list)
        self._small_jobs: list[list[int]] = []

    def bits_of(self, product: Product) -> int:
        """Of each weight, when it is a launch of its own."""
        are_rounded = all(block.store.name in self._small.names for block in product.blocks)
        return self._small.bits if are_rounded and self.family.small_panel else 32

    def packed_origin(self, product: Product, bits: int = 32) -> int:
        """Where the product's packed weights are. Asking makes room for them."""
        key = product.blocks, product.transposed, product.parts.groups, bits
        if key not in self._origins:
            self._origins[key], depth, width = self.packed_size, product.depth, product.width
            stride = self._packed_shape(product, bits)[1]
            for group in range(product.parts.groups):
                for block, first in zip(product.blocks, _firsts(product.blocks), strict=False):
                    rows, target = block.rows // product.parts.groups, self.packed_size
                    source = block.origin + group * rows * block.width
                    if product.transposed:
                        job = [source, width, 0, rows, width, target, first, 0, stride]
                    else:
                        job = [source, depth, 1, depth, rows, target, 0, first, stride]
                    (self._jobs[block.store.space] if bits == 32 else self._small_jobs).append(job)
                self.packed_size += self.group_size(product, bits)
        return self._origins[key]

    def group_size(self, product: Product, bits: int = 32) -> int:
        """The floats that each group's packed weights take."""
        return aligned(self._packed_shape(product, bits)[0])

    def _packed_shape(self, product: Product, bits: int) -> tuple[int, int]:
        if bits == 32 or not (panel := self.family.small_panel):
            return self.family.packed_shape(product.depth, product.width)
        stride = (ceil_div(product.depth * bits, 32) + 1) * panel
        return ceil_div(product.width, panel) * stride, stride

    def take_dropped_packing(self) -> list[Call]:
        """The launches that pack the dropped or computed weights asked for so far. Asking again packs them anew."""
        self._origins = {key: origin for key, origin in self._origins.items() if key[0][0].store.space == PARAMETERS}
        return [self._pack(space) for space in list(self._jobs) if space != PARAMETERS]

    def take_parameter_packing(self) -> list[Call]:
        calls = [self._pack(PARAMETERS)] if PARAMETERS in self._jobs else []
        if self._small_jobs:
            args = {"weights": PARAMETERS, "packed": PACKED, "bits": self._small.bits} | jobs(self._small_jobs)
            grid = self.family.work_groups(self.packed_size, self.packed_size)
            calls.append(Call(PACK_SMALL, args, lambda *_: grid))
        return calls

    def _pack(self, space: str) -> Call:
        grid = self.family.work_groups(self.packed_size, self.packed_size)
        args = {"weights": space, "packed": PACKED} | jobs(self._jobs.pop(space))
        return Call(self.family.pack, args, lambda *_: grid)

    def multiply(self, product: Product, once_a_chunk: bool) -> Call:
        family, depth, width, (block, *others) = self.family, product.depth, product.width, product.blocks
        parts, bits = product.parts, self.bits_of(product)
        # Weights that are used once between updates are best packed piece by piece, straight into the cache.
        is_used_once = self.weights_keep_changing and once_a_chunk and parts.repeats == 1
        packs = family.packs_in_passing and is_used_once and not others
        space, origin = (block.store.space, block.origin) if packs else (PACKED, self.packed_origin(product, bits))
        args = {"chunk": FEED, "w": space, "w_origin": origin, "depth": depth, "width": width, "shift": product.x.shift}
        args |= parts._asdict() | {"group_size": depth * width if packs else self.group_size(product, bits)}
        args |= stepping_operand("x", product.x) | stepping_operand("y", product.y)
        if bits < 32 and (panel := family.small_panel):
            # A ragged part's last vector runs over into the next part, so one work-group must write them in order.
            panels = 1 if parts.number > 1 and width % family.tiles.v else ceil_div(width, panel)
            work = depth * width * parts.number // 16
            return Call(
                MULTIPLY_SMALL,
                args | {"bits": bits, "scratch": TEMPORARY},
                lambda rows, steps: family.work_groups(panels, (rows * steps + 8) * work),
                divisible=True,
            )
        args |= family.multiply_arguments(block.width * packs, not product.transposed)

        def grid(rows: int, steps: int) -> Grid:
            return family.product_grid(rows * steps, depth, width, packs, parts.number)

        return Call(family.multiply, args, grid, divisible=True)

    def packed_once(self, product: Product) -> tuple[Call, Call]:
        """For a product that goes in blocks of steps: what packs its weights into room of its own, and a block."""
        apart = Products(self.family, weights_keep_changing=False, small=SmallWeights())
        apart.packed_size = self.packed_size
        block = apart.multiply(product, once_a_chunk=False)
        self.packed_size = apart.packed_size
        return apart._pack(*apart._jobs), block

    def gradient(self, stage: OuterProducts) -> list[Call]:
        family, left, right, parts = self.family, stage.left, stage.right, stage.parts
        height, width, by_space = left.width // parts.number, right.width // parts.number, defaultdict(list)
        for block, first, overwrites in zip(stage.blocks, _firsts(stage.blocks), stage.overwrites, strict=False):
            by_space[block.store.space].append([first, block.rows // parts.groups, block.origin, overwrites])
        args = {"chunk": FEED, "height": height, "width": width, "shift": stage.x.shift, **parts._asdict()}
        args |= operand("left", left) | operand("right", right) | {"gradient_is_left": stage.gradient_is_left}
        targets = [{"gradients": space} | jobs(own) for space, own in by_space.items()]

        def grid(rows: int, steps: int) -> Grid:
            return family.product_grid(height, rows * steps * parts.repeats, width, True, parts.groups)

        if not (splits := family.splits((tiles := grid(1, 1)).work_groups)):
            return [
                Call(family.multiply_transposed, args | {"scratch": TEMPORARY} | target, grid) for target in targets
            ]
        size, split = parts.groups * height * width, {"splits": splits, "split_sums": TEMPORARY}
        sizes = {name: args[name] for name in ("chunk", "height", "width", "groups")}
        spread, adders = (
            tiles._replace(work_groups=splits * tiles.work_groups),
            family.work_groups(ceil_div(size, family.tiles.threads), size),
        )
        calls = [
            Call(family.multiply_transposed, args | split | own, lambda *_: spread, adds_up=True) for own in targets
        ]
        if splits == 1:
            return calls
        calls[0].temporaries = splits * size
        return calls[:1] + [Call(ADD_SPLITS, sizes | split | own, lambda *_: adders, adds_up=True) for own in targets]


def _firsts(blocks: tuple[Block, ...]) -> list[int]:
    return list(accumulate((block.rows for block in blocks), initial=0))

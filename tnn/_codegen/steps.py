"""A GPU's launch for one step of a loop: a product, and the fusions after it that go column by column.

A work-group makes the same tile of each gate, and then has all that those columns of the fusions read. The fusions may
be the next step's, as in a backward loop, whose step ends with its product.
"""

from typing import NamedTuple

from tnn._codegen.calls import PACKED, Call, Grid, ceil_div
from tnn._codegen.generator import SITE, generated, pitched
from tnn._codegen.operands import Operands, block
from tnn._codegen.products import Products
from tnn._codegen.row_source import RowSource
from tnn._codegen.tiles import GpuTiles
from tnn._plan.commands import Fusion, Fusions, Loop, Product, ScanLoop
from tnn._primitives.node import Axis


class Follower(NamedTuple):
    stage: Fusions
    ahead: int  # Its step, less the product's.


def followers(loop: Loop, product: Product) -> list[Follower]:
    """The stages that can share this product's launch, in the order that they run."""
    runs = (loop.checkpoints, loop.replay, loop.body) if isinstance(loop, ScanLoop) else (loop.stages,)
    own = next(stages for stages in runs if product in stages)
    place = own.index(product)
    later = [(stage, 0) for stage in own[place + 1 :]]
    if not isinstance(loop, ScanLoop) and all(stage.lag == product.lag for stage in own):
        later += [(stage, loop.direction) for stage in own[:place]]
    found: list[Follower] = []
    for stage, ahead in later:
        if type(stage) is not Fusions or stage.lag != product.lag:
            break
        if not _columns_stay_apart(product, [*found, Follower(stage, ahead)]):
            break
        found.append(Follower(stage, ahead))
    return found


def step_call(products: Products, tiles: GpuTiles, product: Product, after: list[Follower], is_narrow: bool) -> Call:
    operands, gate = Operands(), gate_width(product, after)
    height, width = (tiles.step_m, tiles.step_n) if is_narrow else (tiles.tile_m, tiles.tile_n)
    across, packed = ceil_div(gate, width), operands.pointer(product, PACKED, products.packed_origin(product))
    sizes = f"chunk, site, {product.x.shift}, rows - top, {gate} - n, {product.depth}"
    x, y = pitched(product.x, operands), pitched(product.y, operands)
    arrays = f"    {x}, {packed} + column, PACKED_PITCH({product.width}), column + {y},"
    if is_narrow:
        tile = [f"multiply_narrow({sizes}, {product.width // gate}, {gate},", f"{arrays} slab);"]
        multiplying = block("", ["const int column = n, b = top;", SITE, *tile])
    else:
        tile = [SITE, f"multiply_tile({sizes},", f"{arrays} slab_a, slab_b);"]
        multiplying = block(f"for (int column = n, b = top; column < {product.width}; column += {gate})", tile)
    lines = [
        "STEP_MEMORY;" if is_narrow else "TILE_MEMORY;",
        f"const int top = WORK_GROUP / {across} * {height}, n = WORK_GROUP % {across} * {width};",
        *block("", ["const int t = FIRST_STEP;", *multiplying]),
        "BARRIER;",
    ]
    # One thread takes a place through all the fusions, so they need no barrier between them.
    place = [f"const int b = top + place / {width}, start = n + place % {width};"]
    for stage, ahead in after:
        fusions = (line for fusion in stage.fusions for line in block("", RowSource(fusion, operands, 1).at_column()))
        is_there = f"b < rows && start < {gate} && (uint)(FIRST_STEP + {ahead}) < chunk[STEPS]"
        place += block(f"if ({is_there})", [f"const int t = FIRST_STEP + {ahead};", SITE, *fusions])
    lines += block(f"for (int place = THREAD; place < {height * width}; place += THREADS)", place) if after else []
    return generated(lines, operands, lambda rows, steps: Grid(across * ceil_div(rows, height)))


def gate_width(product: Product, after: list[Follower]) -> int:
    return after[0].stage.fusions[0].width if after else product.width


def _columns_stay_apart(product: Product, after: list[Follower]) -> bool:
    """Whether no work-group would touch what another writes."""
    fusions = [fusion for stage, _ in after for fusion in stage.fusions]
    width, x = fusions[0].width, product.x
    if product.width % width or not all(fusion.width == width and _goes_by_columns(fusion) for fusion in fusions):
        return False
    writes = [(view, ahead) for stage, ahead in after for view in stage.writes()] + [(product.y, 0)]
    holds_all_steps = not (x.store.transient or x.store.rolls)
    if any(view.store is x.store and not (holds_all_steps and ahead != -x.shift) for view, ahead in writes):
        return False
    firsts = {view.store: view.column for view, _ in writes}
    touched = (view for stage, _ in after for view in (*stage.reads(), *stage.writes()) if view.store in firsts)
    return all(view.width == width and (view.column - firsts[view.store]) % width == 0 for view in touched)


def _goes_by_columns(fusion: Fusion) -> bool:
    crosses = (Axis.COLUMNS in n.primitive.crosses for n in fusion.computed())
    return not any(crosses) and all(node.width > 1 for node, _ in fusion.writes)

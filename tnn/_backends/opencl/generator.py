"""Generates kernels: a plan's sweeps, strung together with the pieces in kernels/."""

from collections.abc import Callable

import numpy as np

from tnn._backends.opencl.calls import PACKED, TEMPORARY, Call, Grid, ceil_div
from tnn._backends.opencl.families import weights_stay_in_cache
from tnn._backends.opencl.products import Products
from tnn._backends.opencl.sweep_source import Operands, SweepSource, block
from tnn._plan.commands import ColumnSums, Loop, Product, Stage, Sweeps
from tnn._plan.stores import FEED, View, aligned
from tnn._primitives.node import Axis

_SITE = "const long site = (long)t * rows + b;"


class Generator:
    def __init__(self, products: Products) -> None:
        self.products = products
        self.family = products.family

    def sweeps(self, stage: Sweeps) -> Call:
        family, operands, floats = self.family, Operands(), _floats_per_row(stage)
        row = ["const int t = FIRST_STEP + (uint)i / rows, b = (uint)i % rows;", *self._row(stage, operands)]
        lines = block("FOR_SHARE(i, (long)STEP_COUNT * rows)", row)
        return _call(lines, operands, lambda rows, steps: family.teams(rows * steps, rows * steps * floats))

    def column_sums(self, stage: ColumnSums) -> Call:
        """Each sum has a row of temporaries, for what rounding has lost from it so far."""
        family, operands, lines, used = self.family, Operands(), [], 0
        for sweep in stage.sweeps:
            source = SweepSource(sweep, operands, family.tiles.v)
            clearing, adding, storing = [], [], []
            for number, (node, view) in enumerate(sweep.writes):
                lost, used = operands.pointer((TEMPORARY, used), TEMPORARY, used), used + aligned(sweep.width)
                clearing.append(f"vec sum{number} = 0.0f;")
                adding.append(f"sum{number} += {source.names[node]};")
                target = f"{operands.start(view)}, {lost}"
                storing.append(f"add_sum({target}, block == 0, sum{number}, start, {sweep.width}, shared);")
            terms = block(f"FOR_TERMS({sweep.width})", source.setup + source.body + adding)
            lines += block(f"FOR_SUMS({sweep.width})", clearing + terms + storing)
        vectors, floats = ceil_div(max(sweep.width for sweep in stage.sweeps), 16), _floats_per_row(stage)
        call = _call(lines, operands, lambda rows, steps: family.teams(vectors, rows * steps * floats), divisible=False)
        call.temporaries = used
        return call

    def loop(self, loop: Loop) -> Call:
        """For a loop whose rows never meet: each team takes its own through all the rounds that are launched."""
        operands, stages, cores = Operands(), [], self.family.cores
        for stage in loop.stages:
            position = f"round - {stage.lag}"
            lines = [
                f"const int t = {position if loop.direction > 0 else f'steps - 1 - ({position})'};",
                "const int last = t >= 0 && t < steps ? bottom : top;",
            ]
            if isinstance(stage, Sweeps):
                lines += block("for (int b = top; b < last; b++)", self._row(stage, operands))
            else:
                assert isinstance(stage, Product)
                lines += self._own_rows(loop, stage, operands)
            stages += block("", lines)
        opening = "const int steps = chunk[STEPS], top = cut(rows, TEAM, TEAMS), bottom = cut(rows, TEAM + 1, TEAMS);"
        rounds = block("for (int round = FIRST_STEP; round < FIRST_STEP + STEP_COUNT; round++)", stages)
        return _call([opening, *rounds], operands, lambda rows, steps: Grid(min(rows, cores)))

    def product_then_sweep(self, product: Stage, after: Stage) -> Call | None:
        """One step's product and the arithmetic after it, if the family can and that goes column by column.

        A team makes the same tile of each gate, and then has all that those columns of the sweep read.
        """
        if not (self.family.fused_tile and isinstance(product, Product) and isinstance(after, Sweeps)):
            return None
        sweep, *others = after.sweeps
        gates = {view for view in sweep.reads() if view.store is product.y.store}
        wanted = {product.y.part(column, sweep.width) for column in range(0, product.y.width, sweep.width)}
        crosses_columns = any(Axis.COLUMNS in node.primitive.crosses for node in sweep.computed())
        narrow = any(node.width == 1 for node, _ in sweep.writes)
        if others or gates != wanted or crosses_columns or narrow or product.lag != after.lag:
            return None
        (height, width), operands = self.family.fused_tile, Operands()
        across = ceil_div(sweep.width, width)
        row = SweepSource(sweep, operands, 1).along_row("n", f"min(n + TILE_N, {sweep.width})")
        tile = [
            _SITE,
            f"multiply_tile(chunk, site, {product.x.shift}, rows - top, {sweep.width} - n, {product.x.width},",
            f"    {_pitched(product.x, operands)}, {self._packed(product, operands)} + gate,",
            f"    PACKED_PITCH({product.y.width}), gate + {_pitched(product.y, operands)}, slab_a, slab_b);",
        ]
        lines = [
            "TILE_MEMORY;",
            f"const int t = FIRST_STEP, top = TEAM / {across} * TILE_M, n = TEAM % {across} * TILE_N;",
            *block(f"for (int gate = n, b = top; gate < {product.y.width}; gate += {sweep.width})", tile),
            "TEAM_BARRIER;",
            *block("for (int b = top; b < min(top + TILE_M, rows); b++)", [_SITE, *row]),
        ]
        return _call(lines, operands, lambda rows, steps: Grid(across * ceil_div(rows, height)))

    def _row(self, stage: Sweeps, operands: Operands) -> list[str]:
        lines = [_SITE]
        for number, sweep in enumerate(stage.sweeps):
            source = SweepSource(sweep, operands, self.family.tiles.v)
            if number:
                # The first sweep waits for memory and the later ones do not, so they fetch its next row.
                again = [view for view in sweep.reads() if view.width > 1 and view in stage.sweeps[0].reads()]
                source.body += [f"PREFETCH({operands.row(view)} + {view.store.pitch} + j);" for view in again]
            lines += [*block("", source.along_row()), "TEAM_BARRIER;"]
        return lines

    def _own_rows(self, loop: Loop, product: Product, operands: Operands) -> list[str]:
        x, y = product.x, _pitched(product.y, operands)
        rows = f"t - {x.shift} < steps ? last - top : 0" if x.shift < 0 else "last - top"
        lines = [
            "const int b = top;",
            _SITE,
            f"multiply_own_rows({rows}, {x.width}, {product.y.width}, {_pitched(x, operands)},",
            f"    {self._packed(product, operands)}, {y}, {self._to_fetch(loop, product, operands)});",
        ]
        if x.shift:
            lines.append(f"clear_unfound(chunk, site, last - top, {x.shift}, {y}, {product.y.width});")
        return [*lines, "TEAM_BARRIER;"]

    def _to_fetch(self, loop: Loop, product: Product, operands: Operands) -> str:
        """What a CPU fetches during a loop's product: the widest rows read after it, or weights that are far away."""
        inner = {view.store for stage in loop.stages for view in stage.writes()}
        position = loop.stages.index(product)
        cold = [
            view.store.view()._replace(shift=view.shift - loop.direction * (number < position))
            for number, stage in enumerate(loop.stages)
            for view in stage.reads()
            if isinstance(stage, Sweeps) and view.store not in inner
        ]
        if not cold or not weights_stay_in_cache(loop):
            return (
                f"{self._packed(product, operands)} + {product.x.width}L * PANEL, {product.x.width * product.y.width}"
            )
        widest = max(cold, key=lambda view: view.width)
        return f"{operands.row(widest)}, (last - top) * {widest.store.pitch}L"

    def _packed(self, product: Product, operands: Operands) -> str:
        return operands.pointer(product, PACKED, self.products.packed_origin(product))


def _pitched(view: View, operands: Operands) -> str:
    return f"{operands.row(view)}, {view.store.pitch}"


def _floats_per_row(stage: Sweeps) -> int:
    return sum(sweep.width * (len(sweep.reads()) + len(sweep.writes)) for sweep in stage.sweeps)


def _call(lines: list[str], operands: Operands, grid: Callable[[int, int], Grid], divisible: bool = True) -> Call:
    spaces = {f"space{number}": space for number, space in enumerate(operands.spaces)}
    signature = f"(CHUNK, SPAN, __global const long *restrict at{''.join(f', __global float *{s}' for s in spaces)})"
    source = "\n".join(block(signature, ["TEAM_MEMORY;", "const int rows = chunk[ROWS];", *lines]))
    args = {"chunk": FEED, "at": np.array(operands.table, np.int64), **spaces}
    return Call(source, args, grid, generated=True, divisible=divisible)

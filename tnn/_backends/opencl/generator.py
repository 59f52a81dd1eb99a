"""Generates kernels: a plan's sweeps, strung together with the pieces in kernels/."""

import numpy as np

from tnn._backends.opencl.calls import PACKED, STEP, Call, ceil_div
from tnn._backends.opencl.products import Products
from tnn._backends.opencl.sharing import weights_stay_in_cache
from tnn._backends.opencl.sweep_source import REDUCTIONS, Operands, SweepSource, block
from tnn._backends.opencl.tiles import CpuTiles, GpuTiles
from tnn._plan.commands import Loop, Product, Rows, Stage, VectorGradients
from tnn._plan.stores import FEED, View


class Generator:
    def __init__(self, products: Products, rows: int) -> None:
        self.products = products
        self.sharing = products.sharing
        self.tiles = products.sharing.tiles
        self.batch = rows

    def rows(self, stage: Rows, steps: int) -> Call:
        operands = Operands()
        row = ["const int t = FIRST_STEP + (uint)i / rows, b = (uint)i % rows;", *self._row(stage, operands)]
        teams = self.sharing.teams(steps * self.batch, steps * self.batch * _floats_per_row(stage))
        return _call(block("FOR_SHARE(i, (long)STEP_COUNT * rows)", row), operands, teams)

    def vector_gradients(self, stage: VectorGradients, steps: int) -> Call:
        operands, lines = Operands(), []
        for sweep in stage.sweeps:
            source = SweepSource(sweep, operands, self.tiles.v)
            adding = [f"sum{n} += {source.names[value]};" for n, (value, _) in enumerate(sweep.writes)]
            sums = [
                *(f"vec sum{n} = 0.0f;" for n in range(len(adding))),
                *block(f"FOR_TERMS({sweep.width})", source.setup + source.body + adding),
                *(
                    f"add_sum({operands.start(view)}, sum{n}, start, {sweep.width}, shared);"
                    for n, (_, view) in enumerate(sweep.writes)
                ),
            ]
            lines += block(f"FOR_SUMS({sweep.width})", sums)
        vectors = ceil_div(max(sweep.width for sweep in stage.sweeps), 16)
        return _call(lines, operands, self.sharing.teams(vectors, steps * self.batch * _floats_per_row(stage)))

    def loop(self, loop: Loop, teams: int) -> Call:
        """Rows never meet in a loop without pools, so each team takes its own through all the steps."""
        operands, stages = Operands(), []
        for stage in loop.stages:
            position = f"round - {stage.lag}"
            lines = [
                f"const int t = {position if loop.direction > 0 else f'steps - 1 - ({position})'};",
                "const int last = t >= 0 && t < steps ? bottom : top;",
            ]
            if isinstance(stage, Rows):
                lines += block("for (int b = top; b < last; b++)", self._row(stage, operands))
            else:
                assert isinstance(stage, Product)
                height = self.sharing.tile_height(ceil_div(self.batch, teams))
                lines += [
                    "const int b = top;",
                    f"multiply_own_rows({height}, last - top, {stage.x.width}, {stage.y.width},",
                    f"    {_pitched(stage.x, operands)}, {self._packed(stage, operands)},",
                    f"    {_pitched(stage.y, operands)}{self._to_fetch(loop, stage, operands)});",
                    "TEAM_BARRIER;",
                ]
            stages += block("", lines)
        rounds = f"for (int round = 0; round < steps + {max(stage.lag for stage in loop.stages)}; round++)"
        opening = "const int steps = chunk[STEPS], top = cut(rows, TEAM, TEAMS), bottom = cut(rows, TEAM + 1, TEAMS);"
        return _call([opening, *block(rounds, stages)], operands, teams)

    def product_then_rows(self, product: Stage, after: Stage) -> Call | None:
        """On a GPU, one step's product and the arithmetic after it, if that goes column by column.

        A team makes the same tile of each gate, and then has all that those columns of the sweep read.
        """
        tiles = self.tiles
        if not (isinstance(tiles, GpuTiles) and isinstance(product, Product) and isinstance(after, Rows)):
            return None
        sweep, *others = after.sweeps
        gates = {(view, offset) for view, offset in sweep.reads() if view.store is product.y.store}
        wanted = {(product.y.part(column, sweep.width), 0) for column in range(0, product.y.width, sweep.width)}
        crosses_columns = any(value.op in (*REDUCTIONS, "regroup") for value in sweep.values)
        narrow = any(value.width == 1 for value, _ in sweep.writes)
        if others or gates != wanted or crosses_columns or narrow or product.lag != after.lag:
            return None
        operands, across = Operands(), ceil_div(sweep.width, tiles.tile_n)
        row = SweepSource(sweep, operands, 1).along_row("n", f"min(n + TILE_N, {sweep.width})")
        lines = [
            "TILE_MEMORY;",
            f"const int t = step, top = TEAM / {across} * TILE_M, n = TEAM % {across} * TILE_N;",
            *block(
                f"for (int gate = n, b = top; gate < {product.y.width}; gate += {sweep.width})",
                [
                    f"multiply_tile(rows - top, {sweep.width} - n, {product.x.width}, {_pitched(product.x, operands)},",
                    f"    {self._packed(product, operands)} + gate, PACKED_PITCH({product.y.width}),",
                    f"    gate + {_pitched(product.y, operands)}, slab_a, slab_b);",
                ],
            ),
            "TEAM_BARRIER;",
            *block("for (int b = top; b < min(top + TILE_M, rows); b++)", row),
        ]
        return _call(lines, operands, across * ceil_div(self.batch, tiles.tile_m))

    def _row(self, stage: Rows, operands: Operands) -> list[str]:
        lines: list[str] = []
        for number, sweep in enumerate(stage.sweeps):
            source = SweepSource(sweep, operands, self.tiles.v)
            if number and isinstance(self.tiles, CpuTiles):
                # The first sweep waits for memory and the later ones do not, so they fetch its next row.
                again = [view for view, _ in sweep.reads() if view.width > 1 and (view, 0) in stage.sweeps[0].reads()]
                source.body += [f"PREFETCH({operands.row(view)} + {view.store.pitch} + j);" for view in again]
            lines += [*block("", source.along_row()), "TEAM_BARRIER;"]
        return lines

    def _to_fetch(self, loop: Loop, product: Product, operands: Operands) -> str:
        """What a CPU fetches during a loop's product: the widest rows read after it, or weights that are far away."""
        if not isinstance(self.tiles, CpuTiles):
            return ""
        inner = {view.store for stage in loop.stages for view in stage.writes()}
        position = loop.stages.index(product)
        cold = [
            (view.store, offset - loop.direction * (number < position))
            for number, stage in enumerate(loop.stages)
            for view, offset in stage.reads()
            if isinstance(stage, Rows) and view.store not in inner
        ]
        if not cold or not weights_stay_in_cache(loop):
            return (
                f", {self._packed(product, operands)} + {product.x.width}L * PANEL, {product.x.width * product.y.width}"
            )
        store, offset = max(cold, key=lambda read: read[0].width)
        return f", {operands.row(store.view(), offset)}, (last - top) * {store.pitch}L"

    def _packed(self, product: Product, operands: Operands) -> str:
        return operands.pointer(product, PACKED, self.products.packed_origin(product))


def _pitched(view: View, operands: Operands) -> str:
    return f"{operands.row(view)}, {view.store.pitch}"


def _floats_per_row(stage: Rows | VectorGradients) -> int:
    return sum(sweep.width * (len(sweep.loads) + len(sweep.writes)) for sweep in stage.sweeps)


def _call(lines: list[str], operands: Operands, teams: int) -> Call:
    spaces = "".join(f", __global float *space{number}" for number in range(len(operands.spaces)))
    signature = f"(CHUNK, int step, __global const long *restrict at{spaces})"
    source = "\n".join(block(signature, ["TEAM_MEMORY;", "const int rows = chunk[ROWS];", *lines]))
    return Call(source, [FEED, STEP, np.array(operands.table, np.int64), *operands.spaces], teams, generated=True)

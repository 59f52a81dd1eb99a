"""Generates kernels: a plan's fusions, strung together with the pieces in kernels/."""

from collections.abc import Callable

import numpy as np

from tnn._codegen.calls import PACKED, TEMPORARY, Call, Grid, ceil_div
from tnn._codegen.costs import floats_per_row
from tnn._codegen.families import held_size, weights_stay_in_cache
from tnn._codegen.fusion_source import FusionSource, routine_call
from tnn._codegen.kernels import CHUNK, WRITTEN, Kernel, Type
from tnn._codegen.operands import Operands, block
from tnn._codegen.products import Products
from tnn._plan.commands import Checkpoint, ColumnSums, Fusions, Loop, Product, ScanLoop, Stage, StepSums
from tnn._plan.stores import FEED, SEGMENT, View, aligned
from tnn._primitives.axes import Spread

SITE = "const long site = (long)t * rows + b;"
_TABLE = Type("long", is_pointer=True, is_alone=True)
_LONGEST_FETCH = 512  # floats
_OWN_ROWS = "const int top = cut(rows, WORK_GROUP, WORK_GROUPS), bottom = cut(rows, WORK_GROUP + 1, WORK_GROUPS);"
_ROUNDS = "for (int round = FIRST_STEP; round < FIRST_STEP + STEP_COUNT; round++)"


class Generator:
    def __init__(self, products: Products) -> None:
        self.products = products
        self.family = products.family

    def fusions(self, stage: Fusions | Checkpoint) -> Call:
        family, operands, floats = self.family, Operands(), floats_per_row(stage)
        if isinstance(stage, Fusions) and stage.once:
            lines = ["const int t = 0, b = 0;", *self._row(stage, operands)]
            return generated(lines, operands, lambda rows, steps: Grid(1), divisible=False)
        row = ["const int t = FIRST_STEP + (uint)i / rows, b = (uint)i % rows;", *self._row(stage, operands)]
        lines = block("FOR_SHARE(i, (long)STEP_COUNT * rows)", row)
        return generated(lines, operands, lambda rows, steps: family.work_groups(rows * steps, rows * steps * floats))

    def column_sums(self, stage: ColumnSums) -> Call:
        """Each sum has a row of temporaries, for what rounding has lost from it so far."""
        family, operands, used = self.family, Operands(), 0
        first, end = ("0", "1") if stage.once else (f"(long){step} * rows" for step in _steps_summed(stage))
        lines = [f"const long first_term = {first}, terms = {end};"]
        for fusion in stage.fusions:
            source = FusionSource(fusion, operands, family.tiles.v)
            clearing, adding, storing = [], [], []
            for number, (node, view) in enumerate(fusion.writes):
                lost, used = operands.pointer((TEMPORARY, used), TEMPORARY, used), used + aligned(fusion.width)
                clearing.append(f"vec sum{number} = 0.0f;")
                adding.append(f"sum{number} += {source.names[node]};")
                target = f"{operands.start(view)}, {lost}"
                storing.append(f"add_sum({target}, block == 0, sum{number}, start, {fusion.width}, shared);")
            terms = block(f"FOR_TERMS({fusion.width})", source.setup + source.body + adding)
            lines += block(f"FOR_SUMS({fusion.width})", clearing + terms + storing)
        vectors, floats = ceil_div(max(fusion.width for fusion in stage.fusions), 16), floats_per_row(stage)
        call = generated(
            lines, operands, lambda rows, steps: family.work_groups(vectors, rows * steps * floats), divisible=False
        )
        call.temporaries, call.adds_up = used, not stage.once
        return call

    def step_sums(self, stage: StepSums) -> Call:
        family, operands, floats = self.family, Operands(), floats_per_row(stage)
        steps = block("for (int t = {}; t < {}; t++)".format(*_steps_summed(stage)), self._row(stage, operands))
        lines = block("FOR_SHARE(b, rows)", steps)
        call = generated(
            lines, operands, lambda rows, steps: family.work_groups(rows, rows * steps * floats), divisible=False
        )
        call.adds_up = True
        return call

    def loop(self, loop: Loop) -> Call:
        """For a loop whose rows never meet: each work-group takes its own through all the rounds that are launched."""
        if isinstance(loop, ScanLoop):
            return self._scan(loop)
        operands, stages, cores = Operands(), [], self.family.cores
        for stage in loop.stages:
            position = f"round - {stage.lag}"
            step = f"const int t = {position if loop.direction > 0 else f'steps - 1 - ({position})'};"
            last = "const int last = t >= 0 && t < steps ? bottom : top;"
            stages += block("", [step, last, *self._at_step(loop, stage, operands)])
        lines = ["const int steps = chunk[STEPS];", _OWN_ROWS, *self._holding(loop, operands), *block(_ROUNDS, stages)]
        return generated(lines, operands, lambda rows, steps: Grid(min(rows, cores)))

    def _scan(self, scan: ScanLoop) -> Call:
        """With no product to share, a work-group takes one part of one row at a time, which stays in its cache."""
        family, operands, forwards = self.family, Operands(), scan.direction > 0
        has_products = any(isinstance(stage, Product) for stage in scan.stages)

        def stages(own: list[Stage]) -> list[str]:
            return [line for stage in own for line in block("", self._at_step(scan, stage, operands, scan.parts))]

        def over_segment(own: list[Stage], upwards: bool) -> list[str]:
            turns = "t = low; t < high; t++" if upwards else "t = high - 1; t >= low; t--"
            fetching = [] if has_products else _fetch_next_step(own, operands, scan.parts, 1 if upwards else -1)
            return block(f"for (int {turns})", fetching + stages(own)) if own else []

        number = "round" if forwards else f"(steps - 1) / {SEGMENT} - round"
        starts_low = forwards != bool(scan.replay)
        segment = [
            f"const int low = ({number}) * {SEGMENT}, high = min(low + {SEGMENT}, steps), last = bottom;",
            *block("", [f"const int t = {'low' if starts_low else 'high - 1'};", *stages(scan.checkpoints)]),
            *over_segment(scan.replay, not forwards),
            *over_segment(scan.body, forwards),
        ]
        lines, rounds = ["const int steps = chunk[STEPS];"], block(_ROUNDS, segment)
        if has_products:
            lines += [_OWN_ROWS, *self._holding(scan, operands), *rounds]
            return generated(lines, operands, lambda rows, steps: Grid(min(rows, family.cores)))
        own = f"const int top = unit / {scan.parts}, bottom = top + 1, part = unit % {scan.parts};"
        lines += block(f"FOR_SHARE(unit, (long)rows * {scan.parts})", [own, *rounds])
        floats = SEGMENT * sum(map(floats_per_row, scan.stages))
        return generated(
            lines, operands, lambda rows, rounds: family.work_groups(rows * scan.parts, rows * rounds * floats)
        )

    def _at_step(self, loop: Loop, stage: Stage, operands: Operands, parts: int = 1) -> list[str]:
        """A loop's stage, for the rows from `top` to `last`."""
        if isinstance(stage, Product):
            return self._own_rows(loop, stage, operands)
        assert isinstance(stage, Fusions | Checkpoint)
        return block("for (int b = top; b < last; b++)", self._row(stage, operands, parts))

    def _row(self, stage: Fusions | Checkpoint, operands: Operands, parts: int = 1) -> list[str]:
        lines = [SITE]
        if isinstance(stage, Checkpoint):
            own = stage.state.width // parts
            ends = [operands.row(stage.state), operands.row_of_segment(stage.saved)][:: 1 if stage.saves else -1]
            source, target = (end + f" + part * {own}" * (parts > 1) for end in ends)
            return [*lines, f"copy_columns({source}, {target}, {own});", "BARRIER;"]
        first_reads = stage.fusions[0].loads.values()
        for number, fusion in enumerate(stage.fusions):
            if fusion.routine:
                lines += [routine_call(fusion, operands), "BARRIER;"]
                continue
            # The first fusion waits for memory and the later ones do not, so they fetch its next row.
            again = [view for view in fusion.loads.values() if number and view in first_reads and _is_streamed(view)]
            fetching = [f"PREFETCH({operands.row(view)} + {view.store.pitch} + j);" for view in again]
            lines += [*self.family.along_row(fusion, operands, parts, fetching), "BARRIER;"]
        return lines

    def _own_rows(self, loop: Loop, product: Product, operands: Operands) -> list[str]:
        x, depth, width = product.x, product.depth, product.width
        if self.family.takes_repeats_as_rows(product):
            return self._by_sites(product, operands)
        rows = f"t - {x.shift} < steps ? last - top : 0" if x.shift < 0 else "last - top"
        y, packed = f"p * {width} + {pitched(product.y, operands)}", self._packed(product, operands)
        packed += f" + p / {product.parts.repeats} * {self.products.group_size(product)}L"
        lines = [
            f"multiply_own_rows({rows}, {depth}, {width}, p * {depth} + {pitched(x, operands)},",
            f"    {packed}, {y}, {self._to_fetch(loop, product, operands)}, t);",
        ]
        if (held := self.family.held_weights(loop)).size:
            own = f"held + {held.origins[product]} + p / {product.parts.repeats} * {held_size(product)}"
            lines = [
                f"multiply_by_held({rows}, {depth}, {width}, p * {depth} + {pitched(x, operands)},",
                f"    {own}, {y});",
            ]
        if x.shift:
            lines.append(f"clear_unfound(chunk, site, last - top, {x.shift}, {y}, {width});")
        parts = block(f"for (int p = 0; p < {product.parts.number}; p++)", lines)
        return ["const int b = top;", SITE, *parts, "BARRIER;"]

    def _by_sites(self, product: Product, operands: Operands) -> list[str]:
        """Each site's repeats as the rows, in blocks that stay in the cache while the weights pass."""
        (groups, repeats), depth, width = product.parts, product.depth, product.width
        packed, first = self._packed(product, operands), f"(p * {repeats} + m)"
        call = [
            f"multiply_own_rows(min({repeats} - m, 8 * TILE_ROWS), {depth}, {width},",
            f"    {first} * {depth} + {operands.row(product.x)}, {depth},",
            f"    {packed} + p * {self.products.group_size(product)}L,",
            f"    {first} * {width} + {operands.row(product.y)}, {width}, {packed}, 0, 0);",
        ]
        blocks = block(f"for (int m = 0; m < {repeats}; m += 8 * TILE_ROWS)", call)
        site = [SITE, *block(f"for (int p = 0; p < {groups}; p++)", blocks)]
        return [*block("for (int b = top; b < last; b++)", site), "BARRIER;"]

    def _holding(self, loop: Loop, operands: Operands) -> list[str]:
        """Loads the loop's weights into local memory, if they fit."""
        held, lines = self.family.held_weights(loop), []
        for origin, product in {origin: product for product, origin in held.origins.items()}.items():
            source = f"{self._packed(product, operands)} + group * {self.products.group_size(product)}"
            loading = (
                f"hold({source}, {product.depth}, {product.width}, held + {origin} + group * {held_size(product)});"
            )
            lines += block(f"for (int group = 0; group < {product.parts.groups}; group++)", [loading])
        return [f"__local float4 held[{held.size}];", *lines, "BARRIER;"] if lines else []

    def _to_fetch(self, loop: Loop, product: Product, operands: Operands) -> str:
        """What a CPU fetches during a loop's product: the widest rows read after it, or weights that are far away."""
        inner = {view.store for stage in loop.stages for view in stage.writes()}
        position = loop.stages.index(product)
        cold = [
            view.store.view()._replace(shift=view.shift - loop.direction * (number < position))
            for number, stage in enumerate(loop.stages)
            for view in stage.reads()
            if isinstance(stage, Fusions) and view.store not in inner and not view.store.invariant
        ]
        if not cold or not weights_stay_in_cache(loop):
            return f"{self._packed(product, operands)} + {product.depth}L * PANEL, {product.depth * product.width}"
        widest = max(cold, key=lambda view: view.width)
        return f"{operands.row(widest)}, (last - top) * {widest.store.pitch}L"

    def _packed(self, product: Product, operands: Operands) -> str:
        return operands.pointer(product, PACKED, self.products.packed_origin(product))


def _steps_summed(stage: ColumnSums | StepSums) -> list[str]:
    """The first that a launch covers, and the one after its last."""
    ends = ["FIRST_STEP", "(FIRST_STEP + STEP_COUNT)"]
    return [f"(({step} + {SEGMENT - 1}) / {SEGMENT})" for step in ends] if stage.of_segments else ends


def pitched(view: View, operands: Operands) -> str:
    return f"{operands.row(view)}, {view.store.pitch}"


def _fetch_next_step(stages: list[Stage], operands: Operands, parts: int, direction: int) -> list[str]:
    """A part's small operands lie far apart from step to step, where no processor would think to look."""
    runs: dict[tuple[View, int], None] = {}  # The first part's columns, and how far on each next part's are.
    for fusion in (fusion for stage in stages if isinstance(stage, Fusions) for fusion in stage.fusions):
        for view in (*fusion.loads.values(), *(view for _, view in fusion.writes)):
            runs[view.part(0, view.width // parts or 1), view.width // parts] = None
        for node in fusion.computed():
            if isinstance(node.primitive, Spread) and (pattern := node.primitive.pattern).dims:
                (size, stride, _), *rest = pattern.dims
                span = 1 + sum((dim.size - 1) * dim.stride for dim in rest) + (-(-size // parts) - 1) * stride
                runs[fusion.gathered[node.args[0]].part(pattern.start, span), size // parts * stride] = None
    lines = [
        f"fetch({operands.row(view._replace(shift=view.shift - direction))} + part * {pace}, {view.width});"
        for view, pace in runs
        if 0 < view.width <= _LONGEST_FETCH and not (view.store.invariant or view.store.rolls or view.store.transient)
    ]
    return block("", ["const int b = top;", SITE, *lines])


def _is_streamed(view: View) -> bool:
    return view.width > 1 and not (view.store.invariant or view.store.rolls)


def generated(lines: list[str], operands: Operands, grid: Callable[[int, int], Grid], divisible: bool = True) -> Call:
    spaces = {f"space{number}": space for number, space in enumerate(operands.spaces)}
    signature = ("chunk", CHUNK), ("at", _TABLE), *((name, WRITTEN) for name in spaces)
    body = "\n".join(block("", ["LOCAL_MEMORY;", "const int rows = chunk[ROWS];", *lines]))
    args = {"chunk": FEED, "at": np.array(operands.table, np.int64), **spaces}
    return Call(Kernel(signature, body=body), args, grid, divisible=divisible)

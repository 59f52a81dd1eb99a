"""The source of a fusion along one row: the loops round its nodes, and its writes.

A CPU takes all of a fusion's reductions in one nest of loops, a vector at a time. A GPU takes each on its own, since
its threads must share out the columns that it keeps. Inside a scan, both cover just the run of columns numbered `part`.
"""

import math
from itertools import pairwise

from tnn._codegen.fusion_source import FORMS, FusionSource, Reduction
from tnn._codegen.operands import Operands, block
from tnn._plan.commands import Fusion
from tnn._plan.stores import SEGMENT, View
from tnn._primitives.arithmetic import ChainRule, Multiply
from tnn._primitives.axes import Reduce, ReduceSum, RunningSum, Spread
from tnn._primitives.by_row import StepTotal
from tnn._primitives.node import Node
from tnn._primitives.pattern import Dim, Pattern
from tnn._primitives.reductions import RowReduction, SegmentSum

Writes = list[tuple[Node, View]]

_ROLLED = '_Pragma("unroll 1")'
# No result needs this barrier. But PoCL 3 loses writes if threads that went different ways meet a loop before one.
_REJOIN = "BARRIER;"
_UNROLLED = 4  # Vectors, in the innermost loop of a nest.
_SHORTEST_RUN = 4  # Columns. It is no use cutting every node's vectors shorter than this for the sake of one read.


class RowSource(FusionSource):
    """With `parts`, the outermost loop is the caller's."""

    def along_row(self, first: str = "0", last: str | None = None, *, parts: int = 1) -> list[str]:
        """The whole fusion of one site or, with a single loop, of some of its columns."""
        self._add_writes(parts)
        if all(node.width == 1 for node, _ in self.fusion.writes) and self.fusion.width == 1:
            return self.setup + self._closing[0]
        loop = f"for (int start = {first} + THREAD * V; start < {last or self.sizes[-1]}; start += THREADS * V)"
        is_short = len(self.sizes) > 1 and self.sizes[-1] <= _UNROLLED * self.v
        lines = [self.loop_hint(is_short), *block(loop, self.body)]
        for level in range(len(self.sizes) - 1, 0, -1):
            inside, counter = [*self.levels[level], *lines, *self._closing[level]], f"i{level - 1}"
            if level == 1 and parts > 1:
                lines = [f"const int {counter} = part;", *inside]
            else:
                turns = f"int {counter} = 0; {counter} < {self.sizes[level - 1]}; {counter}++"
                lines = [self.outer_hint(), *block(f"for ({turns})", inside)]
        return [*self.setup, *lines, *self._closing[0]]

    def at_column(self) -> list[str]:
        """Just the column `start`, of a fusion that crosses no columns."""
        self._add_writes(1)
        return self.setup + self.body

    def loop_hint(self, is_short: bool) -> str:
        return '_Pragma("unroll")' if is_short else _ROLLED

    def outer_hint(self) -> str:
        return _ROLLED

    def sum_along(self, node: Node, form: Reduction, to: str, level: int) -> str:
        """Add its terms up over the loops from this level on. It returns the total."""
        self.levels[level].append(f"vec {to}_sum = {form.start};")
        self.body.append(f"{to}_sum = {self.with_term(node, f'{to}_sum')};")
        return f"{form.finish}({to}_sum, shared)"

    def _add_writes(self, parts: int) -> None:
        self._callers_loops = int(parts > 1)
        self._closing: list[list[str]] = [[] for _ in self.levels]
        overlaps = f"(i{len(self.sizes) - 1} + LANE_NUMBERS >= start) & " * bool(self.sizes[-1] % self.count)
        self.body.append(f"const ivec fresh = {overlaps}(LANE_NUMBERS < {self.count});")
        for number, (node, view) in enumerate(self.fusion.writes):
            row = self.operands.row_of_segment if isinstance(node.primitive, SegmentSum) else self.operands.row
            self.setup.append(f"__global float *const to{number} = {row(view)};")
            self._write(node, f"to{number}", parts)

    def _write(self, node: Node, to: str, parts: int) -> None:
        name, count = self.names[node], self.count
        match node.primitive if node not in self.fusion.loads else None:
            case RowReduction():
                self._reduce(node, Pattern.of([Dim(self.fusion.width, 0)]), to, parts)
            case Reduce(pattern):
                self._reduce(node, pattern, to, parts)
            case SegmentSum(direction):
                opens = f"t % {SEGMENT} == 0" if direction > 0 else f"(t + 1) % {SEGMENT} == 0 || t + 1 == chunk[STEPS]"
                self._add_to(node, to, opens)
            case StepTotal():
                self._add_to(node, to, "t == 0")
            case _ if node.width == 1:
                self._closing[0].append(f"if (THREAD == 0) *{to} = first_lane({name});")
            case primitive:
                self.body.append(f"store_part({to} + j, {name}, {count});")
                if isinstance(primitive, RunningSum):
                    shape = f"{node.width}, {primitive.length}, {primitive.inner}, {int(primitive.backwards)}"
                    self._closing[0] += ["BARRIER;", f"add_up_along({to}, {shape});"]

    def _add_to(self, node: Node, to: str, opens: str) -> None:
        """A sum over steps, which is kept in memory. It starts again at a step that `opens`."""
        name, count = self.names[node], self.count
        if node.width == 1:
            self._closing[0].append(f"if (THREAD == 0) *{to} = first_lane({name}) + ({opens} ? 0.0f : *{to});")
            return
        self.setup.append(f"const bool {to}_opens = {opens};")
        total = self.with_term(node, f"load_part({to} + j, {count})")
        self.body.append(f"store_part({to} + j, {to}_opens ? {name} : {total}, {count});")

    def _reduce(self, node: Node, pattern: Pattern, to: str, parts: int) -> None:
        """The innermost loops that it reduces add up in a register, and any others in memory."""
        form, term, strides = _reduction(node), self.names[node], self.factors(pattern)
        assert strides is not None
        kept_levels = max((number + 1 for number, stride in enumerate(strides) if stride), default=0)
        revisits, place = not all(strides[:kept_levels]), f"{to} + {pattern.start} + {self.sum_of(strides)}"
        if revisits or pattern.reached < node.width:
            own = node.width // parts
            self.setup.append(f"fill({to}{f' + part * {own}' * (parts > 1)}, {own}, {form.start});")
        if kept_levels < len(strides):
            finished = self.sum_along(node, form, to, kept_levels)
            if self.sums_by_vectors(node, strides[:kept_levels]):
                lane = f"i{kept_levels - 1} % V"
                self.setup.append(f"vec {to}_sums[V];")
                self._closing[kept_levels] += [
                    f"{to}_sums[{lane}] = {to}_sum;",
                    f"if ({lane} == V - 1) store({place} - (V - 1), sum_each({to}_sums));",
                ]
                return
            total = f"{to}_total"
            self._closing[kept_levels] += [
                f"const float {total} = {finished};",
                f"if (THREAD == 0) *({place}) = {form.scalar.format(f'*({place})', total) if revisits else total};",
            ]
        else:
            if revisits:
                self.body.append(f"const vec {to}_sum = load_strided({place}, {strides[-1]}, {self.count});")
                term = self.with_term(node, f"{to}_sum")
            self.body.append(f"store_strided({place}, {strides[-1]}, {term}, {self.count});")

    def with_term(self, node: Node, total: str) -> str:
        """A product goes straight into a sum, as one instruction. Any other node must round as it does elsewhere."""
        form, (term,) = _reduction(node), node.args
        if form is not FORMS[ReduceSum] or term in self.fusion.loads or not isinstance(term.primitive, Multiply):
            return form.step.format(total, self.names[node])
        first, second = self._args(term)
        counts = f"fresh & ({first} != 0.0f)" if isinstance(term.primitive, ChainRule) else "fresh"
        return f"{counts} ? {total} + {first} * {second} : {total}"

    def sums_by_vectors(self, node: Node, kept: list[int]) -> bool:
        """Whether its results come a whole vector's worth after another, so their lanes can be added up together."""
        is_in_order = all(kept) and kept[-1:] == [1] and len(kept) > self._callers_loops
        return isinstance(node.primitive, ReduceSum) and is_in_order and self.sizes[len(kept) - 1] % self.v == 0


def in_nests(
    fusion: Fusion, operands: Operands, v: int, parts: int, fetching: list[str], kind: type[RowSource] = RowSource
) -> list[str]:
    """Reductions that cut the row up in ways that clash, such as 2 x 3 and 3 x 2, get a nest each.

    `fetching` is done for each vector.
    """
    whole = {1, fusion.width // parts, fusion.width}
    nests: list[tuple[set[int], Writes]] = [(set(whole), [])]
    for node, view in fusion.writes:
        own = (
            _cuts(node.primitive.pattern) if isinstance(node.primitive, Reduce) and node not in fusion.loads else set()
        )
        if not any(_is_nest(cuts | own) for cuts, _ in nests):
            nests.append((set(whole), []))
        cuts, writes = next(nest for nest in nests if _is_nest(nest[0] | own))
        cuts |= own
        writes.append((node, view))
    lines = []
    for cuts, writes in nests:
        own_fusion = fusion if len(nests) == 1 else fusion.only(writes)
        for pattern in (n.primitive.pattern for n in own_fusion.computed() if isinstance(n.primitive, Spread)):
            is_worth_it = len(pattern.dims) > 1 and pattern.dims[-1].size >= _SHORTEST_RUN
            if is_worth_it and pattern.dims[-1][1:] in ((0, 0), (1, 0)) and _is_nest(cuts | _cuts(pattern)):
                cuts |= {cut for cut in _cuts(pattern) if cut < fusion.width // parts}  # `part` stays outermost.
        sizes = [outer // inner for outer, inner in pairwise(sorted(cuts, reverse=True))]
        sizes += [1] * (parts == fusion.width > 1)
        source = kind(own_fusion, operands, v, sizes)
        source.body += fetching
        lines += block("", source.along_row(parts=parts))
    return lines


def by_threads(fusion: Fusion, operands: Operands, threads: int, parts: int) -> list[str]:
    lines, own = [], fusion.width // parts
    if others := [(node, view) for node, view in fusion.writes if not _is_reduce(node, fusion)]:
        span = (f"part * {own}", f"(part + 1) * {own}") if parts > 1 else ()
        lines += block("", RowSource(fusion.only(others), operands, 1).along_row(*span))
    for node, view in fusion.writes:
        if _is_reduce(node, fusion):
            source = FusionSource(fusion.only([(node, view)]), operands, 1)
            lines += [_REJOIN] * bool(lines)
            lines += block("", _reduce_by_threads(source, node, operands.row(view), threads, parts))
    return lines


def _reduce_by_threads(source: FusionSource, node: Node, row: str, threads: int, parts: int) -> list[str]:
    """Each thread makes results of its own or, where those are too few, the threads share each result's terms."""
    assert isinstance(node.primitive, Reduce)
    pattern, form = node.primitive.pattern, _reduction(node)
    kept = [(dim.size, unit, dim.stride) for unit, dim in pattern.placed() if dim.stride]
    reduced = [(dim.size, unit, 0) for unit, dim in pattern.placed() if not dim.stride]
    results, terms = pattern.reached // parts, pattern.width // pattern.reached
    share_terms = 8 * results <= min(threads, terms)
    first = f"part * {results}" if parts > 1 else "0"

    term = [f"const int start = {_moved('result', kept, 1)} + {_moved('term', reduced, 1)};", *source.body]
    term.append(f"sum = {form.scalar.format('sum', source.names[node])};")
    write, start = f"to[{pattern.start} + {_moved('result', kept, 2)}] = sum;", f"float sum = {form.start};"
    if share_terms:
        each = [start, *block(f"for (int term = THREAD; term < {terms}; term += THREADS)", term)]
        each += [f"sum = {form.finish}(sum, shared);", f"if (THREAD == 0) {write}", _REJOIN]
        loop = block(f"for (int result = {first}; result < {first} + {results}; result++)", each)
    else:
        each = [start, *block(f"for (int term = 0; term < {terms}; term++)", term), write]
        loop = block(f"for (int result = {first} + THREAD; result < {first} + {results}; result += THREADS)", each)
    gaps = [f"fill(to, {node.width}, 0.0f);", "BARRIER;"] * (pattern.reached < node.width)
    return [*source.setup, f"__global float *const to = {row};", *gaps, *loop]


def _moved(counter: str, dims: list[tuple[int, int, int]], field: int) -> str:
    """With the counter running through the dims' sizes, the sum of its digits, each times that field of its dim."""
    units = [math.prod(dim[0] for dim in dims[number + 1 :]) for number in range(len(dims))]
    return " + ".join(f"{counter} / {u} % {dim[0]} * {dim[field]}" for u, dim in zip(units, dims, strict=True)) or "0"


def _is_reduce(node: Node, fusion: Fusion) -> bool:
    return isinstance(node.primitive, Reduce) and node not in fusion.loads


def _reduction(node: Node) -> Reduction:
    form = FORMS[type(node.primitive)]
    assert isinstance(form, Reduction)
    return form


def _cuts(pattern: Pattern) -> set[int]:
    return {unit for unit, _ in pattern.placed()}


def _is_nest(cuts: set[int]) -> bool:
    return all(outer % inner == 0 for inner, outer in pairwise(sorted(cuts)))

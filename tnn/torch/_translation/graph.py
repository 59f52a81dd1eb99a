"""A probed step in the operators that TNN lowers. What is the same at every step, PyTorch has worked out already."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tnn._primitives.arithmetic import is_subnormal
from tnn.torch._arguments import HELD_EXACTLY
from tnn.torch._nested import leaves
from tnn.torch._probe.inspecting import READS
from tnn.torch._probe.probing import SHARED_MEMORY, Probe
from tnn.torch._probe.recording import Call, Number, Record, Ref, memory_of, schema_of
from tnn.torch._refusals import Lacking, Obstacle
from tnn.torch._translation.decompositions import FILLS, TAKE_TENSORS, decomposition_for
from tnn.torch._translation.expressions import RESHAPES, Expression, Expressions, expressions_in, in_order, with_inputs
from tnn.torch._translation.operators import OPERATORS, Kind, wants_as_it_is

_VIEWS_OF_WEIGHTS = RESHAPES | {"expand", "permute", "repeat", "t", "transpose"}  # Kernels need no copy for these.
_CHOOSE_ONE = {"all", "any", "amax", "amin", "max", "min", "_is_all_true", "_is_any_true"}
_LINEAR = RESHAPES | {"detach", "diagonal", "expand", "flip", "mean", "neg", "permute", "select", "slice", "split"}
_LINEAR |= {"sum", "t", "transpose", "_to_copy", "unbind"}
_NEED_AN_AXIS = {"gather", "index_fill", "index_select", "scatter", "scatter_add", "unfold"}
_NO_TERMS = "condition", "mask", "indices", "alpha"
_DTYPES = {float: torch.float32, int: torch.int64, bool: torch.bool}
_BY_VALUES = "{} gives a shape that depends on a tensor's values, and TNN's shapes are fixed", "Use torch.where."


class Graph:
    """`order` holds all that the step's results need, inputs first."""

    def __init__(self, probe: Probe, rows: int) -> None:
        assert probe.inspection
        self.record, self.obstacles = (record := probe.record), probe.all_obstacles()
        self.fixed: dict[int, float] = {}  # The numbers that it holds for only as they are,
        self.counting: list[Ref] = []  # and the tensors that must go on counting 0, 1, 2 and so on.
        self.checks: list[Expression] = []
        self.within_rows: set[Expression] = set()  # Reductions of a check, which may take each row on its own.
        self._rows, self._inspection = rows, probe.inspection
        self._decomposed: dict[int, tuple[Any, list[Expression]]] = {}
        self._within: dict[Expression, frozenset[str]] = {}  # The operators whose decompositions it comes from.

        roles, seeds = probe.roles, {seed for function in record.functions for seed in function.seeds}
        changing = {*roles.xs, *seeds, *(old for old, new in roles.state if old != new or old in record.overwritten)}
        inputs = {}
        for ref, (shape, dtype, requires_grad, _) in record.outside.items():
            kind = "seed" if ref in seeds else "input" if ref in changing else "given"
            own = inputs[ref] = Expression(kind, {}, tuple(shape), dtype)
            own.tensor, own.of_step, own.learns = ref, ref in changing, requires_grad and record.is_learning
        found = Expressions(record, inputs, self._number, self._inspection.locations.__getitem__)
        self.xs, self.contexts = ([inputs[ref] if ref else None for ref in refs] for refs in (roles.xs, roles.contexts))
        self.state = [(inputs[old] if old else None, found.values[new]) for old, new in roles.state]
        self.ys = [found.values[ref] for ref in roles.ys]
        self.from_contexts = _following(filter(None, self.contexts), found.values.values())
        self.keeps_subnormals = self._has_subnormals()
        self._refuse_the_unseen(probe, found)
        for read in found.reads:
            self._note_read(*read)
        self.order = self.reordered(self._simplify)
        self.obstacles += [each.obstacle for each in self.order if each.obstacle]
        given = (record.tensors[each.tensor.number] for each in self.order if each.name == "given" and each.tensor)
        if any(tensor.layout != torch.strided for tensor in given):
            self.obstacles.append(Obstacle("TNN's kernels take no sparse tensor", "Use .to_dense()."))

    def reordered(self, visit: Callable[[Expression], None] = lambda _: None) -> list[Expression]:
        carried = [new for old, new in self.state if new.of_step or (old and old.of_step)]
        return in_order(chain(self.ys, carried, self.checks), visit)  # A visit may add a check.

    def is_linear(self, gradient: Expression) -> bool:
        """In the seeds, so that it can be taken in parts and added up. In doubt, it is not."""
        order = in_order([gradient])
        seeded = _following((each for each in order if each.name == "seed"), order)

        def is_zero(each: Expression) -> bool:
            if each.name in ("number", "constant"):
                return each.args["value"] == 0
            if each.tensor and not each.of_step:
                return not self.record.tensors[each.tensor.number].any()
            return FILLS.get(each.name) == 0 or (each.name in _LINEAR and is_zero(each.source))

        def keeps(each: Expression) -> bool:
            own = [name for name, value in each.args.items() if not seeded.isdisjoint(expressions_in([value]))]
            if each.name in ("mul", "mm", "bmm", "mv") or each.name.endswith("_backward"):
                return own in (["self"], ["other"], ["mat2"], ["vec"], ["grad_output"])
            if each.name in ("add", "sub", "cat", "stack", "where", "masked_fill", "index_put", "written"):
                terms = expressions_in(value for name, value in each.args.items() if name not in _NO_TERMS)
                return all(term in seeded or is_zero(term) for term in terms)
            return each.name in ("seed", *_LINEAR, *FILLS) or (each.name == "div" and own == ["self"])

        return gradient in seeded and all(keeps(each) and each.dtype.is_floating_point for each in seeded)

    def _number(self, number: Number) -> Expression:
        return Expression(
            "number", {"place": number.number, "value": self.record.numbers[number.number]}, (), _DTYPES[number.kind]
        )

    def _has_subnormals(self) -> bool:
        given = (each for call in self.record.calls for each in leaves((call.args, call.kwargs)) if type(each) is float)
        lone = (own.item() for own in self.record.tensors if own.numel() == 1 and own.is_floating_point())
        return any(map(is_subnormal, (*given, *lone)))

    def _refuse_the_unseen(self, probe: Probe, found: Expressions) -> None:
        """What the record leaves out, or shows otherwise than it is."""
        record = self.record
        for tensor, obstacle in self._inspection.if_of_step:
            is_made = (ref := record.find(tensor)) and ref not in record.outside and "autograd" in obstacle.problem
            is_changing = any(tensor is each for each in probe.changing)  # No operator need have read it.
            if is_changing or (ref and ref in found.values and (found.values[ref].of_step or is_made)):
                self.obstacles.append(obstacle)
        memory = {ref: memory_of(record.tensors[ref.number]) for ref in found.values}
        changing = {memory[ref] for ref, value in found.values.items() if value.of_step}
        changing.update(map(memory_of, probe.changing))
        unknown = [ref for ref in record.outside if ref in memory and not probe.was_there(record.tensors[ref.number])]
        if any(memory[ref] in changing - {0} and not found.values[ref].of_step for ref in unknown):
            self.obstacles.append(SHARED_MEMORY)
        for ref in record.overwritten.keys() & map(record.find, probe.read_only):
            location = found.values[ref].location
            self.obstacles.append(Obstacle("TNN cannot change xs in place", "Write x = x + h for x += h.", location))
        for whole in probe.wholes.values():
            value = found.values.get(record.find(whole))  # type: ignore[arg-type]
            if (value and value.of_step) or any(whole is each for each in probe.changing):
                problem = "TNN cannot take a slice that moves with the step of a tensor that changes with it too"
                self.obstacles.append(Obstacle(problem, "Index it with a tensor."))
        for output in (each for each in found.functions if not each.of_step):
            if not all(map(self.is_linear, output.args["gradients"])):
                problem = "TNN adds a weight's gradient up over all steps, too late for a backward that is not linear"
                self.obstacles.append(Obstacle(problem, "Apply the function before the loop.", output.location))

    def _note_read(self, position: int, call: Call, args: dict[str, Any]) -> None:
        name, location = schema_of(call.operator).name, self._inspection.locations[position]
        read = Expression(name, args, (), torch.bool, location=location, of_step=True)
        if name == "_linalg_check_errors" or not any(each.of_step for each in read.inputs):
            return
        if position not in self._inspection.only_raise and name != "_assert_async":
            self.obstacles.append(read.refused("TNN cannot branch on a tensor's value, or take it as a number", READS))
        elif call.results or name == "_assert_async":
            if name in ("equal", "allclose"):
                shape = torch.broadcast_shapes(*(each.shape for each in read.inputs))
                pairs = read.following("eq" if name == "equal" else "isclose", args, shape=tuple(shape))
                pairs.operator = torch.ops.aten.isclose.default
                args = {"self": read.following("all", {"self": pairs})}
            expected = call.results[0] if call.results else True
            self.checks.append(read.following("check", {"self": self._by_row(args["self"]), "expected": expected}))
        elif not location or location.function != "one_hot":
            self.obstacles.append(read.refused("TNN cannot take a tensor's value as a number", READS))

    def _by_row(self, tested: Expression) -> Expression:
        """What is true of each row's least, largest, `any` or `all` is true of the batch's, which is one of those."""
        changing = [each for each in tested.inputs if each.of_step]
        if tested.name in _CHOOSE_ONE and math.prod(tested.shape) == 1:
            tested = replace(tested, name=tested.name.strip("_").removeprefix("is_").removesuffix("_true"))
            self.within_rows.add(tested)
        elif len(changing) == 1 and math.prod(changing[0].shape) == 1:
            tested = replace(
                tested, args=with_inputs(tested.args, lambda each: self._by_row(each) if each.of_step else each)
            )
        return tested

    def _simplify(self, each: Expression) -> None:
        if each.name in ("seed", "input", "given", "number", "constant"):
            return
        if each.name in FILLS and not each.obstacle:
            fill = each.args.get(FILLS[each.name], FILLS[each.name])  # type: ignore[arg-type]
            each.become(fill if isinstance(fill, Expression) else _constant(fill))
        elif each.tensor and not each.of_step and not _is_view_of_weights(each):
            each.name, each.args, each.obstacle = "given", {}, None
            return
        elif each.dtype not in HELD_EXACTLY:
            each.obstacle = each.refused(f"TNN has no {each.dtype}, which {{}} gives", "Keep to float32.")
            each.name = "unknown"
            return
        elif each.name in _NEED_AN_AXIS and not each.source.shape:
            each.obstacle = each.refused("TNN has no operator for {} of a tensor with no axes")
            each.name = "unknown"
        elif each.name == "copy":  # What it overwrites is not needed.
            each.become(each.args["src"])
        elif each.name in ("index", "index_put"):
            self._prepare_indexing(each)
        if not each.obstacle and (rule := decomposition_for(each, self._rows, self._within.get(each, frozenset()))):
            self._decompose(each, rule)
        if each.name not in OPERATORS:
            is_shaped_by_values = torch.Tag.dynamic_output_shape in getattr(each.operator, "tags", ())
            each.obstacle = each.obstacle or (
                each.refused(*_BY_VALUES) if is_shaped_by_values else each.refused("TNN has no operator for {}")
            )
            each.name = "unknown"
            return
        is_in_floats = any(own.dtype.is_floating_point for own in (each, *each.inputs))
        for name, number in each.args.items():
            if isinstance(number, Expression) and number.name == "number":
                is_cast = each.name == "_to_copy" and not each.dtype.is_floating_point
                if is_cast or not is_in_floats or wants_as_it_is(each.name, name, number.args["value"]):
                    self._fix(number)
                else:
                    number.dtype = torch.float32

    def _fix(self, number: Expression) -> Any:
        if (place := number.args.get("place")) is not None:
            self.fixed[place] = number.args["value"]
        number.name, number.args = "constant", {"value": number.args["value"]}
        return number.args["value"]

    def _prepare_indexing(self, each: Expression) -> None:
        indices = each.args["indices"]
        if masks := [own for own in indices if own and own.dtype in (torch.bool, torch.uint8)]:
            values = each.args.get("values")
            rest = len(each.shape) - len(indices) + 1 - len(masks[0].shape)
            if (
                values
                and not any(indices[:-1])
                and not each.args.get("accumulate")
                and (values := self._unmasked(values, each, rest))
            ):
                mask = masks[0].following("view", {"self": masks[0]}, shape=masks[0].shape + (1,) * rest)
                each.name, each.args = "where", {"condition": mask, "self": values, "other": each.args["self"]}
            else:
                each.obstacle = each.refused(*_BY_VALUES)
            return
        for axis, index in enumerate(indices if len(indices) - indices.count(None) > 1 else ()):
            tensor = self.record.tensors[index.tensor.number] if index and index.tensor and not index.of_step else None
            if tensor is not None and tensor.numel() == each.source.shape[axis] and counts(tensor):
                self.counting.append(index.tensor)
                each.args = each.args | {"counted": axis}
                return

    def _unmasked(self, values: Expression, put: Expression, rest: int) -> Expression | None:
        """In x[mask] = f(y[mask]), the same function of all of y."""

        def is_selection(each: Expression) -> bool:
            return each.name == "index" and self._is_same(each.args["indices"], put.args["indices"])

        if is_selection(values):
            return values.source
        if not any(map(is_selection, in_order([values]))):
            if math.prod(values.shape) == 1 and values.shape:
                return values.following("view", {"self": values}, shape=())
            return values if len(values.shape) <= rest else None
        args = with_inputs(values.args, lambda each: self._unmasked(each, put, rest))
        is_lacking = any(args[name] is None is not own for name, own in values.args.items())
        is_pointwise = values.name in OPERATORS and OPERATORS[values.name].kind is Kind.POINTWISE
        return values.following(values.name, args, shape=put.shape) if is_pointwise and not is_lacking else None

    def _is_same(self, one: Any, other: Any) -> bool:
        """A mask is often worked out afresh each time that it is used."""
        if isinstance(one, tuple) and isinstance(other, tuple):
            return len(one) == len(other) and all(map(self._is_same, one, other))
        if one is other or not (isinstance(one, Expression) and isinstance(other, Expression)):
            return bool(one == other)
        if {one.name, other.name} <= {"number", "constant"}:
            return bool(self._fix(one) == self._fix(other))
        is_alike = (one.name, one.part, one.dtype, [*one.args]) == (other.name, other.part, other.dtype, [*other.args])
        is_drawn = torch.Tag.nondeterministic_seeded in getattr(one.operator, "tags", ()) or not one.operator
        return is_alike and not is_drawn and self._is_same((*one.args.values(),), (*other.args.values(),))

    def _decompose(self, each: Expression, rule: Callable[..., Any]) -> None:
        """Run the rule on ones, with zeros for indices, and take its record."""
        if (key := id(each.args)) not in self._decomposed:
            record, inputs = Record(), dict[Ref, Expression]()

            def stand_in(own: Expression) -> Any:
                if own.name in ("number", "constant") and not (each.name in TAKE_TENSORS and own.name == "number"):
                    return self._fix(own)
                inputs[record.ref(tensor := torch.full(own.shape, own.dtype.is_floating_point, dtype=own.dtype))] = own
                return tensor

            args = with_inputs(each.args, stand_in)
            try:
                with record:
                    results = rule({name: list(own) if type(own) is tuple else own for name, own in args.items()})
            except Lacking as option:
                each.obstacle = each.refused(f"TNN has no operator for {{}} with {option}")
                each.name = "unknown"
                return
            except (RuntimeError, AssertionError, NotImplementedError, IndexError):
                return
            if results is NotImplemented:
                return
            self._decomposed[key] = each.args, self._taken_from(record, inputs, results, each)
        if each.part < len(results := self._decomposed[key][1]):
            each.become(results[each.part])

    def _taken_from(
        self, record: Record, given: dict[Ref, Expression], results: Any, whole: Expression
    ) -> list[Expression]:
        def constant(ref: Ref) -> Expression:
            tensor = record.tensors[ref.number]
            return Expression("given", {"constant": tensor}, tuple(tensor.shape), tensor.dtype)

        def number(own: Number) -> Expression:
            return Expression("number", {"value": record.numbers[own.number]}, (), _DTYPES[own.kind])

        refs = [record.ref(each) for each in leaves(results) if isinstance(each, Tensor)]
        # Copies, so that the record's own places for tensors stay out of the originals.
        copies = {ref: own.following("alias", {"self": own}) for ref, own in given.items()}
        found = Expressions(
            record, {ref: copies.get(ref) or constant(ref) for ref in record.outside}, number, lambda _: whole.location
        )
        checks = [
            whole.following("check", {"self": self._by_row(args["self"]), "expected": True}, shape=(), dtype=torch.bool)
            for _, call, args in found.reads
            if schema_of(call.operator).name == "_assert_async"
        ]
        made = in_order([*(found.values[ref] for ref in refs), *checks], known=copies.values())
        variable, within = set(copies.values()), self._within.get(whole, frozenset()) | {whole.name}
        for own in made:
            if not variable.isdisjoint(own.inputs):
                variable.add(own)
            elif own.tensor and not own.of_step and own.name not in FILLS and not _is_view_of_weights(own):
                own.name, own.args = "given", constant(own.tensor).args
            self._within[own] = within
        for own in *made, *copies.values():
            own.tensor = None
        self.checks += checks
        return [found.values[ref] for ref in refs]


def counts(tensor: Tensor) -> bool:
    """Whether it holds 0, 1, 2 and so on, along one axis."""
    return 1 < tensor.numel() == max(tensor.shape) and tensor.flatten().tolist() == list(range(tensor.numel()))


def _constant(value: Any) -> Expression:
    return Expression("constant", {"value": value}, (), _DTYPES[type(value)])


def _following(starts: Iterable[Expression], ends: Iterable[Expression]) -> set[Expression]:
    """The starts, and what follows from them on the way to the ends."""
    found = set(starts)
    for each in in_order(ends):
        found.update([each] * (not found.isdisjoint(each.inputs)))
    return found


def _is_view_of_weights(each: Expression) -> bool:
    return each.name in _VIEWS_OF_WEIGHTS and bool(each.source.tensor or each.source.name in FILLS)

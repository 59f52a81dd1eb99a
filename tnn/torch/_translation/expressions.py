"""A record as pure expressions: each change in place becomes a new value, and views of the old one follow it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tnn.torch._probe.recording import AT_THE_END, Call, Number, Record, Ref, Version, backward_of, maker_of, schema_of
from tnn.torch._refusals import OTHERWISE, Location, Obstacle

aten = torch.ops.aten

# What these make can be changed out of autograd's sight, since their gradients do not read it.
_KEEP_NO_RESULT = {"add", "addmm", "bmm", "cat", "clone", "convolution", "div", "mean", "mm", "mul", "mv", "sub", "sum"}
RESHAPES = {"alias", "clone", "squeeze", "unsqueeze", "view", "_unsafe_view"}


@dataclass(eq=False)
class Expression:
    """One result of an operator of PyTorch's, or of ours: input, given, number, own_gradient and so on."""

    name: str
    args: dict[str, Any]
    shape: tuple[int, ...]
    dtype: torch.dtype
    part: int = 0  # Which of the operator's results it is.
    operator: Any = None
    location: Location | None = None
    tensor: Ref | None = None  # One that still holds it, once the step has ended.
    of_step: bool = False  # It may differ from step to step.
    learns: bool = False  # A gradient passes through it.
    obstacle: Obstacle | None = None

    @property
    def inputs(self) -> list[Expression]:
        return expressions_in(self.args.values())

    @property
    def source(self) -> Expression:
        return self.inputs[0]

    def following(self, name: str, args: dict[str, Any], **changes: Any) -> Expression:
        """Another, which is like this one but for the changes."""
        return _with_flags(
            replace(self, name=name, args=args, part=0, operator=None, tensor=None, obstacle=None, **changes)
        )

    def become(self, other: Expression) -> None:
        self.name, self.args, self.part, self.operator = "_to_copy", {"self": other}, 0, None

    def refused(self, problem: str, remedy: str = OTHERWISE) -> Obstacle:
        """`problem` has {} for the operator's name."""
        name = f"aten.{self.name}" if "::" not in self.name else self.name
        if self.location and self.location.function.strip("_") not in ("", self.name.strip("_")):
            name += f" (from {self.location.function})"
        return Obstacle(problem.format(name), remedy, self.location)


def expressions_in(values: Iterable[Any]) -> list[Expression]:
    listed = (each for value in values for each in (value if isinstance(value, tuple) else [value]))
    return [each for each in listed if isinstance(each, Expression)]


def with_inputs(args: dict[str, Any], new: Callable[[Expression], Any]) -> dict[str, Any]:
    def each(value: Any) -> Any:
        return (
            new(value) if isinstance(value, Expression) else tuple(map(each, value)) if type(value) is tuple else value
        )

    return {name: each(value) for name, value in args.items()}


def in_order(
    roots: Iterable[Expression], visit: Callable[[Expression], None] = lambda _: None, known: Iterable[Expression] = ()
) -> list[Expression]:
    """With all that they need but what is `known`, inputs first. `visit` may change the inputs of what it is shown."""
    found: dict[Expression, None] = {}
    seen = set(known)
    stack: list[tuple[Expression | None, Iterator[Expression]]] = [(None, iter(roots))]
    while stack:
        if fresh := next((each for each in stack[-1][1] if each not in seen), None):
            seen.add(fresh)
            visit(fresh)
            stack.append((fresh, iter(fresh.inputs)))
        elif done := stack.pop()[0]:
            found[done] = None
    return list(found)


def _with_flags(expression: Expression) -> Expression:
    inputs, tags = expression.inputs, getattr(expression.operator, "tags", ())
    is_like = expression.name.endswith("_like") or expression.name.startswith("new_")  # It reads only the shape.
    expression.of_step = torch.Tag.nondeterministic_seeded in tags or any(each.of_step for each in inputs)
    passes = expression.dtype.is_floating_point and expression.name != "detach" and not is_like
    expression.learns = passes and any(each.learns for each in inputs)
    return expression


def detached(expression: Expression) -> Expression:
    return expression.following("detach", {"self": expression}) if expression.learns else expression


@dataclass(eq=False)
class _Alias:
    """A tensor. One that shares another's memory is a view of its `parent`; with no `view`, it is that, detached."""

    value: Expression
    parent: _Alias | None = None
    view: Expression | None = None
    writes: list[int] = field(default_factory=lambda: [0])  # Shared by all with the same memory.
    seen: int = 0  # The writes that `value` has taken in.

    def read(self) -> Expression:
        if self.parent and self.seen != self.writes[0]:
            self.value, self.seen = self._of(self.parent.read()), self.writes[0]
        return self.value

    def _of(self, whole: Expression) -> Expression:
        if self.view is None:
            return detached(whole)
        return _with_flags(replace(self.view, args=self.view.args | {"self": whole}, tensor=None))

    def child(self, view: Expression | None) -> _Alias:
        return _Alias(view or detached(self.read()), self, view, self.writes, self.writes[0])

    def write(self, new: Expression, was_read: set[Expression]) -> None:
        whole = self.parent and self.parent.read()
        if self.parent and whole and self.view:
            self.parent.write(
                whole.following("written", {"self": whole, "view": self._of(whole), "new": new}), was_read
            )
        elif self.parent and whole:
            self.parent.write(_unseen(whole, new, was_read) if whole.learns else detached(new), was_read)
        else:
            self.writes[0] += 1
        self.value, self.seen = new, self.writes[0]


def _unseen(old: Expression, new: Expression, was_read: set[Expression]) -> Expression:
    """A change that autograd does not see, so that the gradient passes it by."""
    changed, made = old.following("gradient_of", {"self": new, "other": old}, location=new.location), old
    while made not in was_read and made.operator and schema_of(made.operator).is_view:
        made = made.source
    if made in was_read or made.name not in _KEEP_NO_RESULT | {"gradient_of"}:
        problem = "{} changes a tensor in place, out of autograd's sight, that a gradient may need"
        changed.obstacle = new.refused(
            problem, "Write h + (new - h).detach() for a change that the gradient passes by."
        )
    return changed


class Expressions:
    """Of one record. `inputs` has those of the tensors that it did not make, and `number` gives that of a number."""

    def __init__(
        self,
        record: Record,
        inputs: dict[Ref, Expression],
        number: Callable[[Number], Expression],
        locations: Callable[[int], Location | None],
    ) -> None:
        self.reads: list[tuple[int, Call, dict[str, Any]]] = []  # The calls that give no tensor.
        self.functions: list[Expression] = []
        self._record, self._number, self._locations = record, number, locations
        self._aliases = {ref: _Alias(value) for ref, value in inputs.items()}
        self._was_read: set[Expression] = set()
        self._versions: dict[Version, Expression] = {}
        self._outputs = {own.tensor: function for function in record.functions for own in function.outputs if own}
        self._made: dict[Any, tuple[Expression, ...]] = {}
        self._plain: dict[Ref, _Alias] = {}  # The results of those, without their gradient.
        self._edges = record.edges()
        end = record.forward_calls or len(record.calls)
        for position in range(end):
            self._run(position)
        for function in record.functions:
            self._apply(function)
        self.values = {ref: alias.read() for ref, alias in self._aliases.items()}
        for ref, value in self.values.items():
            value.tensor = value.tensor or (ref if value.learns == self._learns(ref) else None)
        self._aliases |= self._plain  # A backward that reads a result must not depend on itself.
        for position in range(end, len(record.calls)):
            self._run(position)
        for function, outputs in self._made.items():
            self._complete(function, outputs, inputs)

    def _learns(self, ref: Ref) -> bool:
        return self._record.tensors[ref.number].requires_grad and self._record.is_learning

    def _run(self, position: int) -> None:
        call, shapes = self._record.calls[position], self._record.results[position]
        schema, aliases = schema_of(call.operator), dict[str, _Alias]()
        given = dict(zip(schema.arguments, call.args, strict=False)) | dict(call.kwargs)

        def argument(name: str, value: Any) -> Any:
            if isinstance(value, Ref):
                if call.is_tracked and schema.name != "detach" and value in self._outputs:
                    self._apply(self._outputs[value])
                alias = self._aliases[value]
                alias = aliases[name] = alias if call.is_tracked else alias.child(None)
                if not schema.is_view and call.is_tracked:
                    self._note_reader(alias)
                return alias.read()
            if isinstance(value, Number):
                return self._number(value)
            return tuple(argument("", each) for each in value) if isinstance(value, tuple) else value

        args = {name: argument(name, value) for name, value in given.items()}
        if not shapes:
            self.reads.append((position, call, args))
        for version in (own for own in self._edges.values() if own.before == position):
            self._versions[version] = self._aliases[version.tensor].read()
        name, operator = schema.name, call.operator
        writes_result = schema.written and (name.endswith("_") or schema.written[0] in dict(call.kwargs))
        for target in () if writes_result else filter(aliases.get, schema.written):
            aliases[target].write(
                aliases[target].read().following(name, args, location=self._locations(position)), self._was_read
            )
        if writes_result:
            name, operator = _without_writing(call.operator, [given[key] for key in schema.written if key != "self"])
            args = {key: value for key, value in args.items() if key == "self" or key not in schema.written}
        for part, (ref, (shape, dtype)) in enumerate(zip(call.results, shapes, strict=False)):
            new = _with_flags(Expression(name, args, tuple(shape), dtype, part, operator, self._locations(position)))
            new.of_step |= torch.Tag.nondeterministic_seeded in call.operator.tags
            if torch.Tag.inplace_view in call.operator.tags and name != "resize":
                self._aliases[ref] = self._aliases[ref].child(new)
            elif writes_result:
                aliases[schema.written[min(part, len(schema.written) - 1)]].write(new, self._was_read)
            elif name == "detach":
                self._aliases[ref] = self._saved(ref) or aliases["self"].child(None)
            else:
                self._aliases[ref] = aliases["self"].child(new) if schema.is_view and "self" in aliases else _Alias(new)

    def _note_reader(self, alias: _Alias | None) -> None:
        while alias:
            self._was_read.add(alias.read())
            alias = alias.parent if alias.view else None

    def _saved(self, ref: Ref) -> _Alias | None:
        """Autograd hands a saved result back as a detached tensor with the original's history."""
        tensor = self._record.tensors[ref.number]
        original = self._edges.get((maker_of(tensor), tensor.output_nr))
        return self._aliases[original.tensor] if original and original.tensor < ref else None

    def _apply(self, function: Any) -> None:
        """From here on, the function's results have its gradient."""
        if function not in self._made:
            refs = [own.tensor for own in function.outputs if own]
            values = tuple(self._aliases[ref].read() for ref in refs)
            self._made[function] = made = tuple(
                replace(value.following("own_gradient", {"values": values}), part=part, learns=True)
                for part, value in enumerate(values)
            )
            for ref, value in zip(refs, made, strict=True):
                value.of_step |= any(self._aliases[own.tensor].read().of_step for own in function.inputs if own)
                self._plain[ref], self._aliases[ref] = _Alias(values[value.part]), _Alias(value)

    def _complete(self, function: Any, outputs: tuple[Expression, ...], inputs: dict[Ref, Expression]) -> None:
        pairs = [(own, ref) for own, ref in zip(function.inputs, function.gradients, strict=True) if own and ref]
        outputs[0].args |= {
            "inputs": tuple(
                self.values[own.tensor] if own.before == AT_THE_END else self._versions[own] for own, _ in pairs
            ),
            "seeds": tuple(inputs[seed] for seed in function.seeds),
            "gradients": tuple(self._aliases[ref].read() for _, ref in pairs),
        }
        for output in outputs:
            output.args = outputs[0].args
            output.location = backward_of(function.kind)
            if None in function.inputs:
                problem = f"TNN cannot find an input of the autograd.Function {function.kind.__name__}"
                output.obstacle = Obstacle(problem, "Use that tensor in the function's forward.", output.location)
        self.functions += outputs


def _without_writing(operator: Any, outs: list[Any]) -> tuple[str, Any]:
    """The name of the operator that returns what this one writes, and the thing to call for it."""
    name = schema_of(operator).name
    name = name if outs else {"_index_put_impl_": "index_put", "bernoulli_": name}.get(name, name.removesuffix("_"))
    packet, kind = getattr(aten, name, None), operator._overloadname
    kind = kind.removesuffix("out").removesuffix("_") or "default" if outs else kind
    return name, getattr(packet, kind, None)

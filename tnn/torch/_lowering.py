"""Runs a trace as a layer's definition. A node's result is a table of places, or a list of them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.value import Value
from tnn.layers._step import Step
from tnn.torch._arguments import HELD_EXACTLY, WHOLE
from tnn.torch._givens import ByRow, Givens, Weight
from tnn.torch._operators import OPERATORS, Kind, Lacking, scaled
from tnn.torch._places import ROWS, MixedRows, Places, Rows, Source, one_row, rows_of, table_of
from tnn.torch._prelude import Prelude, is_number
from tnn.torch._randomness import STAND_INS
from tnn.torch._refusals import MIXES_ROWS, refusal_of
from tnn.torch._tracing import Trace

aten = torch.ops.aten

_MOST_SPLITS = 4
_NARROW, _MAY_WRAP = (torch.uint8, torch.int8, torch.int16), ("add", "sub", "mul", "neg", "pow", "_to_copy")
_OTHERWISE = "Write it with other operators, or move it out of the loop."


class Lowering:
    """One run. With `stand_ins`, every random number is a constant."""

    def __init__(
        self, step: Step, trace: Trace, prelude: Prelude, tensors: Sequence[Tensor], givens: Givens, stand_ins: bool
    ) -> None:
        self.places = Places()
        self._step, self._trace, self._prelude, self._tensors = step, trace, prelude, tensors
        self._givens, self._stand_ins = givens, stand_ins
        self._results: dict[fx.Node, Any] = {}
        self._index_ports: dict[Source, str] = {}
        self._weights: dict[object, Tensor] = {}

    def take_input(self, node: fx.Node, ports: dict[str, Value], order: Sequence[int]) -> None:
        """Whole numbers have a port for each column. `order` is that of the axes in memory, with the rows' counted."""
        sources = [
            Source(partial(ports.__getitem__, key), port.width, self._states(node)) for key, port in ports.items()
        ]
        if _dtype(node) in WHOLE:
            self._index_ports |= zip(sources, ports, strict=True)
        elements = np.concatenate([self.places.add(source) for source in sources])
        self._results[node] = table_of(_laid_out(elements, self._shape(node, 1), order), Rows(0))

    def run(self) -> None:
        for node in self._prelude.of_step:
            if node.op == "call_function":
                self._table(node)

    def output(self, node: fx.Node) -> np.ndarray:
        """The elements of one row of a result."""
        table = self._table(node)
        try:
            if rows_of(table) not in (None, Rows(0)):
                raise MixedRows
            return one_row(table, Rows(0))
        except MixedRows:
            raise refusal_of(node, *MIXES_ROWS) from None

    def _table(self, node: fx.Node) -> Any:
        if node not in self._results:
            try:
                self._results[node] = self._lowered(node) if self._is_lowered(node) else self._given(node)
            except MixedRows:
                raise refusal_of(node, *MIXES_ROWS) from None
            except Lacking as option:
                raise refusal_of(node, f"with {option} is not among TNN's operators", _OTHERWISE) from None
            except ConfigError as error:
                raise refusal_of(node, "is beyond TNN's limits", f"As a layer, {error}") from None
        return self._results[node]

    def _is_lowered(self, node: fx.Node) -> bool:
        """A view of something from the prelude is left to the engine, which then needs no copy of it."""
        if node in self._prelude.of_step or (node.target is aten.full.default and not _nodes_in(node.args[1])):
            return True
        if node.target not in OPERATORS or OPERATORS[node.target].kind is not Kind.VIEW:
            return False
        source = node.all_input_nodes[0]
        with_rows = [size for size in source.meta["val"].shape if _is_symbolic(size)]
        is_plain = [size.node.expr for size in with_rows] in ([], [self._trace.rows])
        return not isinstance(node.meta["val"], list | tuple) and (is_plain or self._is_lowered(source))

    def _lowered(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self._table(node.all_input_nodes[0])[node.args[1]]
        if node.target not in OPERATORS:
            raise refusal_of(node, "is not among TNN's operators", _OTHERWISE)
        for result in tree_leaves(node.meta["val"]):
            if result.dtype not in HELD_EXACTLY or not result.is_cpu:
                raise refusal_of(node, f"gives {result.dtype} on {result.device}", "Keep to float32 on the CPU.")
            self._axis_of_rows(node, result)
        if _dtype(node) in _NARROW and _name(node) in _MAY_WRAP and _dtype(node.all_input_nodes[-1]) is not torch.bool:
            raise refusal_of(node, f"gives {_dtype(node)}, which may wrap round", "Convert with .float() first.")
        kind, rule = OPERATORS[node.target]
        if kind is Kind.OWN:
            return getattr(self, "_" + _name(node).lstrip("_"))(node, **_by_name(node))
        if kind is Kind.PRODUCT:
            return self._product(node, **_by_name(node))
        if rule is None:
            return self._moved(node)
        return (
            self._pointwise(node, rule, node.args, node.kwargs) if kind is Kind.POINTWISE else self._along(node, rule)
        )

    def _given(self, node: fx.Node) -> Tensor:
        example = self._prelude.held[node] if node.op == "get_attr" else node.meta["val"]
        axis = self._axis_of_rows(node, example)
        shape = [self._trace.size(size, 1) for size in example.shape]
        width = math.prod(shape)
        if axis is not None:
            order = list(range(len(shape)))

            def context() -> Value:
                self._givens.contexts[node.name] = ByRow(node, axis, order)
                return self._step._context(node.name, width)

            return table_of(self.places.add(Source(context, width)).reshape(shape), Rows(axis))
        key = id(example) if node.op == "get_attr" else node  # One parameter can have several nodes.
        if key not in self._weights:
            source = Source(partial(self._weight, node, width), width, part=partial(self._part, node))
            self._weights[key] = table_of(self.places.add(source).reshape(shape), None)
        return self._weights[key]

    def _weight(self, node: fx.Node, width: int) -> Value:
        self._givens.weights[node.name] = Weight(node)
        return self._step.parameter(node.name, width, 0.0)

    def _part(self, node: fx.Node, rows: slice, columns: slice, pitch: int) -> Value:
        name = f"{node.name}_{rows.start}_{rows.stop}_{columns.start}_{columns.stop}_of_{pitch}"
        self._givens.weights[name] = Weight(node, (rows, columns, pitch))
        return self._step.parameter(name, (rows.stop - rows.start) * (columns.stop - columns.start), 0.0)

    def _states(self, node: fx.Node) -> frozenset[fx.Node]:
        return self._prelude.of_step.get(node, frozenset())

    def _shape(self, node: fx.Node, rows: int) -> list[int]:
        return [self._trace.size(size, rows) for size in tree_leaves(node.meta["val"])[0].shape]

    def _axis_of_rows(self, node: fx.Node, example: Tensor) -> int | None:
        axes = [axis for axis, size in enumerate(example.shape) if _is_symbolic(size)]
        for size in (example.shape[axis] for axis in axes):
            expression: Any = size.node.expr  # type: ignore[attr-defined]
            if expression.free_symbols != {self._trace.rows}:
                raise refusal_of(node, "gives a shape that depends on a tensor's values", "Use torch.where.")
            if len(axes) > 1 or not (expression / self._trace.rows).is_Integer:
                raise MixedRows
        return axes[0] if axes else None

    def _rows(self, node: fx.Node, *tables: Tensor) -> Rows | None:
        """Of a node's result, from operands of its shape."""
        axis = self._axis_of_rows(node, tree_leaves(node.meta["val"])[0])
        rows = rows_of(*tables) or (None if axis is None else Rows(axis))
        if (rows and rows.axis) != axis:
            raise MixedRows
        return rows

    def _new(
        self, node: fx.Node, value: Value, shape: Sequence[int], order: Sequence[int], rows: Rows | None
    ) -> Tensor:
        """A value whose axes lie in this order. One element may stand for all."""
        elements = self.places.add(Source(lambda: value.reshape(-1), value.width, self._states(node)))
        return table_of(_laid_out(np.broadcast_to(elements, math.prod(shape)), shape, order), rows)

    def _filled(self, node: fx.Node, number: float) -> Tensor:
        return self._new(node, self._step.constant(float(number)), (), (), None)

    def _moved(self, node: fx.Node) -> Any:
        def argument(name: str, source: fx.Node) -> Any:
            if is_number(source):
                return self._trace.size(source.meta["val"], ROWS)
            return self._baked(node, source) if name in ("index", "indices") else self._table(source)

        named = {name: fx.map_arg(value, partial(argument, name)) for name, value in _by_name(node).items()}
        if _name(node) in ("view", "_unsafe_view"):  # A table need not lie as the tensor does.
            result = named["input"].reshape(named["size"])
        else:
            schema = node.target._schema  # type: ignore[union-attr]
            options = {
                each.name: named.pop(each.name) for each in schema.arguments if each.kwarg_only and each.name in named
            }
            result = node.target(*named.values(), **options)  # type: ignore[operator]
        for table, example in zip(tree_leaves(result), tree_leaves(node.meta["val"]), strict=True):
            rows, axis = rows_of(table), self._axis_of_rows(node, example)
            if rows and rows.axis != axis:
                raise MixedRows
        return result

    def _baked(self, node: fx.Node, index: fx.Node) -> Tensor:
        if index.target is aten.expand.default:
            return self._baked(node, index.all_input_nodes[0]).expand(self._shape(index, ROWS))
        before = self._prelude.before([index])
        if any(each.op == "placeholder" or each in self._prelude.of_step or is_number(each) for each in before):
            remedy = "Use nn.Embedding, or torch.where with a comparison."
            raise refusal_of(node, "takes indices that are not the same for every row and step", remedy)
        if index not in self._givens.indices:
            self._givens.indices[index] = self._prelude.run([index], self._tensors, (), ROWS)[index].clone()
        return self._givens.indices[index]

    def _pointwise(self, node: fx.Node, rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operands, shape = _nodes_in((args, kwargs)), self._shape(node, ROWS)
        if any(map(is_number, operands)):
            remedy = "Do that after the loop, or pass the number in as context."
            raise refusal_of(node, "takes the number of rows as a number", remedy)
        if _dtype(node) in WHOLE and _name(node).startswith("bitwise"):
            raise Lacking("whole numbers")
        tables = [self._table(operand).expand(shape) for operand in operands]
        rows = self._rows(node, *tables)
        elements = [one_row(table, rows) for table in tables]
        if not elements[0].size:
            return tables[0]
        order = self.places.order(elements)

        def flat(own: np.ndarray) -> Value:
            is_one = own.min() == own.max()
            return self.places.value(own.ravel()[:1] if is_one else own.transpose(order)).reshape(-1)

        values: dict[fx.Node, Any] = dict(zip(operands, map(flat, elements), strict=True))
        args, kwargs = fx.map_arg((args, kwargs), values.__getitem__)
        result = rule(*args, **kwargs)
        if _dtype(node) is torch.bool and _name(node) == "add":
            result = result > 0
        return tree_map_only(Value, lambda value: self._new(node, value, elements[0].shape, order, rows), result)

    def _along(self, node: fx.Node, rule: Callable[..., Any]) -> Any:
        options = _by_name(node)
        table, dims, keeps = self._table(options.pop("input")), options.pop("dim", None), options.pop("keepdim", False)
        options.pop("dtype", None)
        dims = [dims] if isinstance(dims, int) else dims or range(table.ndim)
        axes, rows = [dim % table.ndim for dim in dims], rows_of(table)
        if rows is None or rows.axis in axes:
            raise MixedRows
        elements = one_row(table, rows)
        order = self.places.order([elements])
        result = rule(self.places.value(elements.transpose(order)), [order.index(axis) for axis in axes], **options)

        def new(value: Value) -> Tensor:
            found = self._new(node, value, [value.shape[order.index(axis)] for axis in range(table.ndim)], order, rows)
            return found if keeps or found.ndim == len(self._shape(node, ROWS)) else found.squeeze(axes)

        return tree_map_only(Value, new, result)

    def _product(self, node: fx.Node, beta: float = 1, alpha: float = 1, **operands: fx.Node) -> Tensor:
        *added, left, right = map(self._table, operands.values())
        added = [bias.expand(self._shape(node, ROWS)) for bias in added if beta]
        of_left, of_right, last = rows_of(left), rows_of(right), left.ndim - 1
        found = {of_left, of_right, *map(rows_of, added)} - {None}
        if len(found) > 1 or (of_left and of_left.axis == last) or (of_right and of_right.axis == last - 1):
            raise MixedRows
        rows = found.pop() if found else self._rows(node)
        if rows is None:
            raise MixedRows
        a = one_row(left, None if rows.axis == last else rows)
        b = one_row(right, None if rows.axis == last - 1 else rows)
        first, second = (self.places.value if own else self.places.weights for own in (of_left, of_right))
        runs = [slice(None)] if of_left and of_right else self._runs(a if of_left else b.swapaxes(-1, -2))
        terms = [scaled(first(a[..., run]) @ second(b[..., run, :]), alpha) for run in runs]
        terms[1:1] = [scaled(self.places.value(one_row(bias, rows)), beta) for bias in added]
        total = reduce(operator.add, terms)
        return self._new(node, total, total.shape, range(left.ndim), rows)

    def _runs(self, elements: np.ndarray) -> list[slice]:
        """The runs of a product's depth that depend on different states. Apart, the input's leaves the loop."""
        owners = self.places.owners(elements.reshape(-1, elements.shape[-1])[0])
        runs, start = [], 0
        for _, own in groupby(owners, lambda owner: self.places.sources[owner].states):
            runs.append(slice(start, start := start + len(list(own))))
        return runs if len(runs) <= _MOST_SPLITS else [slice(None)]

    def _full(self, node: fx.Node, fill_value: float, **_: Any) -> Tensor:
        return self._filled(node, torch.tensor(fill_value).to(_dtype(node)).item()).expand(self._shape(node, ROWS))

    def _rand(self, node: fx.Node, **_: Any) -> Tensor:
        rows, shape = self._rows(node), self._shape(node, 1)
        if rows is None:
            remedy = "Draw them before the loop and keep them in a buffer, or give them an axis for the rows."
            raise refusal_of(node, "draws random numbers at each step that all rows share", remedy)
        if self._stand_ins:
            value = self._step.constant(STAND_INS[node.target])
        else:
            value = self._step.noise(node.name, math.prod(shape), "uniform" if _name(node) == "rand" else "normal")
        return self._new(node, value, shape, range(len(shape)), rows)

    _randn = _rand

    def _to_copy(self, node: fx.Node, **named: Any) -> Tensor:
        return self._converted(node, named["input"])

    def _copy(self, node: fx.Node, src: fx.Node, **_: Any) -> Tensor:
        return self._converted(node, src)

    def _converted(self, node: fx.Node, source: fx.Node) -> Tensor:
        if _dtype(node) is torch.bool and _dtype(source) is not torch.bool:
            return self._pointwise(node, lambda x: x != 0, [source], {})
        if _dtype(node) in WHOLE and _dtype(source).is_floating_point:
            raise Lacking("a conversion to whole numbers")
        return self._table(source).expand(self._shape(node, ROWS))

    def _constant_pad_nd(self, node: fx.Node, pad: list[int], value: float = 0, **named: Any) -> Tensor:
        table = aten.constant_pad_nd(self._table(named["input"]), pad, self._filled(node, value).item())
        self._rows(node, table)
        return table

    def _index_put(
        self, node: fx.Node, indices: list[Any], values: fx.Node, accumulate: bool = False, **named: Any
    ) -> Any:
        target, (mask, *others) = named["input"], indices
        if accumulate:
            raise Lacking("accumulate")
        is_mask = mask is not None and not others and _dtype(mask) is torch.bool
        if is_mask and self._shape(mask, ROWS) == self._shape(node, ROWS) and self._table(values).numel() == 1:
            return self._pointwise(node, ops.where, [mask, values, target], {})
        baked = [index and self._baked(node, index) for index in indices]
        table = aten.index_put(self._table(target).contiguous(), baked, self._table(values))
        self._rows(node, table)
        return table

    def _embedding(
        self, node: fx.Node, weight: fx.Node, indices: fx.Node, padding_idx: int = -1, **options: bool
    ) -> Any:
        if unusual := [name for name, is_on in options.items() if is_on]:
            raise Lacking(unusual[0])
        table, (vocab, width) = self._table(indices), self._table(weight).shape
        rows = rows_of(table)
        elements = one_row(table, rows)
        sources = [self.places.sources[owner] for owner in self.places.owners(elements.ravel())]
        if weight in self._prelude.of_step or not all(source in self._index_ports for source in sources):
            remedy = "Work the indices out before the loop, and pass them as part of xs."
            raise refusal_of(node, "takes indices that are not the step's input as it is", remedy)
        name, found = f"{weight.name}_rows", []
        self._givens.weights[name] = Weight(weight)
        for source in sources:
            port = self._index_ports[source]
            self._givens.limits[port] = min(vocab, self._givens.limits.get(port, vocab))
            row = self._step.embed(source.value, name, vocab, width)
            found.append(
                row if padding_idx < 0 else ops.where(source.value == padding_idx, ops.stop_gradient(row), row)
            )
        return self._new(node, ops.concat(*found), (*elements.shape, width), range(table.ndim + 1), rows)


def _laid_out(elements: np.ndarray, shape: Sequence[int], order: Sequence[int]) -> np.ndarray:
    return elements.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).astype(int))


def _name(node: fx.Node) -> str:
    return str(node.target).split(".")[1]


def _dtype(node: fx.Node) -> torch.dtype:
    return tree_leaves(node.meta["val"])[0].dtype


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _by_name(node: fx.Node) -> dict[str, Any]:
    names = (argument.name.replace("self", "input") for argument in node.target._schema.arguments)  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)

"""One step of a cell, as PyTorch's tracer sees it: a graph of its core operators, for any number of rows."""

import operator
import pickle
import random
import threading
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.traceback import preserve_node_meta
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves

from tnn._errors import printable
from tnn.torch import _decompositions, _randomness
from tnn.torch._arguments import Arguments
from tnn.torch._attributes import Attributes
from tnn.torch._refusals import Location, Refusal, refusal, refusal_of, users_location
from tnn.torch._watching import AS_NUMBER_REMEDY, Watcher, refuse_branches_on_gradients

aten = torch.ops.aten

_ROWS_SHOWN = 1009  # To the tracer, as an example. A prime, so that no size of the cell's is likely to equal it.
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


@dataclass
class Trace:
    graph: fx.GraphModule
    xs: list[fx.Node]
    state: list[fx.Node]
    contexts: list[fx.Node]
    ys: list[fx.Node]
    next_state: list[fx.Node]
    y_spec: TreeSpec
    state_spec: TreeSpec  # As the cell returns it.
    rows: Any  # A SymPy symbol.
    assumptions: list[Any]  # What the tracer took to be true of the rows.
    custom_functions: dict[str, Location]

    def size(self, size: Any, rows: int) -> Any:
        """A number from the graph, for this many rows."""
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        return size.node.pytype(size.node.expr.subs(self.rows, rows))

    def case(self, rows: int) -> tuple[bool, ...]:
        """Numbers of rows with the same case take the same way through the cell's code."""
        return rows == 1, *(bool(assumption.subs(self.rows, rows)) for assumption in self.assumptions)


def trace(cell: nn.Module, attributes: Attributes, arguments: Arguments, lowered: Container[Any]) -> Trace:
    """Operators that are `lowered` stay whole. Call it with gradients on."""
    attributes.refuse_hooks()
    sizes, source = ShapeEnv(), ConstantSource("rows")
    symbol = sizes.create_symbol(_ROWS_SHOWN, source, DimDynamic.DYNAMIC)
    rows = sizes.create_symintnode(symbol, hint=_ROWS_SHOWN, source=source)
    assert isinstance(rows, torch.SymInt)
    given = [*(x[0] for x in arguments.xs), *arguments.state, *arguments.contexts]
    with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True):
        fakes = [torch.empty(rows, *t.shape[1:], dtype=t.dtype, requires_grad=t.is_floating_point()) for t in given]
        fakes = [fake.clone() for fake in fakes]  # PyTorch would not let a leaf be changed in place.
    first, second = len(arguments.xs), len(arguments.xs) + len(arguments.state)
    watcher, specs = Watcher(rows, attributes), []

    def one_step(*tensors: Tensor) -> list[Tensor]:
        own = arguments.with_tensors(list(tensors[:first]), list(tensors[first:second]), list(tensors[second:]))
        x, state, *context = own.nested()
        with watcher:
            result = cell(x, state, *context)
        _check_context(cell, tuple(context), own)
        watcher.require_any_rows()
        (ys, y_spec), (state, state_spec) = map(tree_flatten, output_and_state(cell, result, arguments))
        _check_results(cell, ys, state, own.state, rows)
        specs.extend([y_spec, state_spec])
        return [watcher.as_traced(tensor) for tensor in (*ys, *state)]

    rules = {**core_aten_decompositions(), **get_decompositions([aten.native_layer_norm])}
    rules = {key: rule for key, rule in rules.items() if key not in lowered and not _randomness.is_random(key)}
    rules |= _decompositions.DECOMPOSITIONS | _randomness.DECOMPOSITIONS
    with attributes.kept_as_they_are(), _drawing_nothing(cell, attributes):
        graph = _traced(one_step, fakes, rules)
    _refuse_reads(graph)
    refuse_branches_on_gradients(graph.graph)
    if _changes_in_place(graph, attributes):
        graph = _traced(torch.func.functionalize(fx.Interpreter(graph).run), fakes, rules)
    graph.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    inputs, outputs = graph.graph.find_nodes(op="placeholder"), tree_leaves(graph.graph.output_node().args)
    count, assumptions = specs[0].num_leaves, [guard.expr for guard in sizes.guards]
    nodes = inputs[:first], inputs[first:second], inputs[second:], outputs[:count], outputs[count:]
    return Trace(graph, *nodes, specs[0], specs[1], symbol, assumptions, watcher.custom_functions)


def output_and_state(cell: nn.Module, result: Any, arguments: Arguments) -> tuple[Any, Any]:
    """A cell returns (y, state), or just a state, whose first tensor is then y."""
    leaves, spec = tree_flatten(result)
    if leaves and _outline(spec) == _outline(arguments.specs[1]):
        return leaves[0], result
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and _outline(tree_flatten(result[1])[1]) == _outline(arguments.specs[1]):
        return result[0], result[1]
    raise refusal(
        f"it takes a state like {_outline(arguments.specs[1])}, but returns {_outline(spec)}",
        "Return (y, state), or just the state. If need be, wrap the cell in a module that does.",
        forward_location(cell),
    )


def _outline(spec: TreeSpec) -> str:
    """Tuples and lists count as one."""
    if spec.is_leaf():
        return "tensor"
    names = spec.context if spec.type in (dict, OrderedDict) else spec.context[1] if spec.type is defaultdict else ()
    keys = [f"{key}: " for key in names] if names else [""] * spec.num_children
    return f"({', '.join(key + _outline(child) for key, child in zip(keys, spec.children(), strict=True))})"


def _check_context(cell: nn.Module, context: tuple[Any, ...], given: Arguments) -> None:
    leaves, spec = tree_flatten(context)
    if spec != given.specs[2] or not all(map(operator.is_, leaves, given.context)):
        remedy = "Take what changes in as part of the state and return it, or return it as an output."
        raise refusal("it changes a list or a dict in its context", remedy, forward_location(cell))


def _check_results(cell: nn.Module, ys: list[Any], state: list[Any], before: list[Tensor], rows: torch.SymInt) -> None:
    def shape(tensor: Tensor) -> str:
        return str(tuple(tensor.shape)).replace(str(rows), "rows")

    for result in *ys, *state:
        if not isinstance(result, Tensor) or result.dtype != torch.float32:
            kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise refusal(f"it returns a {kind}", "Return float32 tensors only.", forward_location(cell))
        if not (shape(result).startswith("(rows,") and shape(result).count("rows") == 1 and 0 not in result.shape[1:]):
            remedy = "Give each result the rows on axis 0, and on no other, and keep the rows apart."
            raise refusal(f"it returns a tensor of shape {shape(result)}", remedy, forward_location(cell))
    for new, old in zip(map(shape, state), map(shape, before), strict=True):
        if new != old:
            remedy = "Start from a state of the shape that it returns. A state cannot grow."
            raise refusal(f"it turns a state of shape {old} into one of shape {new}", remedy, forward_location(cell))


def forward_location(cell: nn.Module) -> Location | None:
    code = getattr(cell.forward, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)


def _traced(function: Callable[..., Any], fakes: list[Tensor], rules: dict[Any, Any]) -> fx.GraphModule:
    try:
        # opt_einsum's search needs a number of rows, and only the plain form of attention has a decomposition.
        with preserve_node_meta(), torch.backends.opt_einsum.flags(False), sdpa_kernel(SDPBackend.MATH):
            return make_fx(function, rules, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    except Refusal as error:
        raise error.with_traceback(None) from error.__cause__
    except Exception as error:
        said = printable(str(error).strip().partition("\n")[0][:300].rstrip("."))
        raise refusal(
            f"traced with {_ROWS_SHOWN} rows standing for any number, it raised {type(error).__name__}: {said}",
            "See that it runs on one step of these arguments, in float32 on the CPU, and that no shape depends on a "
            "tensor's values. Pass a tensor that has rows as context, not as an attribute.",
            users_location(reversed(list(traceback.walk_tb(error.__traceback__)))),
        ) from error


@contextmanager
def _drawing_nothing(cell: nn.Module, attributes: Attributes) -> Iterator[None]:
    """Another thread, such as a loader's, may draw from the global generators. Then the cell must name them too."""
    watched: list[Any] = [own for own in attributes.values if isinstance(own, _GENERATORS)]
    if threading.active_count() == 1 or "random" in attributes.words:
        watched += [random.random.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]

    def generators() -> list[bytes]:
        return [pickle.dumps(own) for own in watched if not isinstance(own, random.SystemRandom)]

    before = generators()
    yield
    if generators() != before:
        remedy = "Draw with torch.rand, or draw before the loop and pass the numbers in."
        raise refusal("it draws from Python's or NumPy's random numbers", remedy, forward_location(cell))


def _refuse_reads(graph: fx.GraphModule) -> None:
    """A tensor that stands where PyTorch takes a number is read on the quiet, and that value is baked in."""
    variable: set[fx.Node] = set()
    for node in graph.graph.nodes:
        is_literal = node.target is aten.lift_fresh_copy.default
        if node.op != "call_function" or not (is_literal or variable.isdisjoint(node.all_input_nodes)):
            variable.add(node)
        if node.target is aten._local_scalar_dense.default and node in variable:
            raise refusal_of(node, "takes a tensor as a plain number", AS_NUMBER_REMEDY)


def _changes_in_place(graph: fx.GraphModule, attributes: Attributes) -> bool:
    """Whether it does, in tensors of its own. To change others is refused."""
    found = False
    for node in graph.graph.nodes:
        if "batch_norm" in str(node.target):
            remedy = "Use LayerNorm, or put the BatchNorm in eval mode."
            raise refusal_of(node, "mixes rows, and keeps running statistics", remedy)
        arguments = getattr(getattr(node.target, "_schema", None), "arguments", ())
        for value, argument in zip(node.args, arguments, strict=False):
            found |= (writes := bool(argument.alias_info and argument.alias_info.is_write))
            if writes and isinstance(value, fx.Node):
                _refuse_change(node, _base(value), attributes)
        if "out" in node.kwargs:
            found = True
            _refuse_change(node, _base(node.kwargs["out"]), attributes)
    return found


def _base(node: fx.Node) -> fx.Node:
    """What a view is a view of, as far as a `detach`."""
    while node.op == "call_function" and node.target is not aten.detach.default:
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        if not (node.target is operator.getitem or (returns and returns[0].alias_info)):
            break
        node = node.all_input_nodes[0]
    return node


def _refuse_change(change: fx.Node, base: fx.Node, attributes: Attributes) -> None:
    if base.op == "get_attr":
        tensor = getattr(change.graph.owning_module, str(base.target))
        raise refusal_of(change, *attributes.change_of(tensor))
    if base.op == "placeholder":
        raise refusal_of(change, "changes an argument in place", "Write h = h + x in place of h += x.")
    if base.target is aten.detach.default:
        remedy = "Write h + (new - h).detach() for a change that the gradient passes by."
        raise refusal_of(change, "changes a tensor in place, out of autograd's sight", remedy)

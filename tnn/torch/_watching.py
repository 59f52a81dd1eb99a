"""Watches a cell's calls while PyTorch traces them, for what a trace leaves out: lines, and changes to gradients."""

import inspect
import re
import traceback
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tnn.torch._attributes import Attributes
from tnn.torch._refusals import Location, Refusal, refusal, refusal_of, users_location

_READ_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READ_VALUES |= {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_WATCH_GRADIENTS = {"register_hook", "retain_grad", "backward", "grad", "requires_grad_"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_BRANCHES = {"abs", "clamp", "clamp_max", "clamp_min", "hardtanh", "maximum", "minimum", "relu", "sign"}
_IN_PLACE = re.compile(r"[a-z]\w*_|__i(add|sub|mul|truediv|div)__")
AS_NUMBER_REMEDY = "Keep it as a Python number, or use it in arithmetic and torch.stack only."
CUSTOM_REMEDY = "Write it with ordinary operators, using detach for a straight-through gradient."


class _Reads(TorchDispatchMode):
    """The tracer answers a read of an attribute's value itself, and leaves no sign of it in the graph."""

    def __init__(self, location: Location | None) -> None:
        super().__init__()
        self._location = location

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in operator.tags and not isinstance(args[0], FakeTensor):
            name = self._location.function if self._location else "it"
            raise refusal(f"{name} takes a tensor as a plain number", AS_NUMBER_REMEDY, self._location)
        return operator(*args, **kwargs or {})


class Watcher(TorchFunctionMode):
    """`no_grad` becomes `detach`, and so does a custom `autograd.Function`, which then gets a term for its gradient."""

    def __init__(self, rows: torch.SymInt, attributes: Attributes) -> None:
        super().__init__()
        self.custom_functions: dict[str, Location] = {}
        self._rows, self._attributes = rows, attributes
        self._location: Location | None = None
        self._by_edge: dict[tuple[Any, int], Tensor] = {}  # Each tensor, as autograd's graph names it.
        self._stand_ins: dict[Any, Tensor] = {}  # For the results of custom functions.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if getattr(function, "namespace", "") == "prim":  # PyTorch asks a fake tensor for its device.
            return function(*args)
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in ("data", "T", "mT", "H", "mH", "real"):
                return function(*args)
        self.require_any_rows()  # The lines since the last call may have fixed them too.
        self._location = location = users_location(traceback.walk_stack(inspect.currentframe()), name)
        if name in _READ_VALUES:
            remedy = "Use torch.where in place of a branch, and keep numbers as tensors."
            raise refusal(f"it branches on a tensor's value, or reads it ({name})", remedy, location)
        if name in _WATCH_GRADIENTS or name == "__set__":
            raise refusal(f"it takes a hand in autograd within a step ({name})", "Do that outside the loop.", location)
        listed = (leaf for own in args if isinstance(own, list | tuple) for leaf in tree_leaves(own))
        if name in _FROM_LISTS and any(isinstance(own, Tensor) for own in listed):
            raise refusal(f"{name} takes a tensor as a plain number", AS_NUMBER_REMEDY, location)
        if (kwargs or {}).get("generator") is not None:
            raise refusal(f"it gives {name} a generator", "Leave that out, and seed with torch.manual_seed.", location)
        if _IN_PLACE.fullmatch(name) and args and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor):
            problem, remedy = self._attributes.change_of(args[0])  # The tracer would make the change for real.
            raise refusal(f"{name} {problem}", remedy, location)
        with annotate({"location": location}):
            if name != "detach":  # Autograd calls it on what a custom function saves, before that is ready.
                args, kwargs = tree_map_only(Tensor, self.as_traced, (args, kwargs))
            with _Reads(location):
                result = function(*args, **kwargs or {})
        self.require_any_rows()
        return tree_map_only(Tensor, self._noted, result)

    def require_any_rows(self) -> None:
        if self._rows.node.expr.is_number:
            remedy = "Take sizes from x.shape, and pass a tensor that has rows as context, not as an attribute."
            raise refusal("it works for one number of rows only, or loops over them", remedy, self._location)

    def as_traced(self, tensor: Tensor) -> Tensor:
        """What the trace must use for it, to have its gradient."""
        if not self._noted(tensor).requires_grad:
            return tensor
        if not torch.is_grad_enabled():
            return tensor.detach()
        if not isinstance(node := tensor.grad_fn, BackwardCFunction):
            return tensor
        if node not in self._stand_ins:
            self._stand_ins[node] = self._with_own_gradient(tensor, node)
        return self._stand_ins[node]

    def _noted(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn:
            self._by_edge[tensor.grad_fn, tensor.output_nr] = tensor
        return tensor

    def _with_own_gradient(self, result: Tensor, node: Any) -> Tensor:
        """Right if the backward only scales each element's gradient. The comparison with the cell tests that."""
        kind = node._forward_cls
        code = inspect.unwrap(kind.backward).__code__
        location = self.custom_functions[kind.__name__] = Location(code.co_filename, code.co_firstlineno, kind.__name__)
        problem = f"the gradient of its autograd.Function {kind.__name__} does not go element by element"
        with annotate({"location": location}):
            try:
                with annotate({"backward": "seed"}):
                    seed = torch.ones_like(result)
                with torch.no_grad(), annotate({"backward": "body"}):
                    slopes = node.apply(seed)
            except Refusal:
                raise
            except Exception as error:
                raise refusal(f"{problem}, or cannot be traced", CUSTOM_REMEDY, location) from error
            slopes = zip(slopes if isinstance(slopes, tuple) else [slopes], node.needs_input_grad, strict=False)
            edges = (edge for edge in node.next_functions if edge[0] is not None)
            total = result.detach()
            for slope, (source, number) in zip((slope for slope, needed in slopes if needed), edges, strict=True):
                if slope is None:
                    continue
                x = source.variable if hasattr(source, "variable") else self._by_edge.get((source, number))
                if x is None or x.shape != result.shape or x.grad_fn not in (None, source):
                    raise refusal(problem, CUSTOM_REMEDY, location)
                x = self.as_traced(x)
                zero = slope.detach() * (x - x.detach())
                total = total + torch.where(zero == 0, zero, 0.0)  # It is NaN where either factor is infinite.
        return total


def refuse_branches_on_gradients(graph: fx.Graph) -> None:
    """In a custom backward. The comparison with the cell might never take the other branch."""
    gradients: set[fx.Node] = set()
    for node in graph.nodes:
        part = node.meta.get("custom", {}).get("backward")
        if part == "seed" or (part and not gradients.isdisjoint(node.all_input_nodes)):
            gradients.add(node)
            name = str(node.target).split(".")[1].rstrip("_") if "." in str(node.target) else ""
            if name in _BRANCHES or getattr(node.meta.get("val"), "dtype", None) is torch.bool:
                raise refusal_of(node, "makes its autograd.Function do more than scale each element", CUSTOM_REMEDY)

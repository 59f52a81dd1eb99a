"""A record of the operators that one real step runs. It is all that TNN knows of a cell, and the key of its cache."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tnn._errors import TNNError
from tnn._primitives.arithmetic import is_subnormal
from tnn.torch._refusals import Lacking, Location, Obstacle

_Key = torch._C.DispatchKey
_ON_THE_CPU = torch._C.DispatchKeySet(_Key.CPU)
_NUMBERS = float, int, bool
AT_THE_END = -1


class Ref(NamedTuple):
    """A tensor, by its place in the record."""

    number: int


class Number(NamedTuple):
    """A Python number, by its place in the record. Its value is no part of the key."""

    number: int
    kind: type


class Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Any, ...]  # Refs, or the truth that was read from a tensor.
    is_tracked: bool  # Whether autograd was on.


class Version(NamedTuple):
    """A tensor as it was just before a call changed it, or at the end."""

    tensor: Ref
    before: int


class Function(NamedTuple):
    """One use of an `autograd.Function`. Its backward was run from the `seeds`, in later calls of the record."""

    kind: type
    outputs: tuple[Version | None, ...]
    inputs: tuple[Version | None, ...]  # Those that want a gradient; None for one that is not in the record.
    seeds: tuple[Ref, ...]
    gradients: tuple[Ref | None, ...]


class Schema(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    numbers: frozenset[str]  # The arguments that take a number as an operand, not as a size or an axis.
    written: tuple[str, ...]
    is_view: bool
    inside: Callable[..., Any] | None  # How to run it so that the operators within are recorded.


@cache
def schema_of(operator: Any) -> Schema:
    arguments, name = operator._schema.arguments, operator._schema.name
    operands = "Tensor", "number", "Optional[number]", "float", "Optional[float]"
    written = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    is_view = not written and any(each.alias_info for each in operator._schema.returns)
    path, inside = operator.name().replace("::", "/"), None
    if operator.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd):
        inside = None if operator.has_kernel_for_dispatch_key(_Key.CPU) else operator.decompose
    elif not name.startswith("aten::") and {f"{path}/CPU", f"{path}/CompositeExplicitAutograd"} & torch.library._impls:

        def inside(*args: Any, **kwargs: Any) -> Any:  # It is written in Python.
            return operator.redispatch(_ON_THE_CPU, *args, **kwargs)

    numbers = frozenset(each.name for each in arguments if str(each.type) in operands)
    return Schema(
        name.removeprefix("aten::"), tuple(each.name for each in arguments), numbers, written, is_view, inside
    )


def maker_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. PyTorch raises for a view that was made out of autograd's sight, once its memory has changed."""
    with suppress(RuntimeError):
        return tensor.grad_fn


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their storage, and 0 for one that has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def backward_of(kind: Any) -> Location | None:
    code = getattr(kind.backward, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno, kind.__name__)


def is_recording() -> bool:
    return isinstance(mode := _get_current_dispatch_mode(), Record) and not mode.is_stopped


class Record(TorchDispatchMode):
    """Within it, each operator runs as usual and is noted. It keeps every tensor that it meets alive."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.results: list[tuple[tuple[torch.Size, torch.dtype], ...]] = []  # For each call.
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.outside: dict[Ref, tuple[torch.Size, torch.dtype, bool, bool]] = {}  # Those that no call made.
        self.overwritten: dict[Ref, Tensor] = {}  # What those held, whose memory a call has written to.
        self.functions: list[Function] = []
        self.forward_calls = 0
        self.is_in_backward = self.is_stopped = False
        self.on_call: Callable[[], None] | None = None
        self.is_learning = torch.is_grad_enabled()
        self._refs: dict[int, Ref] = {}
        self._bases: dict[Ref, Ref] = {}
        self._edges: dict[tuple[Any, int], Version] = {}
        self._backwards: list[tuple[Any, list[Tensor], list[Tensor]]] = []  # Each function's node, seeds and outputs.
        self._forward_numbers = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Its caller has switched torch.compile off already, and doing so for each operator is slow."""
        return False

    @property
    def key(self) -> Hashable:
        return tuple(self.calls), tuple(self.outside.items()), tuple(self.functions), self.is_learning

    def find(self, tensor: object) -> Ref | None:
        return self._refs.get(id(tensor))

    def ref(self, tensor: Tensor) -> Ref:
        if (ref := self._refs.get(id(tensor))) is None:
            ref = self._new(tensor)
            shape = torch.Size() if is_lazy(tensor) else tensor.shape
            self.outside[ref] = shape, tensor.dtype, tensor.requires_grad, tensor.is_cpu
        return ref

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(operator), kwargs or {}
        if self.is_stopped:
            return operator(*args, **kwargs)
        if schema.inside:
            with self:
                return schema.inside(*args, **kwargs)
        if schema.name == "lift_fresh":  # A new tensor, which the step may go on to change.
            self._note_fresh(args[0])
            return operator(*args)
        numbers, noted = schema.numbers, self._noted
        own = tuple([noted(value, name in numbers) for name, value in zip(schema.arguments, args, strict=False)])
        options = tuple([(name, noted(value, name in numbers)) for name, value in kwargs.items()])
        moves_statistics = schema.name == "native_batch_norm" and args[5]  # Its schema does not say so.
        for name in ("running_mean", "running_var") if moves_statistics else schema.written:
            self._before_writing(kwargs[name] if name in kwargs else args[schema.arguments.index(name)])
        result = operator(*args, **kwargs)
        made = [each for each in (result if isinstance(result, tuple | list) else [result]) if each is not None]
        refs: tuple[Any, ...]
        if made and not isinstance(made[0], Tensor):
            refs, made = (result,) if type(result) is bool else (), []
        else:
            refs = tuple([self._refs.get(id(each)) or self._new(each) for each in made])
        if schema.is_view:
            self._bases |= dict.fromkeys(refs, self._bases.get(own[0], own[0]))
        self.calls.append(Call(operator, own, options, refs, torch.is_grad_enabled()))
        self.results.append(tuple([(each.shape, each.dtype) for each in made]))
        if self.on_call:
            self.on_call()
        return result

    def add_backwards(self, unused: Iterable[Tensor]) -> list[Obstacle]:
        """Run each `autograd.Function`'s backward too, since its numbers may be new. `unused` may be their inputs."""
        self.forward_calls, self._forward_numbers = len(self.calls), len(self.numbers)
        if not self.is_learning or all(call.is_tracked for call in self.calls):
            return []
        edges, unmet = self.edges(), {(maker_of(each), each.output_nr): each for each in unused}

        def version(node: Any, number: int) -> Version | None:
            tensor = getattr(node, "variable", None) if hasattr(node, "variable") else unmet.get((node, number))
            return edges.get((node, number)) or (None if tensor is None else Version(self.ref(tensor), AT_THE_END))

        made = (
            node for (node, _), own in edges.items() if own.tensor not in self.outside or own.tensor in self.overwritten
        )
        self.is_in_backward, obstacles = True, []
        for node in dict.fromkeys(node for node in made if isinstance(node, BackwardCFunction)):
            try:
                self._add_backward(node, version)
            except Exception as error:
                kind = node._forward_cls  # type: ignore[attr-defined]
                problem = f"TNN cannot run the backward of {kind.__name__} on its own: {str(error).rstrip('.')}"
                obstacles.append(Obstacle(problem, "Let it do nothing but return gradients.", backward_of(kind)))
        return obstacles

    def backward_check(self) -> Callable[..., None] | None:
        """A hook that raises if a backward would now take other numbers than those that the kernels were given."""
        backwards, numbers = self._backwards, self.numbers[self._forward_numbers :]

        def check(*_: Any) -> None:
            with torch.no_grad(), Record() as again:
                for node, seeds, _outputs in backwards:
                    node.apply(*seeds)
            if not np.array_equal(again.numbers, numbers, equal_nan=True):
                raise TNNError(
                    "A number that an autograd.Function's backward reads has changed since the forward pass, when TNN "
                    "took it. Set it before that pass, or keep it in ctx."
                )

        return check if backwards and numbers else None

    def edges(self) -> dict[tuple[Any, int], Version]:
        """Each tensor, as autograd's graph names it."""
        edges = dict(self._edges)
        for number, tensor in enumerate(self.tensors):
            if node := maker_of(tensor):
                edges.setdefault((node, tensor.output_nr), Version(Ref(number), AT_THE_END))
        return edges

    def _add_backward(self, node: Any, version: Callable[[Any, int], Version | None]) -> None:
        outputs = tuple(version(node, number) for number in range(len(node._input_metadata)))
        seeds = [torch.zeros_like(self.tensors[own.tensor.number]) if own else torch.zeros(()) for own in outputs]
        seed_refs = tuple(self.ref(seed) for seed, own in zip(seeds, outputs, strict=True) if own)
        # In PyTorch 2.8 a node's saved tensors go with its outputs.
        self._backwards.append((node, seeds, [self.tensors[own.tensor.number] for own in outputs if own]))
        inputs = tuple(version(*edge) for edge in node.next_functions if edge[0] is not None)
        with torch.no_grad(), self:
            found = node.apply(*seeds)
            pairs = zip(found if isinstance(found, tuple) else [found], node.needs_input_grad, strict=False)
            gradients = [
                None if gradient is None or not own else gradient.sum_to_size(self.tensors[own.tensor.number].shape)
                for gradient, own in zip((gradient for gradient, is_needed in pairs if is_needed), inputs, strict=True)
            ]
        refs = tuple(None if gradient is None else self.ref(gradient) for gradient in gradients)
        self.functions.append(Function(node._forward_cls, outputs, inputs, seed_refs, refs))

    def _note_fresh(self, tensor: Tensor) -> None:
        copy = self.ref(tensor.clone())
        self.calls.append(Call(torch.ops.aten.clone.default, (copy,), (), (self._new(tensor),), True))
        self.results.append(((tensor.shape, tensor.dtype),))
        if self.on_call:
            self.on_call()

    def _new(self, tensor: Tensor) -> Ref:
        ref = self._refs[id(tensor)] = Ref(len(self.tensors))
        self.tensors.append(tensor)
        return ref

    def _noted(self, value: Any, is_operand: bool) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        if is_operand and type(value) in _NUMBERS and not is_subnormal(value):
            self.numbers.append(value)
            return Number(len(self.numbers) - 1, type(value))
        return tuple([self._noted(item, False) for item in value]) if type(value) is list else value

    def _before_writing(self, target: Any) -> None:
        for tensor in target if isinstance(target, list) else [target] * (target is not None):
            ref = self.ref(tensor)
            base = self._bases.get(ref, ref)
            for each in ref, base:
                if node := maker_of(own := self.tensors[each.number]):
                    self._edges.setdefault((node, own.output_nr), Version(each, len(self.calls)))
            if self.is_in_backward and base in self.outside:
                if not any(self.tensors[base.number] is seed for seed in self._backwards[-1][1]):
                    raise Lacking("it changes a tensor that outlives the step")
            elif base in self.outside and base not in self.overwritten:
                with torch.overrides.enable_reentrant_dispatch(), torch.set_grad_enabled(self.is_learning):
                    self.overwritten[base] = self.tensors[base.number].clone()  # With its history.

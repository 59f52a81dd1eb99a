"""Checks the arguments of a call, and lays a cell's flat."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from tnn._errors import TNNError, quoted

WHOLE = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
HELD_EXACTLY = torch.float32, torch.bool, *WHOLE


@dataclass
class Arguments:
    """The leaves of `xs`, the state and the context. `xs` has its steps first."""

    xs: list[Tensor]
    state: list[Tensor]
    context: list[Any]  # Tensors, and plain values.
    specs: tuple[TreeSpec, ...]

    @staticmethod
    def checked(xs: Any, state: Any, context: tuple[Any, ...], batch_first: bool) -> "Arguments":
        (xs, state, leaves), specs = zip(*map(tree_flatten, (xs, state, context)), strict=True)
        axes = "(rows, steps, ...)" if batch_first else "(steps, rows, ...)"
        for x in xs or [None]:
            if check_tensor("xs", x, HELD_EXACTLY).ndim < 2 or not x.numel():
                raise TNNError(f"xs has shape {tuple(x.shape)}. Give it {axes}, with none of them 0.")
            if x.shape[:2] != xs[0].shape[:2]:
                raise TNNError(f"xs has the shapes {tuple(xs[0].shape)} and {tuple(x.shape)}. Give each {axes}.")
        arguments = Arguments([x.transpose(0, 1) for x in xs] if batch_first else xs, state, leaves, specs)
        for leaf in leaves:
            if not isinstance(leaf, Tensor | bool | int | float | str | None):
                raise TNNError(f"The context holds a {type(leaf).__name__}. Give tensors, numbers, strings or None.")
        named = [("The state", check_tensor("The state", part)) for part in state]
        named += [("The context", check_tensor("The context", part, HELD_EXACTLY)) for part in arguments.contexts]
        for what, part in named:
            if part.shape[:1] != (arguments.rows,) or not part.numel():
                raise TNNError(
                    f"{what} has shape {tuple(part.shape)}, but xs, as {axes}, has {arguments.rows} rows. "
                    "Put as many on its axis 0, with expand if they are all alike."
                )
        return arguments

    @property
    def steps(self) -> int:
        return self.xs[0].shape[0]

    @property
    def rows(self) -> int:
        return self.xs[0].shape[1]

    @cached_property
    def contexts(self) -> list[Tensor]:
        return [leaf for leaf in self.context if isinstance(leaf, Tensor)]

    @property
    def key(self) -> Hashable:
        """All that a trace depends on."""
        context = ((leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else repr(leaf) for leaf in self.context)
        return *self.specs, *((x.shape[2:], x.dtype) for x in self.xs), *(h.shape[1:] for h in self.state), *context

    def with_tensors(self, xs: list[Tensor], state: list[Tensor], contexts: list[Tensor]) -> "Arguments":
        others = iter(contexts)
        context = [next(others) if isinstance(leaf, Tensor) else leaf for leaf in self.context]
        return Arguments(xs, state, context, self.specs)

    def nested(self) -> tuple[Any, ...]:
        """As the cell takes them, if `xs` is one step."""
        x, state, context = map(tree_unflatten, (self.xs, self.state, self.context), self.specs)
        return x, state, *context


def check_mode() -> None:
    """PyTorch's other ways to run a model cannot see into the engine, and some would not notice."""
    if torch.is_autocast_enabled("cpu"):
        raise TNNError(
            'tnn.torch works in float32, but autocast is on. Call it within torch.autocast("cpu", enabled=False).'
        )
    modes = {
        "torch.func's transforms": torch._C._are_functorch_transforms_active(),
        "forward-mode differentiation": torch.autograd.forward_ad._current_level >= 0,
        "torch.jit.trace": torch.jit.is_tracing(),
        "torch.export": torch.compiler.is_exporting(),
    }
    for mode in filter(modes.get, modes):
        raise TNNError(f"tnn.torch cannot run under {mode}. Use the plain loop there, or export a tnn.Network.")


def check_tensor(what: str, tensor: Any, dtypes: tuple[torch.dtype, ...] = (torch.float32,)) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TNNError(f"{what} holds {quoted(tensor)}, where a tensor belongs. Give a torch.Tensor.")
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise TNNError(
            f"{what} is a {tensor.layout} tensor on the device {quoted(str(tensor.device))}. tnn.torch takes dense "
            "tensors on the CPU, whichever device it runs on: use .cpu() or .to_dense()."
        )
    if tensor.dtype not in dtypes:
        raise TNNError(
            f"{what} has the dtype {tensor.dtype}, but tnn.torch works in float32. Convert it with .float()."
        )
    return tensor


def checked_lengths(lengths: Any, steps: int, rows: int) -> np.ndarray | None:
    if lengths is None:
        return None
    try:
        array = np.array(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
    except (ValueError, TypeError):
        array = np.array(())
    if array.shape != (rows,) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > steps:
        raise TNNError(f"lengths is {quoted(lengths)}. Give {rows} whole numbers, one for each row, from 0 to {steps}.")
    return array.astype(np.int64)

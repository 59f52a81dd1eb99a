"""Checks the arguments of a call."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tnn._errors import TNNError, quoted
from tnn.torch._nested import leaves, mapped, tensors_in
from tnn.torch._probe.watching import MISSING

WHOLE = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
HELD_EXACTLY = torch.float32, torch.bool, *WHOLE


class Arguments(NamedTuple):
    xs: Any  # With its steps first.
    state: Any  # MISSING for a cell that is called with x alone.
    context: tuple[Any, ...]
    steps: int
    rows: int
    lengths: np.ndarray | None = None
    reverse: bool = False

    @staticmethod
    def checked(xs: Any, state: Any, context: tuple[Any, ...], batch_first: bool) -> "Arguments":
        axes, listed = "(rows, steps, ...)" if batch_first else "(steps, rows, ...)", leaves(xs)
        for x in listed or [None]:
            if dense("xs", x).ndim < 2 or not x.numel():
                raise TNNError(f"xs has shape {tuple(x.shape)}. Give it {axes}, with none of them 0.")
            if x.shape[:2] != listed[0].shape[:2]:
                raise TNNError(f"xs has the shapes {tuple(listed[0].shape)} and {tuple(x.shape)}. Give each {axes}.")
        for what, value in ("The state", state), ("The context", context):
            for tensor in tensors_in(value):
                dense(what, tensor)
        steps, rows = listed[0].shape[:2][:: -1 if batch_first else 1]
        return Arguments(mapped(lambda x: x.transpose(0, 1), xs) if batch_first else xs, state, context, steps, rows)

    @property
    def has_state(self) -> bool:
        return self.state is not MISSING

    def with_default_state(self, cell: Any) -> "Arguments":
        """For PyTorch's own cells, no state means zeros."""
        if not isinstance(cell, nn.RNNCellBase) or (self.has_state and self.state is not None):
            return self
        zeros = self.xs.new_zeros(*self.xs.shape[1:-1], cell.hidden_size)
        return self._replace(state=(zeros, zeros) if isinstance(cell, nn.LSTMCell) else zeros)


def what_is_foreign(tensors: list[Tensor]) -> str | None:
    """What about these, or about PyTorch's mode, TNN's kernels cannot take. A lone number of any dtype is fine."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"a tensor is on the device {quoted(str(tensor.device))}"
        if tensor.dtype not in HELD_EXACTLY and tensor.ndim:
            return f"a tensor has the dtype {tensor.dtype}"
    return None


def other_mode() -> str | None:
    """PyTorch's other ways to run a model cannot see into the engine, and some would not notice."""
    modes = {
        "torch.func's transforms": torch._C._are_functorch_transforms_active(),
        "forward-mode differentiation": torch.autograd.forward_ad._current_level >= 0,
        "torch.jit.trace": torch.jit.is_tracing(),
        "torch.export": torch.compiler.is_exporting(),
    }
    return next((f"tnn.torch cannot run under {mode}" for mode in modes if modes[mode]), None)


def check_mode() -> None:
    if problem := other_mode():
        raise TNNError(f"{problem}. Use the plain loop there, or export a tnn.Network.")


def dense(what: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TNNError(f"{what} holds {quoted(tensor)}, where a tensor belongs. Give a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TNNError(f"{what} is a {tensor.layout} tensor. tnn.torch takes dense ones: use .to_dense().")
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

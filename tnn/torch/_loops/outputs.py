"""The kernels' outputs as the items of a list, as if each step had appended its own."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tnn._errors import TNNError

_ASK_FOR_A_GRADIENT = {Tensor.retain_grad, Tensor.register_hook}


class StepOutput(Tensor):
    """It remembers the tensor of all steps, which `stack` and `cat` then take whole. Operators give plain tensors."""

    _whole: Tensor
    _step: int
    _would_share: bool  # In the plain loop, some of the listed tensors share their memory.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            joins = function in (torch.stack, torch.cat) and args and kwargs.keys() <= {"dim"}
            if joins and (joined := _joined(function is torch.cat, *args, **kwargs)) is not None:
                return joined
            if getattr(function, "__name__", "") == "__set__":
                args[0]._step = -1  # It may no longer be part of the whole.
            wanted = args[1] if function is torch.autograd.grad else args[:1] * (function in _ASK_FOR_A_GRADIENT)
            if function == Tensor.grad.__get__ and args[0].retains_grad:  # type: ignore[union-attr]
                wanted = args
            if any(isinstance(own, cls) and own.requires_grad for own in wanted):
                raise TNNError(
                    "This tensor comes from one step of a fused loop, and its gradient through the later steps stays "
                    "in the kernels. Ask for that in the plain model."
                )
            result = function(*args, **kwargs)
            if args and isinstance(own := args[0], cls) and own._would_share and _was_changed(own):
                raise TNNError(
                    "This tensor from a fused loop was changed in place, and in the plain loop another listed tensor "
                    "might have changed with it. Clone it where it is listed."
                )
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone().__deepcopy__(memo)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def by_step(whole: Tensor, would_share: bool) -> Sequence[Tensor]:
    """To autograd they are no views, so that one can be changed in place."""
    if whole.ndim == 1 or not whole.numel():
        pieces: Sequence[Any] = [own.clone() for own in whole]
    else:
        pieces = whole.flatten(0, 1).unsafe_split(whole.shape[1])
    for step, piece in enumerate(pieces):
        piece.__class__, piece._whole, piece._step, piece._would_share = StepOutput, whole, step, would_share
    return pieces


def _joined(is_cat: bool, tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    """None if that is left to PyTorch."""
    first = tensors[0]
    axes = first.ndim + (not is_cat)
    if not -axes <= dim < axes or any(own.shape != first.shape for own in tensors):
        return None
    runs, dim = [], dim % axes
    for _, group in groupby(tensors, lambda own: id(own._whole) if _is_untouched(own) else None):
        run = list(group)
        steps = [own._step for own in run if _is_untouched(own)]
        if steps and steps in (every := list(range(len(run[0]._whole))), every[::-1]):
            runs.append(run[0]._whole if steps == every else run[0]._whole.flip(0))
        else:
            runs.append(torch.stack(run))
    stacked = torch.cat([run.movedim(0, dim) for run in runs], dim).contiguous()
    shape = [*first.shape[:dim], -1, *first.shape[dim + 1 :]]
    return torch.ops.aten._unsafe_view.default(stacked, shape) if is_cat else stacked


def _was_changed(tensor: Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def _is_untouched(tensor: Any) -> Any:
    is_ours = type(tensor) is StepOutput and tensor._step >= 0 and tensor.requires_grad == tensor._whole.requires_grad
    return is_ours and not tensor.is_inference() and not tensor._version

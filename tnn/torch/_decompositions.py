"""Operators that PyTorch's core decompositions leave whole, written in terms of others."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _filled(size: Sequence[int], number: Any = 0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return aten.full.default(size, number, dtype=dtype or torch.float32)


def _filled_like(like: Tensor, number: Any = 0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """It then no longer depends on that tensor."""
    return _filled(like.shape, number, dtype=dtype or like.dtype)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    """One product, of the taps side by side; or a plain sum of them, if each channel has a filter of its own."""
    if transposed:
        return NotImplemented
    kernel, count = weight.shape[2:], weight.ndim - 2
    stride, padding, dilation = (list(each) * (count // len(each)) for each in (stride, padding, dilation))
    x = functional.pad(x, [side for each in reversed(padding) for side in (each, each)])
    spans = [length - gap * (taps - 1) for length, gap, taps in zip(x.shape[2:], dilation, kernel, strict=True)]
    taps = []
    for place in itertools.product(*map(range, kernel)):
        starts = [number * gap for number, gap in zip(place, dilation, strict=True)]
        ranges = [slice(start, start + span, pace) for start, span, pace in zip(starts, spans, stride, strict=True)]
        taps.append(x[:, :, *ranges])
    stacked, channels = torch.stack(taps, 2), weight.shape[0]
    if groups == channels == x.shape[1]:
        y = (stacked * weight.reshape(channels, -1, *[1] * count)).sum(2)
    else:
        columns = stacked.reshape(x.shape[0], groups, weight[0].numel(), -1)
        y = (weight.reshape(groups, channels // groups, -1) @ columns).reshape(-1, channels, *taps[0].shape[2:])
    return (y if bias is None else y + bias.reshape(-1, *[1] * count)).contiguous()


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, rows: int, channels: int, size: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = x.reshape(rows, groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = ((grouped - mean) * scale).reshape(rows, channels, size)
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).reshape(x.shape), mean[..., 0], scale[..., 0]


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """One that would move its running statistics on is left as it is, and so refused."""
    if mean is None or variance is None:
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    elif training:
        return NotImplemented
    scale, shape = (variance + eps).rsqrt(), (-1, *[1] * (x.ndim - 2))
    y = (x - mean.reshape(shape)) * (scale if weight is None else scale * weight).reshape(shape)
    return y if bias is None else y + bias.reshape(shape), mean, scale


def _bilinear(x: Tensor, weight: Tensor, y: Tensor, *axes: Any) -> Any:
    if [list(each) for each in axes[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:  # As nn.Bilinear calls it.
        return NotImplemented
    return ((y @ weight.flatten(0, 1).T).view(-1, *weight.shape[:2]) * x[:, None]).sum(2)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.empty.memory_format: _filled,
    aten.empty_like.default: _filled_like,
    aten.full_like.default: _filled_like,
    aten.scalar_tensor.default: lambda number, **options: _filled((), number, **options),
    aten.convolution.default: _convolution,
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda *own: _batch_norm(*own[:3], None, None, *own[3:]),  # type: ignore[call-arg]
    aten._native_batch_norm_legit_no_training.default: lambda *own: _batch_norm(*own[:5], False, *own[5:]),  # type: ignore[call-arg]
    aten._trilinear.default: _bilinear,
    aten.native_group_norm.default: _group_norm,
}

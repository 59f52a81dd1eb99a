"""Layers that look at a window of steps."""

import math

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.value import Value
from tnn.layers._options import Count, Size
from tnn.layers._registry import layer
from tnn.layers._step import Step


def head_size(dim: int, heads: int) -> int:
    if dim % heads:
        raise ConfigError(f"its dim of {dim} cannot be shared among {heads} heads. Make dim a multiple of heads.")
    return dim // heads


def convolve_channels(window: Value, weight: Value) -> Value:
    """Each channel with a filter of its own: a window (kernel, channels) and a weight (channels, 1, kernel)."""
    return ops.sum(window * weight[:, 0].T, axis=0)


@layer("Conv")
def conv(
    step: Step, x: Value, *, kernel: Size, dilation: Size = 1, groups: Size = 1, ahead: Count = 0, bias: bool = True
) -> Value:
    dim, taken = step.dim, x.width // groups
    if dim % groups or x.width % groups:
        raise ConfigError(f"its {groups} groups must divide both its dim, {dim}, and the {x.width} columns it gets.")
    if ahead >= kernel:
        raise ConfigError(f"it has ahead = {ahead}, but a kernel of {kernel} has one tap at this step. Lower ahead.")
    window = step.window(x, kernel, dilation=dilation, ahead=ahead)
    weight = step.parameter("weight", (dim, taken, kernel), fan_in=taken * kernel)
    if groups == dim == x.width:
        y = convolve_channels(window, weight)
    else:
        y = (weight.reshape(groups, dim // groups, -1) @ window.T.reshape(groups, -1, 1)).reshape(dim)
    return y + step.vector("bias", dim) if bias else y


@layer("Attention")
def attention(step: Step, x: Value, *, heads: Size, window: Size) -> Value:
    dim, size = step.dim, head_size(step.dim, heads)
    projected = step.linear(x, "in_proj_weight", 3 * dim) + step.vector("in_proj_bias", 3 * dim)
    q, k, v = (part.reshape(heads, size) for part in ops.split(projected, 3))
    keys, values = step.window(k, window), step.window(v, window)
    is_there = step.window(step.constant(1), window)
    scores = ops.where(is_there, ops.sum(keys * q, axis=-1) / math.sqrt(size), -math.inf)
    mixed = ops.sum(ops.softmax(scores, axis=0)[:, :, None] * values, axis=0)
    return step.linear(mixed.reshape(dim), "out_proj_weight", dim) + step.vector("out_proj_bias", dim)

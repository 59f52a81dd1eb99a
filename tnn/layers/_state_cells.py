"""Cells that keep a state of their own, and whose gates do not depend on it."""

import math
from typing import Any

import numpy as np

from tnn import ops
from tnn._primitives.value import Value
from tnn.layers._options import Size
from tnn.layers._over_time import convolve_channels, head_size
from tnn.layers._registry import layer
from tnn.layers._step import Step


def _step_size_bias(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Its softplus is spread evenly, on a log scale, from 0.001 to 0.1."""
    return np.log(np.expm1(np.exp(random.uniform(math.log(0.001), math.log(0.1), shape))))


def _decay_rate_log(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(16 * (1 - random.random(shape)))


def _of_length(x: Value, length: float) -> Value:
    return x * (length / ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True) + 1e-6))


@layer("Mamba", same_width=True)
def mamba(
    step: Step, x: Value, *, state: Size = 16, expand: Size = 2, conv: Size = 4, rank: Size | None = None
) -> Value:
    """Gu and Dao 2023."""
    inner, rank = expand * x.width, rank or math.ceil(x.width / 16)
    u, gate = ops.split(step.linear(x, "in_proj", 2 * inner), 2)
    u = convolve_channels(step.window(u, conv), step.parameter("conv_weight", (inner, 1, conv)))
    u = ops.silu(u + step.parameter("conv_bias", inner, fan_in=conv))
    low, b, c = ops.split(step.linear(u, "x_proj", rank + 2 * state), [rank, state, state])
    dt = ops.softplus(step.linear(low, "dt_proj", inner) + step.parameter("dt_bias", inner, _step_size_bias))
    a = -ops.exp(step.parameter("a_log", (inner, state), np.log(np.arange(1, state + 1)), weight_decay=False))
    h = ops.exp(dt[:, None] * a) * step.state("h", (inner, state)) + (dt * u)[:, None] * b
    step.update("h", h)
    y = h @ c + step.vector("d", inner, 1.0, weight_decay=False) * u
    return step.linear(y * ops.silu(gate), "out_proj", x.width)


@layer("mLSTM", outputs=["h"])
def mlstm(step: Step, x: Value, *, heads: Size) -> Value:
    """Beck et al. 2024. `c` and `n` are kept divided by exp(m), so that the input gate cannot overflow."""
    dim, size = step.dim, head_size(step.dim, heads)

    def affine(name: str, width: int, weight: Any = "uniform", bias: Any = 0.0) -> Value:
        y = step.linear(x, f"weight_{name}", width, init=weight) + step.parameter(f"bias_{name}", width, bias)
        return y.reshape(heads, -1)

    q, k, v, o = (affine(name, dim) for name in "qkvo")
    log_i = affine("i", heads, 0.0, lambda random, shape: random.normal(0, 0.1, shape))
    log_f = -ops.softplus(-affine("f", heads, 0.0, np.linspace(3, 6, heads)))
    kept = log_f + step.state("m", (heads, 1))
    m = ops.maximum(kept, log_i)
    f, added = ops.exp(kept - m), ops.exp(log_i - m) * k / math.sqrt(size)
    c = f[:, None] * step.state("c", (heads, size, size)) + added[:, :, None] * v[:, None, :]
    n = f * step.state("n", (heads, size)) + added
    for name, value in ("c", c), ("n", n), ("m", m):
        step.update(name, value)
    divisor = ops.maximum(ops.abs(ops.sum(q * n, axis=-1, keepdims=True)), ops.exp(-m)) + 1e-6
    return ops.sigmoid(o) * (q[:, None, :] @ c)[:, 0] / divisor


@layer("DeltaNet")
def delta_net(step: Step, x: Value, *, heads: Size, gated: bool = True, scale: float | None = None) -> Value:
    """Yang et al. 2024: the memory moves what it holds for the key k a share `beta` of the way to v."""
    size = head_size(step.dim, heads)
    q, k, v = (ops.silu(step.linear(x, f"weight_{name}", step.dim)).reshape(heads, 1, size) for name in "qkv")
    q, k = _of_length(q, size**-0.5 if scale is None else scale), _of_length(k, 1.0)
    beta = ops.sigmoid(step.linear(x, "weight_beta", heads))[:, None, None]
    memory = step.state("memory", (heads, size, size))
    if gated:
        rate = ops.exp(step.parameter("a_log", heads, _decay_rate_log, weight_decay=False))
        dt_bias = step.parameter("dt_bias", heads, _step_size_bias, weight_decay=False)
        dt = ops.softplus(step.linear(x, "weight_dt", heads) + dt_bias)
        memory = ops.exp(-rate * dt)[:, None, None] * memory
    memory += k.transpose(0, 2, 1) * (beta * (v - k @ memory))
    step.update("memory", memory)
    return q @ memory


@layer("MinGRU", outputs=["h"])
def min_gru(step: Step, x: Value) -> Value:
    """Feng et al. 2024."""
    z, candidate = ops.split(step.linear(x, "weight", 2 * step.dim) + step.vector("bias", 2 * step.dim), 2)
    h = step.state("h", step.dim)
    h += ops.sigmoid(z) * (candidate - h)
    step.update("h", h)
    return h

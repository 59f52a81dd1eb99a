"""JAX: one jit, with lax.scan and all projections hoisted. The step is recomputed on the way back, which is faster."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, silu, softplus

from benchmarks.blocks import CONV, HEADS, STATE, checked_weight, fingerprint, initial_weights, input_and_seed


def scan(step, state, *sequences):
    return jax.lax.scan(
        jax.checkpoint(lambda state, at_step: step(state, *at_step), prevent_cse=False), state, sequences
    )[1]


def read(key, memory):
    return (key[..., None] * memory).sum(-2)


def mamba(work, w, x):
    u, gate = jnp.split(x @ w["in_proj"].T, 2, -1)
    padded = jnp.pad(u, ((CONV - 1, 0), (0, 0), (0, 0)))
    u = silu(sum(padded[tap : tap + work.steps] * w["conv_weight"][:, 0, tap] for tap in range(CONV)) + w["conv_bias"])
    low, b, c = jnp.split(u @ w["x_proj"].T, [work.rank, work.rank + STATE], -1)
    dt, a = softplus(low @ w["dt_proj"].T + w["dt_bias"]), -jnp.exp(w["a_log"])

    def step(h, dt, u, b, c):
        h = jnp.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    y = scan(step, jnp.zeros((work.rows, *a.shape)), dt, u, b, c)
    return ((y + w["d"] * u) * silu(gate)) @ w["out_proj"].T


def gla_step(memory, q, k, v, keep):
    memory = keep[..., None, None] * memory + k[..., None] * v[..., None, :]
    return memory, read(q, memory)


def delta_step(memory, q, k, v, keep, beta):
    memory = keep[..., None, None] * memory
    memory = memory + k[..., None] * (beta[..., None] * (v - read(k, memory)))[..., None, :]
    return memory, read(q, memory)


def with_heads(work, w, x):
    q, k, v = ((x @ w[f"weight_{name}"].T).reshape(work.steps, work.rows, HEADS, -1) for name in "qkv")
    gate, empty = x @ w["weight_dt"].T, jnp.zeros((work.rows, HEADS, q.shape[-1], q.shape[-1]))
    if work.kind == "delta":
        q, k, v = map(silu, (q, k, v))
        q, k = (each * jax.lax.rsqrt((each * each).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
        q = q * q.shape[-1] ** -0.5
        keep = jnp.exp(-jnp.exp(w["a_log"]) * softplus(gate + w["dt_bias"]))
        y = scan(delta_step, empty, q, k, v, keep, sigmoid(x @ w["weight_beta"].T))
    else:
        y = scan(gla_step, empty, q, k, v, sigmoid(gate))
    return y.reshape(x.shape) @ w["out_proj"].T


def train(work, gpu):
    if gpu:
        raise ImportError("these peers are written for the CPU")
    jax.config.update("jax_platforms", "cpu")
    block = mamba if work.kind == "mamba" else with_heads
    arguments = jax.tree.map(jnp.array, (initial_weights(work), *input_and_seed(work)))

    @jax.jit
    def both_ways(weights, x, seed):
        y, backward = jax.vjp(lambda weights, x: block(work, weights, x), weights, x)
        return y, *backward(seed)

    def step():
        y, gradients, dx = jax.block_until_ready(both_ways(*arguments))
        return fingerprint(work, np.asarray(y), np.asarray(dx), gradients[checked_weight(work)])

    return step, jax.__version__

"""JAX: the whole step under one jit, with lax.scan, the input product hoisted, and parameters updated in place."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from benchmarks.workloads import CLIP_NORM, FAR_DELAY, LEARNING_RATE, initial_weights, token_batches


def lstm(weights, state, a):
    h, c = state
    i, f, g, o = jnp.split(a + h @ weights["weight_hh"], 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def gru(weights, state, a):
    [h], (a_r, a_z, a_n) = state, jnp.split(a, 3, 1)
    h_r, h_z, h_n = jnp.split(h @ weights["weight_hh"] + weights["bias_hh"], 3, 1)
    n = jnp.tanh(a_n + sigmoid(a_r + h_r) * h_n)
    h = n + sigmoid(a_z + h_z) * (h - n)
    return (h,), h


def peephole(weights, state, a):
    (h, c), (see_i, see_f, see_o) = state, weights["peepholes"]
    i, f, g, o = jnp.split(a + h @ weights["weight_hh"], 4, 1)
    c = sigmoid(f + see_f * c) * c + sigmoid(i + see_i * c) * jnp.tanh(g)
    h = sigmoid(o + see_o * c) * jnp.tanh(c)
    return (h, c), h


def minimal(weights, state, a):
    [h], (a_f, a_n), (to_f, to_n) = state, jnp.split(a, 2, 1), weights["weight_hh"]
    f = sigmoid(a_f + h @ to_f)
    h = h + f * (jnp.tanh(a_n + (f * h) @ to_n) - h)
    return (h,), h


def delays(weights, state, a):
    near, far = weights["weight_hh"]
    h = jnp.tanh(a + state[-1] @ near + state[0] @ far)
    return (*state[1:], h), h


CELLS = {
    "lstm": (lstm, 2),
    "gru": (gru, 1),
    "peephole": (peephole, 2),
    "minimal": (minimal, 1),
    "delays": (delays, FAR_DELAY),
}


def train(work, gpu):
    if not gpu:
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() == "cpu":
        raise ImportError("this build of JAX sees no GPU")
    jax.config.update("jax_default_matmul_precision", "float32")
    cell, state_size = CELLS[work.cell]

    def summed_loss(params, states, tokens, targets):
        outer, layers = params
        x, last_states = outer["embed.weight"][tokens], []
        for weights, state in zip(layers, states, strict=True):
            state, x = jax.lax.scan(functools.partial(cell, weights), state, x @ weights["weight_ih"] + weights["bias"])
            last_states.append(state)
        logits = x.reshape(-1, work.width) @ outer["out.weight"] + outer["out.bias"]
        chosen = jnp.take_along_axis(logits, targets.reshape(-1, 1), 1)[:, 0]
        return (jax.nn.logsumexp(logits, 1) - chosen).sum(), last_states

    @functools.partial(jax.jit, donate_argnums=0)
    def update(params, states, tokens, targets):
        (loss, states), grads = jax.value_and_grad(summed_loss, has_aux=True)(params, states, tokens, targets)
        norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads))) / work.rows
        rate = LEARNING_RATE * jnp.minimum(1, CLIP_NORM / (norm + 1e-6)) / work.rows
        return jax.tree.map(lambda param, grad: param - rate * grad, params, grads), states, loss

    # Weights are held as (in, out) and already in blocks, so that no step transposes or slices them.
    outer, layers = initial_weights(work)
    outer["out.weight"] = outer["out.weight"].T
    for weights in layers:
        weights["weight_ih"], weights["weight_hh"] = weights["weight_ih"].T, weights["weight_hh"].T
        if work.cell in ("minimal", "delays"):
            weights["weight_hh"] = jnp.split(weights["weight_hh"], 2, 1)
        if work.cell == "peephole":
            weights["peepholes"] = list(weights["peepholes"])
    params = jax.tree.map(jnp.array, (outer, layers))
    states = [(jnp.zeros((work.rows, work.width)),) * state_size for _ in layers]
    batches = itertools.cycle(token_batches(work))

    def step():
        nonlocal params, states
        params, states, loss = jax.block_until_ready(update(params, states, *next(batches)))
        return float(loss)

    return step, f"{jax.__version__}, {jax.devices()[0].device_kind}"

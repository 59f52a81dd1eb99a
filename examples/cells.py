"""Six cells from the literature, each written as one step. `--plugin examples/cells.py` registers them, and RWKV7.

Run this file to take one training step with each. `TABLES` holds a network for each, from x to y.
"""

import runpy
import time
from pathlib import Path

import numpy as np

import tnn
from tnn import ops

runpy.run_path(str(Path(__file__).with_name("rwkv7.py")))


def affine(step, x, name, width):
    return step.linear(x, name, width) + step.vector(f"{name}_bias", width)


@tnn.layer("S4D", same_width=True)
def s4d(step, x, *, modes: int = 32):
    """Gu et al. 2022. Each channel drives damped complex oscillators, kept as their real and imaginary parts."""
    shape = x.width, modes
    dt = ops.exp(step.parameter("log_dt", (x.width, 1), lambda random, shape: random.uniform(-6.9, -2.3, shape)))
    a_re = -ops.exp(step.parameter("log_damping", shape, np.log(0.5)))
    a_im = step.parameter("frequency", shape, np.pi * np.arange(modes))
    turn_re, turn_im = ops.exp(dt * a_re) * ops.cos(dt * a_im), ops.exp(dt * a_re) * ops.sin(dt * a_im)
    # The input is held for the length of a step, so it enters times (turn - 1) / a.
    b_re = ((turn_re - 1) * a_re + turn_im * a_im) / (a_re**2 + a_im**2)
    b_im = (turn_im * a_re - (turn_re - 1) * a_im) / (a_re**2 + a_im**2)
    re, im = step.state("re", shape), step.state("im", shape)
    re, im = turn_re * re - turn_im * im + b_re * x[:, None], turn_re * im + turn_im * re + b_im * x[:, None]
    step.update("re", re)
    step.update("im", im)
    read = step.parameter("c_re", shape, "normal") * re - step.parameter("c_im", shape, "normal") * im
    return 2 * ops.sum(read, axis=-1) + step.vector("d", x.width, 1.0) * x


@tnn.layer("ONLSTM", outputs=["h"])
def ordered_neurons(step, x, h_prev, *, levels: int = 16):
    """Shen et al. 2019. Two master gates erase the low levels of the cell first, and write to them first."""
    shape = levels, step.dim // levels
    gates = affine(step, ops.concat(x, h_prev), "weight", 2 * levels + 4 * step.dim)
    masters, gates = ops.split(gates, [2 * levels, 4 * step.dim])
    rising = ops.cumsum(ops.softmax(masters.reshape(2, levels)))
    keep, write = rising[0, :, None], 1 - rising[1, :, None]
    i, f, g, o = (gate.reshape(shape) for gate in ops.split(gates, 4))
    both = keep * write
    c = (ops.sigmoid(f) * both + keep - both) * step.state("c", shape)
    c += (ops.sigmoid(i) * both + write - both) * ops.tanh(g)
    step.update("c", c)
    return ops.sigmoid(o) * ops.tanh(c)


@tnn.layer("sLSTM", outputs=["h"])
def slstm(step, x, h_prev, *, heads: int = 4):
    """Beck et al. 2024. The input gate is exponential, and a head's gates see only that head's last output."""
    shape = heads, step.dim // heads
    recurrent = h_prev.reshape(heads, 1, -1) @ step.parameter("recurrent", (*shape, 4 * shape[1]), fan_in=shape[1])
    gates = affine(step, x, "weight", 4 * step.dim).reshape(heads, -1) + recurrent[:, 0]
    log_i, f, z, o = ops.split(gates, 4)
    kept = step.state("m", shape, initial=-1e30) - ops.softplus(-f)
    m = ops.maximum(kept, log_i)  # c and n are kept divided by exp(m), so that nothing overflows.
    keep, write = ops.exp(kept - m), ops.exp(log_i - m)
    c = keep * step.state("c", shape) + write * ops.tanh(z)
    n = keep * step.state("n", shape) + write
    for name, value in ("c", c), ("n", n), ("m", m):
        step.update(name, value)
    return ops.sigmoid(o) * c / n


@tnn.layer("LTC", outputs=["v"])
def liquid_time_constant(step, x, v_prev, *, unfolds: int = 6):
    """Hasani et al. 2021. Each synapse pulls its neuron's voltage towards a potential of its own."""

    def synapses(name, source):
        shape = source.width, step.dim
        opening = step.parameter(f"{name}_slope", shape, 5.0) * (source[:, None] - step.parameter(f"{name}_mid", shape))
        conductance = ops.softplus(step.parameter(f"{name}_weight", shape, -np.log(shape[0]))) * ops.sigmoid(opening)
        potential = step.parameter(f"{name}_potential", shape, lambda random, shape: random.choice([-1, 1], shape))
        return ops.sum(conductance * potential, axis=0), ops.sum(conductance, axis=0)

    inertia = unfolds * ops.softplus(step.vector("capacity", step.dim))
    leak = ops.softplus(step.vector("leak", step.dim))
    (sensed_pull, sensed_total), rest, v = synapses("sensory", x), step.vector("rest", step.dim), v_prev
    for _ in range(unfolds):  # Semi-implicit Euler steps.
        pull, total = synapses("inner", v)
        v = (inertia * v + leak * rest + sensed_pull + pull) / (inertia + leak + sensed_total + total)
    return v


@tnn.layer("ConvLSTM", outputs=["h"])
def conv_lstm(step, x, *, side: int = 8, channels: int = 8):
    """Shi et al. 2015, with 3 x 3 filters and no peepholes. x and h are square images, with the channels last."""
    pixels = side * side
    both = ops.concat(x.reshape(pixels, -1), step.state("h", (pixels, channels)))
    padded = ops.concat(both, np.zeros((1, both.shape[1])), axis=0)
    places = np.pad(np.arange(pixels).reshape(side, side), 1, constant_values=pixels)  # The border names the zeros.
    patches = ops.take(padded, np.lib.stride_tricks.sliding_window_view(places, (3, 3)).reshape(pixels, 9), axis=0)
    i, f, g, o = ops.split(affine(step, patches.reshape(pixels, -1), "weight", 4 * channels), 4)
    c = ops.sigmoid(f) * step.state("c", (pixels, channels)) + ops.sigmoid(i) * ops.tanh(g)
    h = ops.sigmoid(o) * ops.tanh(c)
    step.update("c", c)
    step.update("h", h)
    return h


@tnn.layer("VRNN", outputs=["loss"])
def variational_rnn(step, x, *, hidden: int = 128, latent: int = 16):
    """Chung et al. 2015. It gives the negative evidence lower bound of x, less a constant."""

    def gaussian(name, width, *given):
        features = ops.relu(affine(step, ops.concat(*given), name, hidden))
        mean, spread = ops.split(affine(step, features, f"{name}_out", 2 * width), 2)
        return mean, ops.softplus(spread)

    h, seen = step.state("h", hidden), ops.relu(affine(step, x, "x_features", hidden))
    (prior_mean, prior_std), (mean, std) = gaussian("prior", latent, h), gaussian("encoder", latent, seen, h)
    drawn = ops.relu(affine(step, mean + std * step.noise("z", latent), "z_features", hidden))
    x_mean, x_std = gaussian("decoder", x.width, drawn, h)
    gate, new = ops.split(affine(step, ops.concat(seen, drawn, h), "recurrence", 2 * hidden), 2)
    step.update("h", h + ops.sigmoid(gate) * (ops.tanh(new) - h))
    divergence = ops.log(prior_std / std) + (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2) - 0.5
    return ops.sum(divergence) + ops.sum(ops.log(x_std) + ((x - x_mean) / x_std) ** 2 / 2)


def table(width, kind, **options):
    connections = [("<input>.x", "cell.x"), ("cell", "<output>.y")]
    return {"inputs": {"x": width}, "layers": {"cell": {"type": kind, **options}}, "connections": connections}


TABLES = {
    "RWKV-7": table(256, "RWKV7", heads=4),
    "S4D": table(128, "S4D"),
    "ON-LSTM": table(128, "ONLSTM", dim=128),
    "sLSTM": table(128, "sLSTM", dim=128),
    "LTC": table(128, "LTC", dim=128),
    "ConvLSTM": table(8 * 8 * 8, "ConvLSTM"),
    "VRNN": table(128, "VRNN"),
}

if __name__ == "__main__":
    for name, config in TABLES.items():
        start = time.perf_counter()
        net = tnn.Network(config, batch_size=8, chunk_size=32)
        net.propagate({"x": np.random.default_rng(0).normal(size=(32, 8, net.inputs["x"]))}, train=True)
        net.backpropagate({"y": 1.0})
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in net.grads.values()))
        print(f"{name}: a gradient of norm {norm:.3g} after {time.perf_counter() - start:.1f} s")

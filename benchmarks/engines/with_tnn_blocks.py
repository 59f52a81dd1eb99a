"""TNN, through its public calls: the input, the seed, the output and the input's gradient all cross to the host."""

import os

import tnn
from benchmarks.blocks import HEADS, checked_weight, fingerprint, initial_weights, input_and_seed
from tnn import ops


@tnn.layer("GatedLinearAttention")
def gated_linear_attention(step, x, *, heads: int):
    size = step.dim // heads
    q, k, v = (step.linear(x, f"weight_{name}", step.dim).reshape(heads, size) for name in "qkv")
    keep = ops.sigmoid(step.linear(x, "weight_dt", heads))
    memory = keep[:, None, None] * step.state("memory", (heads, size, size)) + k[:, :, None] * v[:, None, :]
    step.update("memory", memory)
    return q[:, None, :] @ memory


def network(work, gpu):
    layers = {"block": {"type": "Mamba"}}
    if work.kind != "mamba":
        cell = {"gla": "GatedLinearAttention", "delta": "DeltaNet"}[work.kind]
        layers = {"block": {"type": cell, "dim": work.width, "heads": HEADS}}
        layers["out"] = {"type": "Affine", "dim": work.width, "bias": False}
    connections = list(zip(["<input>.x", *layers], [*layers, "<output>.y"], strict=True))
    config = {"inputs": {"x": work.width}, "layers": layers, "connections": connections}
    device = os.environ.get("TNN_DEVICE") or ("gpu" if gpu else "cpu")
    net, weights = tnn.Network(config, work.rows, work.steps, device=device), initial_weights(work)
    for name in net.params:
        net.params[name] = weights["out_proj" if name == "out.weight" else name.removeprefix("block.")]
    return net


def train(work, gpu):
    net, (x, seed) = network(work, gpu), input_and_seed(work)

    def step():
        net.reset()
        y = net.propagate({"x": x}, train=True)["y"]
        dx = net.backpropagate({"y": seed}, wrt_inputs=True)["x"]
        return fingerprint(work, y, dx, net.grads[f"block.{checked_weight(work)}"])

    return step, net.device


def infer(work, gpu):
    net, x = network(work, gpu), input_and_seed(work)[0].copy()
    return lambda: net.propagate({"x": x})["y"][-1, 0].copy(), net.device

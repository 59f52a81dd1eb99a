"""TNN. The LSTM and GRU are the built-in layers; the other cells are wired gate by gate, as a user would."""

import itertools
import os
import tempfile

import numpy as np

import tnn
from benchmarks.workloads import (
    CLIP_NORM,
    FAR_DELAY,
    LEARNING_RATE,
    SERVER_ROWS,
    float_input,
    initial_weights,
    token_batches,
)


class TableBuilder:
    """A table in the making, with the values of its parameters."""

    def __init__(self):
        self.layers, self.connections, self.params, self.prefix = {}, [], {}, ""

    def add(self, name, kind, *sources, params=None, **options):
        """Add a layer. A source is a name or (name, delay), within the current prefix unless it holds a dot."""
        name = self.prefix + name
        self.layers[name] = {"type": kind, **options}
        self.params |= {f"{name}.{key}": value for key, value in (params or {}).items()}
        for port, source in enumerate(sources, 1):
            source, delay = (source, 0) if isinstance(source, str) else source
            self.connections.append((source if "." in source else self.prefix + source, f"{name}[{port}]", delay))

    def affine(self, name, source, weight, bias=None):
        params = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        self.add(name, "Affine", source, params=params, dim=len(weight), bias=bias is not None)

    def gate_inputs(self, gates, x, weights):
        """Add x_GATE for each gate, and return each gate's block of weight_hh."""
        blocks = (np.split(weights[name], len(gates)) for name in ("weight_ih", "bias"))
        for gate, weight, bias in zip(gates, *blocks, strict=True):
            self.affine(f"x_{gate}", x, weight, bias)
        return dict(zip(gates, np.split(weights["weight_hh"], len(gates)), strict=True))

    def stack(self, work, x, layers):
        """Add the recurrent layers, and return the top one's output."""
        for number, weights in enumerate(layers):
            self.prefix = f"layer{number}_"
            x = self.prefix + getattr(self, work.cell)(x, weights, work.width)
        self.prefix = ""
        return x

    def lstm(self, x, weights, width):
        self.add("cell", "LSTM", x, params=weights, dim=width)
        return "cell.h"

    def gru(self, x, weights, width):
        params = {"bias_ih" if name == "bias" else name: value for name, value in weights.items()}
        self.add("cell", "GRU", x, params=params, dim=width)
        return "cell.h"

    def peephole(self, x, weights, width):
        for gate, weight in self.gate_inputs("ifgo", x, weights).items():
            self.affine(f"h_{gate}", ("h", 1), weight)
        for gate, delay, weight in zip("ifo", (1, 1, 0), weights["peepholes"], strict=True):
            self.add(f"c_{gate}", "Scale", ("c", delay), params={"weight": weight})
            self.add(f"sum_{gate}", "Add", f"x_{gate}", f"h_{gate}", f"c_{gate}")
            self.add(gate, "Sigmoid", f"sum_{gate}")
        self.add("sum_g", "Add", "x_g", "h_g")
        self.add("g", "Tanh", "sum_g")
        self.add("kept", "Multiply", "f", ("c", 1))
        self.add("written", "Multiply", "i", "g")
        self.add("c", "Add", "kept", "written")
        self.add("squashed", "Tanh", "c")
        self.add("h", "Multiply", "o", "squashed")
        return "h.y"

    def minimal(self, x, weights, width):
        recurrent = self.gate_inputs("fn", x, weights)
        self.affine("h_f", ("h", 1), recurrent["f"])
        self.add("sum_f", "Add", "x_f", "h_f")
        self.add("f", "Sigmoid", "sum_f")
        self.add("recalled", "Multiply", "f", ("h", 1))
        self.affine("h_n", "recalled", recurrent["n"])
        self.add("sum_n", "Add", "x_n", "h_n")
        self.add("n", "Tanh", "sum_n")
        self.add("difference", "Subtract", "n", ("h", 1))
        self.add("change", "Multiply", "f", "difference")
        self.add("h", "Add", ("h", 1), "change")
        return "h.y"

    def delays(self, x, weights, width):
        self.affine("now", x, weights["weight_ih"], weights["bias"])
        self.affine("near", ("h", 1), weights["weight_hh"][:width])
        self.affine("far", ("h", FAR_DELAY), weights["weight_hh"][width:])
        self.add("sum", "Add", "now", "near", "far")
        self.add("h", "Tanh", "sum")
        return "h.y"

    def network(self, work, gpu, inputs, output, backend="auto"):
        config = {"inputs": inputs, "layers": self.layers, "connections": [*self.connections, (output, "<output>.y")]}
        device = os.environ.get("TNN_DEVICE") or ("gpu" if gpu else "cpu")
        net = tnn.Network(config, work.rows, work.steps, backend=backend, device=device if backend == "auto" else None)
        for name in net.params:
            net.params[name] = self.params[name]
        return net


def train(work, gpu):
    outer, layers = initial_weights(work)
    builder = TableBuilder()
    table = {"weight": outer["embed.weight"]}
    builder.add("embed", "Embedding", "<input>.tokens", params=table, vocab=work.vocab, dim=work.width)
    builder.affine("out", builder.stack(work, "embed.y", layers), outer["out.weight"], outer["out.bias"])
    builder.add("ce", "SoftmaxCE", "out.y", "<input>.targets")
    net = builder.network(work, gpu, {"tokens": "index", "targets": "index"}, "ce.loss")
    optimizer = tnn.SGD(net, lr=LEARNING_RATE, clip_norm=CLIP_NORM)
    batches = itertools.cycle(token_batches(work))

    def step():
        tokens, targets = next(batches)
        loss = net.propagate({"tokens": tokens, "targets": targets}, train=True)["y"]
        net.backpropagate({"y": 1 / work.rows})
        optimizer.step()
        optimizer.grad_norm  # noqa: B018  # waits for the update, so that all of this step falls in its own time
        return float(loss.sum())

    return step, net.device


def recurrent_layers(work, gpu, backend="auto"):
    builder = TableBuilder()
    output = builder.stack(work, "<input>.x", initial_weights(work)[1])
    return builder.network(work, gpu, {"x": work.width}, output, backend)


def infer(work, gpu):
    net, feed = recurrent_layers(work, gpu), {"x": float_input(work)}
    if work.call in ("bfloat16", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            net.save(path := os.path.join(folder, "model.safetensors"))
            net = tnn.load(path, weights=work.call)
    if work.call == "push":
        stream = net.stream()
        return lambda: stream.push(feed)["y"], net.device
    if work.call == "server":
        net.resize(batch_size=SERVER_ROWS)
        return lambda: net.propagate(feed, rows=[77])["y"], net.device
    if work.call == "varied":
        flags = itertools.cycle([None, np.array([[tnn.Flag.HAS_INPUT]])])
        return lambda: net.propagate(feed, next(flags))["y"], net.device
    return lambda: net.propagate(feed)["y"], net.device

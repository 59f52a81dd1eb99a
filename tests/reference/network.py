"""The rules of time, followed literally: one value for each port and step since the network was made."""

import numpy as np
import torch

from . import layers
from .wiring import INPUT, OUTPUT, Wiring

HAS_INPUT, HAS_LABEL, SEQ_START, SEQ_END = 1, 2, 4, 8
MOMENTUM = 0.1


class Reference:
    """Like a `tnn.Network`, but it draws no masks, and `params` must be filled in to match `shapes`."""

    Wiring = Wiring

    def __init__(self, config, batch_size, chunk_size, lookahead=None, dtype=torch.float64):
        self.wiring = self.Wiring(config)
        self.widths = self.wiring.widths()
        self.rows, self.chunk_size, self.dtype = batch_size, chunk_size, dtype
        self.lookahead = self.wiring.lookahead() if lookahead is None else lookahead
        self.shapes, self.params, self.statistics, self._owners = {}, {}, {}, {}
        for name in self.wiring.layers:
            self._declare(name)
        self._flags = np.zeros((0, batch_size), int)
        self._values, self._findings = {}, {}
        self._steps = self._emitted = range(0)

    def _declare(self, name):
        spec = self.wiring.layers[name]
        width = self.widths[self.wiring.wires[name, 0].source] if self.wiring.arity[name] else None
        dim = self.widths[name, max(len(layers.output_ports(spec["type"])) - 1, 0)]
        self._owners[name] = {}
        for short, shape in layers.parameter_shapes(spec, width, dim).items():
            owner = f"{name}.{short}"
            while owner in self.wiring.ties:
                owner = self.wiring.ties[owner]
            self._owners[name][short] = owner
            assert self.shapes.setdefault(owner, shape) == shape
        if spec["type"] == "BatchNorm":
            self.statistics |= {f"{name}.running_mean": np.zeros(dim), f"{name}.running_var": np.ones(dim)}

    def propagate(self, feed, flags=None, train=False):
        start, steps = self._emitted.stop, len(next(iter(feed.values())))
        assert 1 <= steps <= self.chunk_size + self.lookahead
        self._steps, self._emitted = range(start, start + steps), range(start, start + min(steps, self.chunk_size))
        self._train = train
        self._take_flags(np.full((steps, self.rows), HAS_INPUT | HAS_LABEL) if flags is None else np.asarray(flags))
        self._values = {key: value.detach() for key, value in self._values.items() if key[1] < start}
        self._params = {name: self._leaf(self.params[name]) for name in self.shapes}
        self._fed = {}
        for key, width in self.wiring.inputs.items():
            if width == "index":
                fed = torch.tensor(np.asarray(feed[key], np.int64))[..., None]
            else:
                fed = self._fed[key] = self._leaf(feed[key])
            self._values |= {((INPUT, key), t): fed[t - start] for t in self._steps}
        ports = [(name, 0) for name in self.wiring.layers]
        ports += [port for port in self.wiring.wires if port[0] not in self.wiring.layers]
        for t, number in sorted((t, n) for n, port in enumerate(ports) for t in self._own(port, self._steps)):
            self._offered(ports[number], t)
        self._outputs = {key: self._output(key) for key in self.wiring.outputs}
        for name, spec in self.wiring.layers.items():
            if train and spec["type"] == "BatchNorm":
                self._move_statistics(name)
        return {key: value.detach().numpy() for key, value in self._outputs.items()}

    def backpropagate(self, seeds):
        """The gradients of the parameters, and those of the float inputs."""
        objective = sum(
            (self._outputs[key] * torch.tensor(seed, dtype=self.dtype)).sum() for key, seed in seeds.items()
        )
        leaves = [*self._params.values(), *self._fed.values()]
        found = [None] * len(leaves)
        if objective.requires_grad:
            found = torch.autograd.grad(objective, leaves, allow_unused=True, retain_graph=True)
        arrays = iter(np.zeros(leaf.shape) if g is None else g.numpy() for leaf, g in zip(leaves, found, strict=True))
        return {name: next(arrays) for name in self._params}, {key: next(arrays) for key in self._fed}

    def _own(self, port, steps):
        """Of these steps, those that a port has."""
        return steps

    def _output(self, key):
        return torch.stack([self._read((OUTPUT, key), t)[0] for t in self._emitted])

    def _has_label(self, t):
        return self._flags[t] & HAS_LABEL > 0

    def _leaf(self, array):
        return torch.tensor(np.asarray(array), dtype=self.dtype, requires_grad=True)

    def _take_flags(self, flags):
        """Number each row's sequences; padding is -1."""
        self._flags = np.concatenate([self._flags[: self._steps.start], flags])
        self._live = self._flags & HAS_INPUT > 0
        begins = self._flags & SEQ_START > 0
        begins[1:] |= (self._flags[:-1] & SEQ_END > 0) | ~self._live[:-1]
        self._sequence = np.where(self._live, begins.cumsum(0), -1)

    def _nothing(self, port):
        if self.widths[port] == "index":
            return torch.full((self.rows, 1), -1)
        return torch.zeros(self.rows, self.widths[port], dtype=self.dtype)

    def _read(self, reader, t):
        """What an input port sees at step t: the value, the rows that found one, and those where it is labelled."""
        wire = self.wiring.wires[reader]
        value, found, labelled = self._nothing(wire.source), np.zeros(self.rows, bool), np.zeros(self.rows, bool)
        wanting = self._live[t]
        for port, at in [(wire.source, t - wire.offset), (wire.fallback, t)]:
            if port is None or not 0 <= at < self._steps.stop:
                continue
            reached = wanting & (self._sequence[at] == self._sequence[t])
            offered, there, has_label = self._offered(port, at)
            value = torch.where(torch.tensor(reached)[:, None], offered, value)
            found, labelled, wanting = found | reached & there, labelled | reached & has_label, wanting & ~reached
        return value, found, labelled

    def _offered(self, port, t):
        if port[0] in self.wiring.layers or port[0] == INPUT:
            return self._value(port, t), self._live[t], self._has_label(t)
        # The border of a nested graph passes on a read, and is carried across chunks like any port.
        if (port, t) not in self._values:
            self._values[port, t], *self._findings[port, t] = self._read(port, t)
        return self._values[port, t], *self._findings[port, t]

    def _value(self, port, t):
        if (port, t) not in self._values:
            self._compute(port[0], t)
        return self._values[port, t]

    def _compute(self, name, t):
        spec = self.wiring.layers[name]
        reads = [self._read((name, port), t) for port in range(self.wiring.arity[name])]
        counts = self._live[t]
        if spec["type"] in layers.LOSSES:
            counts = counts & reads[0][1] & reads[1][1] & reads[1][2]
        rows = torch.tensor(np.flatnonzero(counts))
        outputs = []
        while (name, len(outputs)) in self.widths:
            outputs.append(self._nothing((name, len(outputs))))
        if len(rows):
            params = {short: self._params[owner] for short, owner in self._owners[name].items()}
            inputs = [value[rows] for value, _, _ in reads]
            if spec["type"] == "BatchNorm":
                results = [self._normalised(name, inputs[0]) * params["weight"] + params["bias"]]
            else:
                results = layers.step(spec, params, inputs)
            outputs = [zeros.index_put((rows,), y.to(zeros.dtype)) for zeros, y in zip(outputs, results, strict=True)]
        self._values |= {((name, port), t): value for port, value in enumerate(outputs)}

    def _samples(self, name):
        """The groups of rows that a BatchNorm takes statistics over, among the emitted steps."""
        groups = [self._read((name, 0), t)[0][torch.tensor(self._live[t])] for t in self._own((name, 0), self._emitted)]
        return [torch.cat(groups)] if groups and self.wiring.layers[name].get("over") == "chunk" else groups

    def _normalised(self, name, x):
        spec = self.wiring.layers[name]
        if self._train:
            sample = self._samples(name)[0] if spec.get("over") == "chunk" else x
            mean = sample.sum(0) / max(len(sample), 1)
            variance = (sample - mean).square().sum(0) / max(len(sample), 1)
        else:
            mean, variance = (
                torch.tensor(self.statistics[f"{name}.running_{which}"], dtype=self.dtype) for which in ("mean", "var")
            )
        return (x - mean) / torch.sqrt(variance + spec.get("eps", 1e-5))

    def _move_statistics(self, name):
        groups = [group.detach().numpy() for group in self._samples(name) if len(group) >= 2]
        if not groups:
            return
        seen = {"mean": [group.mean(0) for group in groups], "var": [group.var(0, ddof=1) for group in groups]}
        for which, values in seen.items():
            key = f"{name}.running_{which}"
            self.statistics[key] = (1 - MOMENTUM) * self.statistics[key] + MOMENTUM * np.mean(values, 0)

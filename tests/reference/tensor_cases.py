"""Networks of one or two random definitions, a run of calls, and what plain PyTorch answers to each."""

import random
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from compare import assert_close, relative_error

from . import signals
from .cases import FLOOR
from .expressions import random_definition
from .network import HAS_INPUT, SEQ_END, SEQ_START

OUTPUTS = "y", "fed"


class Layer(NamedTuple):
    source: str
    widths: tuple  # Of its outputs.
    reads: dict  # From its input port to (a port, an offset).
    options: dict

    def definition(self, ops):
        scope = {"np": np, "ops": ops}
        exec(self.source, scope)
        return scope["definition"]


class Call(NamedTuple):
    params: dict
    feed: dict
    flags: np.ndarray
    train: bool
    seeds: dict


@dataclass
class TensorCase:
    inputs: dict
    layers: dict
    outputs: dict  # From its key to a port.
    rows: int
    chunk: int
    lookahead: int
    calls: list = field(default_factory=list)
    expected: list = field(default_factory=list)

    @property
    def config(self):
        """A layer's type is "Random" and its name."""
        reads = [(name, port, *read) for name, layer in self.layers.items() for port, read in layer.reads.items()]
        return {
            "inputs": self.inputs,
            "layers": {name: {"type": f"Random{name}"} | layer.options for name, layer in self.layers.items()},
            "connections": [
                *((source, f"{name}.{port}", offset) for name, port, source, offset in reads),
                *((port, f"<output>.{key}") for key, port in self.outputs.items()),
            ],
        }

    def __str__(self):
        sources = (layer.source.replace("definition", name) for name, layer in self.layers.items())
        return "\n".join([*sources, str(self.config), f"rows {self.rows}, chunk {self.chunk} + {self.lookahead}"])


class Run:
    """The rules of time, followed literally, for one row and step at a time."""

    def __init__(self, case, dtype=torch.float64):
        self.case, self.dtype = case, dtype
        self.values, self.shapes, self._carried = {}, {}, []
        self._flags, self._start = np.zeros((0, case.rows), int), 0
        self._ports = {f"<input>.{key}": self._input(key, width) for key, width in case.inputs.items()}
        self.widths = {port: signal.width for port, signal in self._ports.items()}
        for name, layer in case.layers.items():
            self.widths |= {f"{name}.{port}": width for port, width in zip(OUTPUTS, layer.widths, strict=True)}
        for name, layer in case.layers.items():
            step = signals.Step(name, layer.options.get("reverse"), layer.options.get("params"))
            results = layer.definition(signals.ops)(
                step, **{key: self._read(*read) for key, read in layer.reads.items()}
            )
            self._ports |= {f"{name}.{port}": y.reshape(-1) for port, y in zip(OUTPUTS, results, strict=True)}
            self.shapes |= step.shapes
            self._carried += step.carried
        self._carried += self._ports.values()

    def _input(self, key, width):
        return signals.Signal((width,), lambda run, row, t: run.leaves[key][t - run._start, row])

    def _read(self, port, offset):
        return signals.shifted(lambda: self._ports[port], (self.widths[port],), offset)

    def finds(self, row, t, other):
        return 0 <= other < len(self._flags) and self._sequence[other, row] == self._sequence[t, row]

    def _take_flags(self, flags):
        """Number each row's sequences; padding is -1."""
        self._flags = np.concatenate([self._flags[: self._start], flags])
        live, begins = self._flags & HAS_INPUT > 0, self._flags & SEQ_START > 0
        begins[1:] |= (self._flags[:-1] & SEQ_END > 0) | ~live[:-1]
        self._sequence = np.where(live, begins.cumsum(0), -1)

    def _over(self, steps, signal):
        nothing, rows = torch.zeros(signal.shape, dtype=self.dtype), range(self.case.rows)
        sites = [signal.at(self, row, t) if self._sequence[t, row] >= 0 else nothing for t in steps for row in rows]
        return torch.stack(sites).reshape(len(steps), len(rows), -1)

    def answer(self, call):
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 50_000))  # A backward loop recurses to the feed's end.
        self._take_flags(call.flags)
        arrays = call.params | call.feed
        self.leaves = {key: torch.tensor(array, dtype=self.dtype, requires_grad=True) for key, array in arrays.items()}
        emitted = range(self._start, self._start + min(len(call.flags), self.case.chunk))
        outputs = {key: self._over(emitted, self._ports[port]) for key, port in self.case.outputs.items()}
        objective = sum((outputs[key] * torch.tensor(seed)).sum() for key, seed in call.seeds.items())
        if call.seeds and objective.requires_grad:
            objective.backward()
        for signal in self._carried:
            self._over(emitted, signal)
        self._start, carried = emitted.stop, set(map(id, self._carried))
        self.values = {k: v.detach() for k, v in self.values.items() if k[2] < self._start and id(k[0]) in carried}
        grads = {
            key: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy() for key, leaf in self.leaves.items()
        }
        answer = {"outputs": {key: output.detach().numpy() for key, output in outputs.items()}}
        if call.seeds:
            answer["grads"] = {name: grads[name] for name in call.params}
            answer["input grads"] = {key: grads[key] for key in call.feed}
        return answer


def _random_layers(choices, inputs, has_memory):
    count, in_loop = choices.choice([1, 1, 2]), choices.random() < 0.25
    names, direction, layers = "AB"[:count], choices.choice([1, 1, 1, -1]), {}
    widths = {f"<input>.{key}": width for key, width in inputs.items()}
    widths |= {f"{name}.fed": choices.choice([1, 3, 4, 17]) for name in names}
    for name in names:
        reads = {"x": ("<input>.x", 0), "z": ("<input>.z", choices.choice([0, 0, 0, 1, -1]))}
        if name == "B":
            port = "A.y" if widths["A.y"] < 60 else "A.fed"
            reads[choices.choice("xz")] = port, 0 if in_loop else choices.choice([0, 0, 0, 1, -1])
        elif in_loop:
            reads[choices.choice("xz")] = f"{names[-1]}.fed", direction * choices.choice([1, 1, 2])
        if not in_loop and name == "B":
            direction = choices.choice([1, 1, -1])
        taken = {port: widths[source] for port, (source, _) in reads.items()}
        with_memory = has_memory and (name == "A" or choices.random() < 0.5)
        source, outputs = random_definition(
            choices, "definition", taken, widths[f"{name}.fed"], not in_loop, with_memory
        )
        options = {}
        if name == "B" and choices.random() < 0.25 and not in_loop:  # A twin of A, with some of its parameters.
            source, outputs, reads, _ = layers["A"]
            own = sorted(Run(TensorCase(inputs, layers, {}, 1, 1, 0)).shapes)
            options["params"] = {owner[2:]: owner for owner in own if choices.random() < 0.7}
        if direction < 0 and any(f"step.{read}(" in source for read in ("state", "delay", "window")):
            options["reverse"] = True
        layers[name] = Layer(source, outputs, reads, options)
        widths[f"{name}.y"] = outputs[0]
    return layers


def _random_flags(rng, steps, rows):
    padding, border = rng.choice([0, 0.03, 0.15]), rng.choice([0, 0.02, 0.1])
    shares = {HAS_INPUT: 1 - padding, SEQ_START: border, SEQ_END: border}
    return sum(flag * (rng.random((steps, rows)) < share) for flag, share in shares.items())


def _normal(rng, shape, scale=1.0):
    """Numbers that float32 holds exactly, so that both precisions start from the same."""
    return (scale * rng.normal(size=shape)).astype(np.float32).astype(np.float64)


def random_params(rng, shapes):
    return {name: _normal(rng, shape, max(2, *shape[-2:]) ** -0.5) for name, shape in sorted(shapes.items())}


def random_feed(rng, case, flags):
    padding = (flags & HAS_INPUT == 0)[..., None]
    return {key: np.where(padding, np.nan, _normal(rng, (*flags.shape, width))) for key, width in case.inputs.items()}


def _random_calls(rng, case, steady):
    """Each has new parameters. Steady calls all train and seed every output, so they share their kernels."""
    run, longest = Run(case), case.chunk + case.lookahead
    count = 2 if case.chunk > 8 else 3 if case.chunk > 2 else 5
    flags, start = _random_flags(rng, count * longest, case.rows), 0
    data = random_feed(rng, case, flags)
    for _ in range(count):
        steps = longest if rng.random() < 0.7 else int(rng.integers(1, longest + 1))
        emitted, span = min(steps, case.chunk), slice(start, start + steps)
        seeds = {
            key: _normal(rng, (emitted, case.rows, run.widths[port]))
            for key, port in case.outputs.items()
            if steady or rng.random() < 0.8
        }
        feed = {key: array[span] for key, array in data.items()}
        yield Call(random_params(rng, run.shapes), feed, flags[span], steady or rng.random() < 0.7, seeds)
        start += emitted


def answers(case, dtype=torch.float64):
    run = Run(case, dtype)
    return [run.answer(call) for call in case.calls]


def is_well_conditioned(case):
    """Whether the reference itself, run in float32, keeps a tenth of the tolerance that float32 is given."""
    return all(
        relative_error(rounded[group][key], array, FLOOR) < 1e-5
        for exact, rounded in zip(case.expected, answers(case, torch.float32), strict=True)
        for group, arrays in exact.items()
        for key, array in arrays.items()
    )


def random_network(choices, has_memory):
    """A case with no calls yet."""
    inputs = {"x": choices.choice([2, 6, 12, 16, 20]), "z": choices.choice([1, 3, 4, 17])}
    layers = _random_layers(choices, inputs, has_memory)
    outputs = {f"{port}{name}": f"{name}.{port}" for name in layers for port in OUTPUTS[: choices.choice([1, 1, 2])]}
    chunk = choices.choice([1, 3, 15, 16, 17, 19, 33] if has_memory else [1, 2, 3, 5, 7, 18])
    rows = choices.randint(1, 2 if chunk > 8 else 5)
    return TensorCase(inputs, layers, outputs, rows, chunk, lookahead=choices.choice([0, 0, 1, 3]))


def random_tensor_case(seed, steady=False):
    """Odd seeds have a memory of outer products."""
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    while True:
        case = random_network(choices, has_memory=seed % 2 == 1)
        case.calls = list(_random_calls(rng, case, steady))
        case.expected = answers(case)
        if is_well_conditioned(case):
            return case


def check_tensor_case(net, case, tolerance):
    """Make the case's calls on a new network, and compare every result."""
    for index, (call, expected) in enumerate(zip(case.calls, case.expected, strict=True)):
        for name, value in call.params.items():
            net.params[name] = value
        actual = {"outputs": net.propagate(call.feed, call.flags, train=call.train)}
        if call.seeds:
            actual |= {"input grads": net.backpropagate(call.seeds, wrt_inputs=True), "grads": net.grads}
        assert_close(actual, expected, tolerance, floor=FLOOR, name=f"call {index}")

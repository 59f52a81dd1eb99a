"""Watches one chunk of training, for what is no error but may stop a network learning."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tnn._check.subject import Subject
from tnn._engine import frame_of, model_of
from tnn._graph.wiring import Port
from tnn._plan.stores import View
from tnn._primitives.arithmetic import Constant, Maximum, Where
from tnn._primitives.functions import Sigmoid, Softplus, Tanh
from tnn._primitives.node import Node
from tnn._primitives.types import INDEX, PER_SEQUENCE
from tnn._runtimes.numpy import NumpyRuntime
from tnn._runtimes.numpy.forms import Place, evaluate
from tnn._text_table import counted, listing, paragraph, table

_FAINT = 1e-12  # Of the largest gradient: rounding, not a gradient.
_REACHED = 1e-3
_MOST_DISTANCES = 24
# Where an activation has next to no slope.
_FLAT: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    Sigmoid: lambda y: np.abs(y - 0.5) > 0.49,
    Tanh: lambda y: np.abs(y) > 0.98,
    Softplus: lambda y: y < 0.01,
    Maximum: lambda y: y == 0,
}


class _Watching:
    """Keeps what the ports do not show: the activations inside layers, and where each loss counts."""

    def __init__(self) -> None:
        self.seen: dict[Node, dict[range, np.ndarray]] = defaultdict(dict)

    def __call__(self, node: Node, place: Place, args: list[np.ndarray]) -> Any:
        result, kind = evaluate(node, place, args), type(node.primitive)
        if node.type.rate and (kind is Where or (kind in _FLAT and (kind is not Maximum or _is_relu(node)))):
            found = args[0] != 0 if kind is Where else _FLAT[kind](result)
            self.seen[node][place.span] = found[place.chunk.found(0, place.span)[:, :, 0]]
        return result


def _is_relu(node: Node) -> bool:
    return any(isinstance(argument.primitive, Constant) and argument.primitive.number == 0 for argument in node.args)


class Survey:
    """It uses `dfs`, which gives every port and its gradient a store."""

    def __init__(self, subject: Subject) -> None:
        net = self._net = subject.build(schedule="dfs")
        model, watching = model_of(net), _Watching()
        assert isinstance(model.runtime, NumpyRuntime)
        self.wiring = model.wiring
        model.runtime.evaluate = watching
        self.outputs = net.propagate(subject.feed, subject.flags, train=True)
        model.runtime.evaluate = evaluate
        self._seen: dict[str, dict[Node, np.ndarray]] = defaultdict(dict)
        for node, pieces in watching.seen.items():
            self._seen[node.owner][node] = np.concatenate(list(pieces.values()))
        self._feed = frame_of(net).feed
        views = frame_of(net).plan.ports
        self._ports = self._read(views)
        self.ports = {name: self._at_full_rate(self._ports[name], view.store.rate) for name, view in views.items()}

        # As in training, the objective is the losses if there are any.
        self._seeds = dict.fromkeys(model.losses, np.ones(())) or subject.seeds(self.outputs)
        net.backpropagate(self._seeds, wrt_inputs=True)
        self._gradients = {name: np.abs(net.grads[name]).max() for name in model.layout.parameters.learned}

    def not_finite(self) -> list[str]:
        """Where a NaN or an infinity that reaches an output or a gradient first appears."""
        outputs = [f"the output {key}" for key, output in self.outputs.items() if not np.isfinite(output).all()]
        gradients = [f"the gradient of {name}" for name, size in self._gradients.items() if not np.isfinite(size)]
        if not outputs + gradients:
            return []
        found = [f"{listing(outputs + gradients, 3)}: not finite"]
        for layer in self.wiring.layers.values():
            given = self._finite([Port(layer.name, key) for key in layer.outputs], 0)
            for connection in self.wiring.feeding(layer):
                spoilt = ~self._finite([connection.source], connection.offset)
                same_rate = self.wiring.rate(connection.source) == self.wiring.rate(Port(layer.name, layer.outputs[0]))
                given |= spoilt if same_rate else spoilt.any(0)
            if not given.all():
                found.append(f"{layer} turns finite inputs into NaN or infinity at step {np.argwhere(~given)[0][0]}")
        return found

    def warnings(self) -> list[str]:
        found = []
        for layer in self.wiring.layers.values():
            choices = [node for node in self._seen[layer.name] if isinstance(node.primitive, Where)]
            # A loss's last choice is whether it counts.
            if layer.type.loss and not self._seen[layer.name][max(choices, key=lambda node: node.number)].any():
                found.append(
                    f"The loss of {layer} counts at no step. It needs HAS_LABEL at its label's step, a label that is "
                    "not -1, and sequences that are longer than the offsets of its reads."
                )
        largest = max(self._gradients.values(), default=0.0)
        if none := [name for name, size in self._gradients.items() if size <= _FAINT * largest]:
            found.append(f"These parameters get no gradient: {listing(none, 100)}.")
        return found

    def ranges(self) -> list[str]:
        rows = []
        for layer in self.wiring.layers.values():
            flat = [found.ravel() for node, found in self._seen[layer.name].items() if type(node.primitive) in _FLAT]
            share = f"{np.concatenate(flat).mean():.1%}" if flat and not layer.type.loss else ""
            for port in (Port(layer.name, key) for key in layer.outputs):
                values = self._ports[str(port)][self._feed.ages(self.wiring.rate(port)) >= 0]
                if self.wiring.widths[port] != INDEX and values.size:
                    with np.errstate(all="ignore"):
                        numbers = values.min(), values.max(), np.sqrt(np.mean(values * values))
                    rows.append((port, *(f"{number:.3g}" for number in numbers), share))
        title = "Ports. Saturated is the share of the layer's sigmoid, tanh, ReLU and softplus units that are flat."
        return [title, *table(["port", "least", "most", "rms", "saturated"], rows, right=range(1, 5))]

    def reach(self) -> list[str]:
        """The gradient's norm at the ports that cross time, when only the objective's last step is seeded."""
        crossing = {str(edge.source) for edge in self.wiring.edges() if edge.offset}
        crossing.update(read.tap for read in self.wiring.own_reads())
        views = {name: view for name, view in frame_of(self._net).plan.port_gradients.items() if name in crossing}
        rates = {key: max(rate, 1) for key, rate in self.wiring.output_rates.items()}
        steps = [step * rates[key] for key in self._seeds for step in np.flatnonzero(self.outputs[key].any((1, 2)))]
        if not views or not steps:
            return ["Gradient reach", "  No gradient crosses from one step to another."]
        last, seeds = max(steps), {}
        for key, seed in self._seeds.items():
            only_last = np.arange(len(self.outputs[key])) == last // rates[key]
            seeds[key] = np.broadcast_to(seed * only_last[:, None, None], self.outputs[key].shape)
        self._net.backpropagate(seeds, wrt_inputs=True)
        gradients = (self._at_full_rate(found, views[name].store.rate) for name, found in self._read(views).items())
        norms = np.sqrt(sum(np.square(gradient).sum((1, 2)) for gradient in gradients))[last::-1]
        reached = np.flatnonzero(norms > _REACHED * norms.max())
        shown = range(0, len(norms), -(-len(norms) // _MOST_DISTANCES))
        lines = paragraph(
            f"Gradient reach: its norm at the ports that cross time, by steps back from step {last}. "
            + (f"It is last above {_REACHED:g} of its peak {counted(reached[-1], 'step')} back" if reached.size else "")
            + (", where the chunk ends it." if reached.size and reached[-1] == last else "." * bool(reached.size))
        )
        for row in (shown[start : start + 8] for start in range(0, len(shown), 8)):
            lines.append("".join(f"{back:>4}: {norms[back]:<6.0e}".replace("0e+00", "0    ") for back in row).rstrip())
        return lines

    def _read(self, views: dict[str, View]) -> dict[str, np.ndarray]:
        return dict(zip(views, frame_of(self._net).read(views.values(), self._feed.steps), strict=True))

    def _at_full_rate(self, values: np.ndarray, rate: int) -> np.ndarray:
        """Each step's values, or each sequence's, at all the steps that it stands for."""
        if rate != PER_SEQUENCE:
            return values.repeat(rate, 0)[: self._feed.steps]
        counts = (self._feed.ages(rate) >= 0).sum(0)
        places = np.minimum((self._feed.ages() == 0).cumsum(0), counts) - 1
        return values[places.clip(0), np.arange(len(counts))]

    def _finite(self, ports: list[Port], offset: int) -> np.ndarray:
        """For each step fed and row, whether a read of these ports of one layer gets finite numbers only."""
        finite = np.all([np.isfinite(self._ports[str(port)]).all(-1) for port in ports], axis=0)
        source = np.arange(len(finite)) - offset
        finite = finite[source.clip(0, len(finite) - 1)] | ((source < 0) | (source >= len(finite)))[:, None]
        return self._at_full_rate(finite, self.wiring.rate(ports[0]))

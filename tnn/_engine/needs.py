"""What a network needs of its inputs: which must be fed, and what range an index may have."""

from collections import defaultdict
from collections.abc import Iterable

from tnn._config.connections import INPUT, OUTPUT
from tnn._graph.wiring import INDEX, Port, Wiring
from tnn._primitives.program import Key
from tnn._primitives.value import LARGEST_SIZE


class InputNeeds:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self._sources: dict[Port, list[Port]] = defaultdict(list)
        for edge in wiring.edges():
            self._sources[edge.target].append(edge.source)
        self._required: dict[tuple[tuple[Key, ...], bool], list[Key]] = {}
        self._labels = {Port(layer.name, layer.inputs[-1]) for layer in wiring.layers.values() if layer.type.loss}
        self.losses = [
            key
            for key in wiring.outputs
            if (layer := wiring.layers.get(self._sources[Port(OUTPUT, key)][0].layer)) and layer.type.loss
        ]
        # These are carried only for a loss, so a feed that computes none may leave them out, and then has no labels.
        self.delayed_labels = [
            edge.source.key
            for edge in wiring.edges()
            if edge.offset > 0 and edge.source.layer == INPUT and edge.target in self._labels
        ]
        # For each index input: its limit and who sets it, at every step with input and at steps with a label.
        unlimited = (LARGEST_SIZE, "TNN")
        self.limits = {key: [unlimited, unlimited] for key, width in wiring.inputs.items() if width == INDEX}
        for port, limit in wiring.index_limits.items():
            for key in self._inputs_behind([port]):
                for kind in range(port in self._labels, 2):
                    self.limits[key][kind] = min(self.limits[key][kind], (limit, str(wiring.layers[port.layer])))
        self.only_labels = {key for key, (always, labelled) in self.limits.items() if always == unlimited != labelled}

    def required(self, outputs: tuple[Key, ...], train: bool) -> list[Key]:
        """The inputs that these outputs, the carried state and the running statistics depend on."""
        if (outputs, train) not in self._required:
            ports = [Port(OUTPUT, key) for key in outputs]
            for edge in self.wiring.edges():
                if edge.offset > 0 and not (edge.source.layer == INPUT and edge.target in self._labels):
                    ports.append(edge.target)
            for layer in self.wiring.layers.values():
                if train and any(declared.role == "statistic" for declared in layer.declarations.values()):
                    ports += [Port(layer.name, key) for key in layer.inputs]
            counts_loss = {port.layer for port in self._behind(ports)} & {label.layer for label in self._labels}
            self._required[outputs, train] = self._inputs_behind(ports) + self.delayed_labels * bool(counts_loss)
        return self._required[outputs, train]

    def _inputs_behind(self, targets: Iterable[Port]) -> list[Key]:
        behind = self._behind(targets)
        return [key for key in self.wiring.inputs if Port(INPUT, key) in behind]

    def _behind(self, targets: Iterable[Port]) -> set[Port]:
        stack, seen = list(targets), set()
        while stack:
            for source in self._sources[stack.pop()]:
                if source not in seen and source.layer != INPUT:
                    stack += [Port(source.layer, key) for key in self.wiring.layers[source.layer].inputs]
                seen.add(source)
        return seen

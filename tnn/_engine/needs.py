"""What a network needs of its inputs: which must be fed, and what range an index may have.

Take a tagger, `x -> lstm -> logits -> loss <- label`, with a running total of the loss. Asked for the logits alone, it
needs `x`, and `label` may be left out. The total's loop goes on all the same, so that feed counts as having no labels,
and the total gets 0. If `z -> gru -> other` lay beside it, `z` would be needed too, or the GRU's state would go wrong.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import quoted
from tnn._graph import indices
from tnn._graph.wiring import Layer, Port, Wiring
from tnn._primitives.types import INDEX, LARGEST_SIZE, Key


class Limit(NamedTuple):
    """An index must be below `size`, because of `reader`."""

    size: int = LARGEST_SIZE
    reader: str = "TNN"


class IndexLimits(NamedTuple):
    always: Limit = Limit()  # At every step with input.
    labelled: Limit = Limit()  # At steps with a label, where the losses read it too.

    @property
    def is_only_a_label(self) -> bool:
        return self.always == Limit() != self.labelled


class Input(NamedTuple):
    key: Key
    shape: tuple[int, ...]  # Of one site.
    limit: int  # On an index where it has a label, or else 0.


class InputNeeds:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self._sources: dict[Port, list[Port]] = defaultdict(list)
        for edge in wiring.edges():
            self._sources[edge.target].append(edge.source)
        self._label_ports = {Port(layer.name, layer.inputs[-1]) for layer in wiring.layers.values() if layer.type.loss}
        self._of_outputs: dict[tuple[Key, ...], list[Key]] = {}
        self.limits = self._index_limits()
        self.inputs = [
            Input(key, (), self.limits[key].labelled.size) if width == INDEX else Input(key, (int(width),), 0)
            for key, width in wiring.inputs.items()
        ]
        self.only_labels = {
            n: key for n, (key, _, limit) in enumerate(self.inputs) if limit and self.limits[key].is_only_a_label
        }
        self.ctc_layers: dict[Key, list[Layer]] = {}  # For each input that is their labels.
        for layer in wiring.layers.values():
            if layer.is_a("CTC") and (key := self._labels_of(layer)) is not None:
                self.ctc_layers.setdefault(key, []).append(layer)

        # A delay keeps a port's steps for the next chunk, so what lies behind it counts in every chunk.
        delays = [edge for edge in wiring.edges() if edge.offset > 0]
        of_labels = [edge for edge in delays if edge.source.layer == INPUT and edge.target in self._label_ports]
        carried = [edge.target for edge in delays if edge not in of_labels]
        for layer in wiring.layers.values():
            if any(read.offsets[-1] > 0 for read in layer.own_reads or ()):
                carried += [Port(layer.name, key) for key in layer.inputs]
        self._of_state_without_labels = self._inputs_behind(carried, through_labels=False)
        self._of_state = self._inputs_behind(carried)
        # Without one of these labels no loss counts, since the flags cannot tell losses apart.
        self._carried_labels = [edge.source.key for edge in of_labels]
        self._carried_labels += [key for key in self._of_state if key not in self._of_state_without_labels]
        if self._has_loss(carried):
            self._of_state += self._carried_labels
        self._of_statistics = self._inputs_behind(
            Port(layer.name, key)
            for layer in wiring.layers.values()
            if any(declared.role == "statistic" for declared in layer.declarations.values())
            for key in layer.inputs
        )

    def of_outputs(self, outputs: tuple[Key, ...]) -> list[Key]:
        """The inputs that these outputs depend on."""
        if outputs not in self._of_outputs:
            ports = [Port(OUTPUT, key) for key in outputs]
            labels = self._carried_labels if self._has_loss(ports) else []
            self._of_outputs[outputs] = self._inputs_behind(ports) + labels
        return self._of_outputs[outputs]

    def of_later_chunks(self, train: bool, fed: Collection[Key]) -> list[Key]:
        """The inputs that the carried state and the running statistics depend on."""
        is_labelled = any(key in fed for key in self._carried_labels)
        of_state = self._of_state if is_labelled else self._of_state_without_labels
        return of_state + (self._of_statistics if train else [])

    def has_labels(self, fed: Collection[Key]) -> bool:
        return not self._carried_labels or all(key in fed for key in self._carried_labels)

    def _labels_of(self, layer: Layer) -> Key | None:
        """The input that a loss gets unchanged as its labels."""
        read = self.wiring.feeding(layer)[-1]
        while not read.offset and read.source.layer != INPUT:
            if not (layer := self.wiring.layers[read.source.layer]).is_a("Identity"):
                return None
            (read,) = self.wiring.feeding(layer)
        return None if read.offset else read.source.key

    def _has_loss(self, targets: Iterable[Port]) -> bool:
        return not self._label_ports.isdisjoint(self._ports_behind(targets))

    def _index_limits(self) -> dict[Key, IndexLimits]:
        limits = {key: IndexLimits() for key, width in self.wiring.inputs.items() if width == INDEX}
        for port, size in self.wiring.index_limits.items():
            limit = Limit(size, str(self.wiring.layers[port.layer]))
            for key in self._indices_behind(port):
                always, labelled = limits[key]
                always = always if port in self._label_ports else min(always, limit)
                limits[key] = IndexLimits(always, min(labelled, limit))
        for output in self.wiring.index_outputs:  # It shows the index at every step, so that is not only a label.
            for key in self._indices_behind(Port(OUTPUT, output)):
                if limits[key].is_only_a_label:
                    limits[key] = limits[key]._replace(always=Limit(reader=f"the output {quoted(output)}"))
        return limits

    def _indices_behind(self, target: Port) -> list[Key]:
        return [port.key for port in indices.sources(self.wiring, target) if port.layer == INPUT]

    def _ports_behind(self, targets: Iterable[Port], through_labels: bool = True) -> set[Port]:
        """These input ports, and all others that they depend on."""
        stack, seen, passed = list(targets), set(), {INPUT}
        while stack:
            target = stack.pop()
            if through_labels or target not in self._label_ports:
                seen.add(target)
                for layer in {source.layer for source in self._sources[target]} - passed:
                    passed.add(layer)
                    stack += [Port(layer, key) for key in self.wiring.layers[layer].inputs]
        return seen

    def _inputs_behind(self, targets: Iterable[Port], through_labels: bool = True) -> list[Key]:
        sources = {source for port in self._ports_behind(targets, through_labels) for source in self._sources[port]}
        return [key for key in self.wiring.inputs if Port(INPUT, key) in sources]

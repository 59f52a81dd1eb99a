"""What is being checked: a table, its parameters and a feed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnn._config.connections import INPUT, OUTPUT
from tnn._engine import BaseNetwork
from tnn._graph.type_choice import PinnedTable
from tnn._graph.wiring import Layer, Port, Wiring
from tnn._made_up import whole_sequences
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key


@dataclass(frozen=True)
class Subject:
    config: dict[str, Any]
    arrays: dict[str, np.ndarray]  # Parameters and running statistics.
    feed: dict[Key, np.ndarray]
    flags: np.ndarray
    chunk: int
    seed: int

    def build(self, **options: Any) -> BaseNetwork:
        """A fresh network; by default fused, on NumPy and in float64."""
        options = {"chunk_size": self.chunk, "backend": "numpy", "dtype": "float64", **options}
        net = BaseNetwork(self.config, self.flags.shape[1], seed=self.seed, **options)
        for arrays in net.params, net.statistics:
            for name in arrays:
                arrays[name] = self.arrays[name]
        return net

    def window(self, steps: slice) -> tuple[dict[Key, np.ndarray], np.ndarray]:
        return {key: array[steps] for key, array in self.feed.items()}, self.flags[steps]

    def seeds(self, outputs: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        """Random weights for the outputs. With equal ones, a softmax or a norm would have no gradient."""
        random = np.random.default_rng(0)
        return {key: random.standard_normal(y.shape, np.float32) for key, y in outputs.items() if y.dtype.kind == "f"}

    def nudged(self) -> Subject:
        """The same, moved a little, so that a value which lay on a kink no longer does."""
        random = np.random.default_rng(1)

        def nudge(array: np.ndarray) -> np.ndarray:
            return array * random.uniform(0.999, 1.001, array.shape).astype(np.float32)

        floats = {key: nudge(array) for key, array in self.feed.items() if array.ndim == 3}
        return replace(self, arrays={name: nudge(x) for name, x in self.arrays.items()}, feed=self.feed | floats)

    def layers_alone(self, wiring: Wiring, ports: dict[str, np.ndarray]) -> Iterator[tuple[Layer, Subject]]:
        """Each layer as a network of its own, with its own loops, fed what its sources gave in the whole one.

        It runs at the full rate, which `ports` have too.
        """
        flags = whole_sequences(self.flags, len(self.flags)) if PER_SEQUENCE in wiring.rates.values() else self.flags
        for layer in wiring.layers.values():
            if layer.junction:
                continue
            feed: dict[Key, np.ndarray] = {}
            connections: list[list[Any]] = []
            inputs = {}
            for key, connection in zip(layer.inputs, wiring.feeding(layer), strict=True):
                if connection.source.layer == layer.name:
                    source = Port("layer", connection.source.key)
                    connections.append([str(source), str(Port("layer", key)), connection.offset])
                    continue
                inputs[str(key)], values = wiring.widths[connection.source], ports[str(connection.source)]
                feed[str(key)] = values[:, :, 0] if inputs[str(key)] == INDEX else values
                connections.append([f"{INPUT}.{key}", str(Port("layer", key))])
            connections += [[str(Port("layer", key)), f"{OUTPUT}.{key}"] for key in layer.outputs]
            entry = {**layer.options, "type": layer.type.name, "dim": layer.dim}
            entry |= {"reverse": True} if layer.reverse else {}
            layers = {"layer": entry}
            if layer.is_a("Upsample"):  # Nothing runs faster than the inputs.
                layers["slow"] = {"type": "Subsample", "every": layer.options["every"]}
                connections[0:1] = [f"{INPUT}.x", "slow"], ["slow", "layer"]
            table = {"inputs": inputs, "layers": layers, "connections": connections}
            config = PinnedTable(table, wiring.built_in_types, is_saved=False)
            arrays = {f"layer.{name}": self.arrays[parameter.name] for name, parameter in layer.parameters.items()}
            yield layer, Subject(config, arrays, feed, flags, len(flags), self.seed)

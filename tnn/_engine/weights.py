"""A network's parameters, gradients and running statistics, on the backend."""

from functools import partial

import numpy as np

from tnn._backends.interface import Backend, Buffer, Segment
from tnn._engine.arrays import DeviceArrays
from tnn._graph.wiring import Wiring
from tnn._plan.layout import ParameterLayout
from tnn._plan.stores import Store


class Weights:
    def __init__(self, wiring: Wiring, layout: ParameterLayout, backend: Backend, seed: int) -> None:
        self.layout = layout
        self.values = backend.allocate(layout.size)
        self.gradients = backend.allocate(layout.gradients_size)
        for name, owned in wiring.parameters.items():
            value = owned.initializer.draw(owned.declaration, name, seed)
            backend.write(self.values, layout.values[name].offset, value.astype(backend.dtype, copy=False))
        self.segments = [
            Segment(layout.values[name], wiring.parameters[name].lr_scale, layout.seen.get(name))
            for name in layout.learned
        ]

        ties = {
            f"{layer.name}.{name}": layer.parameters[name].name
            for layer in wiring.layers.values()
            for name in layer.ties
        }
        shapes = {name: owned.parameter.shape for name, owned in wiring.parameters.items()}
        running = {name: shapes.pop(name) for name, o in wiring.parameters.items() if o.declaration.role == "statistic"}
        # The callbacks hold no reference to this object, so dropping a network frees its buffers at once.
        changed = partial(_note_change, backend)
        self.mark_dense = partial(_mark_dense, backend, self.gradients, layout.seen)
        self.params = DeviceArrays(backend, self.values, layout.values, shapes, ties, changed)
        self.grads = DeviceArrays(backend, self.gradients, layout.gradients, shapes, ties, self.mark_dense)
        self.statistics = DeviceArrays(backend, self.values, layout.values, running, {}, changed)


def _note_change(backend: Backend, name: str) -> None:
    backend.parameters_version += 1


def _mark_dense(backend: Backend, gradients: Buffer, seen: dict[str, Store], name: str) -> None:
    """After a gradient is written from outside, any of an embedding's rows may hold something."""
    if name in seen:
        backend.write(gradients, seen[name].offset, np.ones(seen[name].size, backend.dtype))

"""A model's parameters, gradients and running statistics, on the runtime."""

import itertools
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tnn._engine.checks import shaped
from tnn._errors import TNNError, quoted, suggest
from tnn._graph.wiring import Wiring
from tnn._plan.layout import ParameterLayout
from tnn._plan.stores import Learned, Store
from tnn._runtimes.interface import Buffer, Runtime

_versions = itertools.count(1)  # No number is used twice, even after an old one has been put back.


class UnknownName(TNNError, KeyError):
    __str__ = TNNError.__str__  # KeyError would print the message in quotes.


@dataclass
class Version:
    """It goes up *before* each change, so that an interrupt cannot leave changed arrays looking unchanged."""

    number: int = 0

    def advance(self, name: str = "") -> None:
        """`DeviceArrays` gives the name of what changes, but one number serves for all."""
        self.number = next(_versions)


@dataclass(eq=False, repr=False)
class DeviceArrays(MutableMapping[str, np.ndarray]):
    """Named arrays that live on the runtime. Reading gives a copy; assign it back to change one."""

    _runtime: Runtime
    _buffer: Buffer
    _stores: dict[str, Store]
    _shapes: dict[str, tuple[int, ...]]
    _ties: dict[str, str] = field(default_factory=dict)
    _before_change: Callable[[str], None] | None = None
    refusal: str | None = None  # Why none may be changed.

    def __getitem__(self, name: str) -> np.ndarray:
        store = self._store(name)
        return self._runtime.read([(self._buffer, store.offset, store.size)])[0].reshape(self._shapes[name])

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        store = self._store(name)
        if self.refusal:
            raise TNNError(self.refusal)
        array = shaped(f"The value for {quoted(name)}", value, self._shapes[name])
        if self._before_change:
            self._before_change(name)
        self._runtime.write(self._buffer, store.offset, np.array(array, self._runtime.dtype, order="C"))

    def __delitem__(self, name: str) -> None:
        raise TNNError(f"{quoted(name)} cannot be removed: the config decides what a network has.")

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __repr__(self) -> str:
        return f"<arrays {self._shapes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict of the present values."""
        return dict, (list(self.items()),)

    def _store(self, name: str) -> Store:
        if name in self._ties:
            raise UnknownName(f"{quoted(name)} is tied to {quoted(self._ties[name])}. Use that name.")
        if name not in self._shapes:
            raise UnknownName(f"There is no array {quoted(name)}. {suggest(name, self._shapes)}")
        return self._stores[name]


class Weights:
    def __init__(self, wiring: Wiring, layout: ParameterLayout, runtime: Runtime, seed: int) -> None:
        self.layout = layout
        self.values = runtime.allocate(layout.size)
        self.gradients = runtime.allocate(layout.gradients_size)
        self.version, self.statistics_version = Version(), Version()
        self._runtime = runtime
        for name, own in wiring.parameters.items():
            value = own.initializer.draw(own.declaration, name, seed)
            runtime.write(self.values, layout.values[name].offset, value.astype(runtime.dtype, copy=False))
        owned = wiring.parameters
        self.learned = [
            Learned(layout.values[name], layout.seen.get(name), owned[name].lr_scale, owned[name].weight_decay)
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
        mark_dense = partial(_mark_dense, runtime, self.gradients, layout.seen)
        self.params = DeviceArrays(runtime, self.values, layout.values, shapes, ties, self.version.advance)
        self.grads = DeviceArrays(runtime, self.gradients, layout.gradients, shapes, ties, mark_dense)
        self.statistics = DeviceArrays(
            runtime, self.values, layout.values, running, {}, self.statistics_version.advance
        )

    @property
    def versions(self) -> tuple[int, int]:
        """Of the parameters, and of the running statistics."""
        return self.version.number, self.statistics_version.number

    def sum_gradients(self, sum_in_place: Callable[[np.ndarray], object]) -> None:
        """With other copies of the model, which all call this. Of an embedding, only the rows that any has seen."""
        layout, start = self.layout, 0
        with self._runtime.mapped(self.gradients, layout.gradients_size) as flat:
            if layout.seen:
                sum_in_place(flat[layout.size :])
            for name in sorted(layout.seen, key=lambda name: layout.values[name].offset):
                store, seen = layout.values[name], layout.seen[name]
                rows = np.flatnonzero(flat[seen.offset : seen.offset + seen.size])
                if 2 * len(rows) < store.rows:
                    table = flat[store.offset : store.offset + store.size].reshape(store.rows, -1)
                    sum_in_place(flat[start : store.offset])
                    sum_in_place(gathered := table[rows])
                    table[rows], start = gathered, store.offset + store.size
            sum_in_place(flat[start : layout.size])


def _mark_dense(runtime: Runtime, gradients: Buffer, seen: dict[str, Store], name: str) -> None:
    """Once a gradient is written from outside, any of an embedding's rows may hold something."""
    if name in seen:
        runtime.write(gradients, seen[name].offset, np.ones(seen[name].size, runtime.dtype))

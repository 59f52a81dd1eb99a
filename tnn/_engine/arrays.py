"""`net.params`, `net.grads` and `net.statistics`."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tnn._backends.interface import Backend, Buffer
from tnn._engine.checks import shaped
from tnn._errors import TNNError, quoted, suggest
from tnn._plan.stores import Store


class UnknownName(TNNError, KeyError):
    __str__ = TNNError.__str__  # KeyError would print the message in quotes.


@dataclass(eq=False, repr=False)
class DeviceArrays(MutableMapping[str, np.ndarray]):
    """Named arrays that live on the backend. Reading gives a copy; assign it back to change one."""

    _backend: Backend
    _buffer: Buffer
    _stores: dict[str, Store]
    _shapes: dict[str, tuple[int, ...]]
    _ties: dict[str, str]
    _on_change: Callable[[str], None]

    def __getitem__(self, name: str) -> np.ndarray:
        store = self._store(name)
        return self._backend.read([(self._buffer, store.offset, store.size)])[0].reshape(self._shapes[name])

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        store = self._store(name)
        array = shaped(f"The value for {quoted(name)}", value, self._shapes[name])
        self._backend.write(self._buffer, store.offset, np.array(array, self._backend.dtype, order="C"))
        self._on_change(name)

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

    def _store(self, name: str) -> Store:
        if name in self._ties:
            raise UnknownName(f"{quoted(name)} is tied to {quoted(self._ties[name])}. Use that name.")
        if name not in self._shapes:
            raise UnknownName(f"There is no array {quoted(name)}. {suggest(name, self._shapes)}")
        return self._stores[name]

"""A user's sequences: checked in one pass, and then read again whenever a chunk needs them."""

import hashlib
import os
import zlib
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn._primitives.types import INDEX, Key
from tnn._sequences.arrays import Arrays, Given, checked_sequence, steps_of


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Given: ...


class DataSet:
    """It keeps each sequence's length and checksum, and nothing else. `needed` are the inputs that each must hold."""

    def __init__(self, name: str, source: Sequences, net: BaseNetwork, needed: Collection[Key]) -> None:
        self.name, self._source, self._net = name, source, net
        inputs = {key: width for key, width in net.inputs.items() if key in needed}
        self.keys = list(inputs)
        self._types = {key: np.int64 if width == INDEX else net.dtype for key, width in inputs.items()}
        self._axes = {key: 1 if width == INDEX else 2 for key, width in inputs.items()}
        self.lengths = np.zeros(count_of(name, source), "<i8")
        self._checksums = np.zeros(len(self.lengths), "<u4")
        with np.errstate(all="ignore"):  # What is too large for the network's floats is refused.
            for number in range(len(self.lengths)):
                given = self._given(number)
                self.lengths[number] = steps_of(self._checked(number, given))
                self._checksums[number] = _checksum(self._copied(given))
        if not self.lengths.any():
            raise TNNError(f"{name} is empty: none of its {len(self.lengths):,} sequences has a step. Give it data.")
        self.lengths_digest = hashlib.sha256(self.lengths.data).hexdigest()
        self.values_digest = hashlib.sha256(self._checksums.data).hexdigest()

    def read(self, number: int) -> Arrays:
        """As `checked_sequence` gives it. Only one that has changed is checked again, since that takes time."""
        given, steps = self._given(number), int(self.lengths[number])
        if arrays := self._if_unchanged(number, given, steps):
            return arrays
        arrays = self._checked(number, given)
        if steps_of(arrays) != steps:
            raise TNNError(
                f"{self.name}[{number}] has {steps_of(arrays)} steps, but had {steps} when it was first read. "
                "Batches are planned from the lengths, so make each sequence equally long at every reading."
            )
        return arrays

    def _given(self, number: int) -> Given:
        try:
            return self._source[number]
        except Exception as error:
            error.add_note(f"This was raised by {self.name}[{number}].")
            raise

    def _copied(self, given: Given) -> Arrays:
        """The source may use its arrays again for the next sequence."""
        return {key: np.asarray(given[key]).astype(kind, order="C") for key, kind in self._types.items()}

    def _checked(self, number: int, given: Given) -> Arrays:
        what = f"{self.name}[{number}]"
        for key in self._types if isinstance(given, Mapping) else ():
            if key not in given:
                raise TNNError(f"{what} lacks the input {quoted(key)}, which training needs. Add it.")
        arrays = self._copied(checked_sequence(self._net, given, what))
        for key, array in arrays.items():
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                step, column = np.argwhere(~np.isfinite(array))[0]
                raise TNNError(
                    f"{what}: {quoted(key)} is {array[step, column]} at step {step}, column {column}. "
                    f"Features must be finite as {array.dtype}: mend this sequence, or leave it out."
                )
        return arrays

    def _if_unchanged(self, number: int, given: Given, steps: int) -> Arrays | None:
        try:
            arrays = self._copied(given)
        except (LookupError, TypeError, ValueError):
            return None  # The check will say what is wrong.
        if _checksum(arrays) != self._checksums[number]:
            return None
        for key, array in arrays.items():
            if array.ndim < self._axes[key]:
                arrays[key] = array[None].repeat(steps, 0)
            elif len(array) < steps:  # CTC's labels
                arrays[key] = np.full(steps, -1)
                arrays[key][: len(array)] = array
            elif len(array) > steps:
                return None
        return arrays


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for array in arrays.values():
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def count_of(name: str, source: Any) -> int:
    """How many sequences it has, unless it is no data set or an empty one."""
    if isinstance(source, str | bytes | os.PathLike):
        raise TNNError(f"{name} is the path {quoted(source)}. Give sequences, or for a text use tnn.lm.train.")
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_indexed or (isinstance(source, Mapping) and source and 0 not in source):
        raise TNNError(
            f"{name} is a {type(source).__name__}. Give a list of sequences, each a dict of arrays, or any object "
            "with a length and an index from 0."
        )
    if not len(source):
        raise TNNError(f"{name} is empty. Give it at least one sequence.")
    return len(source)

"""A user's sequences: checked in one pass, and then read again whenever a chunk needs them."""

import hashlib
import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._engine.whole_sequences import label_problem
from tnn._errors import TNNError, quoted
from tnn._primitives.types import INDEX, Key
from tnn._sequences.arrays import Arrays, Given, checked_sequence, steps_of

_BLOCK, _SMALL_BYTES = 128, 1 << 16
_MALFORMED = AttributeError, LookupError, RuntimeError, TypeError, ValueError  # The check then says what is wrong.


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
            self._survey()
        if not self.lengths.any():
            raise TNNError(f"{name} is empty: none of its {len(self.lengths):,} sequences has a step. Give it data.")
        self.lengths_digest = hashlib.sha256(self.lengths.data).hexdigest()
        self.values_digest = hashlib.sha256(self._checksums.data).hexdigest()

    def read(self, number: int) -> Arrays:
        """As `checked_sequence` gives it. Only one that has changed is checked again, since that takes time."""
        given, steps = self._given(number), int(self.lengths[number])
        with suppress(*_MALFORMED):
            arrays = self._copied(given)
            if _checksum(arrays) == self._checksums[number] and self._spread(arrays, steps):
                return arrays
        arrays = self._checked(number, given)
        if steps_of(arrays) != steps:
            raise TNNError(
                f"{self.name}[{number}] has {steps_of(arrays)} steps, but had {steps} when it was first read. "
                "Batches are planned from the lengths, so make each sequence equally long at every reading."
            )
        return arrays

    def _survey(self) -> None:
        """Checking a small sequence on its own is slow, so that is done only for the first of each form."""
        steps_by_form: dict[object, int] = {}
        block: dict[int, Arrays] = {}
        for number in range(len(self.lengths)):
            form = _form(given := self._given(number))
            if is_known := form in steps_by_form:
                steps = steps_by_form[form]
            else:
                steps = steps_of(self._checked(number, given))
            arrays = self._copied(given)
            self.lengths[number], self._checksums[number] = steps, _checksum(arrays)
            if steps and self._spread(arrays, steps):
                if is_known:
                    block[number] = arrays
                elif self._can_join_a_block(given, arrays):
                    steps_by_form[form] = steps
            if len(block) == _BLOCK:
                self._check_together(block)
                block = {}
        self._check_together(block)

    def _can_join_a_block(self, given: Given, arrays: Arrays) -> bool:
        """An index that is given as a float may have had a fraction, which its copy has lost."""
        is_exact = all(self._axes[key] > 1 or np.can_cast(np.asarray(given[key]).dtype, np.int64) for key in arrays)
        return is_exact and sum(array.nbytes for array in arrays.values()) <= _SMALL_BYTES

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

    def _check_together(self, block: dict[int, Arrays]) -> None:
        """The values of sequences whose shapes are known to be right. Only a fault is looked for one by one."""
        needs, lengths, is_sound = model_of(self._net).needs, self.lengths[list(block)], True
        for key in self.keys if block else ():
            joined = np.concatenate([arrays[key] for arrays in block.values()])
            if key in needs.limits:
                is_sound &= bool(joined.min() >= -1 and joined.max() < needs.limits[key].labelled.size)
            else:
                is_sound &= bool(np.isfinite(joined).all())
            for layer in needs.ctc_layers.get(key, ()):
                is_sound &= not label_problem(joined, np.cumsum(lengths) - lengths, lengths, layer)
        for number in () if is_sound else block:
            self._checked(number, block[number])

    def _spread(self, arrays: Arrays, steps: int) -> bool:
        """Give each array so many steps. False if one has more, which is for `checked_sequence` to deal with."""
        for key, array in arrays.items():
            if array.ndim < self._axes[key]:
                arrays[key] = array[None].repeat(steps, 0)
            elif len(array) < steps:  # CTC's labels
                arrays[key] = np.full(steps, -1)
                arrays[key][: len(array)] = array
            elif len(array) > steps:
                return False
        return True


def _form(given: Given) -> tuple[Any, ...] | None:
    """All but the values."""
    try:
        return tuple((key, (array := np.asarray(value)).shape, array.dtype) for key, value in given.items())
    except _MALFORMED:
        return None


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

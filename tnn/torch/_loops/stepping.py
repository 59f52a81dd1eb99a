"""What the body does with `t` in one real step: the places that it reads and writes, and the branches that it takes."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnn.torch._loops.ahead import Column
from tnn.torch._loops.pieces import Piece
from tnn.torch._loops.varying import AS_A_NUMBER, NUMBERS, Varying, at_each_step, pinned, varying_in
from tnn.torch._nested import leaves, mapped, tensors_in
from tnn.torch._probe.probing import Probe
from tnn.torch._probe.watching import MISSING
from tnn.torch._refusals import Location

_ON_NUMBERS = int, float, bool, abs, min, max, round, pow
_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "remainder", "mod", "pow"
_TAKE_A_TENSOR_FOR_A_NUMBER = {prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")}
_TAKE_A_TENSOR_FOR_A_NUMBER |= {"eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "fill"}
_FILL = "full", "full_like", "new_full", "tensor", "as_tensor", "new_tensor"
_WIDEST = torch.float32, torch.float64, torch.int64
_LAYERS = "it goes through layers"
_BY_PLACE = list, tuple, range, nn.ModuleList, nn.Sequential, nn.ParameterList
_unrecorded = torch._C._DisableTorchDispatch


class Step:
    """`alike` counts the steps, this one included, that go the same way. `growth` has what each list gains in one."""

    def __init__(self, probe: Probe, alike: int, growth: dict[int, int]) -> None:
        self.alike, self.cause = alike, ""  # Why there are no more.
        self.location: Location | None = None
        self.not_over_time: str | None = None  # Why not.
        self.is_running = True
        self.pieces: dict[Hashable, Piece] = {}
        self.handed: list[Tensor] = []
        self.of_numbers: set[int] = set()  # The sequences that it has taken numbers from.
        self._probe, self._growth = probe, growth
        # For each list, the places that it reads at every step. None stands for a slice.
        self.fixed: dict[int, set[int | None]] = defaultdict(set)

    def holds_while(self, values: Iterable[object], cause: str) -> None:
        if self.is_running:
            first, *later = islice(values, self.alike)
            self._holds_for(next((step for step, own in enumerate(later, 1) if own != first), 1 + len(later)), cause)

    def give_up(self, reason: str) -> None:
        if self.is_running:
            self.not_over_time, self.is_running = reason, False
            self._probe.stop()

    def item(self, real: Any, columns: Any, done: int) -> Any:
        """What the body gets for the iterator's item, once so many steps are done."""
        if not isinstance(columns, Column):
            return tuple(self.item(own, column, done) for own, column in zip(real, columns, strict=True))
        sequence, places = columns.sequence, columns.places[done : done + self.alike]
        if type(sequence) is range:
            return Varying(sequence[places[0] :: places.step][: self.alike], self)
        found = self.read(sequence, Varying(places, self))
        return found if type(found) is Varying else real

    def use_whole(self, *values: Any) -> None:
        """Something other than a subscript reads them."""
        for value in (own for each in values for own in (each, *(each if type(each) is tuple else ()))):
            if type(value) is list:
                self.fixed[id(value)].add(None)

    def read(self, sequence: Any, index: Any) -> Any:
        if isinstance(sequence, Tensor):
            return operator.getitem(*self._of_tensor(sequence, index))
        places = self._places_in(sequence, index)
        item = sequence[index := _plain(index) if places is None else int(places[0])]
        if isinstance(sequence, list | tuple | dict):
            self._probe.watch.add_item(sequence, item)
        if places is None:
            if isinstance(sequence, list | tuple):
                self.fixed[id(sequence)].add(None if type(index) is slice else operator.index(index) % len(sequence))
            return self._unless_a_layer(item)
        if any(isinstance(own, nn.Module | nn.Parameter) for own in leaves(item)):
            self.give_up(_LAYERS)
            return item
        piece = self._piece(sequence, places)
        if piece.after is not MISSING or places[0] >= self._probe.length_of(sequence):  # This step has put it there.
            return item
        if isinstance(item, NUMBERS):
            self.of_numbers.add(id(sequence))
            numbers = [sequence[own] for own in places[: self.alike] if own < len(sequence)]
            return at_each_step(lambda own: own, Varying(numbers, self))
        if piece.before is MISSING:
            piece.before = piece.at(0)
            self.handed += tensors_in(item)
        return item

    def write(self, sequence: Any, index: Any, value: Any) -> None:
        if isinstance(sequence, Tensor):
            piece, rest = self._of_tensor(sequence, index)
            piece[rest] = self._as_tensor(value, piece) if self._is_mine(value) else pinned(value)
        elif type(sequence) is list and (places := self._places_in(sequence, index)) is not None:
            sequence[int(places[0])] = self._piece(sequence, places).after = value
        else:
            sequence[_plain(index)] = value if type(sequence) is list and type(index) is int else pinned(value)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Of code that is not followed, and so must not get a stand-in unless it only keeps it."""
        name, owner = str(getattr(function, "__name__", "")), getattr(function, "__self__", None)
        if function is len and self.is_running and (gain := self._growth.get(id(args[0]))):
            return Varying(range(len(args[0]), len(args[0]) + gain * self.alike, gain), self)
        if function is isinstance or function is slice or (type(owner) is list and name in ("append", "extend")):
            return function(*args, **kwargs)
        self.use_whole(*[owner, *args, *kwargs.values()] * (function is not len))
        if not varying_in((args, kwargs)):
            return self._unless_a_layer(function(*args, **kwargs))
        if (function in _ON_NUMBERS or owner is math or isinstance(function, np.ufunc)) and not kwargs:
            return at_each_step(function, *args)
        tensors = tensors_in((owner, args))
        if tensors and name.strip("_") in _TAKE_A_TENSOR_FOR_A_NUMBER:
            args = mapped(lambda own: self._as_tensor(own, tensors[-1]), args, kind=Varying)
        elif name in ("select", "narrow") and tensors and not kwargs:
            return self._sliced(tensors[0], *args[tensors[0] is not owner :])
        elif (
            name in _FILL
            and not kwargs.get("requires_grad")
            and args
            and len(leaves(args[-1])) == 1
            and self._is_mine(number := leaves(args[-1])[0])
        ):
            zero = mapped(lambda own: type(own.values[0])(), args[-1], kind=Varying)
            if isinstance(zeros := function(*pinned(args[:-1]), zero, **pinned(kwargs)), Tensor):
                return zeros + self._as_tensor(number, zeros).to(zeros.dtype)
        return function(*pinned(args), **pinned(kwargs))

    def _is_mine(self, value: Any) -> bool:
        return type(value) is Varying and value.step is self and self.is_running

    def _holds_for(self, steps: int, cause: str) -> None:
        if steps < self.alike:
            self.alike, self.cause, self.location = steps, cause, self._probe.location()

    def _as_tensor(self, number: Varying, beside: Tensor) -> Any:
        if not self._is_mine(number) or not (beside.ndim or beside.dtype in _WIDEST):  # It would widen the result.
            return number.pinned()
        dtype = torch.float64 if beside.dtype is torch.float64 and isinstance(number, float) else None
        with _unrecorded():
            values = torch.tensor(np.array(number.values[: self.alike]).tolist(), dtype=dtype)
        return self._slice(self._piece(values, np.arange(len(values))))

    def _piece(self, sequence: Any, places: np.ndarray, axis: int = 0, length: int | None = None) -> Piece:
        key = id(sequence), axis, length, int(places[0])
        piece = self.pieces.setdefault(key, Piece(sequence, places, axis, length))
        are_same = places[: self.alike] == piece.places[: self.alike]
        self._holds_for(_leading(are_same), "takes two places that are the same only at first")
        return piece

    def _slice(self, piece: Piece) -> Tensor:
        if piece.before is MISSING:
            with _unrecorded(), torch.set_grad_enabled(self._probe.record.is_learning):
                piece.before = piece.at(0)
            self.handed.append(piece.before)
        return piece.before

    def _unless_a_layer(self, found: Any) -> Any:
        """It may have been found by a name that was made from the step's number."""
        if self.alike == 1 and self.cause == AS_A_NUMBER and isinstance(found, nn.Module):
            self.give_up(_LAYERS)
        return found

    def _places(self, index: Varying, size: Any) -> np.ndarray | None:
        """None if even the first is out of range."""
        places = np.asarray(index.values[: self.alike])
        if places.dtype.kind not in "iu" or not (steps := _leading((-size <= places) & (places < size))):
            return None
        self._holds_for(steps, "runs out of a sequence")
        return places.astype(int) + size * (places < 0)

    def _places_in(self, sequence: Any, index: Any) -> np.ndarray | None:
        if not (isinstance(sequence, _BY_PLACE) or (type(sequence) is np.ndarray and sequence.ndim == 1)):
            return None
        gain = self._growth.get(id(sequence), 0)
        if gain and type(index) is int:
            index = Varying([index] * self.alike, self)
        return self._places(index, len(sequence) + gain * np.arange(self.alike)) if self._is_mine(index) else None

    def _sliced(self, x: Tensor, axis: int, place: Any, length: Any = None) -> Tensor:
        """What `select` or `narrow` gives."""
        if length is not None and not 0 <= place <= x.shape[axis] - length:
            return x.narrow(axis, pinned(place), pinned(length))
        part = place if length is None else slice(place, place + length)
        return self.read(x, (*[slice(None)] * range(x.ndim)[axis], part))

    def _of_tensor(self, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
        """The piece that this step takes, and what is left of the index. PyTorch too takes whole numbers first."""
        parts = list(index) if type(index) is tuple else [index]
        moving = [number for number, part in enumerate(parts) if any(map(self._is_mine, _bounds(part)))]
        if len(moving) == 1:
            part, before, after = parts[moving[0]], parts[: moving[0]], parts[moving[0] + 1 :]
            is_from_the_end = any(own is ... for own in before)
            axis = tensor.ndim - 1 - sum(map(_axes_of, after)) if is_from_the_end else sum(map(_axes_of, before))
            if 0 <= axis < tensor.ndim and (found := self._window(part, tensor.shape[axis])):
                rest = *before, *[slice(None)] * (found[1] is not None), *after
                return self._slice(self._piece(tensor, found[0], axis, found[1])), _plain(rest)
        return tensor, _plain(index)

    def _window(self, part: Any, size: int) -> tuple[np.ndarray, int | None] | None:
        """Where it starts at each step and, for a slice, its length."""
        if type(part) is Varying:
            return None if (places := self._places(part, size)) is None else (places, None)
        bounds = [own.values if self._is_mine(own) else [pinned(own)] * self.alike for own in _bounds(part)]
        spans = [range(size)[slice(*own)] for own in islice(zip(*bounds, strict=False), self.alike)]
        self.holds_while(((len(own), own.step) for own in spans), "takes a slice whose length changes")
        return (np.array([own.start for own in spans]), len(spans[0])) if spans[0] and spans[0].step == 1 else None


class Watched:
    """What is subscripted, for one subscript within a step."""

    def __init__(self, step: Step, sequence: Any) -> None:
        self._step, self._sequence = step, sequence

    def __getitem__(self, index: Any) -> Any:
        return self._step.read(self._sequence, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._step.write(self._sequence, index, value)

    def __delitem__(self, index: Any) -> None:
        del self._sequence[_plain(index)]


def _leading(truths: np.ndarray) -> int:
    return len(truths) if truths.all() else int(truths.argmin())


def _bounds(part: Any) -> Sequence[Any]:
    return (part.start, part.stop, part.step) if type(part) is slice else [part]


def _axes_of(part: Any) -> int:
    """How many of a tensor's this part of an index takes."""
    if part is None or type(part) is bool:
        return 0
    mask = torch.as_tensor(part) if isinstance(part, np.ndarray) else part
    return mask.ndim if isinstance(mask, Tensor) and mask.dtype in (torch.bool, torch.uint8) else 1


def _plain(index: Any) -> Any:
    return tuple(map(pinned, index)) if type(index) is tuple else pinned(index)

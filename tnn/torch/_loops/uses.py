"""What a step's pieces are to the kernels.

What it writes is an output. What it reads is an input or, if an earlier step wrote that, state.
"""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnn.torch._loops.outputs import StepOutput, by_step
from tnn.torch._loops.pieces import Piece
from tnn.torch._loops.stepping import Step
from tnn.torch._loops.varying import Varying
from tnn.torch._nested import containers_in, leaves, mapped, tensors_in
from tnn.torch._probe.probing import PLAIN, Probe, Sequences
from tnn.torch._probe.recording import memory_of
from tnn.torch._probe.watching import MISSING
from tnn.torch._refusals import Obstacle

_LONGEST_LAG = 64


class Uses:
    """Over the steps that are like the probed one. The kernels start with the next."""

    def __init__(self, pieces: list[Piece], step: Step, probe: Probe) -> None:
        self.inputs: list[Piece] = []
        self.constants: set[int] = set()  # The ids of the tensors that every step finds at one place.
        self.state: list[tuple[Any, Any]] = []  # Before the step, and after.
        self._outputs = [own for own in pieces if own.after is not MISSING]
        self._first: list[tuple[Piece, int]] = []  # Where the next step finds each part of the state.
        self._steps, self._probe, self._step = step.alike, probe, step
        self._wholes = {id(own.before): own.sequence for own in pieces if own.is_slice}
        changing = {*map(id, (*step.handed, *tensors_in(tuple(probe.before.values()))))}
        written = {id(y): y for own in self._outputs for y in tensors_in(own.after)}
        self.ys = [y for key, y in written.items() if key in changing or not probe.was_there(y)]
        for key in dict.fromkeys(id(own.sequence) for own in pieces):
            self._sort([own for own in pieces if id(own.sequence) == key])
        self.sequences = {id(own.sequence) for own in pieces if not own.is_slice}

    def check(self, elsewhere: Container[int]) -> None:
        """Once the probe is concluded. `elsewhere` has the ids of the tensors that the step can reach in other ways."""
        for piece in self._outputs:
            self._check_output(piece, elsewhere)

    @property
    def xs(self) -> list[Tensor]:
        return tensors_in([own.before for own in self.inputs])

    @property
    def for_the_probe(self) -> Sequences:
        state = [pair for old, new in self.state for pair in zip(tensors_in(old), tensors_in(new), strict=False)]
        return Sequences(state, self._wholes, tensors_in([own.earlier() for own in self._outputs if not own.is_slice]))

    def first_state(self) -> list[Tensor]:
        return tensors_in([piece.at(step) for piece, step in self._first])

    def x(self, count: int, number: int) -> Tensor:
        """One of `xs`, for so many steps."""
        piece, leaf = [(own, leaf) for own in self.inputs for leaf in range(len(tensors_in(own.before)))][number]
        return piece.gathered(slice(1, 1 + count), leaf)

    def leave(self, count: int, ys: list[Tensor]) -> None:
        """Put the kernels' outputs where the steps would have."""
        steps, wholes = slice(1, 1 + count), dict(zip(map(id, self.ys), ys, strict=True))
        listed = tensors_in([own.after for own in self._outputs if not own.is_slice])
        own = list({id(y): y for y in listed}.values())
        shares = len(_memories(own)) < len(own) or any(
            _memories(old) & _memories(own) and _memories(new) & _memories(own) for old, new in self._probe.pairs
        )
        items = {key: by_step(wholes[key], shares) for key in wholes.keys() & map(id, listed)}
        for piece in self._outputs:
            if piece.is_slice:
                piece.scatter(steps, wholes[id(piece.after)])
            else:
                piece.fill(steps, [self._item(piece.after, items, step) for step in range(count)])

    def _refuse(self, way: str, remedy: str = "Keep that in a variable.") -> None:
        self._probe.obstacles.append(Obstacle(f"TNN cannot follow a loop that {way}", remedy))

    def _sort(self, pieces: list[Piece]) -> None:
        """Those of one sequence."""
        written, steps, span = [own for own in pieces if own in self._outputs], self._steps, slice(self._steps)
        if written and len({(own.axis, own.length) for own in pieces}) > 1:
            return self._refuse("writes to a tensor that it also slices in another way")
        when = np.full(max(own.covered(span).max() for own in pieces) + 1, steps)  # The step that writes each place.
        for own in written:
            when[own.covered(span)] = np.arange(steps)[:, None]
        if np.count_nonzero(when < steps) < sum(own.covered(span).size for own in written):
            return self._refuse("writes to one place more than once")
        sequence = pieces[0].sequence
        for place in self._step.fixed[id(sequence)] - {None}:
            self.constants.update(map(id, tensors_in(sequence[place])))
        for own in (own for own in pieces if own.before is not MISSING):
            lag = int((np.arange(steps)[:, None] - when[own.covered(span)]).max())
            if lag > 0:
                self._add_lag(own, lag, written)
            elif lag == 0 and own not in written:
                self._refuse("reads and writes one place in two ways")
            elif np.ptp(own.places[span]):
                self.inputs.append(own)
            else:
                self.constants.update(map(id, tensors_in(own.before)))

    def _add_lag(self, read: Piece, lag: int, written: list[Piece]) -> None:
        """A chain of states, through which what was written passes until it is read."""
        sources = [own for own in written if (own.places[: self._steps - lag] == read.places[lag : self._steps]).all()]
        if not sources or lag > _LONGEST_LAG or not read.has(lag - 1):
            return self._refuse(f"reads what it wrote, but not at one distance of up to {_LONGEST_LAG} steps")
        with torch._C._DisableTorchDispatch():
            between = [read.at(step) for step in range(1, lag)]
        self._wholes |= {id(own): read.sequence for own in between if read.is_slice}
        self.state += pairwise([read.before, *between, sources[0].after])
        self._first += [(read, step + 1) for step in range(lag)]

    def _check_output(self, piece: Piece, elsewhere: Container[int]) -> None:
        probe, fixed = self._probe, self._step.fixed[id(piece.sequence)]
        if piece.is_slice:
            if probe.is_new(piece.sequence):
                self._refuse("writes at its step's place in a tensor that the step has made")
            return
        known = {*map(id, (*self.ys, *self._step.handed, *(old for old, _ in probe.pairs)))}
        read = (old for old in tensors_in(piece.sequence) if probe.record.find(old))
        if not fixed.isdisjoint(piece.places[: self._steps].tolist()):
            self._refuse("reads one place of a list that it also fills")
        elif None in fixed or any(id(old) not in known and id(old) not in elsewhere for old in read):
            self._refuse("reads a list as a whole while it fills it")
        elif _memories(piece.after) & _memories(list(self._wholes.values())):
            self._refuse("lists views of a tensor that it slices", "Clone each, or slice it after the loop.")
        elif id(piece.sequence) in self._step.of_numbers:
            self._refuse("reads numbers from a list that it fills")
        elif not all(_is_plain(leaf) for leaf in leaves(piece.after)):
            self._refuse("lists objects that are neither plain tensors nor numbers")
        elif any(not isinstance(own, tuple) and probe.may_change(own) for own in containers_in(piece.after)):
            self._refuse("lists a container that it goes on to change")

    def _item(self, like: Any, items: dict[int, Sequence[Tensor]], step: int) -> Any:
        """What the kernels' step of this number lists. A tensor that is older than the loop stays itself."""
        if isinstance(like, Tensor):
            return items[id(like)][step] if id(like) in items else like
        with_tensors = mapped(lambda own: self._item(own, items, step), like)
        return mapped(lambda own: own.values[(step + 1) * (own.step is self._step)], with_tensors, kind=Varying)


def _memories(value: Any) -> set[int]:
    return set(map(memory_of, tensors_in(value))) - {0}


def _is_plain(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return isinstance(leaf, StepOutput) or not vars(leaf)
    return leaf is None or isinstance(leaf, PLAIN)

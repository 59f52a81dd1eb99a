"""One run of a `for` statement: real steps, kernels for as long as the steps go the same way, and a last real step.

That last one leaves each variable as the loop would, so the kernels need carry only what a step reads.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from tnn._engine.frame import Fault
from tnn.torch._loop import Loop
from tnn.torch._loops.ahead import Ahead
from tnn.torch._loops.pieces import Piece
from tnn.torch._loops.rewriting import is_rewritten
from tnn.torch._loops.stepping import Step
from tnn.torch._loops.uses import Uses
from tnn.torch._loops.varying import pinned, present, varying_in
from tnn.torch._nested import containers_in, tensors_in
from tnn.torch._probe.probing import Probe, difference
from tnn.torch._probe.watching import MISSING, Change, Slot, Watch
from tnn.torch._refusals import Obstacle

FEWEST = 4  # Two probes, a step in the kernels and the last.
LONG = 16  # A loop of fewer steps may well be over layers, heads or a solver's stages.
_MOST_AT_ONCE = 1 << 16  # A range may be endless, with a break in the body.
_UNTIL_SETTLED = 3  # Steps, after which all state that will require a gradient does.
_BEFORE_THE_LOOP = "Put what depends on the step into a tensor before the loop."
Exit = tuple[Any, ...] | None
Body = Callable[[Any], Exit]


class CheckFailed(Exception):
    """In the kernels. The plain loop then raises its own error, or copes."""


class Left(Exception):
    """By `break` or `return`."""


class NotOverTime(Exception):
    """Why not."""


def variables_of(body: Body) -> dict[str, Slot]:
    cells = zip(body.__code__.co_freevars, body.__closure__ or (), strict=True)
    return {name: Slot(cell, "cell_contents") for name, cell in cells}


class ForSteps:
    """`ahead` has what `items` is going to give. `within` makes a step the one that the follower serves."""

    def __init__(
        self,
        loop: Loop,
        body: Body,
        items: Iterator[Any],
        ahead: Ahead,
        temporaries: frozenset[str],
        within: Callable[[Step], AbstractContextManager[None]],
    ) -> None:
        self.fused = 0
        self.carries = False  # Whether a step has been seen to read a tensor that an earlier one made.
        self._loop, self._body, self._items, self._ahead, self._within = loop, body, items, ahead, within
        self._temporaries = {slot for name, slot in variables_of(body).items() if name in temporaries}
        self._slots: dict[Slot, object] = {}
        self._growth: dict[int, int] = {}
        self._names: set[object] = set()  # Of the lists that grow.
        self._done = self._plain_until = 0

    @property
    def left(self) -> int:
        """Steps that kernels could run."""
        return min(max(self._ahead.steps - max(self._done, self._plain_until) - 1, 0), _MOST_AT_ONCE)

    def fuse(self) -> None:
        """As many steps as it can. The rest are the caller's to run."""
        while self.left >= (LONG if self._done else 1) and (found := self._loop.settle(self, None)):
            (probe, binding), uses, count = found, self._uses, self._step.alike - 2
            state = probe.state()
            try:
                ys, last = binding(probe, partial(uses.x, count), state + uses.first_state(), count)
            except Fault as fault:
                raise CheckFailed(f"at step {self._done + fault.step} of row {fault.row}, {fault.problem}") from None
            probe.leave(last[: len(state)])
            uses.leave(count, ys)
            self._done, self.fused = self._done + count, self.fused + count
            self._take(next(islice(self._items, count, None)))

    def probe(self, closely: bool) -> Probe:
        while self._done < self._plain_until:
            self._take(next(self._items))
        item, is_first, generator = next(self._items), not self._done, torch.get_rng_state()
        containers = {slot: value for slot in self._slots if isinstance(value := slot.get(), list | dict)}
        mutable = [own for own in containers_in(item) if not isinstance(own, tuple)]
        probe = Probe([self._body, *tensors_in(item), *mutable], self._slots, self._loop.code, closely)
        step = self._step = Step(probe, min(self._ahead.steps - self._done, _MOST_AT_ONCE), self._growth)
        # The first step only finds where the state is.
        with probe.recording(ForSteps._take.__code__, step.handed, self._is_excused, with_operators=not is_first):
            try:
                with self._within(step):
                    self._take(step.item(item, self._ahead.columns, self._done))
            finally:
                appended = self._replace_stand_ins(probe)
        growth = {id(piece.sequence): int(piece.places[1] - piece.places[0]) for piece in appended}
        if is_first or growth != self._growth:
            probe.postponed.append(Obstacle("it does not append as many items at each step", "Append at every step."))
        if is_first:
            self._older = probe.watch.tensors  # Than the loop.
            # Which steps are real decides the draws, and checkpointing needs the same with gradients on and off.
            self._plain_until = _UNTIL_SETTLED * (not torch.equal(generator, torch.get_rng_state()))
        self._conclude(probe, [] if is_first or step.not_over_time else [*step.pieces.values(), *appended], is_first)
        self._growth, step.is_running = growth, False
        probe.keep()
        # A list that an early step has made may be one that grows. The next probe then looks inside it.
        stays = {slot for slot, value in containers.items() if slot.get() is value and not probe.is_steady}
        self._slots = {slot: name for slot, name in probe.slots.items() if slot not in stays}
        if step.not_over_time:
            raise NotOverTime(step.not_over_time)
        if probe.is_steady and not (self.carries or (self._ahead.steps >= LONG and probe.roles.ys)):
            raise NotOverTime("it carries no tensor from step to step")
        return probe

    def _take(self, item: Any) -> None:
        self._done += 1
        if (ending := self._body(item)) is not None:
            raise Left(present(ending))

    def _replace_stand_ins(self, probe: Probe) -> list[Piece]:
        """With numbers, wherever the step has left one. It returns what the step has appended."""
        appended = []
        for change in list(probe.watch.changes()):
            slots = [change.slot] if change.slot else []
            if change.grown:
                slots = [Slot(change.grown, place) for place in range(change.before, len(change.grown))]
                later = len(slots) * np.arange(self._step.alike + 1)
                self._names.add(change.name)
                appended += [Piece(slot.holder, slot.key + later, after=slot.get()) for slot in slots]
            for slot in (slot for slot in slots if varying_in(slot.get())):
                slot.put((present if self._is_excused(change) else pinned)(slot.get()))
        return appended

    def _is_excused(self, change: Change) -> bool:
        """Whether it is no state."""
        if not (slot := change.slot):
            return bool(change.grown)
        written = (own for own in self._step.pieces.values() if own.after is not MISSING)
        return slot in self._temporaries or any(Slot(own.sequence, own.places[0]) == slot for own in written)

    def _check_identities(self, probe: Probe, uses: Uses) -> None:
        """The record knows a tensor by its identity. So one that changes must have no other role, even just for now."""
        hidden = {slot: slot.get() for slot in (*probe.slots, *self._temporaries)}
        for slot in hidden:
            slot.put(None)
        try:
            elsewhere = Watch([self._body], self._loop.code, uses.sequences).tensors
        finally:
            for slot, value in hidden.items():
                slot.put(value)
        known = len(probe.obstacles)
        uses.check(elsewhere)
        if any(not (is_rewritten(code) or self._names.isdisjoint(code.co_names)) for code in self._loop.code.scopes):
            problem = "TNN cannot follow what a property or a special method does with a list that grows"
            probe.obstacles.append(Obstacle(problem, "Use a plain method."))
        self.carries |= len(probe.obstacles) > known
        roles = {(id(old), id(new)) for old, new in probe.pairs} | {(id(x), -1 - n) for n, x in enumerate(uses.xs)}
        roles |= {(id(own), 0) for own in probe.changing if id(own) in elsewhere or id(own) in uses.constants}
        if len(dict(roles)) < len(roles):
            probe.postponed.append(Obstacle("TNN cannot tell two roles of one tensor apart", "Clone it for one."))

    def _conclude(self, probe: Probe, pieces: list[Piece], is_first: bool) -> None:
        step, record = self._step, probe.record
        for piece in pieces:
            if piece.is_slice and record.find(piece.before) in record.overwritten:
                piece.after = piece.before
        fixed = (own.places[0] not in step.fixed[id(own.sequence)] for own in step.pieces.values())
        step.holds_while([True, all(fixed), *[True] * step.alike], "takes two places that are the same only at first")
        uses = self._uses = Uses(pieces, step, probe)
        for piece in (own for own in uses.inputs if not own.is_slice):
            forms = (difference(piece.at(0), piece.at(later), True) for later in range(step.alike) if piece.has(later))
            step.holds_while(forms, "takes items that are not all alike")
        for how in {difference(old, new, record.is_learning) for old, new in uses.state} - {None}:
            probe.postponed.append(Obstacle(f"what it reads of its own outputs keeps changing{how}", "Keep it alike."))
        if not is_first and step.alike < max(min(LONG, (self.left + 2) // 2), FEWEST - 1):
            self._plain_until = self._done + step.alike - 1
            problem = f"TNN needs many steps that are alike, but it {step.cause or 'has too few'}"
            probe.postponed.append(Obstacle(problem, _BEFORE_THE_LOOP, step.location))
        probe.conclude(uses.xs, uses.ys, (), uses.for_the_probe)
        self.carries |= bool(uses.state or probe.obstacles)
        if not (is_first or step.not_over_time):
            self._check_identities(probe, uses)
        read = (record.tensors[ref.number] for ref in record.outside)
        self.carries |= any(probe.was_there(own) and id(probe.original(own)) not in self._older for own in read)
        self.carries |= any(old in record.overwritten for old, _ in probe.roles.state)

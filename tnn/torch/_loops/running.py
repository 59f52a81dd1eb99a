"""Decides for each `for` statement, each time that it runs, whether it is a loop over time, and fuses it if it can."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from tnn.torch._arguments import other_mode
from tnn.torch._binding import Settings
from tnn.torch._loop import Foreign, Loop
from tnn.torch._loops.ahead import Ahead, ahead_of, first_of
from tnn.torch._loops.for_steps import FEWEST, LONG, Body, CheckFailed, Exit, ForSteps, Left, NotOverTime, variables_of
from tnn.torch._loops.reporting import Report
from tnn.torch._loops.rewriting import Statement
from tnn.torch._loops.stepping import Step
from tnn.torch._loops.varying import NUMBERS
from tnn.torch._nested import leaves, tensors_in
from tnn.torch._probe.recording import is_recording
from tnn.torch._probe.watching import Slot
from tnn.torch._refusals import Location, Refusal

_MOST_STAGES = 32  # A loop of up to so many can be part of each step of a far longer one.
_KEPT = 64
_SWITCHES = bool, str, NoneType
TOO_FEW = "it has too few steps to be taken for a loop over time"


class _Now(threading.local):
    step: Step | None = None  # The real step that is being probed.
    steps = 0  # Of the loop over time that is running.

    @contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def claims(self, steps: int) -> bool:
        """Whether a loop of so many steps stands on its own. If so, the one round it is no loop over time."""
        if self.steps and steps <= max(LONG - 1, min(self.steps // 4, _MOST_STAGES)):
            return False
        if self.step and steps >= FEWEST:
            self.step.give_up("the loop over time is one within it")
        return not is_recording()


NOW = _Now()


class Site:
    """One statement. What became of it is kept by the switches that its body can see, so that it is not tried again."""

    def __init__(self, statement: Statement, settings: Settings, report: Report) -> None:
        self._statement, self._loop, self._report = statement, Loop(settings), report
        self._in_python: dict[Hashable, bool] = {}  # Whether it is a loop over time.

    def run(self, iterable: Iterable[Any], body: Body) -> Exit:
        if NOW.step:
            NOW.step.use_whole(iterable)
        if (ahead := ahead_of(items := iter(iterable))) is None:
            return self._run_unseen(items, body)
        is_over_time, failure, result = False, None, None
        if ahead.steps and all(map(_may_be_a_step, first_of(ahead.columns))) and NOW.claims(ahead.steps):
            try:
                is_over_time = self._try(ahead, items, body)
            except Left as ending:
                return ending.args[0]
            except CheckFailed as failed:
                is_over_time, failure = True, str(failed)
        with NOW.having(steps=ahead.steps if is_over_time else NOW.steps):
            for item in items:
                if (result := body(item)) is not None:
                    break
        if failure:
            self._report.note(self._statement.location, f"the model went on although {failure}", is_a_loss=True)
        return result

    def _try(self, ahead: Ahead, items: Iterator[Any], body: Body) -> bool:
        location, report = self._statement.location, self._report
        if ahead.steps < FEWEST:
            report.note(location, TOO_FEW, unless_known=True)
            return False
        if (switches := _switches(body, ahead.steps, self._statement.temporaries)) in self._in_python:
            return self._in_python[switches]
        if mode := other_mode():  # It holds for this call alone, and so is not kept.
            report.note(location, mode, is_a_loss=True)
            return True
        steps = ForSteps(
            self._loop, body, items, ahead, self._statement.temporaries, lambda step: NOW.having(step=step)
        )
        try:
            with NOW.having(steps=ahead.steps):
                steps.fuse()
        except NotOverTime as why:
            report.note(location, f"it is no loop over time: {why}")
            self._in_python[switches] = False
        except (Refusal, Foreign) as cause:
            if not steps.fused:
                report.note(location, cause.reason, is_a_loss=steps.carries or isinstance(cause, Foreign))
                self._in_python[switches] = True
        except Left:
            report.note(location, None if steps.fused else "it ended within its first steps", unless_known=True)
            raise
        else:
            report.note(location, None if steps.fused else TOO_FEW, unless_known=not steps.fused)
        if len(self._in_python) > _KEPT:
            del self._in_python[next(iter(self._in_python))]
        return self._in_python.get(switches, True)

    def _run_unseen(self, items: Iterator[Any], body: Body) -> Exit:
        """If it turns out to be long and to change a variable's tensor, it may well be over time."""
        steps, carried, item = 0, _variables(body, self._statement.temporaries), None
        before = [slot.get() for slot in carried]
        for steps, item in enumerate(items, 1):  # noqa: B007
            if (ending := body(item)) is not None:
                return ending
        if steps >= LONG and _may_be_a_step(item) and not is_recording() and _has_new_tensors(carried, before):
            reason = f"TNN cannot look ahead in a {type(items).__name__}. Loop over a range, a tensor or a list."
            self._report.note(self._statement.location, reason, is_a_loss=True)
        return None


class WhileTurns:
    """Called at each turn of a `while` loop. None is fused, so this tells of one that looks to be over time."""

    def __init__(self, location: Location, variables: Body, report: Report) -> None:
        self._location, self._carried, self._report = location, list(variables_of(variables).values()), report
        self._turns, self._fusions = 0, report.fusions
        self._before: list[Any] = []

    def __call__(self) -> None:
        self._turns += 1
        if self._turns == LONG - 1:
            self._before = [slot.get() for slot in self._carried]
        elif self._turns == LONG:
            before, self._before = self._before, []
            is_alone = not NOW.steps and not is_recording() and self._report.fusions == self._fusions
            if is_alone and _has_new_tensors(self._carried, before):
                self._report.note(self._location, "it is a while loop. Write it as a for loop.", is_a_loss=True)


def _has_new_tensors(slots: list[Slot], before: list[Any]) -> bool:
    return any(slot.get() is not old and tensors_in(slot.get()) for slot, old in zip(slots, before, strict=True))


def _may_be_a_step(item: Any) -> bool:
    return all(isinstance(leaf, (Tensor, *NUMBERS)) and not isinstance(leaf, nn.Parameter) for leaf in leaves(item))


def _variables(body: Any, temporaries: frozenset[str]) -> list[Slot]:
    return [slot for name, slot in variables_of(body).items() if name not in temporaries]


def _switches(body: Any, steps: int, temporaries: frozenset[str]) -> Hashable:
    def of(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return id(value), *(own for own in vars(value).values() if type(own) in _SWITCHES)
        if isinstance(value, Tensor):
            return value.dtype, value.device
        return value if type(value) in _SWITCHES else type(value)

    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), steps >= LONG
    return *modes, *(of(slot.get()) for slot in _variables(body, temporaries))

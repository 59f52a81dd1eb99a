"""A cell's loop. Each call runs a real step, and finds the kernels for the rest by that step's record."""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnn._engine.frame import Fault
from tnn._errors import TNNError
from tnn.torch._arguments import Arguments, check_mode, what_is_foreign
from tnn.torch._binding import Binding, Builds, Settings
from tnn.torch._nested import mapped, refilled, tensors_in
from tnn.torch._recording import is_recording
from tnn.torch._refusals import Obstacle, Refusal
from tnn.torch._steps import Probe, Steps
from tnn.torch._watching import Code

_MOST_PROBES = 5  # A step that is not steady by then never will be.
_KEPT = 256
_TOO_MANY = 24  # Builds.


class IndexFault(TNNError, IndexError):
    pass


class MatrixFault(TNNError, torch.linalg.LinAlgError):
    pass


class Loop:
    """A copy or a pickle has the cell, and builds again."""

    def __init__(
        self, cell: Callable[..., Any], backend: str, device: str | int | None, threads: int | None = None
    ) -> None:
        self.cell, self.builds = cell, Builds(Settings(backend, device, threads))
        self._bindings: dict[Hashable, Binding] = {}  # By last use.
        self._code = Code()
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Loop, (self.cell, *self.builds.settings)

    def __call__(self, arguments: Arguments) -> tuple[Any, Any]:
        """The outputs of all steps, and the last state."""
        check_mode()
        if arguments.reverse and (lengths := arguments.lengths) is not None:
            ys, state = self(arguments._replace(xs=_turned(arguments.xs, lengths), reverse=False))
            return _turned(ys, lengths), state
        steps, later = Steps(self.cell, arguments, self._code), None
        if foreign := what_is_foreign(tensors_in((arguments.xs, arguments.state, arguments.context))):
            self._warn_of_foreign(foreign)
        elif arguments.steps > 1 and not is_recording():  # A cell may hold a fused one, which is then part of it.
            later = self._in_kernels(steps)
        while later is None and steps.done < arguments.steps:
            steps.take()
        return _joined(steps.ys, later, arguments.reverse), steps.last_state()

    def _in_kernels(self, steps: Steps) -> Any:
        """The outputs of the steps that are left, or None if Python must run those."""
        with self._lock:
            found = self._settle(steps)
        if found is None:
            return None
        probe, binding, y = found
        lengths = steps.arguments.lengths
        left = None if lengths is None else np.maximum(lengths - steps.done, 0)
        try:
            ys, last = binding(probe, steps.xs, steps.first_state(probe), left, steps.arguments.reverse)
        except Fault as fault:
            return self._after(fault, steps)
        steps.leave(probe, last)
        return [refilled(y, iter(ys))]

    def _settle(self, steps: Steps) -> tuple[Probe, Binding, Any] | None:
        """Take real steps until one is steady and known, and then go back as far as the steps were like it."""
        probes: list[Probe] = []
        closely = not self._bindings
        while steps.done < steps.arguments.steps:
            probes.append(probe := steps.probe(closely or len(probes) >= _MOST_PROBES - 2))
            if probe.unsteady and len(probes) < _MOST_PROBES:
                continue
            if foreign := what_is_foreign([probe.record.tensors[ref.number] for ref in probe.record.outside]):
                self._warn_of_foreign(foreign)
                return None
            if (binding := self._binding_for(probe, steps)) is None:
                closely = True
                continue
            y = steps.ys[-1]
            for earlier in reversed(probes):
                if earlier.in_place or earlier.key != probe.key or earlier.record.numbers != probe.record.numbers:
                    break
                steps.go_back(earlier.start)
            if steps.done and steps.has_masked and not binding.has_rows_first:
                steps.undo()
                raise Refusal.of(
                    [Obstacle("with lengths this short, its state needs the rows on axis 0", "Move them.")]
                )
            return (probe, binding, y) if steps.done < steps.arguments.steps else None
        return None

    def _binding_for(self, probe: Probe, steps: Steps) -> Binding | None:
        """None if it needs a closer look."""
        binding = None if probe.unsteady else self._bindings.pop(key := (probe.key, probe.functions), None)
        if binding is None or not binding.holds_for(probe.record):
            if probe.inspection is None:
                return None
            try:
                binding = Binding(probe, steps.arguments, steps.ys[-1], self.builds)
            except Refusal as refusal:
                steps.undo()
                raise refusal.with_traceback(None) from None
            if len(self.builds.compiled) == _TOO_MANY:
                self._warn(
                    f"has built this cell {_TOO_MANY} times, and each build takes seconds. Some size or index that is "
                    "a Python int keeps changing. Pad to a few sizes, and keep an index in a tensor.",
                    "builds",
                )
        self._bindings[key] = binding
        if len(self._bindings) > _KEPT:
            del self._bindings[next(iter(self._bindings))]
        return binding

    def _after(self, fault: Fault, steps: Steps) -> None:
        """The plain loop has the last word: it raises the cell's own error, or shows that the cell copes."""
        step = len(steps.xs[0]) - 1 - fault.step if steps.arguments.reverse else steps.done + fault.step
        where = f"At step {step} of row {fault.row}, {fault.problem}"
        try:
            while steps.done < steps.arguments.steps:
                steps.take()
        except Exception as error:
            if fault.problem.startswith(Binding.OWN_CHECK):
                error.add_note(where)
                raise
            raise (IndexFault if "index" in fault.problem.partition("\n")[0] else MatrixFault)(where) from error
        self._warn(f"ran this call in Python, where the cell raised nothing. {where}", fault.problem)

    def _warn_of_foreign(self, what: str) -> None:
        self._warn(f"runs the plain loop, since {what}. Its kernels take float32 tensors on the CPU.", "foreign")

    def _warn(self, message: str, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"tnn.torch.fuse {message}", stacklevel=2)


def _joined(real: list[Any], later: list[Any] | None, reverse: bool) -> Any:
    if not real and later:
        return later[0]
    way = -1 if reverse else 1
    columns = [[y[None] for y in column] for column in zip(*map(tensors_in, real), strict=True)]
    for column, ys in zip(columns, tensors_in(later), strict=False):
        column.append(ys)
    return refilled(real[-1], (torch.cat(column[::way]) for column in columns))


def _turned(xs: Any, lengths: np.ndarray) -> Any:
    """Each row's real steps the other way round."""

    def turn(x: Tensor) -> Tensor:
        steps = np.arange(len(x))[:, None]
        return x[torch.from_numpy(np.where(steps < lengths, lengths - 1 - steps, steps)), torch.arange(len(lengths))]

    return mapped(turn, xs)

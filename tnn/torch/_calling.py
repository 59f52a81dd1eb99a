"""One call of a fused cell: a few real steps, the kernels for the rest, and the outputs of both joined."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnn._engine.frame import Fault
from tnn._errors import TNNError
from tnn.torch._arguments import Arguments, check_mode, what_is_foreign
from tnn.torch._cell_steps import Steps
from tnn.torch._loop import Foreign, Loop
from tnn.torch._nested import mapped, refilled, tensors_in
from tnn.torch._probe.recording import is_recording
from tnn.torch._refusals import Obstacle, Refusal
from tnn.torch._translation.lowering import OWN_CHECK


class IndexFault(TNNError, IndexError):
    pass


class MatrixFault(TNNError, torch.linalg.LinAlgError):
    pass


def run(loop: Loop, cell: Callable[..., Any], arguments: Arguments) -> tuple[Any, Any]:
    """The outputs of all steps, and the last state."""
    check_mode()
    if (lengths := arguments.lengths) is None:
        return _run(loop, cell, arguments)
    longest, xs = int(lengths.max()), arguments.xs
    if longest < arguments.steps:  # A step of zeros shows the shapes, if there is no real one.
        xs = mapped(lambda x: x[:longest] if longest else torch.zeros_like(x[:1]), xs)
    xs = _turned(xs, lengths) if arguments.reverse else xs
    ys, state = _run(loop, cell, arguments._replace(xs=xs, steps=longest or 1, reverse=False), arguments.reverse)
    ys = _turned(ys, lengths) if arguments.reverse else ys
    if padding := arguments.steps - (longest or 1):
        ys = mapped(lambda y: torch.cat([y, y.new_zeros(padding, *y.shape[1:])]), ys)
    return ys, state


def _run(loop: Loop, cell: Callable[..., Any], arguments: Arguments, is_turned: bool = False) -> tuple[Any, Any]:
    steps, later = Steps(cell, arguments, loop.code), None
    try:
        if foreign := what_is_foreign(tensors_in((arguments.xs, arguments.state, arguments.context))):
            raise Foreign(foreign)
        if arguments.steps > 1 and not is_recording():  # A cell may hold a fused one, which is then part of it.
            later = _in_kernels(loop, steps)
    except Foreign as what:
        loop.warn(f"runs the plain loop, since {what.reason}", "foreign")
    except Fault as fault:
        _after(fault, loop, steps, is_turned)
    except TNNError:
        steps.undo()
        raise
    if later is None:
        steps.take_the_rest()
    return _joined(steps.ys, later, arguments.reverse), steps.state.get()


def _in_kernels(loop: Loop, steps: Steps) -> list[Any] | None:
    """The outputs of the steps that are left, in a list of one. None if there are none."""
    arguments, lengths = steps.arguments, steps.arguments.lengths
    if (found := loop.settle(steps, arguments.rows)) is None:
        return None
    probe, binding = found
    if lengths is not None and lengths.min() < steps.done and not binding.has_rows_first:
        raise Refusal.of([Obstacle("with lengths this short, its state needs the rows on axis 0", "Move them.")])
    left = None if lengths is None else np.maximum(lengths - steps.done, 0)
    ys, last = binding(probe, steps.xs.__getitem__, probe.state(), steps.left, left, arguments.reverse)
    probe.leave(last)
    return [refilled(probe.y, iter(ys))]


def _after(fault: Fault, loop: Loop, steps: Steps, is_turned: bool) -> None:
    """The plain loop has the last word: it raises the cell's own error, or shows that the cell copes."""
    step = steps.left - 1 - fault.step if steps.arguments.reverse else steps.done + fault.step
    if is_turned and (lengths := steps.arguments.lengths) is not None:
        step = lengths[fault.row] - 1 - step
    where = f"At step {step} of row {fault.row}, {fault.problem}"
    try:
        steps.take_the_rest()
    except Exception as error:
        if not fault.problem.startswith(OWN_CHECK):
            if isinstance(error, torch.linalg.LinAlgError):
                raise MatrixFault(where) from error
            if "index" in fault.problem.partition("\n")[0]:  # PyTorch's own error for that is often no IndexError.
                raise IndexFault(where) from error
        error.add_note(where)
        raise
    loop.warn(f"ran this call in Python, where the cell raised nothing. {where}", fault.problem)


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

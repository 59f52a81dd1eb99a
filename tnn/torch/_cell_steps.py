"""The real steps of a call of a fused cell, in Python. The first few show what the kernels must do for the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnn._errors import TNNError
from tnn.torch._arguments import Arguments
from tnn.torch._nested import described, leaves, leaves_by_path, mapped, refilled, snapshot, tensors_in
from tnn.torch._probe.probing import Probe
from tnn.torch._probe.watching import Code, Slot

_A_FIRST_STATE = "Give it a first state, such as torch.zeros(rows, width), or () if it has none."


class Steps:
    """The loop, as far as it has run. The state that the cell is handed is one more slot, like an attribute."""

    def __init__(self, cell: Callable[..., Any], arguments: Arguments, code: Code) -> None:
        self.arguments, self.done = arguments, 0
        self.xs = tensors_in(arguments.xs)  # Of the steps that are left.
        self.ys: list[Any] = []
        self.state = Slot({"state": arguments.state}, "state")
        self._cell, self._code = cell, code
        self._slots: dict[Slot, object] = {self.state: None} if arguments.has_state else {}
        self._probes: list[Probe] = []

    @property
    def left(self) -> int:
        return self.arguments.steps - self.done

    def take_the_rest(self) -> None:
        while self.left:
            if self.arguments.lengths is None:
                xs, self.xs = self._split()
                self.ys.append(mapped(Tensor.clone, self._call(xs)))  # A later step may change it.
                self.done += 1
            else:  # Rows that have ended need their state kept, wherever it is.
                self.probe(closely=False, is_trial=False)

    def probe(self, closely: bool, is_trial: bool = True) -> Probe:
        """A trial is taken back if it can be, so that the kernels start from that very step."""
        (xs, rest), generator = self._split(), torch.get_rng_state()
        xs, context = [x.clone() for x in xs], self.arguments.context
        probe = Probe([self._cell, context, *xs], self._slots, self._code, closely, is_trial)
        self._probes += [probe] * is_trial
        with probe.recording(Steps._call.__code__, xs):
            y = self._call(xs)
        probe.conclude(xs, y, context)
        self._slots = probe.slots
        if is_trial and probe.can_take_back:
            probe.take_back()
            torch.set_rng_state(generator)
            return probe
        probe.keep()
        self.ys.append(self._masked(probe) if self._has_ended_rows() else mapped(Tensor.clone, probe.y))
        self.xs, self.done = rest, self.done + 1
        return probe

    def undo(self) -> None:
        """Leave the cell as the call found it."""
        for probe in reversed(self._probes):
            probe.undo()

    def _has_ended_rows(self) -> bool:
        return self.arguments.lengths is not None and self.arguments.lengths.min() <= self.done

    def _split(self) -> tuple[list[Tensor], list[Tensor]]:
        """The next step's inputs, and the rest. A row that has ended is given another's, as its own may be anything."""
        sizes, way = [1, self.left - 1], -1 if self.arguments.reverse else 1
        xs, rest = zip(*(x.split_with_sizes(sizes[::way])[::way] for x in self.xs), strict=True)
        if (lengths := self.arguments.lengths) is None or not self._has_ended_rows():
            return [x[0] for x in xs], list(rest)
        rows = torch.from_numpy(np.where(lengths > self.done, np.arange(len(lengths)), lengths.argmax()))
        return [x[0, rows] for x in xs], list(rest)

    def _call(self, xs: list[Tensor]) -> Any:
        x, state = refilled(self.arguments.xs, iter(xs)), self.state.get()
        if not self.arguments.has_state:
            return self._cell(x)
        paths, given = leaves_by_path(state), snapshot(state)
        try:
            result = self._cell(x, state, *self.arguments.context)
        except (TypeError, AttributeError) as error:
            if state is None:
                raise TNNError(f"The state is None, and the cell fails on that. {_A_FIRST_STATE}") from error
            raise
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if state is None and is_pair and isinstance(result[1], Tensor):
            raise TNNError(f"The state is None, so two tensors may be (y, state) or just the state. {_A_FIRST_STATE}")
        if paths and leaves_by_path(result).keys() == paths.keys():
            y, state = leaves(result)[0], result
        elif is_pair and (
            leaves_by_path(result[1]).keys() == paths.keys() or any(leaf is None for leaf in paths.values())
        ):
            y, state = result
        else:
            raise TNNError(
                f"The cell takes a state like {described(given)}, but returns {described(result)}. Return (y, state), "
                "or just the state. If need be, wrap the cell in a function that does."
            )
        self.state.put(state)
        return y

    def _masked(self, probe: Probe) -> Any:
        """The step's output, with zeros for the rows that have ended. Those get their state back."""
        assert self.arguments.lengths is not None
        goes_on = torch.from_numpy(self.arguments.lengths > self.done)
        y = mapped(lambda tensor: by_row(goes_on, tensor, 0), probe.y)
        changed = probe.changed_in_place()
        for slot, before in probe.before.items():
            olds = leaves_by_path(mapped(probe.old_value, before))
            news = [
                new if any(new is own for own, _ in changed) else by_row(goes_on, new, olds.get(path))
                for path, new in leaves_by_path(slot.get()).items()
                if isinstance(new, Tensor)
            ]
            probe.put(slot, iter(news))
        for tensor, old in changed:
            tensor.copy_(by_row(goes_on, tensor, old))
        return y


def by_row(goes_on: Tensor, new: Tensor, old: Any) -> Tensor:
    """A first value may be a number, or have one row for all. Anything else counts as 0."""
    if len(goes_on) not in new.shape and goes_on.any():
        return new
    if goes_on.any() and len(new) != len(goes_on):
        raise TNNError(f"With lengths, each tensor needs its rows on axis 0, but one has shape {tuple(new.shape)}.")
    old = torch.as_tensor(old if isinstance(old, Tensor | int | float) else 0, dtype=new.dtype, device=new.device)
    if any(size not in (1, own) for size, own in zip(old.shape[::-1], new.shape[::-1], strict=False)):
        old = old.new_zeros(())
    mask = goes_on.view(-1, *[1] * (new.ndim - 1)) if goes_on.any() else goes_on.any()
    return torch.where(mask.to(new.device), new, old)

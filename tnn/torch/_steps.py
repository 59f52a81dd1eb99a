"""A call's real steps, in Python. The first few show what the kernels must do for the rest."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnn._errors import TNNError, quoted
from tnn.torch._arguments import Arguments
from tnn.torch._inspecting import Inspection
from tnn.torch._nested import described, leaves, mapped, outline, refilled, tensors_in
from tnn.torch._recording import Record, Ref
from tnn.torch._refusals import Obstacle
from tnn.torch._watching import Code, Slot, Watch

_PLAIN = bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device


class Position(NamedTuple):
    """All that the step of this number starts from."""

    step: int
    xs: list[Tensor]  # Of that step and the later ones.
    values: dict[Slot, Any]  # Of the state.
    generator: Tensor


class Roles(NamedTuple):
    """What some of a record's tensors are to the loop. None stands for one that the step does not read."""

    xs: tuple[Ref | None, ...]
    state: tuple[tuple[Ref | None, Ref], ...]  # Before the step, and after.
    ys: tuple[Ref, ...]
    contexts: tuple[Ref | None, ...]


@dataclass
class Probe:
    """A step, with its record. If nothing is `unsteady`, the next step would run the same operators."""

    start: Position
    record: Record
    inspection: Inspection | None
    roles: Roles
    slots: dict[Slot, Any]  # Those that hold state, with what the step left there.
    in_place: list[Tensor]  # The state that stays where it is, and is changed there. It follows that of the slots.
    changing: list[Tensor]  # x, and the state that the step started from.
    unsteady: list[Obstacle]
    key: Hashable
    functions: frozenset[Any]


class Steps:
    """The loop, as far as it has run. The state that the cell is handed is one more slot, like an attribute."""

    def __init__(self, cell: Callable[..., Any], arguments: Arguments, code: Code) -> None:
        self.arguments, self.done = arguments, 0
        self.ys: list[Any] = []
        self.has_masked = False  # Whether some row has ended within these steps.
        self._cell, self._code, self._xs = cell, code, tensors_in(arguments.xs)
        self._state = Slot({"state": arguments.state}, "state")
        self._slots = [self._state] * arguments.has_state
        self._first_watch: Watch | None = None
        self._first_values: list[tuple[Tensor, Tensor]] = []  # Of the tensors that the cell changes in place.
        self._changed_arguments: dict[int, Tensor | None] = {}  # With their value, unless that is the last state's.

    def take(self) -> None:
        """A step with no record."""
        if self.arguments.lengths is not None:  # Rows that have ended need their state kept, wherever it is.
            self.probe(closely=self.done == 0)
        else:
            self.ys.append(self._call(refilled(self.arguments.xs, iter(self._next_xs()))))
            self.done += 1

    def probe(self, closely: bool) -> Probe:
        start = Position(self.done, self._xs, {slot: slot.get() for slot in self._slots}, torch.get_rng_state())
        xs = [x.clone() for x in self._next_xs()]
        # Copies tell the state apart from whatever else holds the same tensors, and spare the caller's.
        fresh = {slot: mapped(Tensor.clone, value) for slot, value in start.values.items()}
        for slot in self._slots[self.arguments.has_state :]:
            slot.put(fresh[slot])
        watch = Watch([self._cell, self.arguments.context], self._code)
        self._first_watch = self._first_watch or watch
        learns = torch.is_grad_enabled() and (watch.has_learned or any(x.requires_grad for x in xs))
        if self.arguments.has_state:
            given = fresh[self._state] = mapped(_learning, fresh[self._state]) if learns else fresh[self._state]
            self._state.put(mapped(lambda tensor: tensor, given))
        inspection = Inspection(watch, Steps._call.__code__) if closely else None
        record = Record(inspection.note_call if inspection else None)
        with ExitStack() as stack:
            if torch._C._autograd._top_saved_tensors_default_hooks(True):  # Checkpointing must not count these.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            if inspection:
                stack.enter_context(inspection.following())
            with record:
                y = self._call(refilled(self.arguments.xs, iter(xs)))
            before, unsteady = self._compare(watch, record, fresh, learns)
            if not unsteady:
                record.add_backwards([*xs, *tensors_in(list(fresh.values()))])
                unsteady = self._compare(watch, record, fresh, learns)[1] if record.functions else []
        own = {id(tensor) for tensor in (*xs, *tensors_in(list(fresh.values())))}
        overwritten = [(record.tensors[ref.number], old) for ref, old in record.overwritten.items()]
        self._first_values += (in_place := [pair for pair in overwritten if id(pair[0]) not in own])
        after = {slot: slot.get() for slot in before}
        pairs = [pair for slot in before for pair in _paired(before[slot], after[slot])]
        pairs += [(tensor, tensor) for tensor, _ in in_place]
        ys, contexts = (
            tuple(map(record.ref, tensors_in(y))),
            tuple(map(record.find, tensors_in(self.arguments.context))),
        )
        lasts = [record.ref(new) for _, new in pairs]
        roles = Roles(
            tuple(map(record.find, xs)),
            tuple(zip([record.find(old) for old, _ in pairs], lasts, strict=True)),
            ys,
            contexts,
        )
        self._finish_step(y, start, record, fresh, before)
        if in_place and self.arguments.lengths is not None:
            unsteady.append(
                Obstacle(
                    "TNN cannot stop a row whose state is changed in place, outside its arguments",
                    "Assign the new state, or leave lengths out.",
                )
            )
        key = record.key, roles
        return Probe(
            start,
            record,
            inspection,
            roles,
            after,
            [tensor for tensor, _ in in_place],
            [*xs, *(old for old, new in pairs if old is not None and old is not new)],
            unsteady,
            key,
            frozenset(watch.functions),
        )

    def go_back(self, position: Position) -> None:
        self.done, self._xs = position.step, position.xs
        del self.ys[self.done :]
        for slot, value in position.values.items():
            slot.put(value)
        torch.set_rng_state(position.generator)

    def undo(self) -> None:
        """Leave the cell as the call found it."""
        if self._first_watch:
            self._first_watch.undo()
        with torch.no_grad():
            for tensor, old in reversed(self._first_values):
                tensor.copy_(old)

    @property
    def xs(self) -> list[Tensor]:
        """Of the steps that are left."""
        return self._xs

    def first_state(self, probe: Probe) -> list[Tensor | None]:
        """For the steps that are left, in the probe's order. None stands for what has no such value yet."""
        pairs = (pair for slot, value in probe.slots.items() for pair in _paired(slot.get(), value))
        found = [old if old is not None and old.shape == new.shape else None for old, new in pairs] + probe.in_place
        if probe.in_place or self._changed_arguments:  # Autograd saves them, and they are about to change.
            return [tensor if tensor is None else tensor.clone() for tensor in found]
        return found

    def leave(self, probe: Probe, last: list[Tensor]) -> None:
        """Put the last state where the loop would have."""
        tensors = iter(last)
        for slot, value in probe.slots.items():
            slot.put(refilled(value, tensors))
        for tensor in probe.in_place:
            tensor.copy_(next(tensors))

    def last_state(self) -> Any:
        state = self._state.get()
        if self._changed_arguments:
            given, last = tensors_in(self.arguments.state), tensors_in(state)
            for number, value in self._changed_arguments.items():
                given[number].copy_(last[number] if value is None else value)
                last[number] = given[number] if value is None else last[number]
            state = refilled(state, iter(last))
        return state

    def _call(self, x: Any) -> Any:
        if not self.arguments.has_state:
            return self._cell(x)
        state = self._state.get()
        shape, result = outline(state), self._cell(x, state, *self.arguments.context)
        if outline(result) == shape and leaves(result):
            y, state = leaves(result)[0], result
        elif isinstance(result, tuple | list) and len(result) == 2 and _may_follow(result[1], state):
            y, state = result
        else:
            raise TNNError(
                f"The cell takes a state like {described(state)}, but returns {described(result)}. Return (y, state), "
                "or just the state. If need be, wrap the cell in a function that does."
            )
        self._state.put(state)
        return y

    def _next_xs(self) -> list[Tensor]:
        """A row that has ended is given another's input, since its own may be anything."""
        sizes, way = [1, len(self._xs[0]) - 1], -1 if self.arguments.reverse else 1
        xs, rest = zip(*(x.split_with_sizes(sizes[::way])[::way] for x in self._xs), strict=True)
        self._xs, lengths = list(rest), self.arguments.lengths
        if lengths is None or lengths.min() > self.done:
            return [x[0] for x in xs]
        rows = torch.from_numpy(np.where(lengths > self.done, np.arange(len(lengths)), lengths.argmax()))
        return [x[0, rows] for x in xs]

    def _compare(
        self, watch: Watch, record: Record, fresh: dict[Slot, Any], learns: bool
    ) -> tuple[dict[Slot, Any], list[Obstacle]]:
        """What each slot that holds state held before the step, and why the next step might go otherwise."""
        before, unsteady = {}, []
        own = [("state", self._state, fresh[self._state])] if self.arguments.has_state else []
        for name, slot, old in *own, *watch.changes():
            new = slot and slot.get()
            if slot and (slot is self._state or tensors_in(new)):
                before[slot] = old
            if not slot or (problem := _difference(old, new, slot is self._state and learns)) is not None:
                where = "its state" if slot is self._state else quoted(name)
                problem = f"{where} keeps changing" + (problem if slot else "")  # type: ignore[operator]
                remedy = "Keep what changes in a tensor of one shape, or return it as an output."
                unsteady.append(
                    Obstacle(
                        f"TNN carries only tensors from step to step, but {problem}",
                        remedy,
                        self._code.location_of(name) if self.done > 1 else None,
                    )
                )
            elif slot not in fresh and any(map(record.find, tensors_in(old))):
                unsteady.append(
                    Obstacle(f"each step finds its state in another place, now {quoted(name)}", "Keep it in one.")
                )
        for ref in record.overwritten:
            if record.outside[ref][2] != record.tensors[ref.number].requires_grad:
                unsteady.append(
                    Obstacle("a tensor that it changes in place only now requires a gradient", "Assign it.")
                )
        for slot, old in fresh.items():
            if slot not in before and any(record.find(tensor) in record.overwritten for tensor in tensors_in(old)):
                before[slot] = old
        return before, unsteady

    def _finish_step(
        self, y: Any, start: Position, record: Record, fresh: dict[Slot, Any], before: dict[Slot, Any]
    ) -> None:
        if self.arguments.has_state and not self.done:
            for number, (old, new) in enumerate(_paired(fresh[self._state], self._state.get())):
                if record.find(old) in record.overwritten:
                    self._changed_arguments[number] = None if new is old else old
        for slot in fresh.keys() - before.keys():
            if slot.get() is fresh[slot]:
                slot.put(start.values[slot])
        if (lengths := self.arguments.lengths) is not None and lengths.min() <= self.done:
            goes_on, self.has_masked = torch.from_numpy(lengths > self.done), True
            y = mapped(lambda tensor: by_row(goes_on, tensor, torch.zeros_like(tensor)), y)
            for slot, old in before.items():
                pairs = _paired(start.values.get(slot, old), slot.get())
                slot.put(refilled(slot.get(), (by_row(goes_on, new, old) for old, new in pairs)))
        elif record.overwritten:
            y = mapped(Tensor.clone, y)  # A later step may change it.
        found = {slot: old for slot, old in before.items() if slot not in fresh}
        self._slots += found
        start.values.update(found)
        self.ys.append(y)
        self.done += 1


def _learning(tensor: Tensor) -> Tensor:
    """A first state mostly wants no gradient, while those of later steps do."""
    return tensor.requires_grad_().clone() if tensor.is_floating_point() and not tensor.requires_grad else tensor


def _may_follow(new: Any, old: Any) -> bool:
    return outline(new) == outline(old) or any(leaf is None for leaf in leaves(old))


def _paired(old: Any, new: Any) -> list[tuple[Tensor | None, Tensor]]:
    """Each tensor of `new`, after the one that stood in its place."""
    if outline(old) != outline(new):
        return [(None, tensor) for tensor in tensors_in(new)]
    pairs = zip(leaves(old), leaves(new), strict=True)
    return [(first if isinstance(first, Tensor) else None, last) for first, last in pairs if isinstance(last, Tensor)]


def _difference(old: Any, new: Any, may_stop_learning: bool) -> str | None:
    """None if they differ only in what their tensors hold. Otherwise the end of a sentence on how they do."""
    if outline(old) != outline(new):
        return f", from {described(old)} to {described(new)}"
    for first, second in zip(leaves(old), leaves(new), strict=True):
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if first.shape != second.shape or first.dtype != second.dtype:
                return f", from {tuple(first.shape)} of {first.dtype} to {tuple(second.shape)} of {second.dtype}"
            if first.requires_grad != second.requires_grad and torch.is_grad_enabled() and not may_stop_learning:
                return " whether it requires a gradient"
        elif first is not second and not (
            type(first) is type(second) and isinstance(first, _PLAIN) and first == second
        ):
            return f", from {quoted(first)} to {quoted(second)}" if isinstance(second, _PLAIN) else ""
    return None


def by_row(goes_on: Tensor, new: Tensor, old: Tensor | None) -> Tensor:
    if old is None or old.shape != new.shape or len(goes_on) not in new.shape:
        return new
    if len(new) != len(goes_on):
        raise TNNError(f"With lengths, each tensor needs its rows on axis 0, but one has shape {tuple(new.shape)}.")
    return torch.where(goes_on.to(new.device).view(-1, *[1] * (new.ndim - 1)), new, old)

"""One real step, recorded and watched. It shows what a loop carries from step to step, and what kernels must do."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnn._errors import quoted
from tnn.torch._nested import containers_in, described, leaves, mapped, outline, refilled, snapshot, tensors_in
from tnn.torch._probe.inspecting import Inspection
from tnn.torch._probe.recording import Record, Ref
from tnn.torch._probe.watching import Change, Code, Slot, Watch
from tnn.torch._refusals import Location, Obstacle, users_location

PLAIN = bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device
SHARED_MEMORY = Obstacle("TNN cannot follow two of its tensors that share memory", "Clone one of them.")


class Roles(NamedTuple):
    """What some of a record's tensors are to the loop. None stands for one that the step does not read."""

    xs: tuple[Ref | None, ...]
    state: tuple[tuple[Ref | None, Ref], ...]  # Before the step, and after.
    ys: tuple[Ref, ...]
    contexts: tuple[Ref | None, ...]


class Sequences(NamedTuple):
    """What a loop that reads and writes whole sequences adds to a step."""

    state: Sequence[tuple[Tensor, Tensor]] = ()  # It follows the probe's own.
    wholes: Mapping[int, Tensor] = {}  # For the id of a slice, the tensor that it moves along.
    listed: Sequence[Tensor] = ()  # What the step before has put into lists.


_NO_SEQUENCES = Sequences()


class Probe:
    """Make it, run the step within `recording`, and `conclude`. Then `keep` the step, or `take_back`.

    `slots` are those that are known to hold state, by name. In a trial the step finds stand-ins for their tensors
    there, which tell the state apart from whatever else holds the same. They also require a gradient, if anything
    does: a first state mostly wants none, while those of later steps do.
    """

    def __init__(
        self, roots: Iterable[Any], slots: dict[Slot, object], code: Code, closely: bool, is_trial: bool = False
    ) -> None:
        self.slots, self._known = dict(slots), set(slots)
        self._values = {slot: slot.get() for slot in slots}
        self._containers = {id(own): own for own in containers_in(tuple(self._values.values()))}
        self.watch = watch = Watch(
            [*roots, *self._values.values(), torch.is_grad_enabled(), bool(_saving_hooks())], code
        )
        learns = is_trial and watch.has_learned and torch.is_grad_enabled()
        self._zero = torch.zeros((), requires_grad=True) if learns else None
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # With its stand-in, by that one's id.
        for slot, value in self._values.items():
            if is_trial:
                slot.put(mapped(self._stand_in, value, self._containers))
            else:
                self._originals |= {id(tensor): (tensor, tensor) for tensor in tensors_in(value)}
        self.before = {slot: snapshot(slot.get()) for slot in slots}
        self.record = Record()
        self.inspection = Inspection(watch, self.record) if closely or watch.sight not in code.vetted else None
        self._outermost: CodeType | None = None
        self.obstacles: list[Obstacle] = []  # Those that no later step would do away with.
        self.postponed: list[Obstacle] = []  # Those that it might.
        self._saved: list[Tensor] = []  # What autograd's hooks have not been shown yet.
        self._unsteady: dict[object, str] = {}  # What keeps changing, and the end of a sentence on how.

    @contextmanager
    def recording(
        self,
        outermost: CodeType,
        handed: list[Tensor],
        is_excused: Callable[[Change], bool] = lambda _: False,
        with_operators: bool = True,
    ) -> Iterator[None]:
        """`outermost` is the code that calls the step. By its end, `handed` has the tensors that it was given."""
        self._outermost, self._handed = outermost, handed
        try:
            with ExitStack() as stack:
                if _saving_hooks():  # Checkpointing would go forward again, for a backward that is run here.
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(partial(_noted, self._saved), _same))
                if self.inspection:
                    stack.enter_context(self.inspection.following(outermost))
                with self.record if with_operators else ExitStack():
                    yield
                self._compare(is_excused)
                if self.is_steady and not self.record.is_stopped:
                    saved = len(self._saved)
                    self.obstacles += self.record.add_backwards(handed + tensors_in(tuple(self.before.values())))
                    del self._saved[saved:]
                if self.record.functions:
                    self._compare(is_excused)
        except BaseException:
            self._leave_originals()
            raise

    def stop(self) -> None:
        """The rest of the step runs as if there were no probe."""
        self.record.is_stopped = True

    def conclude(self, xs: list[Tensor], y: Any, contexts: Any, more: Sequences = _NO_SEQUENCES) -> None:
        record, self.y, self.wholes = self.record, snapshot(y), more.wholes
        own, values = {*self._originals, *map(id, self._handed)}, tuple(slot.get() for slot in self.slots)
        self._written = {id(record.tensors[ref.number]): old for ref, old in record.overwritten.items()}
        written = [record.tensors[ref.number] for ref in record.overwritten]
        self._unheld = [tensor for tensor in written if id(tensor) not in own]
        self.read_only = [tensor for tensor in self._handed if id(tensor) not in more.wholes]
        olds, news = tensors_in(tuple(self.before.values())) + self._unheld, tensors_in(values) + self._unheld
        pairs = list(zip(olds, news, strict=False))  # They match if it is steady.
        self._stay = [old is new and id(old) in self._written for old, new in pairs]
        self._lasting = self._kept()
        self.pairs = [*pairs, *more.state]
        self.changing = [*xs, *(old for old, new in self.pairs if old is not new)]
        ys, lasts = tuple(map(record.ref, tensors_in(y))), [record.ref(new) for _, new in self.pairs]
        state = tuple(zip([record.find(old) for old, _ in self.pairs], lasts, strict=True))
        self.roles = Roles(tuple(map(record.find, xs)), state, ys, tuple(map(record.find, tensors_in(contexts))))
        if written and self._shares_memory(pairs, more):
            self.obstacles.append(SHARED_MEMORY)
        if any(old is not new and type(new) is Tensor and vars(new) for old, new in self.pairs):
            self.obstacles.append(Obstacle("TNN cannot carry a tensor's own attributes", "Keep them beside it."))

    @property
    def key(self) -> Hashable:
        return self.record.key, self.roles

    @property
    def is_steady(self) -> bool:
        """Whether the next step would run the same operators, on state from the same places."""
        return not (self._unsteady or self.postponed) and len(self.slots) == len(self._known)

    @property
    def changes_in_place(self) -> bool:
        return bool(self._written)

    @property
    def can_take_back(self) -> bool:
        has_changed_what_it_drops = not self._lasting.issuperset(self._changed_containers())
        has_effects = self.inspection and self.inspection.obstacles
        return not (self._unsteady or self._written or has_changed_what_it_drops or has_effects)

    def all_obstacles(self) -> list[Obstacle]:
        remedy = "Keep what changes in a tensor of one shape, or collect each step's part and join them after the loop."
        found = {name: " its place" for slot, name in self.slots.items() if slot not in self._known}
        return [
            Obstacle(
                f"TNN carries only tensors from step to step, but {quoted(name) if name else 'its state'} keeps "
                f"changing{how}",
                remedy,
                self.watch.location_of(name) if name else None,
            )
            for name, how in (self._unsteady or found).items()
        ] + [*self.obstacles, *self.postponed, *(self.inspection.obstacles if self.inspection else ())]

    def keep(self) -> None:
        """Leave all as if the step had run on the originals."""
        self._leave_originals()
        self.y = mapped(self.original, self.y)

    def take_back(self) -> None:
        for slot, before in self.before.items():
            slot.put(refilled(self._values.get(slot, before), map(self.original, tensors_in(before)), self._containers))

    def undo(self) -> None:
        """Also what `take_back` cannot."""
        self.watch.undo()
        for slot, value in self._values.items():
            slot.put(value)
        for tensor, old in reversed(self.changed_in_place()):
            with torch.set_grad_enabled(tensor.grad_fn is not None):
                tensor.copy_(old)
            if tensor.grad_fn and not (old.requires_grad or tensor._is_view()):
                tensor.detach_()

    def location(self) -> Location | None:
        """The user's line that is running."""
        return users_location(sys._getframe(), self._outermost) if self.inspection else None

    def is_new(self, tensor: Tensor) -> bool:
        return (ref := self.record.find(tensor)) is not None and ref not in self.record.outside

    def length_of(self, sequence: Any) -> int:
        """Before the step."""
        return len(sequence if (before := self.watch.copy_of(sequence)) is None else before)

    def may_change(self, container: Any) -> bool:
        """Whether it is older than the step, or the next one might change it as this one did another."""
        return self.watch.copy_of(container) is not None or bool(set(self._changed_containers()) - self._kept())

    def _kept(self) -> set[int]:
        return self._containers.keys() & map(id, containers_in(tuple(slot.get() for slot in self.slots)))

    def was_there(self, tensor: Tensor) -> bool:
        return id(tensor) in self.watch.tensors or id(tensor) in self._originals

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals[id(tensor)][1] if id(tensor) in self._originals else self._with_true_flag(tensor)

    def old_value(self, tensor: Tensor) -> Tensor:
        """Of one that was there before the step."""
        return self._with_true_flag(self._written[id(tensor)]) if id(tensor) in self._written else self.original(tensor)

    def changed_in_place(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor, with its old value."""
        tensors = [self.record.tensors[ref.number] for ref in self.record.overwritten]
        return [(self.original(tensor), self.old_value(tensor)) for tensor in tensors]

    def state(self) -> list[Tensor]:
        """As it is now, in the order of the roles."""
        return tensors_in([slot.get() for slot in self.slots]) + self._unheld

    def leave(self, last: list[Tensor]) -> None:
        """Put the last state where the loop would have."""
        triples = zip(self.state(), last, self._stay, strict=True)
        tensors = iter([old.copy_(new) if stays else new for old, new, stays in triples])
        for slot in self.slots:
            self.put(slot, tensors)

    def put(self, slot: Slot, tensors: Iterator[Tensor]) -> None:
        """A container that the step changed in place stays the same object."""
        slot.put(refilled(slot.get(), tensors, self._lasting))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._originals:  # Two slots share a container.
            return tensor
        if self._zero is not None and tensor.is_floating_point() and not tensor.requires_grad:
            stand_in = tensor - self._zero
        else:
            stand_in = torch.ops.aten.alias.default(tensor) if torch.is_grad_enabled() else tensor.detach()
        self._originals[id(stand_in)] = stand_in, tensor
        return stand_in

    def _with_true_flag(self, tensor: Tensor) -> Tensor:
        """Detached, if only the trial made it require a gradient."""
        waiting, seen = [tensor.grad_fn] * (self._zero is not None and tensor.grad_fn is not None), set[Any]()
        while waiting:
            seen.add(node := waiting.pop())
            if getattr(node, "variable", self._zero) is not self._zero:
                return tensor
            waiting += [own for own, _ in node.next_functions if own and own not in seen]  # type: ignore[union-attr]
        return tensor.detach() if seen else tensor

    def _changed_containers(self) -> list[int]:
        mutable = {key: own for key, own in self._containers.items() if not isinstance(own, tuple)}
        return [key for key, own in mutable.items() if any(id(each) not in self._originals for each in tensors_in(own))]

    def _leave_originals(self) -> None:
        for stand_in, original in self._originals.values():
            if self.record.find(stand_in) in self.record.overwritten and stand_in.data_ptr() != original.data_ptr():
                original.copy_(self._with_true_flag(stand_in))
        values = {slot: slot.get() for slot in self.slots}
        everything = [*self._containers.values(), *values.values()]
        containers = {id(own): own for own in containers_in(everything)}
        mapped(self.original, list(self._containers.values()), containers)
        for slot, value in values.items():
            if (new := mapped(self.original, value, containers)) is not value:
                slot.put(new)
        if hooks := _saving_hooks():  # Checkpointing counts them, and may next see this step run with no probe.
            for tensor in self._saved:
                hooks[0](tensor)

    def _compare(self, is_excused: Callable[[Change], bool]) -> None:
        """Find the slots that hold state, and why the next step might go otherwise."""
        within = {*self._containers, *(id(vars(own)) for own in self._containers.values() if hasattr(own, "__dict__"))}
        for name, slot, old, _ in filterfalse(is_excused, self.watch.changes()):
            if slot is None:
                self._unsteady[name] = ""
            elif slot in self.slots or id(slot.holder) in within:
                continue
            elif tensors_in(slot.get()):
                self.slots[slot], self.before[slot] = name, snapshot(old)
            elif (how := difference(old, slot.get(), False)) is not None:
                self._unsteady[name] = how
        for slot, old in self.before.items():
            minds_flags = slot in self._known and self._zero is None and self.record.is_learning
            if (how := difference(old, slot.get(), minds_flags)) is not None:
                self._unsteady[self.slots[slot]] = how
        for ref in self.record.overwritten:
            if self.record.outside[ref][2] != self.record.tensors[ref.number].requires_grad:
                self._unsteady["a tensor that it changes in place"] = " whether it requires a gradient"

    def _shares_memory(self, pairs: list[tuple[Tensor, Tensor]], more: Sequences) -> bool:
        """Whether what the step changes in place is also known by another name, now or at the next step."""
        tensors = [self.record.tensors[ref.number] for ref in self.record.outside] + [old for old, _ in pairs]
        wholes = {id(tensor): more.wholes.get(id(tensor), tensor) for tensor in (*tensors, *more.listed)}
        spans = {key: _span(self.original(whole)) for key, whole in wholes.items()}
        moves = self.is_steady and any(id(new) in self._written and old is not new for old, new in pairs)
        is_listed = any(id(self.original(own)) in self._written for own in more.listed)
        return (
            moves
            or is_listed
            or any(
                (wholes[other] is not wholes[written] or (other in more.wholes) != (written in more.wholes))
                and max(spans[written][0], start) < min(spans[written][1], end)
                for written in self._written
                for other, (start, end) in spans.items()
            )
        )


def _saving_hooks() -> Any:
    """Those that pack and unpack the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _noted(saved: list[Tensor], tensor: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch():
        saved.append(tensor.detach())
    return saved[-1]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _span(tensor: Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    if tensor.layout != torch.strided or not tensor.is_cpu or not tensor.numel():
        return 0, 0
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size()


def difference(old: Any, new: Any, minds_flags: bool) -> str | None:
    """None if they differ only in what their tensors hold. Otherwise the end of a sentence on how they do."""
    if outline(old) != outline(new):
        return f", from {described(old)} to {described(new)}"
    for first, second in zip(leaves(old), leaves(new), strict=True):
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if first.shape != second.shape or first.dtype != second.dtype:
                return f", from {tuple(first.shape)} of {first.dtype} to {tuple(second.shape)} of {second.dtype}"
            if minds_flags and first.requires_grad != second.requires_grad:
                return " whether it requires a gradient"
        elif isinstance(first, Tensor) or isinstance(second, Tensor):
            return f", from {described(first)} to {described(second)}"
        elif first is not second:
            is_plain = isinstance(second, PLAIN)
            if not (is_plain and type(first) is type(second) and first == second):
                return f", from {quoted(first)} to {quoted(second)}" if is_plain else ""
    return None

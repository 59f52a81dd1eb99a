"""What joins the records of one key to a network: which of their tensors and numbers go where."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnn._engine import checks
from tnn._engine.model import Model, ModelOptions
from tnn._engine.state import AGE
from tnn._errors import ConfigError
from tnn._plan import PlannerOptions
from tnn._runtimes.selection import BACKENDS
from tnn.torch._cell_steps import by_row
from tnn.torch._layouts import Layout
from tnn.torch._nested import leaves
from tnn.torch._probe.probing import Probe
from tnn.torch._probe.recording import Record
from tnn.torch._refusals import Obstacle, Refusal
from tnn.torch._runner import CallOptions, Tensors
from tnn.torch._translation.compiled import LAYER, NUMBERS, Compiled, Interface
from tnn.torch._translation.expressions import Expression, with_inputs
from tnn.torch._translation.graph import Graph, counts
from tnn.torch._translation.learning import Learning
from tnn.torch._translation.sizes import Sizes

_KEPT = 64
_LOADED_AT_ONCE = 4
_MOST_GUESSES = 3
_OF_THE_SHAPE = {"size", "implicit"}  # Arguments that say only what the result's shape does.


class Settings(NamedTuple):
    """Saved modules name this class, so it cannot move."""

    backend: str
    device: str | int | None
    threads: int | None
    is_exported: bool = False  # Its inputs and outputs then lie as the tensors do, with one float for a whole number.

    @staticmethod
    def checked(backend: str, device: str | int | None, threads: int | None) -> "Settings":
        checks.choice("backend", backend, BACKENDS)
        return Settings(backend, device, checks.threads(threads))


class Builds:
    """One cell's networks. Records that differ only in the rows, a length or a number share one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.compiled: dict[Hashable, Compiled] = {}
        self._by_last_use: list[Compiled] = []

    def find(self, graph: Interface, rows: int, steps: int, keeps_subnormals: bool) -> Compiled:
        if (key := (_key(graph), keeps_subnormals)) not in self.compiled:
            backend, device, threads, is_exported = self.settings
            planner, dtype = PlannerOptions(keeps_subnormals=keeps_subnormals), np.dtype(np.float32)
            options = ModelOptions(rows, max(steps, 1), None, 0, backend, device, dtype, planner, threads)
            self.compiled[key] = Compiled(graph, options, is_exported)
            if len(self.compiled) > _KEPT:
                del self.compiled[next(iter(self.compiled))]
        return self.compiled[key]

    def note_use(self, compiled: Compiled) -> None:
        if compiled not in self._by_last_use[-1:]:
            used = [*(other for other in self._by_last_use if other is not compiled), compiled]
            self._by_last_use = used[-_LOADED_AT_ONCE:]
            for other in used[:-_LOADED_AT_ONCE]:
                with other.runner.lock:
                    other.runner.model.programs.unload()


class _Given(NamedTuple):
    where: int | Tensor  # Its place in the record, or a constant.
    layout: Layout
    learns: bool

    def of(self, record: Record, rows: int | None) -> Tensor:
        tensor = record.tensors[self.where] if isinstance(self.where, int) else self.where
        return self.layout.packed(tensor if self.learns or not tensor.requires_grad else tensor.detach(), rows)


class Binding:
    def __init__(self, probe: Probe, rows: int | None, steps: int, builds: Builds) -> None:
        with _apart_from_the_caller():
            graph, sizes = _sized(probe, rows, builds.settings.is_exported)
            rows = sizes.rows.size
            self._learning = Learning(graph)
            sizes.resize()
            interface = self._interface(graph, sizes)
            try:
                self._builds, self._compiled = builds, builds.find(interface, rows, steps, graph.keeps_subnormals)
            except ConfigError as error:  # As for a tensor with no elements.
                raise Refusal.of([Obstacle("a tensor is beyond TNN's sizes", str(error))]) from error

        def given(each: Expression) -> _Given:
            return _Given(
                each.tensor.number if each.tensor else each.args["constant"], Layout.of(each, sizes), each.learns
            )

        compiled, self._fixed, self._counting = self._compiled, graph.fixed, graph.counting
        self._rows, self._findings = rows, probe.inspection and probe.inspection.findings
        self._xs = [(graph.xs.index(x), Layout.of(x, sizes)) for x in interface.xs]
        self._state = [
            Layout.of(new, sizes).ordered(order)
            for (_, new), order in zip(interface.state, compiled.orders, strict=True)
        ]
        self._ys = [
            Layout.of(y, sizes).ordered(order) for y, order in zip(interface.ys, compiled.y_orders, strict=True)
        ]
        self._contexts = {name: given(interface.contexts[number]) for name, number in compiled.contexts.items()}
        self._weights = {weight.number: given(interface.weights[weight.number]) for weight in compiled.weights.values()}
        self._numbers = [(each.args.get("place"), each.args["value"]) for each in interface.numbers]
        self.has_rows_first = all(
            rows == 1 or layout.rows == 0 or rows not in layout.shape for layout in self._state + self._ys
        )

    def holds_for(self, probe: Probe) -> bool:
        """Whether all that the key leaves out is as it must be."""
        record, inspection = probe.record, probe.inspection
        if probe.all_obstacles() or (inspection and inspection.findings != self._findings):
            return False
        givens = (own for own in (*self._contexts.values(), *self._weights.values()) if isinstance(own.where, int))
        return (
            all(
                record.numbers[place] is value or record.numbers[place] == value for place, value in self._fixed.items()
            )
            and all(counts(record.tensors[ref.number]) for ref in self._counting)
            and all(record.tensors[own.where].shape == own.layout.shape for own in givens)
        )

    def __call__(
        self,
        probe: Probe,
        x: Callable[[int], Tensor],
        first: list[Tensor],
        steps: int,
        lengths: np.ndarray | None = None,
        reverse: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs of the steps, and the last state. `x` gives an input for all steps, by its place in the roles."""
        compiled, record, rows = self._compiled, probe.record, self._rows
        self._builds.note_use(compiled)
        inputs = {f"x{number}": layout.packed(x(place), rows, steps) for number, (place, layout) in enumerate(self._xs)}
        state, contexts, weights = self._arguments(record, first)
        outputs = tuple(f"y{number}" for number in range(len(self._ys)))
        options = CallOptions(outputs, rows, steps, lengths, True, reverse, compiled.draws, is_flat=True)
        ys, state, _ = compiled.runner(Tensors(inputs, state, contexts, weights), options)

        node = next((own.grad_fn for own in (*ys.values(), *state.values()) if own.grad_fn), None)
        if node and (check := record.backward_check()):
            node.register_prehook(check)
        has_empty_rows = lengths is not None and not lengths.all()  # Their state is the first, with its gradient.
        ys_learn, state_learns = self._learning.after(first, has_empty_rows)

        def result(tensor: Tensor, layout: Layout, learns: bool) -> Tensor:
            return layout.unpacked(
                tensor if learns else tensor.detach(), 0 if lengths is None else int(lengths.argmax())
            )

        last = []
        for place, (old, (_, ref), own) in enumerate(zip(first, probe.roles.state, self._state_of, strict=True)):
            if place in self._unchanged:
                new = old
            elif own is None:
                new = probe.original(record.tensors[ref.number])
            else:
                new = result(state[f"{LAYER}.state{own}"][0], self._state[own], state_learns[place])
            if lengths is not None and has_empty_rows and place in self._unread - self._unchanged:
                new = by_row(torch.from_numpy(lengths > 0), new, old)
            last.append(new)
        return list(map(result, map(ys.__getitem__, outputs), self._ys, ys_learn)), last

    def for_one_row(self, probe: Probe) -> tuple[Model, dict[str, np.ndarray], dict[str, np.ndarray], list[int]]:
        """The model with its weights, the first row's state and contexts, and the places of the xs that it reads."""
        model, (*with_rows, weights) = self._compiled.runner.model, self._arguments(probe.record, probe.state())
        for name, tensor in weights.items():
            model.weights.params[name] = tensor.reshape(model.weights.params[name].shape).numpy(force=True)
        state, contexts = (
            {k: t.reshape(self._rows, -1)[0].numpy(force=True) for k, t in own.items()} for own in with_rows
        )
        return model, state, contexts, [place for place, _ in self._xs]

    def _arguments(self, record: Record, first: list[Tensor]) -> tuple[dict[str, Tensor], ...]:
        """The state, the contexts and the weights, as the network takes them."""
        compiled, rows = self._compiled, self._rows
        state = {AGE: torch.ones(1, rows, 1)} if self._state else {}
        for number, layout in enumerate(self._state):
            tensor = first[self._read[number]] if number in self._read else None
            state[f"{LAYER}.state{number}"] = layout.packed(
                torch.zeros(layout.shape, dtype=layout.dtype) if tensor is None else tensor, rows
            )
        contexts = {name: given.of(record, rows) for name, given in self._contexts.items()}
        whole = {number: given.of(record, None) for number, given in self._weights.items()}
        weights = {name: _part(whole[number], part) for name, (number, part) in compiled.weights.items()}
        if f"{LAYER}.{NUMBERS}" in compiled.runner.model.wiring.parameters:
            numbers = [value if place is None else record.numbers[place] for place, value in self._numbers]
            weights[f"{LAYER}.{NUMBERS}"] = torch.tensor(numbers, dtype=torch.float64)
        return state, contexts, weights

    def _interface(self, graph: Graph, sizes: Sizes) -> Interface:
        """Slots that end with one tensor share a state, unless both are read. One that never changes needs none."""
        order = graph.reordered()
        live = set(order)
        state: list[tuple[Expression | None, Expression]] = []
        self._read: dict[int, int] = {}  # For each state that is read, the place of its first value.
        self._state_of: list[int | None] = [None] * len(graph.state)
        by_reading = sorted(enumerate(graph.state), key=lambda item: not (item[1][0] in live and item[1][0].of_step))
        for place, (old, new) in by_reading:
            if old and old in live and old.of_step:
                self._read[len(state)], self._state_of[place] = place, len(state)
                state.append((old, new))
            elif new.of_step or (old and old.of_step):
                if new not in (news := [own for _, own in state]):
                    state.append((None, new))
                self._state_of[place] = [*news, new].index(new)
        self._unchanged = {place for place, (old, new) in enumerate(graph.state) if old is new}
        self._unread = {
            place for place, (_, new) in enumerate(graph.state) if sizes.has_rows(new) or sizes.rows.size == 1
        } - {*self._read.values()}
        givens = [each for each in order if each.name == "given"]
        contexts = [each for each in givens if sizes.has_rows(each)]
        numbers, xs = [each for each in order if each.name == "number"], [x for x in graph.xs if x and x in live]
        return Interface(
            order, xs, state, graph.ys, contexts, [each for each in givens if each not in contexts], numbers
        )


def _sized(probe: Probe, rows: int | None, is_exported: bool) -> tuple[Graph, Sizes]:
    """If the rows are not given, they are a leading axis along which nothing meets. Or else the batch is one row."""
    refs = [*(new for old, new in probe.roles.state if old), *probe.roles.ys]
    shapes = sorted((probe.record.tensors[ref.number].shape for ref in refs), key=lambda shape: -len(shape))
    guesses = dict.fromkeys(size for shape in shapes for size in (shape[:-1] or shape)[:2] if size > 1)
    for guess in [rows] if rows else [*islice(guesses, _MOST_GUESSES), 1]:
        graph = Graph(probe, guess)
        if any(not isinstance(leaf, Tensor | None) for leaf in leaves(probe.y)):
            graph.obstacles.append(
                Obstacle("TNN stacks only tensors, but an output is none", "Return tensors or None.")
            )
        if graph.obstacles and not rows:
            break
        sizes = Sizes(graph, guess, is_guessed=not rows or guess == 1, pads=not is_exported)
        if not graph.obstacles:
            return graph, sizes
    raise Refusal.of(graph.obstacles)


def _part(tensor: Tensor, part: tuple[slice, slice, int] | None) -> Tensor:
    if part is None:
        return tensor
    rows, columns, pitch = part
    matrix = tensor if tensor.shape[1:] == (pitch,) else tensor.reshape(-1, pitch)
    return (matrix if rows.stop - rows.start == len(matrix) else matrix[rows])[:, columns]


def _key(graph: Interface) -> Hashable:
    numbers = {each: number for number, each in enumerate(graph.order)}

    def entry(each: Expression) -> Hashable:
        args = {} if each.name in ("given", "number") else with_inputs(each.args, numbers.__getitem__)
        where = each.location if each.name in ("check", "embedding", "gather", "scatter", "scatter_add") else None
        own = tuple(
            (name, repr(value)) for name, value in args.items() if name not in _OF_THE_SHAPE or each.name == "unfold"
        )
        return each.name, each.part, each.shape, each.dtype, each.learns, own, where

    roles = graph.xs, [each for pair in graph.state for each in pair], graph.ys, graph.contexts
    return tuple(map(entry, graph.order)), *(tuple(map(numbers.get, own)) for own in roles)  # type: ignore[arg-type]


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """With gradients on, and with nothing drawn from the caller's generator."""
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), plain_saving, torch.random.fork_rng([]):
        yield

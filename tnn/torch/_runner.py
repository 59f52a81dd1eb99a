"""A model as a function of tensors, which autograd can go back through."""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnn._engine import Frame, Model, feeding
from tnn._engine.checks import viewable
from tnn._engine.feed import Draws
from tnn._engine.frame import Views
from tnn._engine.memory import Sizes
from tnn._engine.state import AGE, State
from tnn._errors import TNNError
from tnn._graph.lowering import lower
from tnn._plan import Request
from tnn._plan.stores import Place
from tnn._primitives.time import Carried, SeedKey
from tnn._primitives.types import Key
from tnn._runtimes.host import default_threads
from tnn.torch._reach import Reach, reach


class Tensors(NamedTuple):
    inputs: Mapping[Any, Tensor]  # (steps, rows, width), or (steps, rows) for an index.
    state: Mapping[str, Tensor]  # As `State.get` gives it, or empty for a new one.
    contexts: Mapping[str, Tensor]  # With the rows on axis 0.
    weights: Mapping[str, Tensor]  # Any shape with the right size.


class CallOptions(NamedTuple):
    outputs: tuple[Key, ...]
    rows: int
    steps: int
    lengths: np.ndarray | None
    train: bool
    reverse: bool = False  # Only with no lengths.
    draws: bool = False  # Whether it needs a seed from PyTorch's generator.
    is_flat: bool = False  # Inputs and state may have any shape with the right elements.


class Results(NamedTuple):
    outputs: dict[Key, Tensor]
    state: dict[str, Tensor]
    statistics: dict[str, Tensor]  # The new running ones, after training.


@dataclass(eq=False)
class _Kept:
    frame: Frame
    versions: tuple[int, int]  # Of the weights that it ran on.


class Runner:
    """It keeps no tensor. Each call brings the weights, the state and the inputs as views, which its pass reads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.lock = threading.RLock()
        self.holds: tuple[int, int] | None = None  # The versions of the weights that are all in the model.
        self._state: State | None = None
        self._places: dict[tuple[bool, tuple[str, ...]], tuple[Place, ...]] = {}
        self._reaches: dict[tuple[bool, tuple[SeedKey, ...]], Reach] = {}

    def __call__(self, tensors: Tensors, options: CallOptions) -> Results:
        is_learning = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        wanted = [is_learning and any(t.requires_grad for t in group.values()) for group in tensors]
        outputs, has_gradient = options.outputs, any(wanted)
        seedable = self.model.seedable(outputs) * has_gradient
        request = Request(options.train, outputs, seedable, has_gradient, wanted[0], wanted[2])
        call = _Call(self, [list(group) for group in tensors], options, request)
        flat = [tensor for group in tensors for tensor in group.values()]
        results = iter(_Function.apply(call, *flat) if has_gradient else call.forward(flat)[1])
        return Results(*({key: next(results) for key in keys} for keys in call.results))

    def state_for(self, rows: int) -> State:
        """Every call brings its own state and takes it away again, so they can all pass through one."""
        if not self._state or self._state.rows != rows:
            self._state = self.model.new_state(rows)
        return self._state

    def places_of(self, names: tuple[str, ...], of_gradients: bool = False) -> tuple[Place, ...]:
        if (key := (of_gradients, names)) not in self._places:
            layout = self.model.weights.layout
            stores = map((layout.gradients if of_gradients else layout.values).__getitem__, names)
            self._places[key] = tuple(Place.dense(store.space, store.offset, 1, 1, store.size) for store in stores)
        return self._places[key]

    def follow_pytorchs_threads(self) -> None:
        model, theirs = self.model, torch.get_num_threads()
        threads = model.options.threads or default_threads(theirs)
        if model.runtime.use_threads(threads, torch._C.__file__ if threads == theirs else None):
            model.programs.unload()

    def reach(self, train: bool, seeds: tuple[SeedKey, ...]) -> Reach:
        if (train, seeds) not in self._reaches:
            self._reaches[train, seeds] = reach(lower(self.model.wiring, train), seeds)
        return self._reaches[train, seeds]


class _Call:
    """All of one call but its tensors and its frame, whose lifetimes are autograd's to decide."""

    def __init__(self, runner: Runner, keys: list[list[Any]], options: CallOptions, request: Request) -> None:
        self._runner, self._keys, self._options, self._request = runner, keys, options, request
        self._model = model = runner.model
        self.weights = len(keys[3])
        self._seed = int(torch.randint(2**31, ())) if options.draws else 0
        statistics = list(model.weights.statistics) * options.train
        self.results: list[Sequence[Any]] = [options.outputs, [AGE, *model.layout.state.stores], statistics]
        with_gradient = {*model.layout.state.ports}
        self.has_gradient = [key not in model.index_outputs for key in options.outputs]
        self.has_gradient += [key in with_gradient for key in self.results[1]]
        self.has_gradient += [False] * len(statistics)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[_Kept, list[Tensor]]:
        model, options, arrays = self._model, self._options, (tensor.numpy(force=True) for tensor in tensors)
        inputs, given, contexts, weights = ({key: next(arrays) for key in keys} for keys in self._keys)
        if options.is_flat:
            inputs = {key: array.reshape(options.steps, options.rows, -1) for key, array in inputs.items()}
            given = {key: array.reshape(1, options.rows, -1) for key, array in given.items()}
        sizes = Sizes(options.rows, model.whole_periods(options.steps), model.lookahead)
        with (runner := self._runner).lock:
            runner.follow_pytorchs_threads()
            program, state = model.programs.load(self._request, sizes), runner.state_for(sizes.rows)
            first = state.restart(given)
            inputs = {key: self._turned(array) for key, array in inputs.items()}
            feed = feeding.prepare(
                model,
                inputs,
                None,
                sizes,
                state,
                draws=Draws(0, 0, self._seed),
                outputs=options.outputs,
                lengths=options.lengths,
                contexts=contexts,
                goes_on=True,
            )
            places = state.places(1)
            last = [np.empty(place.shape, model.runtime.dtype) for place in places]
            reads = (*runner.places_of(tuple(weights)), *state.places(0)[: len(first)])
            runner.holds = None  # In case of an interrupt.
            model.weights.version.advance()
            frame = Frame(model, program, feed, state)
            outputs = frame.forward(Views(reads, tuple(places), [*map(_flat, weights.values()), *first], last))
            runner.holds = versions = model.weights.versions
            results = [*map(self._turned, outputs.values()), *state.shown(frame.next_marks[0], last).values()]
            results += [model.weights.statistics[name] for name in self.results[2]]
        return _Kept(frame, versions), list(map(_tensor, results))

    def backward(
        self, kept: _Kept, tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        if all(gradient is None for gradient in gradients):
            return [None] * len(wanted)
        model, request = self._model, self._request
        arrays = (g if g is None else g.numpy(force=True) for g in gradients)
        of_outputs, of_state = ({key: next(arrays) for key in keys} for keys in self.results[:2])
        seeds: dict[SeedKey, np.ndarray] = {k: self._turned(seed) for k, seed in of_outputs.items() if seed is not None}
        given = *seeds, *(Carried(port) for port in model.layout.state.ports if of_state[port] is not None)
        for port in model.layout.state.ports:  # All of them, so that one plan serves whichever are used.
            store, seed = model.layout.state.stores[port], of_state[port]
            seeds[Carried(port)] = (
                np.zeros((store.steps, self._options.rows, store.width), np.float32) if seed is None else seed
            )
        runner, first, names = self._runner, len(self._keys[0]), tuple(self._keys[3])
        reach, first_weight = runner.reach(request.train, given), len(wanted) - len(names)
        weights = {
            name: np.empty((1, 1, tensor.numel()), model.runtime.dtype)
            for name, tensor, is_wanted in zip(names, tensors[first_weight:], wanted[first_weight:], strict=True)
            if is_wanted and name in reach[3]
        }
        with runner.lock:
            views = Views(writes=runner.places_of(tuple(weights), of_gradients=True), written=list(weights.values()))
            if runner.holds != kept.versions:  # Another call has brought its own since.
                read = [_flat(tensor.numpy(force=True)) for tensor in tensors[first_weight:]]
                views, runner.holds = views._replace(reads=runner.places_of(names), read=read), None
                model.weights.version.number, model.weights.statistics_version.number = kept.versions
            inputs, state, contexts = kept.frame.backward(
                seeds,
                wrt_inputs=request.wrt_inputs,
                wrt_state=any(wanted[first : first + len(self._keys[1])]),
                wrt_contexts=request.wrt_contexts,
                more=views,
            )
            runner.holds = kept.versions
        groups: list[Mapping[Any, np.ndarray]] = [
            {k: self._turned(g) for k, g in inputs.items()},
            state,
            contexts,
            weights,
        ]
        kinds = zip(groups, self._keys, reach, strict=True)
        found = (group.get(key) if key in reached else None for group, keys, reached in kinds for key in keys)
        return [_tensor(g) if is_wanted and g is not None else None for g, is_wanted in zip(found, wanted, strict=True)]

    def _turned(self, array: np.ndarray) -> np.ndarray:
        return array[::-1] if self._options.reverse else array


class _Ticket(np.ndarray):
    """The memory of a saved tensor, which keeps a frame alive just as long as autograd keeps that tensor."""

    kept: _Kept


_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ticket = np.array([next(_numbers)]).view(_Ticket)
        ticket.kept, results = call.forward(tensors)
        _by_number[int(ticket[0])] = ticket.kept
        ctx.call = call
        copied = len(tensors) - call.weights  # The frame has those, so they may change before the backward pass.
        ctx.save_for_backward(torch.from_numpy(ticket), *(own.data for own in tensors[:copied]), *tensors[copied:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, has in zip(results, call.has_gradient, strict=True) if not has))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TNNError(
                "tnn.torch gives no second derivative, so it cannot go backward with create_graph=True. "
                "Use the plain loop for that part of the model."
            )
        ticket, *tensors = ctx.saved_tensors
        # A hook that moves saved tensors elsewhere has let the frame go, and wants that memory saved.
        kept = _by_number.get(int(ticket)) or ctx.call.forward(tensors)[0]
        found = ctx.call.backward(kept, tensors, gradients, ctx.needs_input_grad[1:])
        return None, *(g if g is None else g.view(tensor.shape) for g, tensor in zip(found, tensors, strict=True))


def _flat(weight: np.ndarray) -> np.ndarray:
    return viewable("A weight", weight).reshape(1, 1, -1)


def _tensor(array: np.ndarray) -> Tensor:
    dtype = np.int64 if array.dtype.kind == "i" else np.float32
    return torch.from_numpy(np.require(array, dtype, "C") if min(array.strides) >= 0 else array.astype(dtype))

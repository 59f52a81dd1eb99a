"""The part of `tnn.Network` that propagates and backpropagates."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tnn._backends.interface import hash_name
from tnn._backends.selection import BACKENDS, open_backend
from tnn._config.plain import Config, plain_table
from tnn._engine import checks, feeds
from tnn._engine.memory import check_memory
from tnn._engine.needs import InputNeeds
from tnn._engine.runner import Runner
from tnn._engine.weights import Weights
from tnn._errors import TNNError, quoted
from tnn._graph import wire
from tnn._graph.wiring import Wiring
from tnn._plan import PASSES, Planner, Request
from tnn._plan.commands import Plan
from tnn._plan.layout import ChunkLayout, Control, ParameterLayout
from tnn._primitives.program import Key
from tnn._primitives.value import LARGEST_SIZE

Rows = int | Iterable[int] | None


class BaseNetwork:
    def __init__(
        self,
        config: Config,
        batch_size: int = 1,
        chunk_size: int = 32,
        *,
        seed: int = 0,
        backend: str = "auto",
        schedule: str = "fused",
        device: str | int | None = None,
        lookahead: int | None = None,
        dtype: DTypeLike = "float32",
        disable: Iterable[str] = (),
    ) -> None:
        self._seed = checks.whole_number("seed", seed, -(2**63), 2**64)
        self._seed_hash = hash_name(self._seed)
        self._schedule: str = checks.choice("schedule", schedule, ["fused", "dfs"])
        self._disabled = {checks.choice("pass", name, PASSES) for name in _listed(disable)}
        self._given_lookahead = lookahead
        if lookahead is not None:
            self._given_lookahead = checks.whole_number("lookahead", lookahead, 0, LARGEST_SIZE)
        self._config, origin = plain_table(config)
        self._wiring = wire(self._config, origin)
        self._model = Model(self._wiring)
        self._outputs = self._wiring.outputs
        self._needs = InputNeeds(self._wiring)
        self._needs_whole_sequences = self._wiring.has_backward_loop and lookahead is None
        self._backend = open_backend(checks.choice("backend", backend, BACKENDS), device, _float_type(dtype))

        self._parameter_layout = ParameterLayout(self._wiring)
        planner = self._planner(batch_size, chunk_size)
        self._weights = Weights(self._wiring, self._parameter_layout, self._backend, self._seed)
        self._runner = Runner(planner, self._weights, self._backend)
        # What the last chunk's backward passes asked for. The next chunk keeps what they would need.
        self._habit: Request | None = None
        self._habit_is_fresh = False
        self._train_steps = self._first_row = 0

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the table, as plain data."""
        return copy.deepcopy(self._config)

    @cached_property
    def graph(self) -> "nx.MultiDiGraph[str]":
        """The layers, "<input>" and "<output>". Edges hold source_port, target_port, offset and fallback."""
        return self._wiring.graph()

    @property
    def inputs(self) -> dict[Key, int | Literal["index"]]:
        return dict(self._wiring.inputs)

    @property
    def outputs(self) -> dict[Key, int]:
        return dict(self._outputs)

    @property
    def params(self) -> MutableMapping[str, np.ndarray]:
        """The parameters, by "layer.name". Reading gives a copy; assign to change one."""
        return self._weights.params

    @property
    def grads(self) -> MutableMapping[str, np.ndarray]:
        """The parameters' gradients, read and assigned like `params`."""
        return self._weights.grads

    @property
    def statistics(self) -> MutableMapping[str, np.ndarray]:
        """BatchNorm's running statistics, read and assigned like `params`."""
        return self._weights.statistics

    @property
    def batch_size(self) -> int:
        return self._runner.layout.rows

    @property
    def chunk_size(self) -> int:
        return self._runner.layout.chunk

    @property
    def lookahead(self) -> int:
        """How many steps a feed may hold beyond the chunk."""
        return self._runner.layout.lookahead

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def dtype(self) -> np.dtype:
        return self._backend.dtype

    @property
    def schedule(self) -> str:
        return self._schedule

    @property
    def backend(self) -> str:
        """What it runs on: "opencl" or "numpy"."""
        return self._backend.name

    @property
    def device(self) -> str:
        return self._backend.description

    @property
    def launches(self) -> int:
        """Kernels launched, or on NumPy stages run, so far."""
        return self._backend.launches

    @property
    def train_steps(self) -> int:
        """Time steps emitted with `train=True` so far: the counter that random masks are drawn from."""
        return self._train_steps

    @train_steps.setter
    def train_steps(self, count: int) -> None:
        self._train_steps = checks.whole_number("train_steps", count, 0, 2**63 - 1)

    @property
    def first_row(self) -> int:
        """The global number of row 0, for random masks, when a batch is shared among networks."""
        return self._first_row

    @first_row.setter
    def first_row(self, row: int) -> None:
        self._first_row = checks.whole_number("first_row", row, 0, 2**31 - 1)

    def propagate(
        self,
        feed: Mapping[Any, ArrayLike],
        flags: ArrayLike | None = None,
        *,
        train: bool = False,
        outputs: Iterable[Key] | None = None,
        rows: Rows = None,
    ) -> dict[Key, np.ndarray]:
        """Run the next chunk, and return its outputs as (steps, batch, width) arrays.

        Args:
            feed: For each input, a (steps, batch, width) array, or (steps, batch) for an index. It holds 1 to
                chunk_size + lookahead steps. Inputs that are not needed for these outputs may be left out.
            flags: (steps, batch) ints of `tnn.Flag`. By default every step has input and a label.
            train: Draw dropout masks, use and track batch statistics, and keep what `backpropagate` needs.
            outputs: The outputs to compute. By default, all.
            rows: The rows that the feed is for. The others stay as they are.
        """
        request, chosen = self._request(bool(train), outputs), self._rows(rows)
        required = self._needs.required(request.outputs, request.train)
        runner = self._runner
        prepared = feeds.prepare(
            feed, flags, chosen, runner.state.ages[chosen], required, self._needs, runner.layout, self.dtype
        )
        control = {Control.COUNTER: self.train_steps, Control.FIRST_ROW: self.first_row, Control.SEED: self._seed_hash}
        results = runner.forward(request, prepared, control)
        self._train_steps += prepared.emitted * request.train
        self._habit_is_fresh = False
        return results

    def backpropagate(
        self, seeds: Mapping[Any, ArrayLike], *, accumulate: bool = False, wrt_inputs: bool = False
    ) -> dict[Key, np.ndarray] | None:
        """Put the last chunk's gradients in `grads`.

        Args:
            seeds: For some outputs, d objective / d output: an array like the output, or one number for all of it.
            accumulate: Add to `grads` instead of overwriting them.
            wrt_inputs: Also return the gradient of each float input, for every step fed.
        """
        if self._runner.last is None:
            raise TNNError(
                "backpropagate has no chunk to work on. Call propagate first, and again after resize, run or a stream."
            )
        if not isinstance(seeds, Mapping):
            raise TNNError(f'backpropagate takes a dict of outputs, such as {{"loss": 1.0}}, not {quoted(seeds)}.')
        feed = self._runner.last[1]
        rows = len(feed.next_ages)
        keys = self._output_keys(seeds)
        arrays = {
            key: checks.shaped(f"The gradient of {quoted(key)}", seeds[key], (feed.emitted, rows, self._outputs[key]))
            for key in keys
        }
        for key in self._needs.required(keys, False):
            if key not in feed.keys:
                raise TNNError(f"These outputs need the input {quoted(key)}, which was not fed. Propagate with it.")
        wanted = Request(True, (), keys, bool(wrt_inputs))
        if self._habit and self._habit_is_fresh:
            both = self._output_keys([*keys, *(self._habit.seeds or ())])
            wanted = Request(True, (), both, wanted.wrt_inputs or self._habit.wrt_inputs)
        self._runner.backward(arrays, wanted, bool(accumulate))
        self._habit, self._habit_is_fresh = wanted, True
        if not wrt_inputs:
            return None
        floats = {key: width for key, width in self._wiring.inputs.items() if isinstance(width, int)}
        zeros = {key: np.zeros((feed.steps, rows, width), self.dtype) for key, width in floats.items()}
        return zeros | self._runner.input_gradients()

    def reset(self, rows: Rows = None) -> None:
        """Forget the carried state, so that these rows, or all, start a new sequence."""
        self._runner.state.ages[self._rows(rows)] = 0

    def get_state(self, rows: Rows = None) -> dict[str, np.ndarray]:
        """A copy of what these rows, or all, carry to the next chunk. Each array has the rows on axis 1."""
        return self._runner.state.get(self._rows(rows))

    def set_state(self, state: Mapping[str, ArrayLike], rows: Rows = None) -> None:
        """Put what `get_state` returned into these rows, or all."""
        self._runner.state.set(state, self._rows(rows))

    def resize(self, batch_size: int | None = None, chunk_size: int | None = None) -> None:
        """Change the batch or chunk size. Parameters, optimisers and the state of the rows that remain are kept."""
        sizes = (
            self.batch_size if batch_size is None else batch_size,
            self.chunk_size if chunk_size is None else chunk_size,
        )
        if sizes != (self.batch_size, self.chunk_size):
            runner = Runner(self._planner(*sizes), self._weights, self._backend)
            kept = slice(min(self.batch_size, runner.layout.rows))
            runner.state.set(self._runner.state.get(kept), kept)
            self._runner = runner

    def blend(self, other: "BaseNetwork", share: float) -> None:
        """Move the parameters and running statistics this share of the way to another network's: 1 copies them."""
        if checks.number("share", share) > 1:
            raise TNNError(f"share is {share}. Give a number from 0, which changes nothing, to 1, which copies.")
        if not isinstance(other, BaseNetwork):
            raise TNNError(f"blend takes another network, not {quoted(other)}.")
        mine, theirs = ({(n, o.parameter.shape) for n, o in net._wiring.parameters.items()} for net in (self, other))
        for name, shape in sorted(mine ^ theirs):
            raise TNNError(f"Only one of the networks has {quoted(name)} of shape {shape}. Blend two of one config.")
        for own, others in (self.params, other.params), (self.statistics, other.statistics):
            for name in own:
                own[name] = others[name] if share == 1 else (1 - share) * own[name] + share * others[name]

    def __repr__(self) -> str:
        count = self._wiring.parameter_count
        sizes = f"{self.batch_size} rows x {self.chunk_size} steps"
        return f"<Network of {len(self._wiring.layers)} layers, {count:,} parameters, {sizes}, on {self.device}>"

    def _planner(self, batch_size: int, chunk_size: int) -> Planner:
        rows = checks.whole_number("batch_size", batch_size, 1, LARGEST_SIZE)
        chunk = checks.whole_number("chunk_size", chunk_size, 1, LARGEST_SIZE)
        lookahead = self._wiring.lookahead if self._given_lookahead is None else self._given_lookahead
        layout = ChunkLayout(self._wiring, rows, chunk, lookahead)
        check_memory(self._wiring, self._parameter_layout, layout, self._backend)
        largest = self._backend.largest_buffer // self.dtype.itemsize
        return Planner(self._wiring, self._parameter_layout, layout, self._schedule, self._disabled, largest)

    def _rows(self, rows: Rows) -> list[int] | slice:
        return checks.chosen_rows(rows, self.batch_size) or slice(None)

    def _output_keys(self, keys: Iterable[Key]) -> tuple[Key, ...]:
        chosen = {checks.choice("output", key, self._outputs) for key in _listed(keys)}
        return tuple(key for key in self._outputs if key in chosen)

    def _request(self, train: bool, outputs: Iterable[Key] | None) -> Request:
        keys = tuple(self._outputs) if outputs is None else self._output_keys(outputs)
        if not train:
            return Request(False, keys)
        if self._habit:
            return Request(True, keys, self._habit.seeds, self._habit.wrt_inputs)
        return Request(True, keys, tuple(self._needs.losses) or keys)

    def _plan_for(self, train: bool, outputs: Iterable[Key] | None = None) -> Plan:
        """The plan that `propagate` would run. Nothing is allocated or compiled."""
        return self._runner.planner.plan(self._request(train, outputs))

    def _change_gradients(self, change: Callable[[np.ndarray], object]) -> None:
        """Let a function change all the gradients in place, as one flat array."""
        with self._backend.mapped(self._weights.gradients, self._parameter_layout.size) as flat:
            change(flat)
        for name in self._parameter_layout.seen:
            self._weights.mark_dense(name)


@dataclass
class Model:
    wiring: Wiring
    extras: Any = None  # What a loaded file held besides, such as a vocabulary.


def model_of(net: BaseNetwork) -> Model:
    return net._model


def beside(net: BaseNetwork, batch_size: int, chunk_size: int) -> BaseNetwork:
    """A network of these sizes with the same weights, and a clean state of its own."""
    other = copy.copy(net)
    other._runner = Runner(net._planner(batch_size, chunk_size), net._weights, net._backend)
    net._runner.last = None
    return other


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _float_type(dtype: DTypeLike) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    return np.dtype(checks.choice("dtype", name, ["float32", "float64"]))

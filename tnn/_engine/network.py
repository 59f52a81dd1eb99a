"""The part of `tnn.Network` that propagates and backpropagates: a front for a model, which keeps the last frame."""

import copy
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tnn._config.plain import Config, plain_table
from tnn._engine import checks, feeding, noise
from tnn._engine.feed import Draws
from tnn._engine.frame import Frame
from tnn._engine.memory import Sizes
from tnn._engine.model import Model, ModelOptions
from tnn._engine.slow_builds import WIRING, BuildClock
from tnn._engine.state import ChosenRows
from tnn._errors import TNNError, quoted
from tnn._graph import wire
from tnn._graph.type_choice import PinnedTable, is_overridden, pins_of
from tnn._plan import PASSES, GradientRequest, PlannerOptions, Request
from tnn._plan.commands import Plan
from tnn._primitives.time import SeedKey
from tnn._primitives.types import LARGEST_SIZE, Key
from tnn._runtimes.selection import BACKENDS

if TYPE_CHECKING:
    import networkx as nx

RowNumbers = int | Iterable[int] | None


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
        threads: int | None = None,
    ) -> None:
        options = ModelOptions(
            batch_size,
            chunk_size,
            None if lookahead is None else checks.whole_number("lookahead", lookahead, 0, LARGEST_SIZE),
            checks.whole_number("seed", seed, -(2**63), 2**64),
            checks.choice("backend", backend, BACKENDS),
            device,
            _float_type(dtype),
            PlannerOptions(
                checks.choice("schedule", schedule, ["fused", "dfs"]),
                frozenset(checks.choice("pass", name, PASSES) for name in checks.listed(disable)),
            ),
            checks.threads(threads),
        )
        table, origin = plain_table(config)
        with BuildClock().watching(WIRING):
            wiring = wire(table, origin, pins_of(config))
        model = Model(table, options, wiring)
        self._open(model, model.usual_sizes, outputs_may_change=True)

    def _open(self, model: Model, sizes: Sizes, outputs_may_change: bool) -> None:
        self._model, self._sizes = model, sizes
        self._carried = model.new_state(sizes.rows)
        self._frame: Frame | None = None
        self._outputs_may_change = outputs_may_change  # Then all the state must stay right, not only these outputs'.
        self._requests: dict[tuple[Any, ...], Request] = {}
        self._train_steps = self._noise_counter = self._first_row = 0

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the table, as plain data.

        If your own type has taken the name of a built-in one that this network uses, the copy still means the built-in.
        """
        table, built_in = copy.deepcopy(self._model.config), self._model.wiring.built_in_types
        return PinnedTable(table, built_in, is_saved=False) if any(map(is_overridden, built_in)) else table

    @cached_property
    def graph(self) -> "nx.MultiDiGraph[str]":
        """The layers, "<input>" and "<output>". Edges hold source_port, target_port, offset and fallback."""
        return self._model.wiring.graph()

    @property
    def inputs(self) -> dict[Key, int | Literal["index"]]:
        return dict(self._model.wiring.inputs)

    @property
    def outputs(self) -> dict[Key, int | Literal["index"]]:
        return {key: self._model.wiring.width_of_output(key) for key in self._model.outputs}

    @property
    def params(self) -> MutableMapping[str, np.ndarray]:
        """The parameters, by "layer.name". Reading gives a copy; assign to change one."""
        return self._model.weights.params

    @property
    def grads(self) -> MutableMapping[str, np.ndarray]:
        """The parameters' gradients, read and assigned like `params`."""
        return self._model.weights.grads

    @property
    def statistics(self) -> MutableMapping[str, np.ndarray]:
        """BatchNorm's running statistics, read and assigned like `params`."""
        return self._model.weights.statistics

    @property
    def batch_size(self) -> int:
        return self._sizes.rows

    @property
    def chunk_size(self) -> int:
        return self._sizes.chunk

    @property
    def lookahead(self) -> int:
        """How many steps a feed may hold beyond the chunk."""
        return self._sizes.lookahead

    @property
    def period(self) -> int:
        """The least common multiple of the rates. Sequences start on its multiples, and sizes are rounded up to one."""
        return self._model.period

    @property
    def seed(self) -> int:
        return self._model.options.seed

    @property
    def dtype(self) -> np.dtype:
        return self._model.runtime.dtype

    @property
    def schedule(self) -> str:
        return self._model.options.planner.schedule

    @property
    def backend(self) -> str:
        """What it runs on: "native", "opencl" or "numpy"."""
        return self._model.runtime.name

    @property
    def device(self) -> str:
        return self._model.runtime.description

    @property
    def launches(self) -> int:
        """Kernels launched, or on NumPy stages run, so far."""
        return self._model.runtime.launches

    @property
    def train_steps(self) -> int:
        """Time steps emitted with `train=True` so far: the counter that random masks are drawn from."""
        return self._train_steps

    @train_steps.setter
    def train_steps(self, count: int) -> None:
        self._train_steps = checks.whole_number("train_steps", count, 0, 2**63 - 1)

    @property
    def noise_counter(self) -> int:
        """What `step.noise` draws from outside training. Put an earlier value back to draw the same again."""
        return self._noise_counter

    @noise_counter.setter
    def noise_counter(self, counter: int) -> None:
        self._noise_counter = checks.whole_number("noise_counter", counter, 0, noise.COUNTERS - 1)

    @property
    def first_row(self) -> int:
        """The global number of row 0, for masks and noise, when a batch is shared among networks."""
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
        rows: RowNumbers = None,
    ) -> dict[Key, np.ndarray]:
        """Run the next chunk, and return its outputs as (steps, batch, width) arrays, or (steps, batch) for an index.

        Args:
            feed: For each input, a (steps, batch, width) array, or (steps, batch) for an index. It holds 1 to
                chunk_size + lookahead steps. Inputs that are not needed for these outputs may be left out.
            flags: (steps, batch) ints of `tnn.Flag`. By default every step has input and a label.
            train: Draw dropout masks, use and track batch statistics, and keep what `backpropagate` needs.
            outputs: The outputs to compute. By default, all.
            rows: The rows that the feed is for. The others stay as they are.
        """
        keys, chosen = self._model.output_keys(outputs), checks.chosen_rows(rows, self._sizes.rows)
        return self._propagate(feed, flags, bool(train), keys, chosen, self._sizes)

    def _propagate(
        self, feed: Any, flags: Any, train: bool, keys: tuple[Key, ...], chosen: ChosenRows, sizes: Sizes
    ) -> dict[Key, np.ndarray]:
        model = self._model
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise TNNError(
                f"The feed is a {type(feed).__name__}. Give a dict with the keys {quoted(list(self.inputs))}."
            )
        request = self._requests.get((train, keys, *feed)) or self._request(train, keys, feed)
        draws = self._draws(train) if train or model.draws_noise else feeding.NO_DRAWS
        prepared = feeding.prepare(model, feed, flags, sizes, self._carried, chosen, draws, keys)
        program = model.programs.load(request, self._sizes)
        self._frame = None  # The new one can then take over its memory.
        frame = Frame(model, program, prepared, self._carried)
        results = frame.forward()
        if draws is not feeding.NO_DRAWS:
            self._count_draws(train, prepared.emitted)
        self._frame = frame
        return results

    def _request(self, train: bool, keys: tuple[Key, ...], fed: Collection[Key]) -> Request:
        needs = self._model.needs
        for key in fed:
            checks.choice("input", key, self.inputs)
        later = needs.of_later_chunks(train, fed) if self._outputs_may_change else []
        for key in (*needs.of_outputs(keys), *later):
            if key not in fed:
                raise TNNError(
                    f"The feed lacks the input {quoted(key)}. Add it, or ask only for outputs that do without."
                )
        return self._requests.setdefault((train, keys, *fed), self._model.request(train, keys, fed))

    def _draws(self, train: bool) -> Draws:
        counter, noise_key = self._train_steps if train else self._noise_counter, self._model.noise_key
        return Draws(counter, self._first_row, noise_key if train else noise.key_for(counter, noise_key))

    def _count_draws(self, train: bool, steps: int) -> None:
        if train:
            self._train_steps += self._model.whole_periods(steps)
        else:
            self._noise_counter = noise.after(self._noise_counter, self._model.whole_periods(steps))

    def backpropagate(
        self, seeds: Mapping[Any, ArrayLike], *, accumulate: bool = False, wrt_inputs: bool = False
    ) -> dict[Key, np.ndarray] | None:
        """Put the last chunk's gradients in `grads`.

        Args:
            seeds: For some outputs, d objective / d output: an array like the output, or one number for all of it.
            accumulate: Add to `grads` instead of overwriting them.
            wrt_inputs: Also return the gradient of each float input, for every step fed.
        """
        self._model.require_whole_weights("train")
        model, frame = self._model, frame_of(self)
        if not isinstance(seeds, Mapping):
            raise TNNError(f'backpropagate takes a dict of outputs, such as {{"loss": 1.0}}, not {quoted(seeds)}.')
        keys, feed = model.output_keys(seeds), frame.feed
        for key in (key for key in keys if key in model.index_outputs):
            raise TNNError(f"The output {quoted(key)} is an index, which has no gradient. Give it no seed.")
        arrays: dict[SeedKey, np.ndarray] = {
            key: checks.shaped(
                f"The gradient of {quoted(key)}",
                seeds[key],
                (model.output_steps(key, feed.emitted), feed.rows, model.outputs[key]),
            )
            for key in keys
        }
        for key in model.needs.of_outputs(keys):
            if key not in feed.keys:
                raise TNNError(f"These outputs need the input {quoted(key)}, which was not fed. Propagate with it.")
        gradients = frame.backward(arrays, accumulate=bool(accumulate), wrt_inputs=bool(wrt_inputs))
        return gradients.inputs if wrt_inputs else None

    def reset(self, rows: RowNumbers = None) -> None:
        """Forget the carried state, so that these rows, or all, start a new sequence."""
        self._carried.reset(checks.chosen_rows(rows, self.batch_size))

    def get_state(self, rows: RowNumbers = None) -> dict[str, np.ndarray]:
        """A copy of what these rows, or all, carry to the next chunk. Each array has the rows on axis 1."""
        return self._carried.get(checks.chosen_rows(rows, self.batch_size))

    def set_state(self, state: Mapping[str, ArrayLike], rows: RowNumbers = None) -> None:
        """Put what `get_state` returned into these rows, or all."""
        self._carried.set(state, checks.chosen_rows(rows, self.batch_size))

    def resize(self, batch_size: int | None = None, chunk_size: int | None = None) -> None:
        """Change the batch or chunk size. Parameters, optimisers and the state of the rows that remain are kept."""
        rows = self.batch_size if batch_size is None else batch_size
        sizes = self._model.sizes(rows, self.chunk_size if chunk_size is None else chunk_size)
        if sizes != self._sizes:
            carried = self._carried
            if sizes.rows != self.batch_size:
                carried, kept = self._model.new_state(sizes.rows), slice(min(self.batch_size, sizes.rows))
                carried.set(self._carried.get(kept), kept)
            self._sizes, self._carried, self._frame = sizes, carried, None

    def blend(self, other: "BaseNetwork", share: float) -> None:
        """Move the parameters and running statistics this share of the way to another network's: 1 copies them."""
        if checks.number("share", share) > 1:
            raise TNNError(f"share is {share}. Give a number from 0, which changes nothing, to 1, which copies.")
        if not isinstance(other, BaseNetwork):
            raise TNNError(f"blend takes another network, not {quoted(other)}.")
        owned = (net._model.wiring.parameters.values() for net in (self, other))
        mine, theirs = ({(each.parameter.name, each.parameter.shape) for each in own} for own in owned)
        for name, shape in sorted(mine ^ theirs):
            raise TNNError(f"Only one of the networks has {quoted(name)} of shape {shape}. Blend two of one config.")
        if share == 0:
            return
        for own, others in (self.params, other.params), (self.statistics, other.statistics):
            for name in own:
                own[name] = others[name] if share == 1 else (1 - share) * own[name] + share * others[name]

    def __repr__(self) -> str:
        wiring, sizes = self._model.wiring, f"{self.batch_size} rows x {self.chunk_size} steps"
        parts = f"{len(wiring.layers)} layers, {wiring.parameter_count:,} parameters"
        return f"<Network of {parts}, {sizes}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has all but the last chunk."""
        return vars(self) | {"_carried": self.get_state(), "_frame": None, "_requests": {}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._carried = self._model.new_state(self.batch_size)
        self.set_state(attributes["_carried"])


def model_of(net: BaseNetwork) -> Model:
    if not isinstance(net, BaseNetwork):
        raise TNNError(
            f"The first argument must be a tnn.Network, not {quoted(net)}. "
            "Open a file with tnn.load. Of a LanguageModel, give its .network."
        )
    return net._model


def frame_of(net: BaseNetwork) -> Frame:
    """The last chunk."""
    if net._frame is None:
        raise TNNError(
            "backpropagate has no chunk to work on. Call propagate first, and again after resize, run, a stream or a "
            "copy."
        )
    return net._frame


def plan_for(
    net: BaseNetwork, train: bool, outputs: Iterable[Key] | None = None, gradients: GradientRequest | None = None
) -> Plan:
    """The plan that `propagate` would run on a feed with every input. Nothing is allocated or compiled."""
    model = net._model
    request = model.request(train, model.output_keys(outputs), model.wiring.inputs)
    return model.programs.find(request, net._sizes).plan(gradients)


def take_noise(net: BaseNetwork) -> int:
    """A counter for work of any length beside the network, which will not draw that noise itself."""
    counter = net._noise_counter
    if net._model.draws_noise:
        net._noise_counter = (counter + noise.SERIES) % noise.COUNTERS
    return counter


def beside(net: BaseNetwork, batch_size: int, chunk_size: int, noise_counter: int = 0) -> BaseNetwork:
    """Another front for the same model, with a clean state of its own, that is always asked for the same outputs."""
    other = BaseNetwork.__new__(BaseNetwork)
    other._open(
        net._model, Sizes(batch_size, net._model.whole_periods(chunk_size), net.lookahead), outputs_may_change=False
    )
    other._noise_counter, other._first_row = noise_counter, net._first_row
    net._frame = None  # It would no longer be clear which chunk was the last.
    return other


def _float_type(dtype: DTypeLike) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    return np.dtype(checks.choice("dtype", name, ["float32", "float64"]))

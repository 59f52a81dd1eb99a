"""A model: the wiring and the weights, on a runtime. It knows nothing of any one call."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tnn._engine import checks
from tnn._engine.memory import Sizes, memory_problem
from tnn._engine.needs import InputNeeds
from tnn._engine.program import Programs
from tnn._engine.state import State
from tnn._engine.weights import Weights
from tnn._errors import TNNError
from tnn._graph import wire
from tnn._graph.lowering import lower
from tnn._graph.type_choice import PinnedTable, pins_of
from tnn._graph.wiring import Wiring
from tnn._plan import PlannerOptions, Request
from tnn._plan.layout import Layout
from tnn._primitives.parameters import Noise, hash_name
from tnn._primitives.small_weights import BITS, SmallWeights, matrices_among
from tnn._primitives.time import COUNTED
from tnn._primitives.types import LARGEST_SIZE, PER_SEQUENCE, Key
from tnn._runtimes.selection import open_runtime


@dataclass
class Extras:
    """What the code above a network keeps with it, such as a vocabulary or a position in the data."""

    metadata: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class ModelOptions(NamedTuple):
    """A network's arguments, checked."""

    batch_size: int  # The usual sizes: plans are made for these, doubled or halved.
    chunk_size: int
    lookahead: int | None  # As given.
    seed: int
    backend: str
    device: str | int | None
    dtype: np.dtype
    planner: PlannerOptions
    threads: int | None = None


class Model:
    def __init__(self, config: dict[str, Any], options: ModelOptions, wiring: Wiring | None = None) -> None:
        self.config = dict(config)
        self.options = options
        self.wiring = wiring = wiring or wire(config, pins=pins_of(config))
        self.outputs = wiring.outputs
        self._all_outputs = tuple(wiring.outputs)
        self.index_outputs = wiring.index_outputs
        self.losses = wiring.losses
        self.needs = InputNeeds(wiring)
        self.period = wiring.period
        self.output_rates = wiring.output_rates
        self.per_sequence = [key for key, rate in self.output_rates.items() if rate == PER_SEQUENCE]
        self.lookahead = self.whole_periods(wiring.lookahead if options.lookahead is None else options.lookahead)
        self.layout = Layout(wiring, self.lookahead)
        self.needs_whole_sequences = wiring.has_backward_loop and options.lookahead is None
        self.wants_whole_sequences = self.needs_whole_sequences or bool(self.per_sequence)
        self.noise_key = hash_name(options.seed)
        self.runtime = open_runtime(options.backend, options.device, options.threads, options.dtype)
        self.usual_sizes = self.sizes(options.batch_size, options.chunk_size)
        self.weights = Weights(wiring, self.layout.parameters, self.runtime, options.seed)
        self.programs = Programs(wiring, self.layout, self.runtime, options.planner, self.usual_sizes)
        self.extras = Extras()

    @cached_property
    def draws_noise(self) -> bool:
        """Outside training. Only then does a network's noise counter move."""
        return any(isinstance(node.primitive, Noise) for node in lower(self.wiring, False).builder.nodes)

    def shrink(self, weights: Any) -> None:
        """Round the matrices, for good."""
        if (bits := BITS[checks.choice("weights", weights, BITS)]) < 32:
            matrices = matrices_among(lower(self.wiring, False).builder.nodes)
            for name in matrices.keys() & self.weights.params.keys():
                self.weights.params[name] = matrices[name].rounded(self.weights.params[name], bits)
            planner = self.options.planner._replace(small=SmallWeights(bits, frozenset(matrices)))
            self.options = self.options._replace(planner=planner)
            self.programs = Programs(self.wiring, self.layout, self.runtime, planner, self.usual_sizes)
            self.weights.params.refusal = self._only_infers("have its parameters changed")

    def require_whole_weights(self, action: str) -> None:
        if refusal := self._only_infers(action):
            raise TNNError(refusal)

    def _only_infers(self, action: str) -> str | None:
        if (bits := self.options.planner.small.bits) == 32:
            return None
        return f"A network with weights of {bits} bits only infers, and cannot {action}. Load it without weights=."

    def sizes(self, batch_size: Any, chunk_size: Any) -> Sizes:
        """These sizes, unless they are no sizes or cannot fit in memory."""
        rows = checks.whole_number("batch_size", batch_size, 1, LARGEST_SIZE)
        chunk = self.whole_periods(checks.whole_number("chunk_size", chunk_size, 1, LARGEST_SIZE))
        sizes = Sizes(rows, chunk, self.lookahead)
        if problem := memory_problem(self.wiring, self.layout, sizes, self.runtime):
            raise TNNError(problem)
        return sizes

    def whole_periods(self, steps: int) -> int:
        return -(-steps // self.period) * self.period

    def new_state(self, rows: int) -> State:
        return State(self.layout.state, self.runtime, rows)

    def output_keys(self, keys: Iterable[Key] | None) -> tuple[Key, ...]:
        """Those named, or all, in the config's order."""
        if keys is None:
            return self._all_outputs
        if type(keys) in (list, tuple) and len(keys) == 1 and type(keys[0]) is str and keys[0] in self.outputs:  # type: ignore
            return tuple(keys)
        chosen = {key if key is COUNTED else checks.choice("output", key, self.outputs) for key in checks.listed(keys)}
        return tuple(key for key in (*self.outputs, COUNTED) if key in chosen)

    def rate_of(self, output: Key) -> int:
        return self.output_rates["loss" if output == COUNTED else output]

    def output_steps(self, output: Key, steps: int) -> int:
        """For so many steps fed. What has one value for each sequence lies among those."""
        return -(-steps // max(self.rate_of(output), 1))

    def request(self, train: bool, outputs: tuple[Key, ...], fed: Collection[Key]) -> Request:
        """Training prepares for the gradients of the outputs asked for, and of the losses that the feed allows."""
        if not train:
            return Request(False, outputs)
        self.require_whole_weights("train")
        losses = [key for key in self.losses if all(name in fed for name in self.needs.of_outputs((key,)))]
        return Request(True, outputs, self.seedable(key for key in self.outputs if key in outputs or key in losses))

    def seedable(self, outputs: Iterable[Key]) -> tuple[Key, ...]:
        """Those that have a gradient, as an index has not."""
        return tuple(key for key in outputs if key not in self.index_outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        table = PinnedTable(self.config, self.wiring.built_in_types, is_saved=True)
        return Model, (table, self.options), self._contents()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        """It shares the wiring, which never changes, and so needs no layer type to be registered still."""
        twin = Model(self.config, self.options, self.wiring)
        twin.__setstate__(self._contents())
        return twin

    def __setstate__(self, contents: dict[str, Any]) -> None:
        self.extras = contents["extras"]
        for group in "params", "grads", "statistics":
            arrays = getattr(self.weights, group)
            for name in sorted(arrays.keys() ^ contents[group].keys()):
                raise TNNError(
                    f"Only one of the pickle and its network has {name}. Register each layer type as it was."
                )
            arrays.update(contents[group])
        self.weights.params.refusal = self._only_infers("have its parameters changed")

    def _contents(self) -> dict[str, Any]:
        arrays = {group: dict(getattr(self.weights, group)) for group in ("params", "grads", "statistics")}
        return {**arrays, "extras": copy.deepcopy(self.extras)}

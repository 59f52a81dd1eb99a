"""Time in the main graph, at each rate: the flags, reads at other steps, and the state that crosses calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tnn._flags import Flag
from tnn._primitives.types import PER_SEQUENCE, Key
from tnn.interop._onnx_writer.graph import END, FLOAT, INT32, INT64, Graph, Shape

FLAGS, EMIT = "flags", "emit"


@dataclass(eq=False)
class Timeline:
    """Masks are (steps, batch, 1) floats, as among the primitives. State of zeros is the start of a sequence."""

    graph: Graph
    fed: Mapping[Key, str]
    flagged: bool
    streaming: bool
    delays: Mapping[str, int]  # The longest on each port, in its own steps.
    margin: int  # How many steps of flags are carried.
    steps_and_batch: str
    flags: str
    emit: str | None
    rate: int = 1
    # All rates share these.
    states: dict[str, tuple[int, Shape]] = field(default_factory=dict)
    next_states: dict[str, str] = field(default_factory=dict)
    by_rate: dict[int, "Timeline"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.by_rate[self.rate] = self
        self.column_shape = self.graph.op("Concat", self.steps_and_batch, self.graph.ints([1]), axis=0)
        self.ones = self.graph.op("Expand", self.graph.floats(1), self.column_shape)
        self._found: dict[int, str] = {}

    @staticmethod
    def of_inputs(
        graph: Graph,
        fed: Mapping[Key, str],
        *,
        flagged: bool,
        streaming: bool,
        emits: bool,
        delays: Mapping[str, int],
        margin: int,
    ) -> "Timeline":
        """The graph has the inputs in `fed` already. Each rate divides `margin`."""
        if flagged:
            graph.add_input(FLAGS, INT32, ["steps", "batch"])
        steps_and_batch = graph.op("Shape", graph.inputs[0].name, end=2)
        default = graph.op("Expand", graph.ints(Flag.HAS_INPUT | Flag.HAS_LABEL), steps_and_batch)
        flags = FLAGS if flagged else graph.op("Cast", default, to=INT32)
        emit = graph.op("Min", graph.add_input(EMIT, INT64, []), graph.slice(steps_and_batch, 0, 1)) if emits else None
        return Timeline(graph, fed, flagged, streaming, delays, margin * streaming, steps_and_batch, flags, emit)

    def at(self, rate: int | None) -> "Timeline":
        """A slow step has the flags of the first that it stands for, and a sequence those of its last."""
        graph, full, rate = self.graph, self.by_rate[1], rate or 1
        if rate in self.by_rate:
            return self.by_rate[rate]
        if rate == PER_SEQUENCE:
            is_there, last = (graph.op("Squeeze", tensor, graph.ints([-1])) for tensor in full.last_steps)
            flags = graph.op("Mul", graph.op("GatherElements", full.flags, last), graph.op("Cast", is_there, to=INT32))
            margin, emit = 0, None
        else:
            flags, margin = graph.every(full.flags, rate), full.margin // rate
            emit = full.emit and graph.op("Div", graph.op("Add", full.emit, graph.ints(rate - 1)), graph.ints(rate))
        return replace(full, margin=margin, steps_and_batch=graph.op("Shape", flags), flags=flags, emit=emit, rate=rate)

    @cached_property
    def is_last(self) -> str:
        """1 at each sequence's last step."""
        return self.graph.op("Sub", self.found(0), self.found(-1))

    @cached_property
    def last_steps(self) -> list[str]:
        """Whether each row has an nth sequence, and the number of its last step: (sequences, batch, 1)."""
        graph = self.graph
        counts = graph.op("ReduceSum", graph.op("Cast", self.is_last, to=INT64), graph.ints([0]))
        most = graph.op("Max", graph.op("ReduceMax", counts, keepdims=0), graph.ints([1]))
        return graph.op_with_results(2, "TopK", self.is_last, most, axis=0)  # Equal values keep their order.

    def has(self, flag: Flag) -> str:
        return self.graph.op("Cast", self._bit(self.flags, flag), to=FLOAT) if self.flagged else self.ones

    def blank_padding(self, tensor: str) -> str:
        return self.graph.where(self.found(0), tensor) if self.flagged else tensor

    def found(self, offset: int) -> str:
        """1 where a read with this offset stays in its sequence."""
        if offset not in self._found:
            self._found[offset] = self._find(offset)
        return self._found[offset]

    def found_in_feed(self, offset: int) -> str:
        """1 where such a read also stays within this call's steps."""
        within = self.graph.delay(self.ones, offset)
        return self.graph.op("Mul", within, self.found(offset)) if self.flagged else within

    def shift(self, port: str, tensor: str, width: int, offset: int) -> str:
        """`tensor`, the value of `port`, at step t - offset; zeros where that finds nothing."""
        graph = self.graph
        if self.streaming and offset > 0:
            joined = graph.op("Concat", self.past(port, width), tensor, axis=0)
            shifted = graph.slice(joined, self.delays[port] - offset, -offset)
        else:
            shifted = graph.delay(tensor, offset)
        return graph.where(self.found(offset), shifted) if self.flagged else shifted

    def past(self, port: str, width: int) -> str:
        """The last steps of a port before this call."""
        self.states[port] = FLOAT, [self.delays[port], "batch", width]
        return f"state.{port}"

    def emitted(self, tensor: str) -> str:
        return self.graph.slice(tensor, 0, self.emit) if self.emit else tensor

    def carry(self, name: str, tensor: str) -> None:
        """Make the next call's state from this call's steps."""
        joined = self.graph.op("Concat", f"state.{name}", self.emitted(tensor), axis=0)
        self.next_states[name] = self.graph.slice(joined, -int(self.states[name][1][0]), END)

    def declare_state(self) -> None:
        for name, (dtype, shape) in sorted(self.states.items()):
            self.graph.add_input(f"state.{name}", dtype, shape)
            self.graph.add_output(self.next_states[name], f"next_state.{name}", dtype, shape)

    def _find(self, offset: int) -> str:
        graph = self.graph
        if offset == 0:
            return self.has(Flag.HAS_INPUT)
        if not self.flagged and not (self.streaming and offset > 0):
            return graph.delay(self.ones, offset)
        same = graph.op("Cast", graph.op("Equal", self._sequences, graph.delay(self._sequences, offset)), to=FLOAT)
        return graph.op("Mul", graph.slice(same, self.margin, END), self.found(0))

    @cached_property
    def _sequences(self) -> str:
        """For the carried steps and then this call's: a number that is each sequence's own, or 0 for padding."""
        graph, flags = self.graph, self.flags
        if self.rate > 1:
            return graph.every(self.at(1)._sequences, self.rate)
        if self.margin:
            self.states[FLAGS] = INT32, [self.margin, "batch"]
            self.carry(FLAGS, flags)
            flags = graph.op("Concat", f"state.{FLAGS}", flags, axis=0)
        has_input, one = self._bit(flags, Flag.HAS_INPUT), graph.ints(1)
        goes_on = graph.op("Mul", has_input, graph.op("Sub", one, self._bit(flags, Flag.SEQ_END)))
        starts = graph.op("Add", self._bit(flags, Flag.SEQ_START), graph.op("Sub", one, graph.delay(goes_on, 1)))
        return graph.op("Mul", graph.op("CumSum", starts, graph.ints(0)), has_input)

    def _bit(self, flags: str, flag: Flag) -> str:
        graph = self.graph
        column = graph.op("Unsqueeze", graph.op("Cast", flags, to=INT64), graph.ints([-1]))
        return graph.op("Mod", graph.op("Div", column, graph.ints(flag)), graph.ints(2))

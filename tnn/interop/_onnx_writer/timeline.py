"""Time in the main graph: the flags, reads at other steps, and the state that crosses calls."""

from collections.abc import Mapping

from tnn._flags import Flag
from tnn._primitives.types import Key
from tnn.interop._onnx_writer.graph import END, FLOAT, INT32, INT64, Graph, Shape

FLAGS, EMIT = "flags", "emit"


class Timeline:
    """Masks are (steps, batch, 1) floats, as among the primitives. State of zeros is the start of a sequence."""

    def __init__(
        self,
        graph: Graph,
        fed: Mapping[Key, str],
        *,
        flagged: bool,
        streaming: bool,
        emits: bool,
        delays: Mapping[str, int],
    ) -> None:
        """`delays` holds the longest delay on each port. The graph has the inputs in `fed` already."""
        self.graph = graph
        self.fed = fed
        self.flagged = flagged
        self.streaming = streaming
        self.delays = delays
        if flagged:
            graph.add_input(FLAGS, INT32, ["steps", "batch"])
        steps_and_batch = graph.op("Shape", graph.inputs[0].name, end=2)
        self.column_shape = graph.op("Concat", steps_and_batch, graph.ints([1]), axis=0)
        self.ones = graph.op("Expand", graph.floats(1), self.column_shape)
        default = graph.op("Expand", graph.ints(Flag.HAS_INPUT | Flag.HAS_LABEL), steps_and_batch)
        self._flags = FLAGS if flagged else graph.op("Cast", default, to=INT32)
        self.emit: str | None = None
        if emits:
            self.emit = graph.op("Min", graph.add_input(EMIT, INT64, []), graph.slice(steps_and_batch, 0, 1))
        self.states: dict[str, tuple[int, Shape]] = {}
        self.next_states: dict[str, str] = {}
        self._found: dict[int, str] = {}
        self._sequences = ""

    def has(self, flag: Flag) -> str:
        return self.graph.op("Cast", self._bit(self._flags, flag), to=FLOAT) if self.flagged else self.ones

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
        self._sequences = self._sequences or self._number_sequences()
        same = graph.op("Cast", graph.op("Equal", self._sequences, graph.delay(self._sequences, offset)), to=FLOAT)
        return graph.op("Mul", graph.slice(same, self._margin(), END), self.found(0))

    def _margin(self) -> int:
        return max(self.delays.values(), default=0) if self.streaming else 0

    def _number_sequences(self) -> str:
        """For the carried steps and then this call's: a number that is each sequence's own, or 0 for padding."""
        graph, flags = self.graph, self._flags
        if self._margin():
            self.states[FLAGS] = INT32, [self._margin(), "batch"]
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

"""The memory that outlives any one plan: parameters, gradients, carried state and the feed."""

from dataclasses import replace
from enum import IntEnum

from tnn._graph.wiring import Wiring, columns
from tnn._plan.stores import FEED, GRADIENTS, PARAMETERS, STATE, Space, Store, aligned
from tnn._primitives.program import LABELLED, Key


class Control(IntEnum):
    """The 32-bit integers that open the feed: all that changes between chunks, so that no kernel argument does."""

    STEPS = 0
    EMITTED = 1
    COUNTER = 2  # Training steps before this chunk.
    FIRST_ROW = 3
    SEED = 4
    STATE_HALF = 5  # The half of the state that this chunk starts from. It leaves its own in the other.
    ACCUMULATE = 6
    ROWS = 7


AGES = aligned(len(Control))  # Where the feed's first store, the ages, lies.


class ParameterLayout:
    def __init__(self, wiring: Wiring) -> None:
        space = Space(PARAMETERS)
        self.values: dict[str, Store] = {}
        for name, owned in wiring.parameters.items():
            shape = owned.parameter.shape
            self.values[name] = space.add(Store(name, shape[-1], rows=owned.parameter.size // shape[-1]))
        self.size = space.size
        self.gradients = {
            name: replace(store, name=f"d {name}", space=GRADIENTS) for name, store in self.values.items()
        }
        self.learned = [name for name, owned in wiring.parameters.items() if owned.parameter.learned]
        dense = {
            layer.parameters[name].name
            for layer in wiring.layers.values()
            for name, declaration in layer.declarations.items()
            if declaration.role != "embedding"
        }
        # For a parameter that is only looked up: 0 for each row whose gradient is known to be all zeros.
        space = Space(GRADIENTS, reserved=self.size)
        self.seen = {
            name: space.add(Store(f"seen {name}", self.values[name].rows)) for name in self.learned if name not in dense
        }
        self.gradients_size = space.size


class ChunkLayout:
    def __init__(self, wiring: Wiring, rows: int, chunk: int, lookahead: int) -> None:
        self.rows, self.chunk, self.lookahead = rows, chunk, lookahead
        self.steps = chunk + lookahead

        feed = Space(FEED, reserved=AGES)
        # Steps since the sequence began, or -1 for padding. It decides which shifted reads find something.
        self.age = feed.add(Store("<age>", 1, rows, self.steps))
        # How many steps each row's carried state moves on: 0 for an idle row.
        self.advance = feed.add(Store("<advance>", 1, rows))
        self.inputs: dict[Key, Store] = {
            key: feed.add(Store(f"feed {key}", columns(width), rows, self.steps))
            for key, width in {LABELLED: 1, **wiring.inputs}.items()
        }
        self.feed_size = feed.size

        state = Space(STATE)
        self.state = {
            str(port): state.add(Store(f"state {port}", columns(wiring.widths[port]), rows, delay.offset))
            for port, delay in sorted(wiring.longest_delays().items(), key=lambda item: str(item[0]))
        }
        losses = [layer for layer in wiring.layers.values() if layer.type.loss]
        junctions = wiring.junctions_before_losses()
        label_readers = [*losses, *(wiring.layers[port.layer] for port in junctions)]
        if (label_delay := max((wiring.feeding(layer)[-1].offset for layer in label_readers), default=0)) > 0:
            self.state[LABELLED] = state.add(Store(f"state {LABELLED}", 1, rows, label_delay))
        for port, tap in junctions.items():
            if str(port) in self.state:
                self.state[tap] = state.add(Store(f"state {tap}", 2, rows, self.state[str(port)].steps))
        self.state_half = state.size

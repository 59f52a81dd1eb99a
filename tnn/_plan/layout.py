"""The memory that all of a model's plans agree on: parameters, gradients, the feed and the carried state."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tnn._graph.wiring import Margin, Wiring
from tnn._plan.stores import (
    ALIGNMENT,
    CONTEXTS,
    GRADIENTS,
    PARAMETERS,
    STATE,
    STATE_SEEDS,
    Space,
    Store,
    View,
    aligned,
    feed_at,
)
from tnn._primitives.time import LABELLED, SPAN, labelled_tap
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key, columns

Name = TypeVar("Name", bound=Hashable)


class Capacity(NamedTuple):
    """The most that a plan can be fed. Look-ahead steps count."""

    rows: int
    steps: int

    def holds(self, other: "Capacity") -> bool:
        return self.rows >= other.rows and self.steps >= other.steps


class Extent(NamedTuple):
    """How long a feed is."""

    steps: int
    sequences: int = 1  # The most in one row.

    def at(self, rate: int) -> int:
        return self.sequences if rate == PER_SEQUENCE else -(-self.steps // rate)


class Control(IntEnum):
    """The 32-bit integers that open the feed."""

    STEPS = 0
    EMITTED = 1
    COUNTER = 2  # Training steps before this chunk.
    FIRST_ROW = 3
    NOISE_KEY = 4
    ACCUMULATE = 5
    ROWS = 6
    FEED_PITCH = 7
    HAS_LABELS = 8  # If not, no site counts as labelled.


class OfRow(IntEnum):
    """The 32-bit integers that close the feed, one of each for each row. An age and a half are a row's *marks*."""

    AGE = 0
    HALF = 1
    STOP = 2
    NEXT_AGE = 3
    NEXT_HALF = 4


INPUTS = aligned(len(Control))  # Where the feed's inputs begin.


class SideBySide(Generic[Name]):
    """Arrays that share each site's pitch, so that any number of steps and rows is one block to upload."""

    def __init__(self, space: str, widths: Mapping[Name, int], start: int = 0) -> None:
        total = sum(widths.values())
        self.pitch = aligned(total) if len(widths) > 1 and total > ALIGNMENT // 2 else total
        self.columns: dict[Name, slice] = {}
        self.views: dict[Name, View] = {}
        column = 0
        for name, width in sorted(widths.items(), key=lambda item: -item[1]):  # Wide ones gain most from alignment.
            self.columns[name] = slice(column, column + width)
            store = Store(f"{space} {name}", width, pitch=self.pitch, space=space, offset=start + column, owner=space)
            self.views[name] = store.view()
            column += width


class ByRowLayout(SideBySide[str]):
    """Arrays with a vector for each row and no steps, side by side in the same way."""

    def __init__(self, space: str, widths: Mapping[str, int]) -> None:
        super().__init__(space, widths)
        for view in self.views.values():
            view.store.transient = True


class FeedLayout(SideBySide[Key]):
    """After the control integers come the inputs, then each site's age, each site's flags, and the rows' integers.

    An age is the steps since the sequence began, or -1 for padding. It decides which shifted reads find something.
    From its stop on a row is all padding, and it carries the state that it had there.
    Each other rate has a feed of the same form, with no inputs and no flags.
    """

    def __init__(self, wiring: Wiring, rate: int) -> None:
        widths = {key: columns(width) for key, width in wiring.inputs.items()} if rate == 1 else {}
        if any(layer.type.loss for layer in wiring.layers.values()):
            widths[LABELLED] = 1
        super().__init__(feed_at(rate), widths | ({SPAN: 2} if rate == PER_SEQUENCE else {}), INPUTS)
        for view in self.views.values():
            view.store.rate = rate
        self._indices = [self.columns[key].start for key in widths if wiring.inputs.get(key) == INDEX]

    def blank(self) -> np.ndarray:
        """What a site of padding holds."""
        site = np.zeros(self.pitch, np.float32)
        site[self._indices] = -1
        return site

    def ages(self, rows: int, steps: int) -> int:
        return INPUTS + steps * rows * self.pitch

    def flags(self, rows: int, steps: int) -> int:
        return self.ages(rows, steps) + steps * rows

    def of_rows(self, rows: int, steps: int, which: int) -> int:
        return self.flags(rows, steps) + (steps + which) * rows

    def size(self, rows: int, steps: int) -> int:
        return self.of_rows(rows, steps, len(OfRow))


class StateLayout:
    """Row r's carried state has two *halves*, numbered 2r and 2r + 1. Each holds the last steps of every delayed tap.

    A chunk reads one of the two and writes the other, so that it can be run again for a backward pass.
    """

    def __init__(self, wiring: Wiring) -> None:
        shapes = wiring.carried()
        self.ports = list(shapes)  # The others tell losses what their reads found.
        losses = [layer for layer in wiring.layers.values() if layer.type.loss]
        junctions = wiring.junctions_before_losses()
        label_readers = [*losses, *(wiring.layers[port.layer] for port in junctions)]
        for read in sorted((wiring.feeding(layer)[-1] for layer in label_readers), key=lambda read: read.offset):
            if read.offset > 0:
                shapes[labelled_tap(wiring.rate(read.source))] = Margin(read.offset, 1, wiring.rate(read.source))
        shapes |= {tap: shapes[str(port)]._replace(width=2) for port, tap in junctions.items() if str(port) in shapes}
        half = Space(STATE)
        self.stores = {
            name: half.add(Store(f"state {name}", width, 1, steps, rate=rate))
            for name, (steps, width, rate) in shapes.items()
        }
        self.half_size = half.size
        self.seeds = ByRowLayout(STATE_SEEDS, {port: self.stores[port].size for port in self.ports})
        self.longest = max((store.steps for store in self.stores.values()), default=0)
        # Ages count the steps fed. Beyond this one, only their place in the period matters.
        self.period, reach = wiring.period, max((s.steps * s.rate for s in self.stores.values()), default=0)
        self.oldest = -(-max(reach, PER_SEQUENCE in wiring.rates.values()) // self.period) * self.period


class ParameterLayout:
    def __init__(self, wiring: Wiring) -> None:
        space = Space(PARAMETERS)
        self.values: dict[str, Store] = {}
        for name, owned in wiring.parameters.items():
            width = owned.parameter.shape[-1]
            self.values[name] = space.add(Store(name, width, rows=owned.parameter.size // width, owner=name))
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


class Layout:
    def __init__(self, wiring: Wiring, lookahead: int) -> None:
        self.lookahead = lookahead
        self.parameters = ParameterLayout(wiring)
        self.period = wiring.period
        self.feeds = {rate: FeedLayout(wiring, rate) for rate in sorted({1, *wiring.rates.values()})}
        self.feed, self.other_rates = self.feeds[1], [rate for rate in self.feeds if rate != 1]
        self.state = StateLayout(wiring)
        self.contexts = ByRowLayout(CONTEXTS, wiring.contexts)

    def extent(self, steps: int) -> Extent:
        """With as many sequences as can start in them."""
        return Extent(steps, -(-steps // self.period))

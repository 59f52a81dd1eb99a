"""Finds what cannot fit, before anything is allocated."""

import math
from typing import NamedTuple

from tnn._errors import printable, quoted
from tnn._graph.wiring import Connection, Layer, Wiring
from tnn._plan.commands import Plan
from tnn._plan.layout import Capacity, Extent, Layout
from tnn._plan.stores import Store
from tnn._primitives.types import columns
from tnn._runtimes.interface import Runtime
from tnn.layers._own_reads import OwnRead

_STATE = "the carried state"


class Sizes(NamedTuple):
    """The most that a network takes in one call."""

    rows: int
    chunk: int
    lookahead: int

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.rows, self.chunk + self.lookahead)


def show_bytes(count: float) -> str:
    for unit in "B", "KB", "MB", "GB":
        if count < 999.5:  # Three digits would show more as 1e+03.
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def memory_problem(
    wiring: Wiring, layout: Layout, sizes: Sizes, runtime: Runtime, plan: Plan | None = None
) -> str | None:
    """What to say if the network does not fit. Without a plan, the largest port stands in for its stores."""
    parameters, (rows, steps) = layout.parameters, plan.capacity if plan else sizes.capacity
    ports = _port_sizes(wiring, rows, steps)
    own = {_called(store): store.size for store in (plan.stores if plan else ())}
    shared = {"the feed": layout.feed.size(rows, steps), _STATE: 2 * sizes.rows * layout.state.half_size}
    stores = ports | own | shared
    name = max(stores, key=stores.__getitem__)
    working = sum(plan.spaces.values()) if plan else ports.get(name, 0)
    total = parameters.size + parameters.gradients_size + sum(shared.values()) + working

    largest, itemsize = max(stores[name], parameters.gradients_size), runtime.dtype.itemsize
    if largest * itemsize <= runtime.largest_buffer and total * itemsize <= runtime.memory:
        return None

    def reach(connection: Connection) -> int:
        return abs(connection.offset) * wiring.rate(connection.source)

    furthest = max(wiring.connections.values(), key=reach, default=None)
    if largest > stores[name] and largest > working / 2:
        heaviest = max(parameters.values.values(), key=lambda store: store.size)
        name, remedy = "the parameters", f"Reduce the widths or vocabulary of {quoted(heaviest.name)}."
    elif culprit := _own_read_to_blame(wiring, layout, sizes, plan, name):
        remedy = f"{_describe(*culprit)}, or batch_size ({sizes.rows:,}) or chunk_size ({sizes.chunk:,})."
    elif furthest and reach(furthest) > sizes.chunk:
        remedy = f"Its margin comes from {furthest.written} so reduce that offset, or batch_size ({sizes.rows:,})."
    else:
        lookahead = f", lookahead ({sizes.lookahead:,})" * bool(sizes.lookahead)
        remedy = f"Reduce batch_size ({sizes.rows:,}), chunk_size ({sizes.chunk:,}){lookahead} or the widths."
        if sizes.chunk == layout.period > 1:
            remedy += " chunk_size is rounded up to the period, so lower the options `every` to reduce that."
    return (
        f"The network does not fit in memory: it needs {show_bytes(total * itemsize)} or more, with "
        f"{show_bytes(largest * itemsize)} for {name}. {printable(runtime.description)} has "
        f"{show_bytes(runtime.memory)}, and at most {show_bytes(runtime.largest_buffer)} in one buffer. {remedy}"
    )


def _port_sizes(wiring: Wiring, rows: int, steps: int) -> dict[str, int]:
    """The floats in a store for each port, by what a message calls it."""
    delays, sizes = wiring.longest_delays(), {}
    for port, width in wiring.widths.items():
        length = Extent(steps).at(wiring.rate(port)) + (delays[port].offset if port in delays else 0)
        sizes[f"the store of {quoted(str(port))}"] = length * rows * columns(width)
    return sizes


def _called(store: Store) -> str:
    return f"the store {quoted(store.name)}"


def _own_read_to_blame(
    wiring: Wiring, layout: Layout, sizes: Sizes, plan: Plan | None, largest: str
) -> tuple[Layer, OwnRead] | None:
    """The state, delay or window that the largest thing is for, or that makes the look-ahead outgrow the chunk."""
    reads = [(layer, read) for layer in wiring.layers.values() for read in layer.own_reads or ()]
    if largest == _STATE and layout.state.stores:
        tap = max(layout.state.stores, key=lambda tap: layout.state.stores[tap].size)
        reads = [(layer, read) for layer, read in reads if read.tap == tap]
    elif sizes.chunk < sizes.lookahead == wiring.lookahead:
        of_connections = max((-edge.offset for edge in wiring.edges()), default=0)
        reads = [(layer, read) for layer, read in reads if -read.offsets[0] > max(of_connections, 0)]
    else:
        stores = [store for store in (plan.stores if plan else ()) if _called(store) == largest]
        reads = [(layer, read) for layer, read in reads if any(store.owner == layer.name for store in stores)]
    return max(reads, key=lambda pair: _reach(pair[1]) * math.prod(pair[1].shape), default=None)


def _reach(read: OwnRead) -> int:
    return max(-read.offsets[0], read.offsets[-1])


def _describe(layer: Layer, read: OwnRead) -> str:
    name, way = read.tap.rpartition(":")[2], "back" if _reach(read) == read.offsets[-1] else "ahead"
    if read.is_state:
        return f"That is for {layer}, whose state {name} has shape {read.shape}. Reduce it"
    kind = "window" if len(read.offsets) > 1 else "delay"
    return f"That is for {layer}, whose {kind} of shape {read.shape} reaches {_reach(read):,} steps {way}. Reduce it"

"""Finds what cannot fit, before anything is allocated."""

from typing import NamedTuple

from tnn._backends.interface import Backend
from tnn._errors import printable, quoted
from tnn._graph.wiring import Wiring
from tnn._plan.commands import Plan
from tnn._plan.layout import Capacity, Layout
from tnn._primitives.types import columns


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
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def memory_problem(
    wiring: Wiring, layout: Layout, sizes: Sizes, backend: Backend, plan: Plan | None = None
) -> str | None:
    """What to say if the network does not fit. Without a plan, the largest port stands in for its stores."""
    delays, parameters, (rows, steps) = (
        wiring.longest_delays(),
        layout.parameters,
        plan.capacity if plan else sizes.capacity,
    )
    ports = {
        f"the store of {quoted(str(port))}": (steps + (delays[port].offset if port in delays else 0))
        * rows
        * columns(width)
        for port, width in wiring.widths.items()
    }
    own = {f"the store {quoted(store.name)}": store.size for store in (plan.stores if plan else ())}
    shared = {"the feed": layout.feed.size(rows, steps), "the carried state": 2 * sizes.rows * layout.state.half_size}
    stores = ports | own | shared
    name = max(stores, key=stores.__getitem__)
    working = sum(plan.spaces.values()) if plan else ports.get(name, 0)
    total = parameters.size + parameters.gradients_size + sum(shared.values()) + working

    largest, itemsize = max(stores[name], parameters.gradients_size), backend.dtype.itemsize
    if largest * itemsize <= backend.largest_buffer and total * itemsize <= backend.memory:
        return None
    furthest = max(wiring.connections.values(), key=lambda connection: abs(connection.offset), default=None)
    if largest > stores[name] and largest > working / 2:
        heaviest = max(parameters.values.values(), key=lambda store: store.size)
        name, remedy = "the parameters", f"Reduce the widths or vocabulary of {quoted(heaviest.name)}."
    elif furthest and abs(furthest.offset) > sizes.chunk:
        remedy = f"Its margin comes from {furthest.written} so reduce that offset, or batch_size ({sizes.rows:,})."
    else:
        lookahead = f", lookahead ({sizes.lookahead:,})" * bool(sizes.lookahead)
        remedy = f"Reduce batch_size ({sizes.rows:,}), chunk_size ({sizes.chunk:,}){lookahead} or the widths."
    return (
        f"The network does not fit in memory: it needs {show_bytes(total * itemsize)} or more, with "
        f"{show_bytes(largest * itemsize)} for {name}. {printable(backend.description)} has "
        f"{show_bytes(backend.memory)}, and at most {show_bytes(backend.largest_buffer)} in one buffer. {remedy}"
    )

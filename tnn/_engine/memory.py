"""Refuses what cannot fit, before anything is allocated."""

from tnn._backends.interface import Backend
from tnn._errors import TNNError, printable, quoted
from tnn._graph.wiring import Wiring, columns
from tnn._plan.commands import Plan
from tnn._plan.layout import ChunkLayout, ParameterLayout


def show_bytes(count: float) -> str:
    for unit in "B", "KB", "MB", "GB":
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def check_memory(
    wiring: Wiring, parameters: ParameterLayout, layout: ChunkLayout, backend: Backend, plan: Plan | None = None
) -> None:
    """Without a plan, the largest port stands in for its stores."""
    delays = wiring.longest_delays()
    stores = {
        f"the store of {quoted(str(port))}": (layout.steps + (delays[port].offset if port in delays else 0))
        * layout.rows
        * columns(width)
        for port, width in wiring.widths.items()
    }
    if plan:
        stores |= {f"the store {quoted(store.name)}": store.size for store in plan.stores}
    stores |= {"the feed": layout.feed_size, "the carried state": 2 * layout.state_half}
    name = max(stores, key=stores.__getitem__)
    working = sum(plan.spaces.values()) if plan else stores[name] * name.startswith("the store")
    total = parameters.size + parameters.gradients_size + layout.feed_size + 2 * layout.state_half + working

    largest, itemsize = max(stores[name], parameters.gradients_size), backend.dtype.itemsize
    if largest * itemsize <= backend.largest_buffer and total * itemsize <= backend.memory:
        return
    furthest = max(wiring.connections.values(), key=lambda connection: abs(connection.offset), default=None)
    if largest > stores[name] and largest > working / 2:
        heaviest = max(parameters.values.values(), key=lambda store: store.size)
        name, remedy = "the parameters", f"Reduce the widths or vocabulary of {quoted(heaviest.name)}."
    elif furthest and abs(furthest.offset) > layout.chunk:
        remedy = f"Its margin comes from {furthest.written} so reduce that offset, or batch_size ({layout.rows:,})."
    else:
        lookahead = f", lookahead ({layout.lookahead:,})" * bool(layout.lookahead)
        remedy = f"Reduce batch_size ({layout.rows:,}), chunk_size ({layout.chunk:,}){lookahead} or the widths."
    raise TNNError(
        f"The network does not fit in memory: it needs {show_bytes(total * itemsize)} or more, with "
        f"{show_bytes(largest * itemsize)} for {name}. {printable(backend.description)} has "
        f"{show_bytes(backend.memory)}, and at most {show_bytes(backend.largest_buffer)} in one buffer. {remedy}"
    )

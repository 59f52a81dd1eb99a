"""From a table to a checked graph of layers, and from that to primitives."""

from typing import Any

from tnn._config.plain import Origin
from tnn._errors import ConfigError
from tnn._graph.indices import check_bounds
from tnn._graph.loops import check_loops, refuse_sums_over_time
from tnn._graph.own_loops import check_own_reads
from tnn._graph.parameters import resolve_parameters
from tnn._graph.rates import infer_rates
from tnn._graph.reading import read_table, remove_junctions
from tnn._graph.type_choice import PinnedTable
from tnn._graph.widths import infer_widths
from tnn._graph.wiring import Wiring


def wire(table: dict[str, Any], origin: Origin | None = None, pins: PinnedTable | None = None) -> Wiring:
    """Check a plain table and work out all that follows from it."""
    try:
        wiring = read_table(table, pins)
        check_loops(wiring)
        infer_widths(wiring)
        refuse_sums_over_time(wiring)
        resolve_parameters(wiring)
        if remove_junctions(wiring):
            check_loops(wiring)
        infer_rates(wiring)
        check_bounds(wiring)
        if wiring.own_reads():
            check_own_reads(wiring)
    except ConfigError as error:
        raise ConfigError((origin or Origin()).explain(str(error))) from error.__cause__
    return wiring

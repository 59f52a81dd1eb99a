"""From one rate to another. What has one value for each sequence is (sequences, batch, width)."""

from tnn._primitives.rates import Mode
from tnn._primitives.types import PER_SEQUENCE
from tnn.interop._onnx_writer.graph import END, FLOAT, INT64, Graph
from tnn.interop._onnx_writer.timeline import Timeline


def pooled(x: str, width: int, mode: Mode, fine: Timeline, rate: int) -> str:
    """Outside training a slower rate takes each run's first step, and only whole sequences have the other modes."""
    graph = fine.graph
    if rate != PER_SEQUENCE:
        return graph.every(x, rate // fine.rate)
    if not fine.flagged:
        if mode == "last":
            return graph.slice(x, -1, END)
        return graph.op("ReduceMax", x, axes=[0]) if mode == "max" else graph.op("ReduceSum", x, graph.ints([0]))
    if mode != "last":
        x = _so_far(x, width, "Max" if mode == "max" else "Add", fine)
    return _pick(graph, x, width, graph.op("Div", fine.at(1).last_steps[1], graph.ints(fine.rate)))


def repeated(x: str, width: int, rate: int | None, fine: Timeline) -> str:
    """Each step of a slower rate, or each sequence's value, at all the steps that it stands for."""
    graph = fine.graph
    assert rate
    if rate != PER_SEQUENCE:
        count = graph.op("Gather", fine.steps_and_batch, graph.ints(0))
        steps = graph.op("Range", graph.ints(0), count, graph.ints(1))
        return graph.op("Gather", x, graph.op("Div", steps, graph.ints(rate // fine.rate)))
    earlier = graph.op("CumSum", graph.op("Cast", fine.is_last, to=INT64), graph.ints(0), exclusive=1)
    return _pick(graph, x, width, graph.where(fine.found(0), earlier, graph.ints(0)))


def _pick(graph: Graph, x: str, width: int, steps: str) -> str:
    """Each row's own steps, which are (any, batch, 1)."""
    return graph.op("GatherElements", x, graph.op("Expand", steps, graph.ints([width])))


def _so_far(x: str, width: int, op_type: str, timeline: Timeline) -> str:
    """The sum or maximum since each sequence began. At this opset no scatter takes a maximum."""
    graph, body = timeline.graph, Graph(timeline.graph.constants)
    before, term, goes_on = (body.add_input(body.fresh_name(), FLOAT, ["batch", size]) for size in (width, width, 1))
    now = body.where(goes_on, body.op(op_type, before, term), term)
    for _ in "carried", "stacked":
        body.add_output(now, body.fresh_name(), FLOAT, ["batch", width])
    inputs = graph.op("Gather", x, graph.ints(0)), x, timeline.found(1)
    return graph.op_with_results(2, "Scan", *inputs, body=body.finish_body(), num_scan_inputs=2)[1]

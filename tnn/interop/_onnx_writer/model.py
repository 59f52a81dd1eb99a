"""A whole network as an ONNX model: what lies outside the loops runs once over all steps."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import onnx
from onnx import helper

from tnn._engine import Model
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._graph.cycles import find_groups
from tnn._graph.lowering import lower
from tnn._graph.wiring import Wiring
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.node import Node
from tnn._primitives.parameters import Noise
from tnn._primitives.time import Found, Input, Shift
from tnn._primitives.types import INDEX, PER_SEQUENCE, Key, Width, columns
from tnn.interop._onnx_writer.cells import WholeCell, with_whole_cells
from tnn.interop._onnx_writer.forms import Scope
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Constants, Graph
from tnn.interop._onnx_writer.rates import repeated
from tnn.interop._onnx_writer.scan import Scan
from tnn.interop._onnx_writer.timeline import EMIT, FLAGS, Timeline
from tnn.interop._onnx_writer.windows import without_windows
from tnn.interop._outputs import outputs_to_export

_OPSET, _IR_VERSION = 17, 8


def build_model(model: Model, keys: Sequence[Key] | None, *, flags: bool, streaming: bool) -> onnx.ModelProto:
    # ONNX's cells cannot start afresh in the middle of a row.
    dataflow = without_windows(lower(model.wiring if flags else with_whole_cells(model.wiring), training=False))
    keys = outputs_to_export(model, dataflow, keys, streaming)
    roots = [dataflow.outputs[key] for key in keys]
    nodes = dataflow.ancestors(roots)
    _refuse_sampling(model.wiring, nodes)
    emits = streaming and model.lookahead > 0

    graph = Graph(Constants(ChainMap(model.weights.params, model.weights.statistics)))
    fed = _add_inputs(graph, _needed_inputs(model.wiring.inputs, nodes, flags))
    for name, added in (FLAGS, flags), (EMIT, emits):
        if added and (name in fed or name in keys):
            raise TNNError(f"The port {quoted(name)} has the name of an input that this export adds. Rename the port.")
    delays, furthest = _longest_delays(nodes)
    timeline = Timeline.of_inputs(
        graph, fed, flagged=flags, streaming=streaming, emits=emits, delays=delays, margin=model.whole_periods(furthest)
    )
    for key, limits in model.needs.limits.items():
        if flags and key in fed and limits.is_only_a_label:  # A loss may get it at a step that has other flags.
            fed[key] = graph.where(timeline.has(Flag.HAS_LABEL), fed[key], graph.floats(-1))
    tensors = _write_nodes(dataflow, nodes, roots, timeline)

    for key, root in zip(keys, roots, strict=True):
        name = f"output.{key}" if isinstance(key, int) or key in model.wiring.inputs else key
        _add_output(timeline.at(root.type.rate), name, tensors[root], model.wiring.width_of_output(key))
    for port in sorted(timeline.states.keys() - timeline.next_states.keys()):
        timeline.at(dataflow.taps[port].type.rate).carry(port, tensors[dataflow.taps[port]])
    timeline.declare_state()
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph.finish_main(), opset_imports=opsets, ir_version=_IR_VERSION, producer_name="tnn")


def _write_nodes(dataflow: Dataflow, nodes: list[Node], roots: list[Node], full: Timeline) -> dict[Node, str]:
    edges, readers = dataflow.edges(nodes), defaultdict(set)
    for source, reader, _ in edges:
        readers[source].add(reader)
    tensors: dict[Node, str] = {}
    for group in find_groups(nodes, edges):
        timeline = full.at(group.members[0].type.rate)
        if group.is_loop:
            members = set(group.members)
            wanted = {node for node in members if node in roots or not readers[node] <= members}
            wanted.update(source for source, _, offset in group.edges if offset and timeline.streaming)
            tensors |= Scan(dataflow, group, tensors, timeline).write(wanted)
        else:
            (node,) = group.members
            scope = Scope(full.graph, timeline, timeline.column_shape, partial(timeline.found, 0))
            tensors[node] = scope.write(node, *(tensors[source] for source in dataflow.sources(node)))
    return tensors


def _needed_inputs(inputs: Mapping[Key, Width], nodes: Collection[Node], flags: bool) -> dict[Key, Width]:
    read = {node.primitive.key for node in nodes if isinstance(node.primitive, Input)}
    needed = {key: width for key, width in inputs.items() if key in read}
    if not flags and not inputs:
        raise TNNError("The network has no input to take the number of steps and rows from. Export it with flags.")
    # Outputs that read no input still take their number of steps and rows from one.
    return needed if needed or flags else dict([next(iter(inputs.items()))])


def _add_inputs(graph: Graph, inputs: Mapping[Key, Width]) -> dict[Key, str]:
    """Each input as floats on three axes, which is how the primitives hold indices too."""
    fed = {}
    for key, width in inputs.items():
        name = f"input.{key}" if isinstance(key, int) else key
        if width == INDEX:
            ids = graph.op("Cast", graph.add_input(name, INT64, ["steps", "batch"]), to=FLOAT)
            fed[key] = graph.op("Unsqueeze", ids, graph.ints([-1]))
        else:
            fed[key] = graph.add_input(name, FLOAT, ["steps", "batch", width])
    return fed


def _add_output(timeline: Timeline, name: str, tensor: str, width: Width) -> None:
    graph, steps = timeline.graph, "emitted" if timeline.emit else "steps"
    nothing = graph.floats(-1 if width == INDEX else 0)
    if timeline.rate == PER_SEQUENCE:
        full = timeline.at(1)
        tensor = graph.where(full.is_last, repeated(tensor, columns(width), PER_SEQUENCE, full), nothing)
    elif timeline.flagged:
        tensor = graph.where(timeline.found(0), tensor, nothing)
    tensor, steps = timeline.emitted(tensor), steps + f"_at_rate_{timeline.rate}" * (timeline.rate > 1)
    if width == INDEX:
        ids = graph.op("Cast", graph.op("Squeeze", tensor, graph.ints([-1])), to=INT64)
        graph.add_output(ids, name, INT64, [steps, "batch"])
    else:
        graph.add_output(tensor, name, FLOAT, [steps, "batch", width])


def _refuse_sampling(wiring: Wiring, nodes: Collection[Node]) -> None:
    for layer in (wiring.layers[node.owner] for node in nodes if isinstance(node.primitive, Noise)):
        if layer.is_a("Sample"):
            raise TNNError(
                f"The {layer} draws at random, and ONNX cannot draw the same. Use an Argmax, or export outputs that "
                "do not depend on this layer, such as its logits."
            )


def _longest_delays(nodes: Collection[Node]) -> tuple[dict[str, int], int]:
    """Each port's, in its own steps, and the longest of all in those of the inputs."""
    delays = []
    for node in nodes:
        rate = node.type.rate or 1
        match node.primitive:
            case Shift(tap=tap, offset=offset):
                delays.append((offset, str(tap), rate))
            case WholeCell(cell=cell) if not cell.backwards:
                delays += [(1, port, rate) for port in cell.carried]
            case Found(offset=offset):  # A loss can ask whether a read found something, and then not use what it read.
                delays.append((offset, FLAGS, rate))
    longest = {port: offset for offset, port, _ in sorted(delays) if offset > 0}
    return longest, max([0, *(offset * rate for offset, _, rate in delays)])

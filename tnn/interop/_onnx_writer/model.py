"""A whole network as an ONNX model: what lies outside the loops runs once over all steps."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

import networkx as nx
import onnx
from onnx import helper

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._graph.lowering import lower
from tnn._graph.wiring import INDEX, Width
from tnn._primitives.program import LABELLED, Key, Program
from tnn._primitives.value import Value
from tnn.interop._onnx_writer import rules
from tnn.interop._onnx_writer.cells import CELL, with_whole_cells, write_cell
from tnn.interop._onnx_writer.graph import FLOAT, INT64, Constants, Graph
from tnn.interop._onnx_writer.rules import Scope, Tensor
from tnn.interop._onnx_writer.scan import Scan
from tnn.interop._onnx_writer.timeline import EMIT, FLAGS, Timeline

_OPSET, _IR_VERSION = 17, 8


def build_model(net: BaseNetwork, keys: Sequence[Key] | None, *, flags: bool, streaming: bool) -> onnx.ModelProto:
    # ONNX's cells cannot start afresh in the middle of a row.
    program = lower(net._wiring if flags else with_whole_cells(net._wiring), training=False)
    keys = keys or _without_losses(program) or list(program.outputs)
    roots = [program.outputs[key] for key in keys]
    values = program.ancestors(roots)
    emits = streaming and net.lookahead > 0

    graph = Graph(Constants(ChainMap(net.params, net.statistics)))
    fed = _add_inputs(graph, _needed_inputs(net._wiring.inputs, values, flags))
    for name, added in (FLAGS, flags), (EMIT, emits):
        if added and (name in fed or name in keys):
            raise TNNError(f"The port {quoted(name)} has the name of an input that this export adds. Rename the port.")
    timeline = Timeline(graph, flagged=flags, streaming=streaming, emits=emits, delays=_longest_delays(values))
    scope = Scope(graph, timeline.column_shape, lambda: timeline.found(0))

    known: dict[Value, Tensor] = {}
    reads = _reads(program, values)
    for group in _in_order(reads):
        if len(group) == 1:
            known[group[0]] = _write_once(program, group[0], known, fed, scope, timeline)
        else:
            members = set(group)
            wanted = {x for x in group if x in roots or not members.issuperset(reads.successors(x))}
            wanted.update(program.taps[x.attr.tap] for x in group if streaming and x.op == "shift")
            known |= Scan(program, group, known, timeline).write(wanted)

    for key, root in zip(keys, roots, strict=True):
        tensor = timeline.emitted(timeline.blank_padding(scope.full(known[root])))
        name = f"output.{key}" if isinstance(key, int) or key in net._wiring.inputs else key
        graph.add_output(tensor, name, FLOAT, ["emitted" if emits else "steps", "batch", root.width])
    for port in sorted(timeline.states.keys() - timeline.next_states.keys()):
        timeline.carry(port, scope.full(known[program.taps[port]]))
    timeline.declare_state()
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph.finish_main(), opset_imports=opsets, ir_version=_IR_VERSION, producer_name="tnn")


def _without_losses(program: Program) -> list[Key]:
    return [key for key, root in program.outputs.items() if LABELLED not in _inputs_among(program.ancestors([root]))]


def _inputs_among(values: Collection[Value]) -> set[Key]:
    return {value.attr for value in values if value.op == "input"}


def _needed_inputs(inputs: Mapping[Key, Width], values: Collection[Value], flags: bool) -> dict[Key, Width]:
    read = _inputs_among(values)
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


def _longest_delays(values: Collection[Value]) -> dict[str, int]:
    delays = [(value.attr.offset, value.attr.tap) for value in values if value.op == "shift"]
    delays += [
        (1, port) for value in values if value.op == CELL and not value.attr.backwards for port in value.attr.carried
    ]
    # A loss can ask whether a read found something, and then not use what it read.
    delays += [(value.attr, FLAGS) for value in values if value.op == "found"]
    return {port: offset for offset, port in sorted(delays) if offset > 0}


def _reads(program: Program, values: Sequence[Value]) -> "nx.DiGraph[Value]":
    reads: nx.DiGraph[Value] = nx.DiGraph()
    reads.add_nodes_from(values)
    reads.add_edges_from((source, value) for value in values for source in program.sources(value))
    return reads


def _in_order(reads: "nx.DiGraph[Value]") -> list[list[Value]]:
    """Loops and single values, each after those that it reads."""
    components = nx.condensation(reads)
    groups = {n: sorted(components.nodes[n]["members"], key=lambda x: x.number) for n in components}
    return [groups[n] for n in nx.lexicographical_topological_sort(components, key=lambda n: groups[n][0].number)]


def _write_once(
    program: Program,
    value: Value,
    known: Mapping[Value, Tensor],
    fed: Mapping[Key, str],
    scope: Scope,
    timeline: Timeline,
) -> Tensor:
    """A value outside all loops."""
    sources = [known[source] for source in program.sources(value)]
    if value.op == "input":
        return Tensor(
            timeline.has(Flag.HAS_LABEL) if value.attr == LABELLED else timeline.blank_padding(fed[value.attr])
        )
    if value.op == "found":
        return Tensor(timeline.found(value.attr))
    if value.op == "shift":
        return Tensor(timeline.shift(value.attr.tap, scope.full(sources[0]), value.width, value.attr.offset))
    if value.op == CELL:
        return Tensor(write_cell(timeline, value, scope.full(sources[0])))
    return rules.write(scope, value, sources)

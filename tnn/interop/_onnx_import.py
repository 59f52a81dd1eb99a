"""Weights from ONNX's recurrent nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted, suggest
from tnn.interop._foreign import GATES, ForeignLayer
from tnn.interop._network_layers import LayerNames, NetworkLayer, assign, find, network_layers, pair
from tnn.interop._onnx_reader.cells import node_label, read_cells
from tnn.interop._onnx_reader.graph import Graph, Node, read_model
from tnn.interop._onnx_reader.initial_state import check_initial_states


def from_onnx(net: BaseNetwork, source: Any, layers: Mapping[str, LayerNames] | LayerNames) -> None:
    """Copy the weights of an ONNX model's LSTM, GRU and RNN nodes into layers of `net`.

    `source` is a path or an `onnx.ModelProto`. `layers` lists a layer for each direction of each recurrent node, in
    the model's order, or maps the names of some nodes to their layers. Nodes inside If, Loop and Scan count too.

        from_onnx(net, "tagger.onnx", ["forward", "backward"])
    """
    known, main = network_layers(net), read_model(source)
    nodes = [node for node in main.walk() if node.op in GATES]
    if not nodes:
        raise TNNError(
            "The ONNX model has no LSTM, GRU or RNN node, and only those convert. If its cells are quantised or "
            "written out as products, load the weights that it was exported from, or assign them through net.params."
        )
    outermost = [node for node in nodes if node.graph is main]
    if not isinstance(layers, Mapping):
        ours = find(known, layers)
        only_outermost = len(ours) == sum(len(read_cells(node)) for node in outermost)
        assign(net, _checked_pairs(_alternatives(outermost if only_outermost else nodes), ours))
        return
    pairs = []
    for name, names in layers.items():
        named = [node for node in outermost if node.proto.name == name]
        named = named or [node for node in nodes if node.proto.name == name]
        if not named:
            hint = suggest(name, [node.proto.name for node in nodes])
            raise TNNError(f"The ONNX model has no recurrent node {quoted(name)}. {hint}")
        if not all(_same_cells(named[0], other) for other in named[1:]):
            raise TNNError(
                f"The ONNX model has {len(named)} different recurrent nodes named {quoted(name)}. "
                "List a layer for each node in the model's order instead."
            )
        pairs += _checked_pairs([named], find(known, names))
    assign(net, pairs)


def _checked_pairs(groups: list[list[Node]], layers: list[NetworkLayer]) -> list[tuple[ForeignLayer, NetworkLayer]]:
    """The nodes of a group hold the same cells, and each of them must start as the layers do."""
    cells = [(group, cell) for group in groups for cell in read_cells(group[0])]
    pairs = pair([cell for _, cell in cells], layers)
    for (group, _), layer in zip(cells, layers, strict=True):
        for node in group:
            check_initial_states(node, node_label(node), layer.started_ports)
    return pairs


def _alternatives(nodes: list[Node]) -> list[list[Node]]:
    """Group the nodes that are one cell, written out in several branches of which only one runs."""
    groups: list[list[Node]] = []
    for node in nodes:
        for group in groups:
            if all(_exclude_each_other(node, other) for other in group) and _same_cells(node, group[0]):
                group.append(node)
                break
        else:
            groups.append([node])
    return groups


def _exclude_each_other(first: Node, second: Node) -> bool:
    branches = _branches_taken(second)
    return any(branches.get(choice, branch) is not branch for choice, branch in _branches_taken(first).items())


def _branches_taken(node: Node) -> dict[Node, Graph]:
    """For each If around the node, the branch that holds it."""
    branches = {}
    while (owner := node.graph.owner) is not None:
        if owner.op == "If":
            branches[owner] = node.graph
        node = owner
    return branches


def _same_cells(first: Node, second: Node) -> bool:
    these, those = read_cells(first), read_cells(second)
    return len(these) == len(those) and all(
        (one.type, one.options, one.params.keys()) == (other.type, other.options, other.params.keys())
        and all(np.array_equal(value, other.params[name]) for name, value in one.params.items())
        for one, other in zip(these, those, strict=True)
    )

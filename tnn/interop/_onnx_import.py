"""Weights from ONNX's recurrent nodes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, printable, quoted, require, suggest
from tnn._model_file.atomic import as_path
from tnn.interop._foreign import (
    GATES,
    ONNX_ACTIVATIONS,
    ONNX_GATES,
    ONNX_PEEPHOLES,
    ForeignLayer,
    float_array,
    reorder_gates,
)
from tnn.interop._native import LayerNames, assign, find, native_layers, pair

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
_USUAL_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# Exporters widen a constant initial state to the batch with these.
_COPYING_OPS = {"Expand", "Tile", "Slice", "Identity", "Unsqueeze", "Reshape"}


def from_onnx(net: BaseNetwork, source: Any, layers: Mapping[str, LayerNames] | LayerNames) -> None:
    """Copy the weights of an ONNX model's LSTM, GRU and RNN nodes into layers of `net`.

    `source` is a path or an `onnx.ModelProto`. `layers` lists a layer for each direction of each recurrent node, in
    the model's order, or maps the names of some nodes to their layers.

        from_onnx(net, "tagger.onnx", ["forward", "backward"])
    """
    known, model = native_layers(net), _Model(source)
    nodes = [node for node in model.proto.graph.node if node.op_type in GATES]
    if not nodes:
        raise TNNError("The ONNX model has no LSTM, GRU or RNN node in its main graph, and only those convert.")
    if not isinstance(layers, Mapping):
        assign(net, pair([cell for node in nodes for cell in _cells(model, node)], find(known, layers)))
        return
    pairs, by_name = [], {node.name: node for node in nodes}
    for name, ours in layers.items():
        if name not in by_name:
            raise TNNError(f"The ONNX model has no recurrent node {quoted(name)}. {suggest(name, by_name)}")
        pairs += pair(_cells(model, by_name[name]), find(known, ours))
    assign(net, pairs)


class _Model:
    """An ONNX model, with a way to work out its constants."""

    def __init__(self, source: Any) -> None:
        self.onnx = require("onnx", "onnx", "Reading ONNX")
        self.proto = source if isinstance(source, self.onnx.ModelProto) else self._read(as_path(source))
        self.stored = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        self.producers = {name: node for node in self.proto.graph.node for name in node.output}

    def _read(self, path: os.PathLike[str]) -> Any:
        try:
            return self.onnx.load(path, format="protobuf")
        except Exception as error:  # Protobuf, the checker and the system each raise their own.
            raise TNNError(
                f"Cannot read {printable(path)} as an ONNX model: {printable(error)}. Check the path and the file."
            ) from error

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a tensor, or None if it depends on the model's inputs."""
        needed, pending = set(), [name]
        while pending:
            if (tensor := pending.pop()) in needed or not tensor:
                continue
            needed.add(tensor)
            if tensor not in self.stored and tensor not in self.producers:
                return None
            pending += [] if tensor in self.stored else self.producers[tensor].input
        helper = self.onnx.helper
        graph = helper.make_graph(
            [node for node in self.proto.graph.node if needed.intersection(node.output)],
            "constant",
            [],
            [helper.make_empty_tensor_value_info(name)],
            [self.stored[tensor] for tensor in needed & self.stored.keys()],
        )
        evaluator = require("onnx.reference", "onnx", "Reading ONNX").ReferenceEvaluator
        try:
            return evaluator(helper.make_model(graph, opset_imports=self.proto.opset_import)).run(None, {})[0]
        except Exception as error:  # Each operator fails in its own way.
            raise TNNError(
                f"Cannot work out the ONNX tensor {quoted(name)}: {printable(error)}. Export with constant folding."
            ) from error

    def is_nonzero_constant(self, name: str) -> bool:
        """Whether a tensor is filled from a constant that is not all zeros."""
        for _ in self.producers:  # Bounded, since a damaged graph may hold a cycle.
            if name not in self.producers or self.producers[name].op_type not in _COPYING_OPS:
                break
            name = self.producers[name].input[0]
        value = self.constant(name)
        return value is not None and bool(value.any())


def _cells(model: _Model, node: Any) -> list[ForeignLayer]:
    kind, label = node.op_type, f"the ONNX {node.op_type} node {quoted(node.name)}"
    try:
        model.onnx.checker.check_node(node)
    except (model.onnx.checker.ValidationError, ValueError) as error:
        raise TNNError(f"{label} is not valid: {printable(error)}. Export the model again.") from error
    attributes = {attribute.name: model.onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    inputs = {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name}
    if "clip" in attributes or attributes.get("input_forget"):
        raise _unrepresentable(label, "clip" if "clip" in attributes else "input_forget")
    for role in ("initial_h", "initial_c"):
        if role in inputs and model.is_nonzero_constant(inputs[role]):
            raise TNNError(
                f"{label} has a stored {role}, which a cell alone does not hold. Remove it from the node, and wire "
                "it as a Parameter layer with a fallback connection."
            )
    directions = _DIRECTIONS.get(attributes.get("direction", b"forward"))
    if directions is None:
        raise _unrepresentable(label, f"direction = {quoted(attributes['direction'])}")
    tensors = _weights(model, inputs, label, len(directions), len(GATES[kind]))
    usual = _USUAL_ACTIVATIONS[kind]
    named = [name.decode(errors="replace").lower() for name in attributes.get("activations", [])]
    cells = []
    for side, reverse in enumerate(directions):
        params = {"weight_ih": tensors["W"][side], "weight_hh": tensors["R"][side]}
        if "B" in tensors:
            params["bias_ih"], params["bias_hh"] = np.split(tensors["B"][side], 2)
        params = {name: reorder_gates(value, ONNX_GATES[kind], GATES[kind]) for name, value in params.items()}
        if "P" in tensors and tensors["P"].any():
            params |= zip(ONNX_PEEPHOLES, np.split(tensors["P"][side], 3), strict=True)
        chosen = named[side * len(usual) : (side + 1) * len(usual)] if named else usual
        if len(chosen) != len(usual) or set(chosen) - set(ONNX_ACTIVATIONS) or (kind == "LSTM" and chosen != usual):
            raise _unrepresentable(label, f"activations = {quoted(named)}")
        options: dict[str, Any] = {"reverse": reverse, "dim": params["weight_hh"].shape[1]}
        options |= {"projection": None} if kind == "LSTM" else {"activation": chosen[-1]}
        if kind == "GRU":
            options |= {"recurrent_activation": chosen[0], "reset_after": bool(attributes.get("linear_before_reset"))}
        cells.append(ForeignLayer(f"the reverse side of {label}" if side else label, kind, params, options))
    return cells


def _weights(model: _Model, inputs: Mapping[str, str], label: str, sides: int, gates: int) -> dict[str, np.ndarray]:
    tensors = {}
    for role in ("W", "R", *(role for role in "BP" if role in inputs)):
        value = model.constant(inputs[role]) if role in inputs else None
        if value is None:
            raise TNNError(f"The weight {role} of {label} is not stored in the model. Export it with its parameters.")
        tensors[role] = float_array(value, (3,) if role in "WR" else (2,), f"{role} of {label}")
    dim = tensors["R"].shape[2]
    for role, tensor in tensors.items():
        if tensor.shape[:2] != (sides, dim * {"B": 2 * gates, "P": 3}.get(role, gates)):
            raise TNNError(f"{role} of {label} has the shape {tensor.shape}, which does not fit it. Check the model.")
    return tensors


def _unrepresentable(label: str, option: str) -> TNNError:
    return TNNError(
        f"{label} has {option}, which TNN's built-in cells cannot represent. "
        "Write such a cell as a layer of your own, and assign its weights through net.params."
    )

"""Restate an ONNX LSTM, GRU or RNN node as TNN's cells, one for each direction."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tnn._errors import TNNError, printable, quoted
from tnn.interop._foreign import (
    GATES,
    ONNX_ACTIVATIONS,
    ONNX_GATES,
    ONNX_PEEPHOLES,
    ForeignLayer,
    adopt_hard_sigmoid,
    float_array,
    reorder_gates,
    unrepresentable,
)
from tnn.interop._onnx_reader.graph import Node, onnx_module

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}
_USUAL_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# The default alpha and beta of the activations that take them and that TNN has. Runtimes disagree about Affine's.
_PARAMETERS = {"hardsigmoid": (0.2, 0.5), "affine": (None, None)}


class _Activation(NamedTuple):
    name: str
    alpha: float | None = None
    beta: float | None = None


def node_label(node: Node) -> str:
    return f"the ONNX {node.op} node {quoted(node.proto.name)}"


def read_cells(node: Node) -> list[ForeignLayer]:
    kind, label, checker = node.op, node_label(node), onnx_module().checker
    try:
        checker.check_node(node.proto)
        attributes = node.attributes
    except (checker.ValidationError, ValueError) as error:
        raise TNNError(f"{label} is not valid: {printable(error)}. Export the model again.") from error
    if "clip" in attributes or attributes.get("input_forget"):
        raise unrepresentable(label, "clip" if "clip" in attributes else "input_forget")
    directions = _DIRECTIONS.get(attributes.get("direction", b"forward"))
    if directions is None:
        raise unrepresentable(label, f"direction = {quoted(attributes['direction'])}")
    tensors, activations = _weights(node, len(directions)), _activations(kind, attributes, len(directions), label)
    cells = []
    for side, reverse in enumerate(directions):
        params = {"weight_ih": tensors["W"][side], "weight_hh": tensors["R"][side]}
        if "B" in tensors:
            params["bias_ih"], params["bias_hh"] = np.split(tensors["B"][side], 2)
        params = {name: reorder_gates(value, ONNX_GATES[kind], GATES[kind]) for name, value in params.items()}
        if "P" in tensors and tensors["P"].any():
            params |= zip(ONNX_PEEPHOLES, np.split(tensors["P"][side], 3), strict=True)
        options: dict[str, Any] = {"reverse": reverse, "dim": params["weight_hh"].shape[1]}
        if kind == "LSTM":
            options["projection"] = None
        if kind == "GRU":
            options["reset_after"] = bool(attributes.get("linear_before_reset"))
        cells.append(ForeignLayer(f"the reverse side of {label}" if side else label, kind, params, options))
        _adopt_activations(cells[-1], activations[side])
    return cells


def _weights(node: Node, sides: int) -> dict[str, np.ndarray]:
    label, gates = node_label(node), len(GATES[node.op])
    inputs = {role: tensor for role, tensor in zip(_INPUTS, node.inputs, strict=False) if tensor.name}
    tensors = {}
    for role in ("W", "R", *(role for role in "BP" if role in inputs)):
        value = inputs[role].constant() if role in inputs else None
        if value is None:
            raise TNNError(f"The weight {role} of {label} is not stored in the model. Export it with its parameters.")
        tensors[role] = float_array(value, (3,) if role in "WR" else (2,), f"{role} of {label}")
    dim = tensors["R"].shape[2]
    for role, tensor in tensors.items():
        if tensor.shape[:2] != (sides, dim * {"B": 2 * gates, "P": 3}.get(role, gates)):
            raise TNNError(f"{role} of {label} has the shape {tensor.shape}, which does not fit it. Check the model.")
    return tensors


def _activations(kind: str, attributes: Mapping[str, Any], sides: int, label: str) -> list[list[_Activation]]:
    """Those of each direction. Each activation that takes an alpha and a beta uses up the next of them."""
    count = len(_USUAL_ACTIVATIONS[kind])
    names = [name.decode(errors="replace").lower() for name in attributes.get("activations", [])]
    names = names[: count * sides] or _USUAL_ACTIVATIONS[kind] * sides
    if len(names) != count * sides or set(names) - {*ONNX_ACTIVATIONS, *_PARAMETERS}:
        raise unrepresentable(label, f"activations = {quoted(names)}")
    given = [list(attributes.get(f"activation_{part}", [])) for part in ("alpha", "beta")]
    takers = sum(name in _PARAMETERS for name in names)
    if takers and any(len(values) not in (0, takers) for values in given):
        raise TNNError(
            f"{label} has activations = {quoted(names)}, of which {takers} take an alpha and a beta, but lists "
            f"{len(given[0])} and {len(given[1])}. That is ambiguous: list one for each that takes it."
        )
    activations = []
    for name in names:
        defaults = zip(given, _PARAMETERS.get(name, ()), strict=False)
        activations.append(_Activation(name, *(values.pop(0) if values else default for values, default in defaults)))
    return [activations[side * count : (side + 1) * count] for side in range(sides)]


def _adopt_activations(cell: ForeignLayer, activations: list[_Activation]) -> None:
    names = [activation.name for activation in activations]
    if cell.type == "LSTM" and activations[1] != activations[2]:
        raise unrepresentable(cell.label, f"activations = {quoted(names)}, with a different one for g and for c")
    if names != _USUAL_ACTIVATIONS[cell.type]:
        cell.label += f" (with {', '.join(names)})"
    options = ["activation"] if cell.type == "RNN" else ["recurrent_activation", "activation"]
    for option, (name, alpha, beta) in zip(options, activations, strict=False):
        if name == "hardsigmoid" and alpha is not None and beta == 0.5:
            adopt_hard_sigmoid(cell, option, alpha)
        elif (name, alpha, beta) == ("affine", 1, 0):
            cell.options[option] = "identity"
        elif name in _PARAMETERS:
            raise unrepresentable(cell.label, f"the activation {name} with alpha = {alpha} and beta = {beta}")
        else:
            cell.options[option] = name

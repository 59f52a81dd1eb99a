"""Weights from Keras's recurrent layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, printable, quoted
from tnn.interop._foreign import GATES, ForeignLayer, cell_type, float_array, reorder_gates
from tnn.interop._native import LayerNames, assign, find, native_layers, pair
from tnn.layers._registry import TYPES

_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "ifgo"}
_CLASSES = {"LSTM", "GRU", "SimpleRNN"}
_ACTIVATIONS = {name: name for name in ("tanh", "sigmoid", "relu", "selu", "softplus")} | {"linear": "identity"}


def from_keras(net: BaseNetwork, source: Any, layers: LayerNames) -> None:
    """Copy the weights of a Keras LSTM, GRU or SimpleRNN into a layer of `net`.

    `source` is the Keras layer, or the list from its `get_weights()`. A list shows neither activations nor
    direction, so only a layer has those checked. For a Bidirectional, name the forward and the reverse layer.

        from_keras(net, gru.get_weights(), "gru")
    """
    ours = find(native_layers(net), layers)
    if hasattr(source, "backward_layer"):
        cells = [_from_layer(source.forward_layer), _from_layer(source.backward_layer)]
    elif hasattr(source, "get_weights"):
        cells = [_from_layer(source)]
    elif isinstance(source, Sequence) and len(source) in (4, 6):
        half = len(source) // 2
        cells = [_from_list(source[:half], "the first half of the list"), _from_list(source[half:], "its second half")]
        cells[0].options["reverse"], cells[1].options["reverse"] = False, True
    else:
        cells = [_from_list(source, "the list of Keras weights")]
    assign(net, pair(cells, ours))


def _from_layer(layer: Any) -> ForeignLayer:
    label = f"Keras's {quoted(layer.name)}"
    if not _CLASSES & {base.__name__ for base in type(layer).__mro__}:
        raise TNNError(
            f"{label} is a {printable(type(layer).__name__)}. Pass one LSTM, GRU, SimpleRNN or Bidirectional layer; "
            "assign other weights through net.params."
        )
    if not layer.built:
        raise TNNError(f"{label} has no weights yet. Build it or call it first.")
    cell, config = _from_list(layer.get_weights(), label), layer.get_config()
    cell.options["reverse"] = config["go_backwards"]
    if cell.type == "GRU":
        cell.options["reset_after"] = config["reset_after"]
    for option, usual in (("activation", "tanh"), ("recurrent_activation", "sigmoid")):
        name, can_vary = config.get(option, usual), option in TYPES[cell.type].options
        allowed = list(_ACTIVATIONS) if can_vary else [usual]
        if name not in allowed:
            raise TNNError(
                f"{label} has {option} = {quoted(name)}, and TNN's {cell.type} has only {', '.join(allowed)}. "
                "Write such a cell as a layer of your own, and assign its weights through net.params."
            )
        if can_vary:
            cell.options[option] = _ACTIVATIONS[name]
    return cell


def _from_list(weights: Any, label: str) -> ForeignLayer:
    if not isinstance(weights, Sequence) or len(weights) not in (2, 3):
        raise TNNError("Expected a Keras layer, or the list from its get_weights(): kernel, recurrent kernel and bias.")
    params = {
        "weight_ih": float_array(weights[0], (2,), f"The kernel in {label}").T,
        "weight_hh": float_array(weights[1], (2,), f"The recurrent kernel in {label}").T,
    }
    rows, dim = params["weight_hh"].shape
    kind = cell_type(rows, dim, label)
    options: dict[str, Any] = {"dim": dim} | ({"projection": None} if kind == "LSTM" else {})
    if len(weights) == 3:
        bias = float_array(weights[2], (1, 2) if kind == "GRU" else (1,), f"The bias in {label}")
        # Only a GRU that resets after the product has two biases, so their number tells the variant.
        if kind == "GRU":
            options["reset_after"] = bias.ndim == 2
        if bias.shape not in ((rows,), (2, rows)):
            raise TNNError(f"The bias in {label} has the shape {bias.shape}, not {rows} columns. Check the weights.")
        params["bias_ih"], params["bias_hh"] = bias if bias.ndim == 2 else (bias, np.zeros(rows))
    if len(params["weight_ih"]) != rows:
        raise TNNError(f"The two kernels in {label} differ in their number of columns. Keep Keras's order and shapes.")
    params = {name: reorder_gates(value, _GATES[kind], GATES[kind]) for name, value in params.items()}
    return ForeignLayer(label, kind, params, options)

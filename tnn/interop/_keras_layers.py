"""Read Keras's layers, without importing Keras."""

import sys
from typing import Any

from tnn._errors import TNNError, printable, quoted
from tnn.interop._foreign import HARD_SIGMOID_SLOPE, ForeignLayer, adopt_hard_sigmoid, unrepresentable
from tnn.interop._keras_weights import cell_from_list, dense_from_list, embedding_from_list
from tnn.interop._network_layers import ACTIVATION_LAYERS
from tnn.interop._subclasses import check_not_overridden, library_class

HARD_SIGMOID_SLOPES = {2: 0.2, 3: HARD_SIGMOID_SLOPE}  # By version of Keras.
_PACKAGES = ("keras.", "tf_keras.", "tensorflow.")
_RECURRENT = {"LSTM", "GRU", "SimpleRNN"}
_CELLS = {"LSTMCell", "GRUCell", "SimpleRNNCell"}
_CLASSES = _RECURRENT | _CELLS | {"RNN", "StackedRNNCells", "Bidirectional", "TimeDistributed", "Dense", "Embedding"}
_ACTIVATIONS = {name: name for name in ("tanh", "sigmoid", "relu", "selu", "softplus")} | {"linear": "identity"}


def read_layers(layer: Any, outer: str = "") -> list[ForeignLayer]:
    """What a layer holds, in Keras's order. `outer` is the label of the layer whose cell it is."""
    label = outer or f"Keras's {printable(type(layer).__name__)} {quoted(getattr(layer, 'name', ''))}"
    base = library_class(layer, _CLASSES, _PACKAGES)
    if base is None:
        raise TNNError(
            f"{label} {f'has a {printable(type(layer).__name__)}, which ' if outer else ''}does not convert. Pass one "
            "LSTM, GRU, SimpleRNN, RNN of their cells, Bidirectional, Dense or Embedding, such as a model's "
            "get_layer(name). Assign other weights through net.params."
        )
    kind = base.__name__
    check_not_overridden(layer, base, "call", label, "the list from its get_weights()")
    if kind == "Bidirectional":
        return read_layers(layer.forward_layer) + read_layers(layer.backward_layer)
    if kind == "TimeDistributed":
        inner = read_layers(layer.layer)
        if "weight_hh" in inner[0].params:
            raise unrepresentable(label, "a recurrent layer that runs afresh within each step")
        return inner
    if kind == "StackedRNNCells":
        return [one for n, cell in enumerate(layer.cells, 1) for one in read_layers(cell, f"cell {n} of {label}")]
    if kind in {*_RECURRENT, "RNN"}:
        cells = read_layers(layer.cell, label)
        for cell in cells:
            cell.options["reverse"] = bool(layer.go_backwards)
        return cells
    if not layer.built:
        raise TNNError(f"{label} has no weights yet. Build it or call it first.")
    if getattr(layer, "quantization_mode", None):
        raise TNNError(f"{label} is quantised. Convert the layer as it was before quantize().")
    if kind == "Embedding":
        if layer.mask_zero:
            raise TNNError(
                f"{label} has mask_zero, so the layers after it skip each step whose index is 0, and TNN's would not. "
                "Pass the list from its get_weights(), and leave those steps out of the sequences that you give TNN."
            )
        return [embedding_from_list(_weights(layer, "embeddings"), label)]
    return [_dense(layer, label) if kind == "Dense" else _cell(layer, label)]


def _weights(layer: Any, *attributes: str) -> list[Any]:
    if getattr(layer, "lora_enabled", False):  # Only the attributes have the low-rank update added in.
        return [value for name in attributes if (value := getattr(layer, name)) is not None]
    return layer.get_weights()


def _dense(layer: Any, label: str) -> ForeignLayer:
    dense, activation = dense_from_list(_weights(layer, "kernel", "bias"), label), _name(layer.activation)
    if activation not in ("linear", *ACTIVATION_LAYERS):
        raise TNNError(
            f"{label} has activation = {quoted(activation)}, for which TNN has no layer. "
            "Write one to follow the Affine, and pass the list from get_weights()."
        )
    dense.then = None if activation == "linear" else activation
    return dense


def _cell(layer: Any, label: str) -> ForeignLayer:
    cell = cell_from_list(layer.get_weights(), label)
    if cell.type == "GRU":
        cell.options["reset_after"] = layer.reset_after
    for option in ("activation",) if cell.type == "RNN" else ("activation", "recurrent_activation"):
        function = getattr(layer, option)
        if (name := _name(function)) == "hard_sigmoid":
            adopt_hard_sigmoid(cell, option, HARD_SIGMOID_SLOPES[_version(function)])
        elif name in _ACTIVATIONS:
            cell.options[option] = _ACTIVATIONS[name]
        else:
            raise unrepresentable(label, f"{option} = {quoted(name)}")
    return cell


def _name(activation: Any) -> str:
    """Keras's own functions go by their bare names, so that no namesake passes for one."""
    name = getattr(activation, "__name__", type(activation).__name__)
    module = getattr(activation, "__module__", None) or ""
    return name if module.startswith(_PACKAGES) else f"{module}.{name}"


def _version(function: Any) -> int:
    """Which Keras's definition one of its functions has. Keras 3 keeps the old ones in a legacy package."""
    package, *inner = function.__module__.split(".")
    return 2 if "legacy" in inner or int(sys.modules[package].__version__.split(".")[0]) < 3 else 3

"""A network's layers as the converters see them, and the checks before foreign weights go into one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._errors import TNNError, quoted, suggest
from tnn._graph.wiring import Layer, Wiring
from tnn.interop._foreign import GATES, ForeignLayer
from tnn.layers._registry import BUILT_IN

LayerNames = str | Sequence[str]
# The types of layer that apply an activation to their input.
ACTIVATION_LAYERS = {
    "tanh": ["Tanh"],
    "sigmoid": ["Sigmoid", "SigmoidCE"],
    "relu": ["ReLU"],
    "selu": ["SELU"],
    "softplus": ["Softplus"],
    "softmax": ["Softmax", "SoftmaxCE"],
    "exponential": ["Exp"],
}


@dataclass
class NetworkLayer:
    """One layer of a network."""

    name: str
    type: str
    options: dict[str, Any]
    params: dict[str, str]  # From its own names to the keys in `net.params` or `net.statistics`.
    reader_types: set[str]  # Of the layers that its outputs feed.
    started_ports: set[str]  # The inputs that have a fallback for a sequence's first step.
    rate: int


def network_layers(net: BaseNetwork) -> dict[str, NetworkLayer]:
    """Every layer by its full name, nested ones too."""
    wiring, layers = model_of(net).wiring, {}
    reader_types = _reader_types(wiring)
    for name, layer in wiring.layers.items():
        # A cell also runs backwards if its loop was wired so by hand.
        loops = [connection.offset for connection in wiring.feeding(layer) if connection.source.layer == name]
        options = layer.options | {"dim": layer.dim, "reverse": min(loops) < 0 if loops else layer.reverse}
        params = {own: parameter.name for own, parameter in layer.parameters.items()}
        if layer.is_a("Mamba"):  # The default depends on the width.
            options["rank"] = layer.parameters["dt_proj"].shape[1]
        started = {str(fed.target.key) for fed in wiring.feeding(layer) if fed.fallback}
        layers[name] = NetworkLayer(name, _type_of(layer), options, params, reader_types[name], started, layer.rate)
    return layers


def _type_of(layer: Layer) -> str:
    """A user's type may have the name of a built-in one, and compute anything."""
    return layer.type.name + " (your own)" * (layer.type.name in BUILT_IN and not layer.type.built_in)


def _reader_types(wiring: Wiring) -> dict[str, set[str]]:
    """The ports of nested Graphs are Identity layers, so what reads through those counts too."""
    types: dict[str, set[str]] = defaultdict(set)
    for layer in reversed(wiring.layers.values()):  # Readers at offset 0 come first.
        seen = types[layer.name] if layer.is_a("Identity") else {_type_of(layer)}
        for connection in wiring.feeding(layer):
            types[connection.source.layer] |= seen
    return types


def arrays_holding(net: BaseNetwork, key: str) -> MutableMapping[str, np.ndarray]:
    return net.statistics if key in net.statistics else net.params


def find(layers: Mapping[str, NetworkLayer], names: LayerNames) -> list[NetworkLayer]:
    """The layers that the user named."""
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(name, str) for name in listed):
        raise TNNError(f"Expected a layer's name or a list of names, not {quoted(names)}.")
    for name in listed:
        if name not in layers:
            raise TNNError(f"The network has no layer {quoted(name)}. {suggest(name, layers)}")
    if len(set(listed)) < len(listed):
        raise TNNError(f"{quoted(listed)} names a layer twice. Give each set of weights its own layer.")
    return [layers[name] for name in listed]


def at_one_rate(layers: list[NetworkLayer]) -> list[NetworkLayer]:
    """For the layers that stand for one foreign module."""
    for other in (layer for layer in layers if layer.rate != layers[0].rate):
        raise TNNError(
            f"The layers {quoted(layers[0].name)} and {quoted(other.name)} run at different rates, unlike the parts of "
            "one module. Give each a module of its own."
        )
    return layers


def pair(foreign: Sequence[ForeignLayer], layers: Sequence[NetworkLayer]) -> list[tuple[ForeignLayer, NetworkLayer]]:
    """Each foreign layer with the one it goes into."""
    if len(foreign) != len(layers):
        raise TNNError(
            f"Found weights for {len(foreign)} layer(s): {', '.join(source.label for source in foreign)}. "
            f"But {len(layers)} were named: {quoted([layer.name for layer in layers])}. "
            "Name one layer for each, in that order."
        )
    return list(zip(foreign, layers, strict=True))


def assign(net: BaseNetwork, pairs: Iterable[tuple[ForeignLayer, NetworkLayer]]) -> None:
    """Copy the weights in. Nothing changes unless all of them fit."""
    values: dict[str, tuple[np.ndarray, str]] = {}
    for source, layer in pairs:
        check_options(source, layer)
        for name, value in _restated(source, layer).items():
            key = layer.params[name]
            if value.shape != (shape := arrays_holding(net, key)[key].shape):
                raise TNNError(
                    f"{source.label} gives {quoted(key)} the shape {value.shape}, but it has {shape} here. "
                    "Give the layer and its input the same widths as there."
                )
            earlier, origin = values.setdefault(key, (value, source.label))
            if not np.array_equal(earlier, value, equal_nan=True):
                raise TNNError(
                    f"{origin} and {source.label} give different values to {quoted(key)}, which is one parameter "
                    "here. Untie it, or give each its own layer."
                )
    for key, (value, _) in values.items():
        arrays_holding(net, key)[key] = value


def check_options(source: ForeignLayer, layer: NetworkLayer) -> None:
    """Refuse a layer that would compute something else from the same weights."""
    if layer.type != source.type:
        raise TNNError(
            f"{source.label} matches a layer of type {source.type}, but {quoted(layer.name)} is of type "
            f"{quoted(layer.type)}. Name another layer, or change its type."
        )
    needed = {"layer_norm": False, "peephole": "peephole_i" in source.params} if source.type == "LSTM" else {}
    for option, value in (needed | source.options).items():
        if (layer.options.get(option) or False) != (value or False):
            remedy = "Leave that option out" if value is None else f"Set {option} = {quoted(value)} on it"
            raise TNNError(
                f"The layer {quoted(layer.name)} has {option} = {quoted(layer.options.get(option))}, so it would not "
                f"compute what {source.label} does. {remedy}."
            )
    if source.then and not layer.reader_types.intersection(ACTIVATION_LAYERS[source.then]):
        raise TNNError(
            f"{source.label} applies {source.then}, which {quoted(layer.name)} does not, and no layer after it does. "
            f"Connect it to a {' or '.join(ACTIVATION_LAYERS[source.then])} layer. To do without the activation, "
            "pass the list from get_weights()."
        )


def _restated(source: ForeignLayer, layer: NetworkLayer) -> dict[str, np.ndarray]:
    """The source's weights under the layer's own names, with its number of biases."""
    values = dict(source.params)
    if layer.options.get("transpose"):
        values["weight"] = values["weight"].T
    if layer.type in GATES and "bias_ih" not in values:
        values["bias_ih"] = values["bias_hh"] = np.zeros(len(values["weight_hh"]))
    if layer.type in ("Affine", "Conv") and "bias" not in values:
        values["bias"] = np.zeros(len(source.params["weight"]))
    if layer.type in GATES and "bias" in layer.params:
        inner = values.pop("bias_hh")
        # The reset gate multiplies this third of the bias, so no sum can stand for it.
        if layer.type == "GRU" and layer.options["reset_after"] and inner[len(inner) * 2 // 3 :].any():
            raise TNNError(
                f"{source.label} has a bias inside the reset gate, which the single bias of {quoted(layer.name)} "
                "cannot hold. Set integrate_bias = False on it."
            )
        values["bias"] = values.pop("bias_ih") + inner
    for name in [name for name in values if name not in layer.params]:
        if values.pop(name).any():
            raise TNNError(f"{source.label} has a {name}, and {quoted(layer.name)} has none. Set bias = True on it.")
    return values

"""Weights from and to PyTorch."""

import os
import sys
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import safetensors.numpy

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn._model_file.atomic import write_atomically
from tnn.interop._foreign import GATES
from tnn.interop._native import LayerNames, NativeLayer, assign, check_options, find, native_layers, pair
from tnn.interop._state_dict import TORCH_CLASSES, StateDict, cell_names, is_module

Modules = Mapping[str, LayerNames] | LayerNames


def from_torch(net: BaseNetwork, source: Any, layers: Modules = "") -> None:
    """Copy PyTorch's weights into `net`. Nothing changes unless all of them fit.

    `source` is a module, a state dict or a safetensors file. `layers` maps PyTorch's module names to layers of `net`.
    A stacked or bidirectional module maps to a list in PyTorch's order (l0, l0_reverse, l1, ...), or to a Graph made
    by `config_from_torch`. For a source that is a single module, give just the name or the list.

        from_torch(net, model, {"encoder": "embed", "rnn": ["lstm1", "lstm2"], "decoder": "out"})
    """
    modules, weights = _modules(net, layers), StateDict(source)
    pairs = []
    for name, ours in modules.items():
        pairs += pair(weights.layers(name, ours[0].type), ours)
    for _, layer in pairs:
        _check_activation(layer)
    assign(net, pairs)


def to_torch(net: BaseNetwork, layers: Modules = "", *, into: Any = None) -> dict[str, np.ndarray]:
    """The weights of `net` as a PyTorch state dict of NumPy arrays. `layers` is as in `from_torch`.

    `into` is a module to load them into, or the path of a safetensors file to write.

        to_torch(net, {"rnn": ["lstm1", "lstm2"], "decoder": "out"}, into=model)
    """
    modules = _modules(net, layers)
    state = {
        f"{name}.{key}" if name else key: np.ascontiguousarray(value)
        for name, ours in modules.items()
        for key, value in _module_weights(net, ours).items()
    }
    _check_options(StateDict(state), modules)
    if is_module(into):
        _check_options(StateDict(into), modules)
        _load_into(into, state)
    elif isinstance(into, str | os.PathLike):
        write_atomically(into, safetensors.numpy.save(state, {"format": "pt"}))
    elif into is not None:
        raise TNNError(f"into must be a PyTorch module or the path of a safetensors file, not {quoted(into)}.")
    return state


def config_from_torch(source: Any, module: str = "", *, nonlinearity: str | None = None) -> dict[str, Any]:
    """The table of a PyTorch LSTM, GRU or RNN, with the input `x`, the output `y` and cells l0, l0_reverse, l1, ...

    Use it as a network, or as a layer: `{"type": "Graph", **table}`. The weights of an RNN do not show its
    `nonlinearity`, so give that unless `source` is a module.

        net = tnn.Network(config_from_torch(lstm))
        from_torch(net, lstm)
    """
    weights = StateDict(source)
    cells = weights.layers(module)
    if cells[0].type not in GATES:
        raise TNNError(f"{cells[0].label} is no LSTM, GRU or RNN. Write an Affine or Embedding layer for it.")
    activation = {}
    if cells[0].type == "RNN" and "activation" not in cells[0].options:
        if nonlinearity not in ("tanh", "relu"):
            raise TNNError('The weights of an RNN do not show its nonlinearity. Pass nonlinearity="tanh" or "relu".')
        activation = {"activation": nonlinearity}
    sides = 2 if cells[-1].options["reverse"] else 1
    depth, dropout = len(cells) // sides, getattr(weights.module(module), "dropout", 0)
    layers: dict[str, Any] = {}
    for name, cell in zip(cell_names(depth, sides == 2), cells, strict=True):
        options = {option: value for option, value in cell.options.items() if value}
        unbiased = {"bias": False} if cell.type == "GRU" and "bias_ih" not in cell.params else {}
        layers[name] = {"type": cell.type, **options, **activation, **unbiased}
    connections, port = [], "<input>.x"
    for level in range(depth):
        if level and dropout:
            layers[f"dropout{level}"] = {"type": "Dropout", "rate": dropout}
            connections.append([port, f"dropout{level}.x"])
            port = f"dropout{level}.y"
        connections += [[port, f"l{level}{side}.x"] for side in ("", "_reverse")[:sides]]
        port = f"l{level}.h"
        if sides == 2:
            layers[f"both{level}"] = {"type": "Concat"}
            connections += [[port, f"both{level}[1]"], [f"l{level}_reverse.h", f"both{level}[2]"]]
            port = f"both{level}.y"
    connections.append([port, "<output>.y"])
    return {"inputs": {"x": cells[0].params["weight_ih"].shape[1]}, "layers": layers, "connections": connections}


def _modules(net: BaseNetwork, layers: Modules) -> dict[str, list[NativeLayer]]:
    known = native_layers(net)
    mapping = layers if isinstance(layers, Mapping) else {"": layers}
    if not mapping or not all(isinstance(name, str) for name in mapping):
        raise TNNError(f'layers must map names of modules to layers, like {{"rnn": "lstm"}}, not {quoted(layers)}.')
    modules = {}
    for module, names in mapping.items():
        prefix = f"{names}." if names else ""
        if isinstance(names, str) and f"{prefix}l0" in known:  # A table from config_from_torch.
            depth = next(level for level in count() if f"{prefix}l{level}" not in known)
            names = [prefix + cell for cell in cell_names(depth, f"{prefix}l0_reverse" in known)]
        elif names == "":
            raise TNNError('Say which layers match which modules, with a mapping like layers={"rnn": "lstm"}.')
        modules[module] = find(known, names)
    return modules


def _check_activation(layer: NativeLayer) -> None:
    if layer.type == "RNN" and layer.options["activation"] not in ("tanh", "relu"):
        raise TNNError(
            f"The layer {quoted(layer.name)} has activation = {quoted(layer.options['activation'])}, "
            'which PyTorch\'s RNN lacks. Use "tanh" or "relu".'
        )


def _check_options(weights: StateDict, modules: Mapping[str, list[NativeLayer]]) -> None:
    for name, ours in modules.items():
        for source, layer in pair(weights.layers(name, ours[0].type), ours):
            _check_activation(layer)
            check_options(source, layer)


def _module_weights(net: BaseNetwork, layers: list[NativeLayer]) -> dict[str, np.ndarray]:
    first = layers[0]
    if first.type not in TORCH_CLASSES:
        raise TNNError(
            f"The layer {quoted(first.name)} is of type {quoted(first.type)}. Only {', '.join(TORCH_CLASSES)} "
            "convert; read other weights from net.params."
        )
    if any(layer.type != first.type for layer in layers) or (first.type not in GATES and len(layers) > 1):
        raise TNNError(
            f"No one PyTorch module holds {quoted([layer.name for layer in layers])}. Give each a module of its own."
        )
    if first.type not in GATES:
        values = {name: net.params[key] for name, key in first.params.items()}
        return values | ({"weight": values["weight"].T} if first.options.get("transpose") else {})
    sides = 2 if any(layer.options["reverse"] for layer in layers) else 1
    if [layer.options["reverse"] for layer in layers] != [False, True][:sides] * (len(layers) // sides):
        raise TNNError(
            f"PyTorch runs a cell backwards only beside a forward one, unlike {quoted([one.name for one in layers])}. "
            "List the layers in pairs: forward, then reverse."
        )
    weights: dict[str, np.ndarray] = {}
    for suffix, layer in zip(cell_names(len(layers) // sides, sides == 2), layers, strict=True):
        values = {name: net.params[key] for name, key in layer.params.items()}
        if "bias" in values:
            values |= {"bias_ih": values["bias"], "bias_hh": np.zeros_like(values["bias"])}
        # Peepholes and norms have no place here; the check of the options refuses their layers.
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
        weights |= {f"{name}_{suffix}": values[name] for name in names if name in values}
    return weights


def _load_into(module: Any, state: Mapping[str, np.ndarray]) -> None:
    """Load all of `state` or none of it. A missing bias is a bias of zeros, on either side."""
    names = {key.rpartition(".")[0] for key in state}
    theirs = {key: tensor for key, tensor in module.state_dict().items() if key.rpartition(".")[0] in names}
    for key, value in state.items():
        if key not in theirs and value.any():
            raise TNNError(f"The PyTorch module has no {quoted(key)}. Build it with bias=True.")
    values = {key: state.get(key, np.zeros(tensor.shape)) for key, tensor in theirs.items()}
    owners: dict[int, str] = {}
    for key, tensor in theirs.items():
        if values[key].shape != tuple(tensor.shape):
            raise TNNError(
                f"{quoted(key)} has the shape {values[key].shape} here and {tuple(tensor.shape)} in the PyTorch "
                "module. Build the module with the same widths."
            )
        owner = owners.setdefault(tensor.data_ptr(), key)
        if not np.array_equal(values[owner], values[key], equal_nan=True):
            raise TNNError(f"The PyTorch module ties {quoted(key)} to {quoted(owner)}, but they differ here. Untie it.")
    torch = sys.modules["torch"]
    module.load_state_dict({key: torch.tensor(value) for key, value in values.items()}, strict=False)

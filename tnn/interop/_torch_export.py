"""Weights to PyTorch."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn._model_file.atomic import write_atomically
from tnn.interop._foreign import GATES
from tnn.interop._network_layers import NetworkLayer, arrays_holding
from tnn.interop._torch_mapping import Modules, checked_pairs, layers_by_module
from tnn.interop._torch_reader.checkpoint import Checkpoint, SavedModule
from tnn.interop._torch_reader.layers import NORMS, is_single_step
from tnn.interop._torch_reader.modules import is_module
from tnn.interop._torch_reader.names import BLOCK_TENSORS, COUNTER, cell_names

_TYPES = ("Embedding", "Affine", "Conv", *GATES, *NORMS, *BLOCK_TENSORS)


def to_torch(net: BaseNetwork, layers: Modules = "", *, into: Any = None) -> dict[str, np.ndarray]:
    """The weights of `net` as a PyTorch state dict of NumPy arrays. `layers` is as in `from_torch`.

    `into` is a module to load them into, or the path of a safetensors file to write.

        to_torch(net, {"rnn": ["lstm1", "lstm2"], "decoder": "out"}, into=model)
    """
    modules = layers_by_module(net, layers)
    if not (into is None or is_module(into) or isinstance(into, str | os.PathLike)):
        raise TNNError(f"into must be a PyTorch module or the path of a safetensors file, not {quoted(into)}.")
    target = Checkpoint(into) if is_module(into) else None
    state: dict[str, np.ndarray] = {}
    updates: dict[str, np.ndarray] = {}
    for name, ours in modules.items():
        saved = target.find(name) if target else None
        weights = _module_weights(net, ours, single_step=saved is not None and is_single_step(saved))
        named = {f"{name}.{own}" if name else own: np.ascontiguousarray(value) for own, value in weights.items()}
        checked_pairs(Checkpoint(named).find(name), ours)  # Reading them back shows what PyTorch would compute.
        state |= named
        if saved:
            checked_pairs(saved, ours)
            updates |= _updates(saved, weights)
    if target:
        _load_into(into, updates)
    elif into is not None:
        write_atomically(into, safetensors.numpy.save(state, {"format": "pt"}))
    return state


def _module_weights(net: BaseNetwork, layers: list[NetworkLayer], single_step: bool) -> dict[str, np.ndarray]:
    first = layers[0]
    if first.type not in _TYPES:
        raise TNNError(
            f"The layer {quoted(first.name)} is of type {quoted(first.type)}. Only {', '.join(_TYPES)} "
            "convert; read other weights from net.params."
        )
    if any(layer.type != first.type for layer in layers) or (first.type not in GATES and len(layers) > 1):
        raise TNNError(
            f"No one PyTorch module holds {quoted([layer.name for layer in layers])}. Give each a module of its own."
        )
    if first.type not in GATES:
        names = BLOCK_TENSORS.get(first.type, {})
        values = {names.get(name, name): arrays_holding(net, key)[key] for name, key in first.params.items()}
        return values | ({"weight": values["weight"].T} if first.options.get("transpose") else {})
    if single_step:
        return _cell_weights(net, first)
    sides = 2 if any(layer.options["reverse"] for layer in layers) else 1
    if [layer.options["reverse"] for layer in layers] != [False, True][:sides] * (len(layers) // sides):
        raise TNNError(
            f"PyTorch runs a cell backwards only beside a forward one, unlike {quoted([one.name for one in layers])}. "
            "List the layers in pairs: forward, then reverse."
        )
    places = zip(cell_names(len(layers) // sides, sides == 2), layers, strict=True)
    return {f"{name}_{place}": value for place, layer in places for name, value in _cell_weights(net, layer).items()}


def _cell_weights(net: BaseNetwork, layer: NetworkLayer) -> dict[str, np.ndarray]:
    values = {name: net.params[key] for name, key in layer.params.items()}
    if "bias" in values:
        values |= {"bias_ih": values["bias"], "bias_hh": np.zeros_like(values["bias"])}
    # Peepholes and norms have no place here; the check of the options refuses their layers.
    return {
        name: values[name] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr") if name in values
    }


def _updates(saved: SavedModule, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The values for the module's keys. A missing bias is zeros, on either side; a norm's missing weight, ones."""
    for name, value in weights.items():
        if name not in saved.tensors and (value != (1 if name == "weight" else 0)).any():
            remedy = {"weight": "its affine weights", "conv1d.bias": "conv_bias=True"}.get(name, "bias=True")
            raise TNNError(f"{saved.label} has no {quoted(name)}. Build it with {remedy}.")
    return {
        key: weights.get(name, np.zeros(tensor.shape))
        for name, tensor in saved.tensors.items()
        if name != COUNTER
        for key in saved.keys[name]
    }


def _load_into(module: Any, values: Mapping[str, np.ndarray]) -> None:
    """Load all of `values` or none of them."""
    theirs = module.state_dict()
    owners: dict[int, str] = {}
    for key, value in values.items():
        if value.shape != tuple(theirs[key].shape):
            raise TNNError(
                f"{quoted(key)} has the shape {value.shape} here and {tuple(theirs[key].shape)} in the PyTorch "
                "module. Build the module with the same widths."
            )
        owner = owners.setdefault(theirs[key].data_ptr(), key)
        if not np.array_equal(values[owner], value, equal_nan=True):
            raise TNNError(f"The PyTorch module ties {quoted(key)} to {quoted(owner)}, but they differ here. Untie it.")
    torch = sys.modules["torch"]
    module.load_state_dict({key: torch.tensor(value) for key, value in values.items()}, strict=False)

"""Read the layers in a PyTorch module, state dict or safetensors file, without importing PyTorch."""

import os
import re
import sys
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import safetensors

from tnn._errors import TNNError, printable, quoted, suggest
from tnn._model_file.atomic import as_path
from tnn.interop._foreign import ForeignLayer, cell_type, float_array

TORCH_CLASSES = {"Embedding": "Embedding", "Affine": "Linear", "LSTM": "LSTM", "GRU": "GRU", "RNN": "RNN"}
_FLOAT_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_CELL_KEY = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))_(l\d+(?:_reverse)?)")


def is_module(value: object) -> bool:
    """Whoever holds a module has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def cell_names(depth: int, bidirectional: bool) -> list[str]:
    """PyTorch's suffixes for the cells of a stack, in its order."""
    return [f"l{level}{side}" for level in range(depth) for side in ("", "_reverse")[: 1 + bidirectional]]


class StateDict:
    """PyTorch's weights, and the module that they came from where that is known."""

    def __init__(self, source: Any) -> None:
        self._root = source if is_module(source) else None
        if self._root is not None:
            source = source.state_dict()
        elif isinstance(source, str | os.PathLike):
            source = _read_file(source)
        if not isinstance(source, Mapping) or not all(isinstance(key, str) for key in source):
            raise TNNError(f"Expected a PyTorch module, a state dict or a safetensors file, not {quoted(source)}.")
        self._tensors = source

    def module(self, name: str) -> Any:
        """The module of that name, or None if only weights were given."""
        return None if self._root is None else self._root.get_submodule(name)

    def layers(self, name: str, kind: str | None = None) -> list[ForeignLayer]:
        """The layers of one module. `kind` tells a Linear from an Embedding, whose weights look alike."""
        known = {key.rpartition(".")[0]: None for key in self._tensors}
        if name not in known:
            raise TNNError(f"The PyTorch weights have no module {quoted(name)}. {suggest(name, known)}")
        own = {key.rpartition(".")[2]: value for key, value in self._tensors.items() if key.rpartition(".")[0] == name}
        label = f"PyTorch's {quoted(name)}" if name else "the PyTorch module"
        recurrent = any(_CELL_KEY.fullmatch(key) for key in own)
        layers = _cells(own, label) if recurrent else [_dense(own, label, kind)]
        if own:
            raise TNNError(
                f"{label} has the tensor {quoted(next(iter(own)))}, which no plain LSTM, GRU, RNN, Linear or "
                "Embedding has. Fold any reparametrisation or quantisation into plain weights first."
            )
        if (module := self.module(name)) is not None:
            _add_module_options(module, layers)
        return layers


def _take(tensors: dict[str, Any], key: str, label: str) -> np.ndarray:
    if key not in tensors:
        raise TNNError(
            f"{label} has no tensor {quoted(key)}, so it is no plain LSTM, GRU, RNN, Linear or Embedding. "
            "Fold any reparametrisation into plain weights first."
        )
    return float_array(tensors.pop(key), (1,) if key.startswith("bias") else (2,), f"{key} of {label}")


def _dense(tensors: dict[str, Any], label: str, kind: str | None) -> ForeignLayer:
    params = {"weight": _take(tensors, "weight", label)}
    if "bias" in tensors:
        params["bias"] = _take(tensors, "bias", label)
    return ForeignLayer(label, "Embedding" if kind == "Embedding" and "bias" not in params else "Affine", params)


def _cells(tensors: dict[str, Any], label: str) -> list[ForeignLayer]:
    depth = next(level for level in count(1) if f"weight_ih_l{level}" not in tensors)
    cells = []
    for suffix in cell_names(depth, "weight_ih_l0_reverse" in tensors):
        names = ["weight_ih", "weight_hh"]
        names += ["weight_hr"] if f"weight_hr_{suffix}" in tensors else []
        names += ["bias_ih", "bias_hh"] if f"bias_ih_{suffix}" in tensors else []
        params = {name: _take(tensors, f"{name}_{suffix}", label) for name in names}
        rows, dim = len(params["weight_hh"]), params.get("weight_hr", params["weight_hh"]).shape[1]
        kind = cell_type(rows, dim, label)
        if any(len(params[name]) != rows for name in names if name != "weight_hr"):
            raise TNNError(f"The tensors of {suffix} in {label} disagree about its size. Check the weights.")
        options: dict[str, Any] = {"reverse": suffix.endswith("_reverse"), "dim": dim}
        if kind == "GRU":
            options |= {"reset_after": True, "activation": "tanh", "recurrent_activation": "sigmoid"}
        if kind == "LSTM":
            options["projection"] = len(params["weight_hr"]) if "weight_hr" in params else None
        cells.append(ForeignLayer(f"{suffix} of {label}", kind, params, options))
    return cells


def _add_module_options(module: Any, layers: list[ForeignLayer]) -> None:
    """A module knows what its weights do not show."""
    torch = sys.modules["torch"]
    kind = next((ours for ours, theirs in TORCH_CLASSES.items() if isinstance(module, getattr(torch.nn, theirs))), None)
    if kind is None:
        raise TNNError(
            f"{layers[0].label} is a {printable(type(module).__name__)}. Only LSTM, GRU, RNN, Linear and Embedding "
            "convert; assign other weights through net.params."
        )
    if getattr(module, "max_norm", None) is not None:
        raise TNNError(
            f"{layers[0].label} has max_norm, which TNN's Embedding cannot represent. "
            "Renormalise its rows and set max_norm to None first."
        )
    for layer in layers:
        layer.type = kind
        if kind == "RNN":
            layer.options["activation"] = module.nonlinearity


def _read_file(path: str | os.PathLike[str]) -> dict[str, np.ndarray | None]:
    try:
        tensors = safetensors.deserialize(as_path(path).read_bytes())
    except OSError as error:
        raise TNNError(f"Cannot read {printable(path)}: {error.strerror}. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise TNNError(
            f"{printable(path)} is not a whole safetensors file ({printable(error)[:200]}). TNN opens no pickles: "
            "for a .pt file, pass torch.load(path, weights_only=True) instead."
        ) from error
    return {name: _decode(**tensor) for name, tensor in tensors}


def _decode(dtype: str, shape: list[int], data: bytes) -> np.ndarray | None:
    """None for a tensor that is not of floats, which is refused only if it is needed."""
    if dtype == "BF16":  # NumPy lacks this type. It is the upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(data, _FLOAT_TYPES[dtype]).reshape(shape) if dtype in _FLOAT_TYPES else None

"""Restate one PyTorch module as TNN's layers."""

from itertools import count
from typing import Any

import numpy as np

from tnn._errors import TNNError
from tnn.interop._foreign import ForeignLayer, cell_type
from tnn.interop._torch_reader.checkpoint import SavedModule
from tnn.interop._torch_reader.modules import Settings, read_settings
from tnn.interop._torch_reader.names import CELL_TENSOR, RAW, block_type, cell_names
from tnn.interop._torch_reader.over_time import read_attention, read_conv, read_mamba
from tnn.interop._torch_reader.tensors import Tensors
from tnn.layers._regularizers import FLOAT32_EPSILON

NORMS = ("LayerNorm", "BatchNorm", "RMSNorm")


def read_layers(saved: SavedModule, kind: str | None = None) -> list[ForeignLayer]:
    """Without a live module, `kind` tells a Linear from an Embedding, whose weights look alike."""
    tensors = Tensors(saved)
    axes = tensors.read("weight", (1, 2, 3, 4, 5)).ndim if "weight" in tensors else None
    if axes and axes > 2 and (axes, kind) != (3, "Conv"):
        raise TNNError(
            f"{saved.label} has a weight of {axes} axes, as a convolution does, not the 2 axes of a Linear or an "
            "Embedding. Load a Conv1d into a layer of type Conv with from_torch, and other weights through net.params."
        )
    settings = None if saved.live is None else read_settings(saved.live, saved.label)
    kind = settings.type if settings else kind
    if any(map(CELL_TENSOR.fullmatch, saved.tensors)):
        layers = _cells(tensors, settings)
    elif block := block_type(saved.tensors):
        layers = [read_mamba(tensors) if block == "Mamba" else read_attention(tensors, settings)]
    elif axes == 3:
        layers = [read_conv(tensors, settings)]
    elif (settings and kind in NORMS) or axes == 1 or "running_mean" in tensors:
        layers = [_norm(tensors, settings, kind)]
    elif not saved.tensors:
        raise TNNError(f"{saved.label} holds no weights. If it was frozen by TorchScript, pass it as it was before.")
    else:
        layers = [_dense(tensors, kind)]
    tensors.refuse_unread()
    if saved.live is not None:
        _refuse_computed_weights(saved)
    return layers


def is_single_step(saved: SavedModule) -> bool:
    """Whether it is an LSTMCell, GRUCell or RNNCell, whose names hold no place in a stack."""
    return any(match and not match["place"] for match in map(CELL_TENSOR.fullmatch, saved.tensors))


def _dense(tensors: Tensors, kind: str | None) -> ForeignLayer:
    params = {"weight": tensors.read("weight", (2,))}
    if "bias" in tensors:
        params["bias"] = tensors.read("bias", (1,))
    is_table = kind == "Embedding" and "bias" not in params
    return ForeignLayer(tensors.label, "Embedding" if is_table else "Affine", params)


def _norm(tensors: Tensors, settings: Settings | None, kind: str | None) -> ForeignLayer:
    label, tracked = tensors.label, "running_mean" in tensors
    if kind == "BatchNorm" and not tracked:
        raise TNNError(
            f"{label} has no running statistics, by which TNN's BatchNorm normalises outside training. "
            "Only a BatchNorm1d with track_running_stats=True converts into one."
        )
    is_rms = kind == "RMSNorm" and not tracked and "bias" not in tensors
    if settings is None and not tracked and "bias" not in tensors and not is_rms:
        raise TNNError(
            f"{label} has one vector and no bias, which does not tell a LayerNorm from an RMSNorm or a PReLU. "
            "Pass the module, or if it is a LayerNorm, add a bias of zeros to the state dict."
        )
    shape = settings.normalized_shape if settings else None
    if shape and len(shape) > 1:
        raise TNNError(
            f"{label} normalises over the axes {tuple(shape)}, and TNN's {kind} over one step's vector. "
            "If they make up that vector, flatten its weights and assign them through net.params."
        )
    names = [name for name in ("weight", "bias") if name in tensors] + ["running_mean", "running_var"] * tracked
    params = {name: tensors.read(name, (1,)) for name in names}
    if not (shape := next((value.shape for value in params.values()), shape)):
        raise TNNError(f"{label} has no weights and shows no width, so there is nothing to convert. Leave it out.")
    options = {"eps": settings.eps} if settings else {}
    if is_rms:
        options = {"eps": FLOAT32_EPSILON} if settings and settings.eps is None else options
        return ForeignLayer(label, "RMSNorm", {"weight": np.ones(shape)} | params, options)
    params = {"weight": np.ones(shape), "bias": np.zeros(shape)} | params
    return ForeignLayer(label, "BatchNorm" if tracked else "LayerNorm", params, options)


def _cells(tensors: Tensors, settings: Settings | None) -> list[ForeignLayer]:
    if is_single_step(tensors.saved):  # The caller's loop decides its direction.
        return [_cell(tensors, "", tensors.label, settings)]
    depth = next(level for level in count(1) if f"weight_ih_l{level}" not in tensors)
    cells = []
    for place in cell_names(depth, "weight_ih_l0_reverse" in tensors):
        cells.append(_cell(tensors, f"_{place}", f"{place} of {tensors.label}", settings))
        cells[-1].options["reverse"] = place.endswith("_reverse")
    return cells


def _cell(tensors: Tensors, suffix: str, label: str, settings: Settings | None) -> ForeignLayer:
    names = ["weight_ih", "weight_hh"]
    names += ["weight_hr"] if f"weight_hr{suffix}" in tensors else []
    names += ["bias_ih", "bias_hh"] if f"bias_ih{suffix}" in tensors else []
    params = {name: tensors.read(name + suffix, (1,) if name.startswith("bias") else (2,)) for name in names}
    rows, dim = len(params["weight_hh"]), params.get("weight_hr", params["weight_hh"]).shape[1]
    kind = cell_type(rows, dim, label)
    if any(len(params[name]) != rows for name in names if name != "weight_hr"):
        raise TNNError(f"The tensors of {label} disagree about its size. Check the weights.")
    options: dict[str, Any] = {"dim": dim}
    if kind == "GRU":
        options["reset_after"] = True
    if kind == "LSTM":
        options["projection"] = len(params["weight_hr"]) if "weight_hr" in params else None
    if kind != "RNN":
        options |= {"activation": "tanh", "recurrent_activation": "sigmoid"}
    elif settings:
        options["activation"] = settings.nonlinearity
    return ForeignLayer(label, kind, params, options)


def _refuse_computed_weights(saved: SavedModule) -> None:
    """A module that was taken out of its weight-dropping wrapper has only the masked copy."""
    for name, parameter in saved.live.named_parameters(recurse=False):
        if parameter.grad_fn is not None and name in saved.keys and not saved.keys[name][-1].endswith(RAW):
            raise TNNError(
                f"{name} of {saved.label} was computed from another tensor, as the masked copy of weight dropout is. "
                "Pass the module that wraps it, which holds the raw weight."
            )

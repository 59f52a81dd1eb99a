"""Restate a MambaBlock, a Conv1d or a MultiheadAttention as TNN's layer."""

from typing import Any

import numpy as np

from tnn._errors import TNNError
from tnn.interop._foreign import ForeignLayer, unrepresentable
from tnn.interop._torch_reader.modules import Settings
from tnn.interop._torch_reader.names import BLOCK_TENSORS
from tnn.interop._torch_reader.tensors import Tensors


def read_mamba(tensors: Tensors) -> ForeignLayer:
    label, names = tensors.label, BLOCK_TENSORS["Mamba"]
    if "in_proj.bias" in tensors or "out_proj.bias" in tensors:
        raise unrepresentable(label, "biases on its outer projections (bias=True)")
    # With mup the norms have no weights, so only the module shows them.
    if "dt_layernorm.weight" in tensors or getattr(tensors.saved.live, "dt_layernorm", None) is not None:
        raise unrepresentable(label, "norms inside it (inner_layernorms=True)")
    axes = {"conv_weight": 3, "conv_bias": 1, "dt_bias": 1, "d": 1}
    present = [name for name in names if name != "conv_bias" or names[name] in tensors]
    params = {name: tensors.read(names[name], (axes.get(name, 2),)) for name in present}
    (inner, state), width, rank = params["a_log"].shape, len(params["out_proj"]), params["dt_proj"].shape[1]
    if not width or inner % width:
        raise unrepresentable(label, f"{inner} channels, which is no multiple of its width of {width}")
    options = {"state": state, "expand": inner // width, "conv": params["conv_weight"].shape[2], "rank": rank}
    return ForeignLayer(label, "Mamba", {"conv_bias": np.zeros(inner)} | params, options)


def read_attention(tensors: Tensors, settings: Settings | None) -> ForeignLayer:
    label, names = tensors.label, BLOCK_TENSORS["Attention"]
    if "q_proj_weight" in tensors:
        raise unrepresentable(label, "keys or values of another width (kdim, vdim)")
    if "bias_k" in tensors or (settings and settings.add_zero_attn):
        raise unrepresentable(label, "a key that belongs to no step (add_bias_kv, add_zero_attn)")
    params = {name: tensors.read(names[name], (2,)) for name in ("in_proj_weight", "out_proj_weight")}
    dim, width = len(params["out_proj_weight"]), params["in_proj_weight"].shape[1]
    if width != dim:
        raise TNNError(
            f"{label} would take {width} columns and give {dim}, but a MultiheadAttention keeps its width. "
            "Make dim the input's width, or move the weights through net.params."
        )
    for name, length in ("in_proj_bias", 3 * dim), ("out_proj_bias", dim):
        params[name] = tensors.read(names[name], (1,)) if names[name] in tensors else np.zeros(length)
    return ForeignLayer(label, "Attention", params, {"dim": dim} | ({"heads": settings.num_heads} if settings else {}))


def read_conv(tensors: Tensors, settings: Settings | None) -> ForeignLayer:
    params = {"weight": tensors.read("weight", (3,))}
    if "bias" in tensors:
        params["bias"] = tensors.read("bias", (1,))
    dim, _, kernel = params["weight"].shape
    options = {"dim": dim, "kernel": kernel} | (_conv_options(settings, kernel, tensors.label) if settings else {})
    return ForeignLayer(tensors.label, "Conv", params, options)


def _conv_options(settings: Settings, kernel: int, label: str) -> dict[str, Any]:
    (stride,), (dilation,) = settings.stride, settings.dilation
    if stride != 1:
        raise unrepresentable(label, f"a stride of {stride}")
    options, reach = {"groups": settings.groups, "dilation": dilation}, dilation * (kernel - 1)
    padding = settings.padding
    before = {"same": reach // 2, "valid": 0}[padding] if isinstance(padding, str) else padding[0]
    if not before and padding != "same":  # Its caller may pad, on either side.
        return options
    if settings.padding_mode != "zeros":
        raise unrepresentable(label, f"{settings.padding_mode} padding")
    if before % dilation or before > reach:
        raise unrepresentable(label, f"a padding of {before}, so that none of its taps lies at the output's own step")
    return options | {"ahead": (reach - before) // dilation}

"""What a live module knows that its weights do not show."""

import sys
from dataclasses import dataclass
from typing import Any

from tnn._errors import TNNError, printable
from tnn.interop._subclasses import check_not_overridden, library_class

_PACKAGE = "torch.nn.modules."
# PyTorch's classes, and our type for each.
_TYPES = {name: name for name in ("LSTM", "GRU", "RNN", "Embedding")} | {"Linear": "Affine"}
_TYPES |= {"LSTMCell": "LSTM", "GRUCell": "GRU", "RNNCell": "RNN"}
_TYPES |= {"LayerNorm": "LayerNorm", "BatchNorm1d": "BatchNorm", "SyncBatchNorm": "BatchNorm"}
_TYPES |= {"RMSNorm": "RMSNorm", "Conv1d": "Conv", "MultiheadAttention": "Attention", "MambaBlock": "Mamba"}
_OF_MAMBAPY = ("MambaBlock", "RMSNorm")
CONVERTIBLE = (
    "LSTM, GRU, RNN, their cells, Linear, Embedding, Conv1d, MultiheadAttention, LayerNorm, RMSNorm, BatchNorm1d "
    "and mambapy's MambaBlock"
)

_NEEDED = {"RNN": ["nonlinearity"], "Embedding": ["max_norm"], "BatchNorm": ["eps"], "LayerNorm": ["eps"]}
_NEEDED |= {"RMSNorm": ["eps"], "Attention": ["num_heads", "add_zero_attn"]}
_NEEDED |= {"Conv": ["stride", "dilation", "groups", "padding", "padding_mode"]}
# Tracing drops a module's attributes, and leaves them as these arguments of the operators that it recorded.
_TRACED_ARGUMENTS = {
    "aten::layer_norm": ("eps", 4),
    "aten::batch_norm": ("eps", 7),
    "aten::rms_norm": ("eps", 3),
    "aten::embedding_renorm_": ("max_norm", 2),
} | {f"aten::{name}": ("dropout", 5) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_TRACED_NONLINEARITIES = {
    f"aten::{operator}": name for name in ("tanh", "relu") for operator in (name, f"rnn_{name}", f"rnn_{name}_cell")
}


@dataclass
class Settings:
    """`type` is ours; the others are PyTorch's attributes, where the class has them."""

    type: str
    nonlinearity: str | None = None
    eps: float | None = None
    dropout: float = 0.0
    normalized_shape: tuple[int, ...] | None = None
    num_heads: int = 1
    add_zero_attn: bool = False
    stride: tuple[int] = (1,)
    dilation: tuple[int] = (1,)
    groups: int = 1
    padding: tuple[int] | str = (0,)
    padding_mode: str = "zeros"


def is_module(value: object) -> bool:
    """Whoever holds a module has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_parallel_wrapper(module: Any) -> bool:
    """Whether it is one of PyTorch's own classes that only pass calls on to their attribute `module`."""
    names = {"DataParallel", "DistributedDataParallel", "AveragedModel"}
    return library_class(module, names, ("torch.",)) is not None


def read_settings(module: Any, label: str) -> Settings:
    """Refuses a module that does not convert."""
    kind = _TYPES[_class_name(module, label)]
    names = ("nonlinearity", "eps", "max_norm", "dropout", "normalized_shape", *_NEEDED.get(kind, []))
    found = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if _is_scripted(module) and not found:
        found = _traced_settings(module)
    if missing := [name for name in _NEEDED.get(kind, []) if name not in found]:
        raise TNNError(
            f"{label} was traced, and its trace does not show its {missing[0]}. "
            "Pass the module from before tracing, or its state_dict()."
        )
    if found.pop("max_norm", None) is not None:
        raise TNNError(
            f"{label} has max_norm, which TNN's Embedding cannot represent. "
            "Renormalise its rows and set max_norm to None first."
        )
    return Settings(kind, **found)


def _is_scripted(module: Any) -> bool:
    return isinstance(module, sys.modules["torch"].jit.ScriptModule)


def _class_name(module: Any, label: str) -> str:
    if _is_scripted(module):
        # The public original_name lacks the package, and users call their own classes LSTM or LayerNorm too.
        package, _, name = module._c._type().qualified_name().rpartition(".")
        if package.startswith(f"__torch__.{_PACKAGE}") and name in _TYPES:
            return name
    elif base := library_class(module, _TYPES, (_PACKAGE,)) or library_class(module, _OF_MAMBAPY, ("mambapy.",)):
        check_not_overridden(module, base, "forward", label, "the state_dict()")
        return base.__name__
    else:
        name = type(module).__name__
    raise TNNError(
        f"{label} is a {printable(name)}, and only PyTorch's own {CONVERTIBLE} convert. If it computes what one of "
        "them does, pass the state_dict(); otherwise assign its weights through net.params."
    )


def _traced_settings(module: Any) -> dict[str, Any]:
    try:
        nodes = list(module.inlined_graph.nodes())
    except (AttributeError, RuntimeError):  # The trace never called this module.
        return {}
    found: dict[str, Any] = {}
    for node in nodes:
        if node.kind() == "aten::embedding":
            found.setdefault("max_norm", None)
        if node.kind() in _TRACED_NONLINEARITIES:
            found["nonlinearity"] = _TRACED_NONLINEARITIES[node.kind()]
        if node.kind() in _TRACED_ARGUMENTS:
            name, position = _TRACED_ARGUMENTS[node.kind()]
            arguments = [argument.toIValue() for argument in node.inputs()]
            if name == "dropout" and isinstance(arguments[position], int):  # A packed sequence is two arguments.
                position += 1
            found[name] = arguments[position]
    return found

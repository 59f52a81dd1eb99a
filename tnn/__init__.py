"""TNN: a scheduler for networks unrolled in time, with exact gradients and fused kernels."""

import importlib as _importlib
import typing as _typing

from tnn import ops
from tnn._config.lua import load_config
from tnn._errors import ConfigError, DeviceError, TNNError
from tnn._flags import Flag
from tnn._load import load
from tnn._mpi import Ranks, data_parallel
from tnn._network import Network
from tnn._optimizers import SGD, Adam, AdamW, Optimizer
from tnn._primitives.value import Value
from tnn._resources import __version__ as __version__
from tnn._sequences import Stream, batches
from tnn.layers._registry import layer
from tnn.layers._step import Step

if _typing.TYPE_CHECKING:
    from tnn import decode, interop, lm
    from tnn._check import CheckReport, check
    from tnn._fit import fit
    from tnn.interop._c_export import export_c
    from tnn.interop._onnx_export import export_onnx
else:
    # These load on first use, which keeps `import tnn` quick.
    _MODULES = ("decode", "interop", "lm")
    _HOMES = {"CheckReport": "_check", "check": "_check", "fit": "_fit"}
    _HOMES |= {"export_c": "interop._c_export", "export_onnx": "interop._onnx_export"}

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _importlib.import_module(f"tnn.{name}")
        if name in _HOMES:
            return getattr(_importlib.import_module(f"tnn.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'tnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CheckReport",
    "ConfigError",
    "DeviceError",
    "Flag",
    "Network",
    "Optimizer",
    "Ranks",
    "Step",
    "Stream",
    "TNNError",
    "Value",
    "batches",
    "check",
    "data_parallel",
    "decode",
    "export_c",
    "export_onnx",
    "fit",
    "interop",
    "layer",
    "lm",
    "load",
    "load_config",
    "ops",
]

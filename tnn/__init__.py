"""TNN: a scheduler for networks unrolled in time, with exact gradients and fused OpenCL kernels."""

from tnn import interop, lm, ops
from tnn._check import CheckReport, check
from tnn._config.lua import load_config
from tnn._errors import ConfigError, DeviceError, TNNError
from tnn._flags import Flag
from tnn._load import load
from tnn._mpi import Ranks, data_parallel
from tnn._network import Network
from tnn._optimizers import SGD, Adam, Optimizer
from tnn._primitives.value import Value
from tnn._sequences import Stream, batches
from tnn.interop._onnx_export import export_onnx
from tnn.layers._registry import layer
from tnn.layers._step import Step

__all__ = [
    "SGD",
    "Adam",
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
    "export_onnx",
    "interop",
    "layer",
    "lm",
    "load",
    "load_config",
    "ops",
]

"""Weights from PyTorch, Keras and ONNX; weights to PyTorch; whole networks to ONNX."""

from tnn.interop._keras import from_keras
from tnn.interop._onnx_export import export_onnx
from tnn.interop._onnx_import import from_onnx
from tnn.interop._torch import config_from_torch, from_torch, to_torch

__all__ = ["config_from_torch", "export_onnx", "from_keras", "from_onnx", "from_torch", "to_torch"]

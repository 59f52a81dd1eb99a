"""Weights from PyTorch, Keras and ONNX, and weights to PyTorch."""

from tnn.interop._keras import from_keras
from tnn.interop._onnx_import import from_onnx
from tnn.interop._torch_export import to_torch
from tnn.interop._torch_import import config_from_torch, from_torch

__all__ = ["config_from_torch", "from_keras", "from_onnx", "from_torch", "to_torch"]

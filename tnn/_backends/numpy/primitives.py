"""The NumPy form of the pointwise primitives, the row reductions and the random masks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tnn._backends.interface import hash_name
from tnn._primitives.value import Mask

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "stop": lambda x: x,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "maximum": np.maximum,
    "greater": lambda a, b: (a > b).astype(a.dtype),
    "where": lambda condition, yes, no: np.where(condition != 0, yes, no),
    "chain": lambda gradient, slope: np.where(gradient != 0, gradient * slope, 0),
    "row_sum": lambda x: x.sum(-1, keepdims=True),
    "row_max": lambda x: x.max(-1, keepdims=True),
}


def _mix(bits: np.ndarray, more: np.ndarray | int) -> np.ndarray:
    """Stir a number into a hash. `mix_bits` in kernels/random.cl must give the same."""
    bits = bits + np.asarray(more).astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def draw_mask(mask: Mask, seed: int, step: np.ndarray | int, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    bits = np.array([hash_name(mask.name)], np.uint32)
    for part in seed, step, row, column:
        bits = _mix(bits, part)
    return (bits >> 8 >= mask.threshold) * mask.gain

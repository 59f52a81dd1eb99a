"""One layer of another library, restated in TNN's gate order and shapes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tnn._errors import TNNError, quoted

# TNN's order, which is PyTorch's. Other libraries' orders are spelled in these letters.
GATES = {"RNN": "h", "GRU": "rzn", "LSTM": "ifgo"}
ONNX_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}
ONNX_PEEPHOLES = ("peephole_i", "peephole_o", "peephole_f")
ONNX_ACTIVATIONS = {"tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu", "softplus": "Softplus"}


@dataclass
class ForeignLayer:
    """A layer's weights, and the options that they are known to need.

    A cell has both `bias_ih` and `bias_hh`, or neither. An option that the source does not record is left out.
    """

    label: str
    type: str
    params: dict[str, np.ndarray]
    options: dict[str, Any] = field(default_factory=dict)


def reorder_gates(array: np.ndarray, have: str, want: str) -> np.ndarray:
    """`array` holds one block for each gate along its first axis, in the order `have`."""
    blocks = dict(zip(have, np.split(array, len(have)), strict=True))
    return np.concatenate([blocks[gate] for gate in want])


def cell_type(rows: int, dim: int, label: str) -> str:
    """The kind of cell whose recurrent weight has `rows` rows for `dim` units."""
    for kind, gates in GATES.items():
        if dim and rows == len(gates) * dim:
            return kind
    raise TNNError(f"{label} is no LSTM, GRU or RNN: it has {rows} gate values for {dim} units. Check the weights.")


def float_array(value: Any, axes: tuple[int, ...], label: str) -> np.ndarray:
    """An array or tensor of floats with one of the given numbers of axes, as float64."""
    if hasattr(value, "detach") and value.is_floating_point():  # A PyTorch tensor, of any precision, on any device.
        value = value.detach().cpu().double()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TNNError(f"{label} must be an array of floats, not {quoted(value)}.") from error
    if array.dtype.kind != "f" or array.ndim not in axes:
        raise TNNError(
            f"{label} must hold floats on {' or '.join(map(str, axes))} axes, but it is {array.dtype} {array.shape}."
        )
    return array.astype(np.float64)

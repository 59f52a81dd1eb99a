"""One layer of another library, restated in TNN's gate order and shapes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tnn._errors import TNNError, printable

# TNN's order, which is PyTorch's. Other libraries' orders are spelled in these letters.
GATES = {"RNN": "h", "GRU": "rzn", "LSTM": "ifgo"}
ONNX_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}
ONNX_PEEPHOLES = ("peephole_i", "peephole_o", "peephole_f")
ONNX_ACTIVATIONS = {"tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu", "softplus": "Softplus"}
HARD_SIGMOID_SLOPE = 1 / 6


@dataclass
class ForeignLayer:
    """A layer's weights, and the options that they are known to need.

    A cell has both `bias_ih` and `bias_hh`, or neither. An option that the source does not record is left out.
    `then` is an activation that the source applies to the result, for which TNN needs a second layer.
    """

    label: str
    type: str
    params: dict[str, np.ndarray]
    options: dict[str, Any] = field(default_factory=dict)
    then: str | None = None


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


def adopt_hard_sigmoid(cell: ForeignLayer, option: str, slope: float) -> None:
    """Restate a cell whose `option` is a hard sigmoid of any slope in terms of TNN's, by scaling what it is given."""
    cell.options[option] = "hard_sigmoid"
    if np.float32(slope) == np.float32(HARD_SIGMOID_SLOPE):
        return
    if cell.type == "LSTM" and option == "activation":  # It is also applied to c, which no weight scales.
        raise unrepresentable(cell.label, f"a hard sigmoid of slope {slope:.3g}, not 1/6, as its activation")
    factor, scaled = slope / HARD_SIGMOID_SLOPE, "hn" if option == "activation" else "rzifo"
    factors = [factor if gate in scaled else 1.0 for gate in GATES[cell.type]]
    for name, value in cell.params.items():
        rows = factor if name in ONNX_PEEPHOLES else np.repeat(factors, len(value) // len(factors))
        cell.params[name] = (value.T * rows).T


def unrepresentable(label: str, feature: str) -> TNNError:
    return TNNError(
        f"{label} has {feature}, which TNN's built-in layers cannot represent. "
        "Write it as a layer of your own, and assign its weights through net.params."
    )


def float_array(value: Any, axes: tuple[int, ...], label: str) -> np.ndarray:
    """An array or tensor of floats with one of the given numbers of axes, as float64."""
    try:
        if hasattr(value, "detach"):  # A PyTorch tensor, of any precision, on any device.
            value = value.detach().cpu()
            value = (value.double() if value.is_floating_point() else value).numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TNNError(
            f"{label} cannot be read as an array ({printable(error)[:200]}). "
            "Pass a dense tensor of floats that holds its values: not a meta, lazy, sparse or quantised one."
        ) from error
    if array.dtype.name.startswith(("bfloat16", "float8")):  # From ml_dtypes, which NumPy does not count as floats.
        array = array.astype(np.float32)
    if array.dtype.kind != "f" or array.ndim not in axes:
        remedy = "Check the weights" if array.dtype.kind == "f" else "Turn quantised weights into floats first"
        raise TNNError(
            f"{label} must hold floats on {' or '.join(map(str, axes))} axes, but it is {array.dtype} {array.shape}. "
            f"{remedy}."
        )
    return array.astype(np.float64)

"""The lists that Keras's `get_weights()` returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tnn._errors import TNNError
from tnn.interop._foreign import GATES, ForeignLayer, cell_type, float_array, reorder_gates

_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "ifgo"}


def dense_from_list(weights: Any, label: str) -> ForeignLayer:
    _check_count(weights, (1, 2), label, "a Dense has a kernel and perhaps a bias")
    params = {"weight": float_array(weights[0], (2,), f"The kernel in {label}").T}
    if len(weights) == 2:
        params["bias"] = float_array(weights[1], (1,), f"The bias in {label}")
    return ForeignLayer(label, "Affine", params)


def embedding_from_list(weights: Any, label: str) -> ForeignLayer:
    _check_count(weights, (1,), label, "an Embedding has one table")
    return ForeignLayer(label, "Embedding", {"weight": float_array(weights[0], (2,), f"The table in {label}")})


def cell_from_list(weights: Any, label: str) -> ForeignLayer:
    _check_count(weights, (2, 3), label, "a cell has a kernel, a recurrent kernel and perhaps a bias")
    params = {
        "weight_ih": float_array(weights[0], (2,), f"The kernel in {label}").T,
        "weight_hh": float_array(weights[1], (2,), f"The recurrent kernel in {label}").T,
    }
    rows, dim = params["weight_hh"].shape
    kind = cell_type(rows, dim, label)
    options: dict[str, Any] = {"dim": dim} | ({"projection": None} if kind == "LSTM" else {})
    if len(weights) == 3:
        bias = float_array(weights[2], (1, 2) if kind == "GRU" else (1,), f"The bias in {label}")
        # Only a GRU that resets after the product has two biases, so their number tells the variant.
        if kind == "GRU":
            options["reset_after"] = bias.ndim == 2
        if bias.shape not in ((rows,), (2, rows)):
            raise TNNError(f"The bias in {label} has the shape {bias.shape}, not {rows} columns. Check the weights.")
        params["bias_ih"], params["bias_hh"] = bias if bias.ndim == 2 else (bias, np.zeros(rows))
    if len(params["weight_ih"]) != rows:
        raise TNNError(f"The two kernels in {label} differ in their number of columns. Keep Keras's order and shapes.")
    params = {name: reorder_gates(value, _GATES[kind], GATES[kind]) for name, value in params.items()}
    return ForeignLayer(label, kind, params, options)


def _check_count(weights: Sequence[Any], counts: tuple[int, ...], label: str, expected: str) -> None:
    if len(weights) not in counts:
        raise TNNError(
            f"Found {len(weights)} array(s) in {label}, but {expected}. "
            "Pass one plain Keras layer, or the list from its get_weights()."
        )

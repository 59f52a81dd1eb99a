"""What a file of an earlier format version means in today's terms."""

from typing import Any

# Release 1.0 did not list the built-in types that a file uses. These were all that it had.
_TYPES_OF_1_0 = """
    Abs Add Affine BatchNorm Bias Combiner Concat Constant Divide Dropout Embedding Exp GRU Identity LSTM LayerNorm Log
    MSE Maximum Mean Multiply Parameter RNN ReLU Reciprocal Repeat SELU Scale Sigmoid SigmoidCE Softmax SoftmaxCE
    Softplus Split Sqrt Square StopGradient Subtract Tanh Transpose
"""


def migrated(description: dict[str, Any]) -> dict[str, Any]:
    """It has not been checked yet, so what has a wrong form is left as it is."""
    if description["version"] > 1:
        return description
    description = {"noise_counter": 0, "built_in_types": _TYPES_OF_1_0.split()} | description
    if isinstance(built_in := description["built_in_types"], list) and "DeltaNet" in built_in:
        description["config"] = as_version_1_meant(description.get("config"))
    return description


def as_version_1_meant(table: Any) -> Any:
    """There DeltaNet did not scale its query."""
    if not (isinstance(table, dict) and isinstance(table.get("layers"), dict)):
        return table
    return table | {
        "layers": {
            name: {"scale": 1} | layer
            if isinstance(layer, dict) and layer.get("type") == "DeltaNet"
            else as_version_1_meant(layer)
            for name, layer in table["layers"].items()
        }
    }

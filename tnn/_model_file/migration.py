"""What a file of an earlier format version means in today's terms."""

from typing import Any

from tnn._config.migration import as_version_1_meant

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

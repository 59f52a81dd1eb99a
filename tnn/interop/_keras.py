"""Weights from Keras."""

from collections.abc import Sequence
from typing import Any

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn.interop._foreign import ForeignLayer, adopt_hard_sigmoid
from tnn.interop._keras_layers import HARD_SIGMOID_SLOPES, read_layers
from tnn.interop._keras_weights import cell_from_list, dense_from_list, embedding_from_list
from tnn.interop._network_layers import LayerNames, NetworkLayer, assign, at_one_rate, find, network_layers, pair


def from_keras(net: BaseNetwork, source: Any, layers: LayerNames, *, keras_version: int | None = None) -> None:
    """Copy the weights of a Keras recurrent layer, Dense or Embedding into a layer of `net`.

    `source` is the Keras layer, or the list from its `get_weights()`. A list shows neither activations nor
    direction, so only a layer has those checked. For a Bidirectional, name the forward and the reverse layer.
    Keras 2 and 3 mean different functions by "hard_sigmoid", so a list for such a cell needs `keras_version`.

        from_keras(net, gru.get_weights(), "gru")
    """
    ours, is_layer = at_one_rate(find(network_layers(net), layers)), hasattr(source, "get_weights")
    if keras_version not in (None, *HARD_SIGMOID_SLOPES):
        raise TNNError(f"keras_version must be 2 or 3, not {quoted(keras_version)}.")
    if keras_version and is_layer:
        raise TNNError("A layer shows its version of Keras. Leave keras_version out, or pass its get_weights().")
    pairs = pair(read_layers(source) if is_layer else _read_list(source, ours[0].type), ours)
    if not is_layer:
        for cell, layer in pairs:
            _settle_hard_sigmoids(cell, layer, keras_version)
    assign(net, pairs)


def _read_list(weights: Any, kind: str) -> list[ForeignLayer]:
    """`kind` is the type of the layer that they go into: a Dense's kernel and an Embedding's table look alike."""
    if not isinstance(weights, Sequence) or isinstance(weights, str | bytes):
        raise TNNError(
            f"Expected a Keras layer, or the list from its get_weights(), not {quoted(weights)}. "
            "Open a saved model with Keras first."
        )
    if kind in ("Affine", "Embedding"):
        return [(dense_from_list if kind == "Affine" else embedding_from_list)(weights, "the list of Keras weights")]
    if len(weights) not in (4, 6):
        return [cell_from_list(weights, "the list of Keras weights")]
    half = len(weights) // 2
    forward = cell_from_list(weights[:half], "the first half of a Bidirectional's list")
    backward = cell_from_list(weights[half:], "the second half of a Bidirectional's list")
    forward.options["reverse"], backward.options["reverse"] = False, True
    return [forward, backward]


def _settle_hard_sigmoids(cell: ForeignLayer, layer: NetworkLayer, version: int | None) -> None:
    for option in ("activation", "recurrent_activation"):
        if layer.options.get(option) != "hard_sigmoid":
            continue
        if version is None:
            raise TNNError(
                f'The layer {quoted(layer.name)} has {option} = "hard_sigmoid", whose slope is 0.2 in Keras 2 and 1/6 '
                "in Keras 3, and a list of weights does not show which. Pass keras_version=2 or 3, or the Keras layer."
            )
        adopt_hard_sigmoid(cell, option, HARD_SIGMOID_SLOPES[version])

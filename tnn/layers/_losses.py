"""Losses. Where one does not count is decided outside its definition, by rule for all of them."""

import numpy as np

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.value import Value
from tnn.layers._options import NotNegative, Share
from tnn.layers._registry import layer
from tnn.layers._step import Step


@layer("SoftmaxCE", indices=["label"], loss=True)
def softmax_cross_entropy(
    step: Step, logits: Value, label: Value, *, label_smoothing: Share = 0.0, weights: list[NotNegative] | None = None
) -> Value:
    if weights and len(weights) != logits.width:
        raise ConfigError(f"it has {len(weights)} weights for {logits.width} logits. Give one for each class.")
    shifted = logits - ops.stop_gradient(ops.max(logits))
    is_label = ops.one_hot(label, logits.width)
    chosen = ops.sum(ops.where(is_label, shifted, 0.0))
    log_total = ops.log(ops.sum(ops.exp(shifted)))
    loss = log_total - chosen
    if weights:
        loss *= ops.sum(is_label * np.array(weights))
    if not label_smoothing:
        return loss
    if weights:
        of_all = float(np.mean(weights)) * log_total - ops.mean(shifted * np.array(weights))
    else:
        of_all = log_total - ops.mean(shifted)
    return (1 - label_smoothing) * loss + label_smoothing * of_all


@layer("MSE", loss=True, same_width=True)
def mean_squared_error(step: Step, x: Value, target: Value) -> Value:
    return ops.mean((x - target) * (x - target))


@layer("SigmoidCE", loss=True, same_width=True)
def sigmoid_cross_entropy(step: Step, x: Value, target: Value) -> Value:
    return ops.mean(ops.softplus(x) - x * target)

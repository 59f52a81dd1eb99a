"""Losses. Where one does not count is decided outside its definition, by rule for all of them."""

from tnn import ops
from tnn._primitives.value import Value
from tnn.layers._registry import layer
from tnn.layers._step import Step


@layer("SoftmaxCE", indices=["label"], loss=True)
def softmax_cross_entropy(step: Step, logits: Value, label: Value) -> Value:
    shifted = logits - ops.stop_gradient(ops.max(logits))
    chosen = ops.sum(ops.where(ops.one_hot(label, logits.width), shifted, 0.0))
    return ops.log(ops.sum(ops.exp(shifted))) - chosen


@layer("MSE", loss=True, same_width=True)
def mean_squared_error(step: Step, x: Value, target: Value) -> Value:
    return ops.mean((x - target) * (x - target))


@layer("SigmoidCE", loss=True, same_width=True)
def sigmoid_cross_entropy(step: Step, x: Value, target: Value) -> Value:
    return ops.mean(ops.softplus(x) - x * target)

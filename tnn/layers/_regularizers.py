"""Dropout and the norms."""

from typing import Literal

from tnn import ops
from tnn._primitives.reductions import ChunkSum, StepSum
from tnn._primitives.value import Value, node_of, value_of
from tnn.layers._options import NotNegative, Probability
from tnn.layers._registry import layer
from tnn.layers._step import Step

_MOMENTUM = 0.1
FLOAT32_EPSILON = 2.0**-23


@layer("Dropout", same_width=True)
def dropout(step: Step, x: Value, *, rate: Probability = 0.5, locked: bool = False) -> Value:
    return step.dropout(x, rate, locked=locked)


@layer("LayerNorm", same_width=True)
def layer_norm(step: Step, x: Value, *, eps: NotNegative = 1e-5) -> Value:
    return ops.normalize(x, eps) * step.vector("weight", x.width, 1.0) + step.vector("bias", x.width)


@layer("RMSNorm", same_width=True)
def rms_norm(step: Step, x: Value, *, eps: NotNegative = FLOAT32_EPSILON) -> Value:
    return x * (1 / ops.sqrt(ops.mean(x * x) + eps)) * step.vector("weight", x.width, 1.0)


def _total(x: Value, over: str) -> Value:
    return value_of((StepSum() if over == "step" else ChunkSum()).of(node_of(x)))


@layer("BatchNorm", same_width=True)
def batch_norm(step: Step, x: Value, *, eps: NotNegative = 1e-5, over: Literal["step", "chunk"] = "step") -> Value:
    mean = running_mean = step._statistic("running_mean", x.width, 0.0)
    variance = running_var = step._statistic("running_var", x.width, 1.0)
    if step.training:
        count = _total(step.constant(1), over)
        mean = _total(x, over) / ops.maximum(count, 1.0)
        variance = _total((x - mean) * (x - mean), over) / ops.maximum(count, 1.0)
        # A step's rows share a weight of 1 among them, so each step with two or more rows counts once.
        enough = count > 1
        weight = _total(ops.where(enough, 1 / count, 0.0), "chunk")
        for running, seen in (running_mean, mean / count), (running_var, variance / (count - 1)):
            average = _total(ops.where(enough, seen, 0.0), "chunk") / weight
            step._assign(running, ops.where(weight > 0, running + _MOMENTUM * (average - running), running))
    normal = (x - mean) / ops.sqrt(variance + eps)
    return normal * step.vector("weight", x.width, 1.0) + step.vector("bias", x.width)

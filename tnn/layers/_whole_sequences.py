"""Layers that change the rate: by a factor, or to one result for each sequence."""

from typing import Literal

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.arithmetic import at_every_step, compute
from tnn._primitives.rates import CtcLoss, over_sequence
from tnn._primitives.value import Value, node_of, value_of
from tnn.layers._options import Count, Size
from tnn.layers._registry import layer
from tnn.layers._step import Step


@layer("Subsample", same_width=True)
@layer("Upsample", same_width=True)
def resample(step: Step, x: Value, *, every: Size) -> Value:
    """`_graph/rates.py` gives the layer its new rate, and any layer reads its inputs at its own."""
    return x


@layer("Pool", same_width=True)
def pool(step: Step, x: Value, *, mode: Literal["last", "mean", "max"]) -> Value:
    if mode != "mean":
        return value_of(over_sequence(node_of(x), mode))
    total, count = (value_of(over_sequence(node_of(term), "sum")) for term in (x, step.constant(1)))
    return total / ops.maximum(count, 1.0)


@layer("CTC", indices=["labels"], loss=True)
def ctc(step: Step, logits: Value, labels: Value, *, blank: Count = 0, zero_infinity: bool = False) -> Value:
    if blank >= logits.width:
        raise ConfigError(f"its blank is {blank}, but its logits have {logits.width} columns. Name one of those.")
    scores = (at_every_step(node_of(value)) for value in (ops.log_softmax(logits), labels))
    return value_of(compute(CtcLoss(blank, zero_infinity), *scores))

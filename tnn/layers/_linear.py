"""Layers that apply one parameter or two."""

from tnn._primitives.value import Value
from tnn.layers._options import Probability, Size
from tnn.layers._registry import layer
from tnn.layers._step import Step


@layer("Embedding", indices=["ids"])
def embedding(step: Step, ids: Value, *, vocab: Size, word_dropout: Probability = 0.0) -> Value:
    return step.embed(ids, "weight", vocab, step.dim, word_dropout=word_dropout)


@layer("Affine")
def affine(
    step: Step, x: Value, *, bias: bool = True, transpose: bool = False, drop_connect: Probability = 0.0
) -> Value:
    y = step.linear(x, "weight", step.dim, transpose=transpose, drop_connect=drop_connect)
    return y + step.vector("bias", step.dim) if bias else y


@layer("Scale", same_width=True)
def scale(step: Step, x: Value) -> Value:
    return x * step.vector("weight", x.width, 1.0)


@layer("Bias", same_width=True)
def add_bias(step: Step, x: Value) -> Value:
    return x + step.vector("bias", x.width)


@layer("Parameter")
def parameter(step: Step) -> Value:
    return step.vector("value", step.dim)

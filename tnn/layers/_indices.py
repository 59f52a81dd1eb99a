"""Layers that compute an index."""

from tnn import ops
from tnn._primitives.arithmetic import AsIndex
from tnn._primitives.types import INDEX
from tnn._primitives.value import Value, apply
from tnn.layers._options import NotNegative, Share
from tnn.layers._registry import layer
from tnn.layers._step import Step


@layer("Argmax", outputs=["ids"], widths=lambda _: [INDEX])
def argmax(step: Step, x: Value) -> Value:
    return ops.argmax(x)


@layer("Sample", outputs=["ids"], widths=lambda _: [INDEX])
def sample(step: Step, x: Value, *, temperature: NotNegative = 1.0) -> Value:
    """With Gumbel noise added, the largest column is a draw from the softmax. Scaling the noise cannot overflow x."""
    return ops.argmax(x - temperature * ops.log(-ops.log(step.noise("gumbel", x.width, "uniform"))))


@layer("Select", outputs=["ids"], indices=["given", "own"], widths=lambda _: [INDEX])
def select(step: Step, given: Value, own: Value, *, rate: Share = 0.0) -> Value:
    takes_own = given < 0
    if rate and step.training:
        takes_own = ops.where(own < 0, takes_own, takes_own + (step.noise("choice", 1, "uniform") < rate))
    return apply(AsIndex(), ops.where(takes_own, own, given))

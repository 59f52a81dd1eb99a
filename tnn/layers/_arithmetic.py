"""Layers that work column by column, with no parameters."""

from collections.abc import Callable
from functools import reduce
from typing import Literal

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.value import Value
from tnn.layers._registry import layer
from tnn.layers._step import Step

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _selu(x: Value) -> Value:
    return _SELU_SCALE * ops.where(x > 0, x, _SELU_ALPHA * (ops.exp(x) - 1))


def _hard_sigmoid(x: Value) -> Value:
    return ops.minimum(1.0, ops.relu(x / 6 + 0.5))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Sigmoid": ops.sigmoid,
    "Tanh": ops.tanh,
    "ReLU": ops.relu,
    "SELU": _selu,
    "Softplus": ops.softplus,
    "Softmax": ops.softmax,
    "LogSoftmax": ops.log_softmax,
    "SiLU": ops.silu,
    "GELU": ops.gelu,
    "Square": lambda x: x * x,
    "Sqrt": ops.sqrt,
    "Reciprocal": lambda x: 1 / x,
    "Exp": ops.exp,
    "Log": ops.log,
    "Abs": ops.abs,
    "Identity": lambda x: x,
    "StopGradient": ops.stop_gradient,
}

Activation = Literal["tanh", "sigmoid", "hard_sigmoid", "relu", "selu", "softplus", "identity"]
ACTIVATIONS = {name.lower(): function for name, function in _FUNCTIONS.items()} | {"hard_sigmoid": _hard_sigmoid}


def _register_function(name: str, function: Callable[[Value], Value]) -> None:
    @layer(name, same_width=True)
    def define(step: Step, x: Value) -> Value:
        return function(x)


for _name, _function in _FUNCTIONS.items():
    _register_function(_name, _function)


@layer("Add", same_width=True)
def add(step: Step, *xs: Value) -> Value:
    return reduce(Value.__add__, xs)


@layer("Multiply", same_width=True)
def multiply(step: Step, *xs: Value) -> Value:
    return reduce(Value.__mul__, xs)


@layer("Maximum", same_width=True)
def maximum(step: Step, *xs: Value) -> Value:
    return reduce(ops.maximum, xs)


@layer("Combiner", same_width=True)
def combiner(step: Step, *xs: Value, weights: list[float]) -> Value:
    if len(weights) != len(xs):
        raise ConfigError(f"it has {len(weights)} weights for {len(xs)} inputs. Give one weight for each input.")
    return reduce(Value.__add__, (weight * x for weight, x in zip(weights, xs, strict=True)))


@layer("Subtract", same_width=True)
def subtract(step: Step, a: Value, b: Value, /) -> Value:
    return a - b


@layer("Divide", same_width=True)
def divide(step: Step, a: Value, b: Value, /) -> Value:
    return a / b


@layer("Constant")
def constant(step: Step, *, value: float | list[float] = 0.0) -> Value:
    if isinstance(value, float):
        return step.constant(value, step.dim)
    return ops.concat(*(step.constant(number) for number in value))

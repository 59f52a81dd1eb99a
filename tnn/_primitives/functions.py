"""Pointwise functions, with their slopes written as a layer's author would."""

import math
from abc import abstractmethod

from tnn._primitives.arithmetic import Pointwise, chain_rule
from tnn._primitives.node import Node
from tnn._primitives.value import Value, apply, node_of, value_of


class Function(Pointwise, listed=False):
    is_dear = True

    @abstractmethod
    def slope(self, x: Value, y: Value) -> Value:
        """dy / dx. Prefer `y` to `x`, so that the backward pass needs only one of them."""

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return chain_rule(gradient, node_of(self.slope(value_of(y.args[0]), value_of(y))))


class Exp(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return y


class Expm1(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return apply(Exp(), x)


class Log1p(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return 1 / (1 + x)


class Erf(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return 2 / math.sqrt(math.pi) * apply(Exp(), -(x * x))


class Sqrt(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return 0.5 / y


class Abs(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return (x > 0) - (x < 0)


class Sin(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return apply(Cos(), x)


class Cos(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return -apply(Sin(), x)


class Arctan(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return 1 / (1 + x * x)


class Sigmoid(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return y * (1 - y)


class Tanh(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return 1 - y * y


class Softplus(Function):
    def slope(self, x: Value, y: Value) -> Value:
        return apply(Sigmoid(), x)

"""The stand-in for `t`: a number that knows its value at each step to come, and notes how the body uses it."""

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, repeat
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from tnn.torch._nested import leaves, mapped

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_OTHER_OPERATORS = "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"
AS_A_NUMBER = "takes the step's number as a plain number"
NUMBERS = int, float, np.number, np.bool_


class Step(Protocol):
    alike: int

    def holds_while(self, values: Iterable[object], cause: str) -> None:
        """The step is like this one only as long as the values are like the first."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...


class Varying:
    """Arithmetic gives another. Any other use gives this step's answer, and tells the step for how long that holds.

    It is no subclass of int, since C code would read such a one without a word.
    """

    __slots__ = "step", "values"

    def __init__(self, values: Sequence[Any], step: Step) -> None:
        self.values, self.step = values, step

    def pinned(self) -> Any:
        self.step.holds_while(self.values, AS_A_NUMBER)
        return self.values[0]

    def __bool__(self) -> bool:
        self.step.holds_while(map(bool, self.values), "branches on the step's number")
        return bool(self.values[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.values[0])

    def __getattr__(self, name: str) -> Any:
        getattr(self.values[0], name)  # To ask for what it lacks is no use of its value.
        return getattr(self.pinned(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return varying_in((args, kwargs))[0].step.call(function, *args, **kwargs or {})

    def __array_ufunc__(self, function: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.step.call(function if method == "__call__" else getattr(function, method), *args, **kwargs)


def varying_in(value: Any) -> list[Varying]:
    return [leaf for leaf in leaves(value) if type(leaf) is Varying]


def pinned(value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(pinned, (value.start, value.stop, value.step)))
    return mapped(Varying.pinned, value, kind=Varying) if varying_in(value) else value


def present(value: Any) -> Any:
    """With this step's numbers, for what no later step depends on."""
    return mapped(lambda own: own.values[0], value, kind=Varying) if varying_in(value) else value


def at_each_step(function: Callable[..., Any], *args: Any) -> Any:
    """Of numbers, of which some vary. A later step's error is for that step to raise."""
    step = varying_in(args)[-1].step
    if not all(isinstance(own, NUMBERS) and (type(own) is not Varying or own.step is step) for own in args):
        return function(*map(pinned, args))
    values: list[Any] = []
    columns = (own.values if type(own) is Varying else repeat(own) for own in args)
    try:
        with np.errstate(all="ignore"):
            values.extend(islice(map(function, *columns), step.alike))
    except (ArithmeticError, ValueError):
        if not values:
            raise
    step.holds_while([*map(type, values), None], "works out a number from the step's that changes its type")
    return Varying(values, step) if isinstance(values[0], NUMBERS) else function(*map(pinned, args))


def _operator(function: Callable[..., Any], way: int) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        return NotImplemented if isinstance(args[-1], Tensor) else at_each_step(function, *args[::way])

    return method


for _name in _ARITHMETIC + _OTHER_OPERATORS:
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, f"__{_name}__"), 1))
for _name in _ARITHMETIC:
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), -1))
for _function in operator.index, int, float, hash, str, repr, format, round, divmod:
    setattr(Varying, f"__{_function.__name__}__", lambda self, *args, own=_function: own(self.pinned(), *args))
numbers.Number.register(Varying)

"""Checks a layer's options against the annotations of its definition."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tnn._primitives.types import LARGEST_SIZE


@dataclass(frozen=True)
class Within:
    holds: Callable[[Any], bool]
    description: str


Size = Annotated[int, Within(lambda size: 1 <= size <= LARGEST_SIZE, f"a whole number from 1 to {LARGEST_SIZE:,}")]
Count = Annotated[int, Within(lambda count: 0 <= count <= LARGEST_SIZE, f"a whole number from 0 to {LARGEST_SIZE:,}")]
Probability = Annotated[float, Within(lambda p: 0 <= p < 1, "a number from 0 up to, but not including, 1")]
Share = Annotated[float, Within(lambda share: 0 <= share <= 1, "a number from 0 to 1")]
NotNegative = Annotated[float, Within(lambda number: number >= 0, "a number that is 0 or more")]

_LARGEST_FLOAT32 = 3.4e38
_PLAIN = {bool: "true or false", int: "a whole number", float: "a finite number", str: "a string"}


def convert(value: Any, annotation: Any) -> Any:
    """The value as the annotated type; ValueError if it is not one. Unknown annotations accept anything."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        converted = convert(value, arguments[0])
        if all(rule.holds(converted) for rule in arguments[1:] if isinstance(rule, Within)):
            return converted
    elif origin in (Union, UnionType):
        for choice in arguments:
            try:
                return convert(value, choice)
            except ValueError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is list:
        if isinstance(value, list) and value:
            return [convert(item, arguments[0]) for item in value]
    elif annotation in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and abs(value) < _LARGEST_FLOAT32 and (annotation is float or value == math.floor(value)):
            return annotation(value)
    elif annotation not in (bool, str, NoneType) or isinstance(value, annotation):
        return value
    raise ValueError(value)


def describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return arguments[1].description if isinstance(arguments[1], Within) else describe(arguments[0])
    if origin in (Union, UnionType):
        return ", or ".join(describe(choice) for choice in arguments if choice is not NoneType)
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in arguments)
    if origin is list:
        return f"a list, each item {describe(arguments[0])}"
    return _PLAIN.get(annotation, "any value")

"""Tuples, lists, dicts and dataclasses within each other, taken apart and put together again."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Tensor):
        return None
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any) -> list[Any]:
    items = _items(value)
    return [value] if items is None else [leaf for _, item in items for leaf in leaves(item)]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def outline(value: Any) -> Hashable:
    """Equal for values that are nested alike. Tuples and lists count as one."""
    items = _items(value)
    return None if items is None else tuple((key, outline(item)) for key, item in items)


def described(value: Any) -> str:
    if (items := _items(value)) is None:
        return "tensor" if isinstance(value, Tensor) else type(value).__name__
    return f"({', '.join(f'{key}: ' * isinstance(key, str) + described(item) for key, item in items)})"


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy, with the function applied to each tensor."""
    if (items := _items(value)) is None:
        return function(value) if isinstance(value, Tensor) else value
    new = [mapped(function, item) for _, item in items]
    if isinstance(value, tuple):
        return value._make(new) if hasattr(value, "_make") else type(value)(new)
    value, put = copy.copy(value), object.__setattr__ if dataclasses.is_dataclass(value) else type(value).__setitem__
    for (key, _), item in zip(items, new, strict=True):
        put(value, key, item)
    return value


def refilled(value: Any, tensors: Iterator[Tensor]) -> Any:
    return mapped(lambda _: next(tensors), value)

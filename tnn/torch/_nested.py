"""Tuples, lists, dicts and dataclasses within each other, taken apart and put together again."""

import copy
import dataclasses
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

from torch import Tensor

Path = tuple[Hashable, ...]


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


def leaves_by_path(value: Any, path: Path = ()) -> dict[Path, Any]:
    if (items := _items(value)) is None:
        return {path: value}
    return {own: leaf for key, item in items for own, leaf in leaves_by_path(item, (*path, key)).items()}


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def containers_in(value: Any) -> list[Any]:
    items = _items(value)
    return [] if items is None else [value, *(own for _, item in items for own in containers_in(item))]


def outline(value: Any) -> Hashable:
    """Equal for values that are nested alike. Tuples and lists count as one."""
    items = _items(value)
    return None if items is None else tuple((key, outline(item)) for key, item in items)


def described(value: Any) -> str:
    if (items := _items(value)) is None:
        return "tensor" if isinstance(value, Tensor) else type(value).__name__
    return f"({', '.join(f'{key}: ' * isinstance(key, str) + described(item) for key, item in items)})"


def mapped(function: Callable[[Any], Any], value: Any, in_place: Container[int] = (), kind: type = Tensor) -> Any:
    """With the function applied to each tensor. Containers are copied, but for those whose ids are `in_place`."""
    if (items := _items(value)) is None:
        return function(value) if isinstance(value, kind) else value
    new = [mapped(function, item, in_place, kind) for _, item in items]
    if id(value) in in_place and all(own is item for own, (_, item) in zip(new, items, strict=True)):
        return value
    if isinstance(value, tuple):
        return value._make(new) if hasattr(value, "_make") else type(value)(new)
    value = value if id(value) in in_place else copy.copy(value)
    put = object.__setattr__ if dataclasses.is_dataclass(value) else type(value).__setitem__
    for (key, _), item in zip(items, new, strict=True):
        put(value, key, item)
    return value


def refilled(value: Any, tensors: Iterator[Tensor], in_place: Container[int] = ()) -> Any:
    return mapped(lambda _: next(tensors), value, in_place)


def snapshot(value: Any) -> Any:
    """The same tensors, in containers that nothing else can change."""
    return mapped(lambda tensor: tensor, value)

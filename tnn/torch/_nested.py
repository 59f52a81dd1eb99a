"""Tuples, lists, dicts and dataclasses within each other, taken apart and put together again."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

from torch import Tensor

Path = tuple[Hashable, ...]
_DEEPEST = 8  # It ends a cycle.


def _items(value: Any, depth: int) -> list[tuple[Any, Any]] | None:
    """None for a leaf. So is what could not be put together again."""
    kind = type(value)
    if kind is Tensor or depth > _DEEPEST:
        return None
    if isinstance(value, tuple):
        is_known = (
            kind is tuple
            or hasattr(kind, "n_fields")
            or (hasattr(kind, "_make") and not getattr(value, "__dict__", None))
        )
        return list(enumerate(value)) if is_known else None
    if isinstance(value, list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items()) if kind.__setitem__ is dict.__setitem__ or isinstance(value, OrderedDict) else None
    if dataclasses.is_dataclass(kind):
        names = dict.fromkeys([*(field.name for field in dataclasses.fields(value)), *getattr(value, "__dict__", ())])
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def leaves(value: Any, depth: int = 0) -> list[Any]:
    items = _items(value, depth)
    return [value] if items is None else [leaf for _, item in items for leaf in leaves(item, depth + 1)]


def leaves_by_path(value: Any, path: Path = ()) -> dict[Path, Any]:
    if (items := _items(value, len(path))) is None:
        return {path: value}
    return {own: leaf for key, item in items for own, leaf in leaves_by_path(item, (*path, key)).items()}


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def containers_in(value: Any, depth: int = 0) -> list[Any]:
    items = _items(value, depth)
    return [] if items is None else [value, *(own for _, item in items for own in containers_in(item, depth + 1))]


def outline(value: Any, depth: int = 0) -> Hashable:
    """Equal for values that are nested alike. Tuples and lists count as one."""
    items = _items(value, depth)
    return None if items is None else tuple((key, outline(item, depth + 1)) for key, item in items)


def described(value: Any, depth: int = 0) -> str:
    if (items := _items(value, depth)) is None:
        return "tensor" if isinstance(value, Tensor) else type(value).__name__
    return f"({', '.join(f'{key}: ' * isinstance(key, str) + described(item, depth + 1) for key, item in items)})"


def mapped(
    function: Callable[[Any], Any], value: Any, in_place: Container[int] = (), kind: type = Tensor, depth: int = 0
) -> Any:
    """With the function applied to each tensor. Containers are copied, but for those whose ids are `in_place`."""
    if (items := _items(value, depth)) is None:
        return function(value) if isinstance(value, kind) else value
    new = [mapped(function, item, in_place, kind, depth + 1) for _, item in items]
    if id(value) in in_place and all(own is item for own, (_, item) in zip(new, items, strict=True)):
        return value
    if isinstance(value, tuple):
        return value._make(new) if hasattr(value, "_make") else type(value)(new)
    value = value if id(value) in in_place else copy.copy(value)
    put = type(value).__setitem__ if isinstance(value, list | dict) else object.__setattr__
    for (key, _), item in zip(items, new, strict=True):
        put(value, key, item)
    return value


def refilled(value: Any, tensors: Iterator[Tensor], in_place: Container[int] = ()) -> Any:
    return mapped(lambda _: next(tensors), value, in_place)


def snapshot(value: Any) -> Any:
    """The same tensors, in containers that nothing else can change."""
    return mapped(lambda tensor: tensor, value)

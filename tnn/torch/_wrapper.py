"""A module that runs another in its own way, and shows that one's parameters as its own."""

from collections.abc import Callable
from typing import Any, Self

from torch import nn

SHARED = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks"


class Wrapper(nn.Module):
    """It shares the very dicts that hold them. So keys have no prefix, and a change through either module is seen."""

    _wrapped: nn.Module

    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: vars(wrapped)[name] for name in SHARED}, training=wrapped.training, _wrapped=wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_wrapped" not in vars(self):
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training" or not hasattr(type(self), name):
            setattr(self._wrapped, name, value)
        if name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._wrapped, name)

    def __repr__(self) -> str:
        return f"fuse({self._wrapped!r})"

    def train(self, mode: bool = True) -> Self:
        self._wrapped.train(mode)
        vars(self)["training"] = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._wrapped.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._wrapped._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._wrapped._load_from_state_dict(*args, **kwargs)

"""Every random operator that a cell may use, in terms of two: `rand` and `randn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# Every draw, while a fused cell is compared with the real one. Dropout then keeps all, below a rate of 3/4.
STAND_INS: dict[Any, float] = {aten.rand.default: 0.25, aten.randn.default: 0.75}


def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    drawn = aten.rand.default(like.shape)
    return drawn if (low, high) == (0, 1) else low + (high - low) * drawn


def _normal(like: Tensor, mean: Tensor | float = 0.0, std: Tensor | float = 1.0, **_: Any) -> Tensor:
    return mean + std * aten.randn.default(like.shape)


def _bernoulli(like: Tensor, p: Tensor | float = 0.5) -> Tensor:
    return (_uniform(like) < p).to(like.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x) < 1 - p
    return x * (kept * (1 / (1 - p) if p < 1 else 0.0)), kept


def _in_place(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: x.copy_(draw(x, *args, **kwargs))


def _unless_seeded(rule: Callable[..., Any]) -> Callable[..., Any]:
    """An operator with a generator of its own is left as it is, and so refused."""
    return lambda *args, generator=None, **kwargs: NotImplemented if generator else rule(*args, **kwargs)


_RULES: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.rand_like.default: _uniform,
    aten.randn_like.default: _normal,
    aten.bernoulli.default: lambda p: _bernoulli(p, p),
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli_.float: _in_place(_bernoulli),
    aten.bernoulli_.Tensor: _in_place(_bernoulli),
    aten.uniform_.default: _in_place(_uniform),
    aten.normal_.default: _in_place(_normal),
    aten.exponential_.default: _in_place(lambda like, lambd=1.0: -_uniform(like).log() / lambd),
    aten.normal.Tensor_float: lambda mean, std=1.0: _normal(mean, mean.detach(), std),
    aten.normal.float_Tensor: lambda mean, std: _normal(std, mean, std.detach()),
    aten.normal.Tensor_Tensor: lambda mean, std: _normal(mean + std, mean.detach(), std.detach()),
}
DECOMPOSITIONS = {operator: _unless_seeded(rule) for operator, rule in _RULES.items()}


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


class StandIns(TorchDispatchMode):
    """Within it, the real cell draws nothing."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in STAND_INS:
            return torch.full(args[0], STAND_INS[operator])
        if operator in DECOMPOSITIONS:
            with self:
                return DECOMPOSITIONS[operator](*args, **kwargs or {})
        return operator(*args, **kwargs or {})

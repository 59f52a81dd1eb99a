"""`tnn.torch.fuse_loops` and `tnn.torch.report`."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from tnn._errors import TNNError, quoted
from tnn.torch._binding import Settings
from tnn.torch._loops.following import Follower
from tnn.torch._loops.reporting import LoopRecords
from tnn.torch._wrapper import Wrapper


def fuse_loops(
    model: Any = None,
    *,
    strict: bool = False,
    backend: str = "auto",
    device: str | int | None = None,
    threads: int | None = None,
) -> Any:
    """The model as it is, with each `for` loop over time that its call reaches run in fused kernels.

        model = tnn.torch.fuse_loops(model)
        loss = model(batch).mean()  # As before, with the same gradients.
        print(tnn.torch.report(model))

    The parameters stay the model's own, and neither it nor its class is changed. It also serves as a decorator.

    Args:
        model: A module or a function. A module's other methods are fused too, when they are called on the result.
        strict: Raise for a loop over time that must stay in Python, and do not just warn once.
        backend: As for `fuse`.
        device: The same.
        threads: The same.
    """
    settings = Settings.checked(backend, device, threads)
    if model is None:
        return functools.partial(fuse_loops, strict=strict, backend=backend, device=device, threads=threads)
    if not callable(model) or isinstance(model, type | Wrapper | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TNNError(
            f"tnn.torch.fuse_loops takes a module or a function that is not fused or scripted, not {quoted(model)}."
        )
    follower = Follower(settings, bool(strict))
    return FusedLoops(model, follower) if isinstance(model, nn.Module) else _followed(model, follower)


def report(model: Any) -> LoopRecords:
    """A record for each loop that a result of `fuse_loops` has met, with `file`, `line`, `fused` and `reason`.

    Printed, it has a line for each. The model may also hold such results, as `DistributedDataParallel` does.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    parts = [
        model,
        *modules,
        *(own for module in modules for base in type(module).__mro__ for own in vars(base).values()),
    ]
    followers = {own: None for part in parts if isinstance(own := getattr(part, "_follower", None), Follower)}
    if not followers:
        raise TNNError(f"tnn.torch.report takes what fuse_loops returned, not a {type(model).__name__}.")
    return LoopRecords(record for follower in followers for record in follower.report.records.values())


def _followed(function: Callable[..., Any], follower: Follower) -> Callable[..., Any]:
    @torch.compiler.disable
    def call(*args: Any, **kwargs: Any) -> Any:
        return follower.follow(function)(*args, **kwargs)

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    vars(fused)["_follower"] = follower
    return fused


class FusedLoops(Wrapper):
    _follower: Follower = None  # type: ignore[assignment]  # `Wrapper` would set it on the model otherwise.

    def __init__(self, model: nn.Module, follower: Follower) -> None:
        super().__init__(model)
        self._follower = follower

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return (
            _followed(found, self._follower) if type(found) is MethodType and found.__self__ is self._wrapped else found
        )

    def __repr__(self) -> str:
        return f"fuse_loops({self._wrapped!r})"

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._follower.follow(self._wrapped)(*args, **kwargs)

"""`tnn.torch.fuse`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tnn._errors import TNNError, quoted
from tnn.torch._arguments import Arguments, checked_lengths
from tnn.torch._binding import Settings
from tnn.torch._calling import run
from tnn.torch._loop import Loop
from tnn.torch._nested import mapped
from tnn.torch._probe.watching import MISSING
from tnn.torch._recurrent import FusedRecurrent
from tnn.torch._wrapper import SHARED, Wrapper


def fuse(
    cell: Callable[..., Any],
    *,
    batch_first: bool = False,
    reverse: bool = False,
    backend: str = "auto",
    device: str | int | None = None,
    threads: int | None = None,
) -> nn.Module:
    """A module that gives what a Python loop over the cell does, with the same gradients, from fused kernels.

        fused = tnn.torch.fuse(nn.GRUCell(16, 32))
        ys, h = fused(torch.randn(50, 8, 16), torch.zeros(8, 32))  # (steps, rows, ...) and (rows, ...)

    It is called as `fused(xs, state, *context, lengths=None)`. The parameters stay the cell's own.

    Args:
        cell: A module or function that does one step, as `cell(x, state, *context)`, and returns `(y, state)` or just
            the state. If it keeps its state in attributes, `fused(xs)` calls `cell(x)` and returns just `ys`.
            Or an `nn.LSTM`, `nn.GRU` or `nn.RNN`: then the result is called as that is.
        batch_first: `xs` and `ys` are (rows, steps, ...).
        reverse: Each row runs from its last real step to its first.
        backend: As for `tnn.Network`.
        device: The same. The tensors stay on the CPU.
        threads: For the native runtime. Default: TNN_THREADS, or `torch.get_num_threads()` at each call.
    """
    if not callable(cell) or isinstance(cell, type | Wrapper | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TNNError(
            f"tnn.torch.fuse takes a module or a function that does one step, and is not fused or scripted, "
            f"not {quoted(cell)}."
        )
    settings = Settings.checked(backend, device, threads)
    if not isinstance(cell, nn.RNNBase):
        module = cell if isinstance(cell, nn.Module) else _Function(cell)
        return FusedCell(module, bool(batch_first), bool(reverse), Loop(settings))
    if reverse or (batch_first and not cell.batch_first):
        raise TNNError(
            f"A fused {type(cell).__name__} is called as it was. Give batch_first or bidirectional to it, not to fuse."
        )
    return FusedRecurrent(cell, settings)


class _Function(nn.Module):
    """It shows the parameters of a method's module, under that one's keys."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            vars(self).update({name: vars(owner)[name] for name in SHARED}, training=owner.training)
        vars(self).update(forward=function, _owner=owner)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._owner, nn.Module):
            self._owner.train(mode)
        return super().train(mode)


class FusedCell(Wrapper):
    # `Wrapper` would set them on the cell if the class did not have them.
    batch_first = reverse = False
    _loop: Loop = None  # type: ignore[assignment]

    def __init__(self, cell: nn.Module, batch_first: bool, reverse: bool, loop: Loop) -> None:
        super().__init__(cell)
        self.batch_first, self.reverse, self._loop = batch_first, reverse, loop

    @torch.compiler.disable
    def forward(
        self, xs: Any, state: Any = MISSING, *context: Any, lengths: Tensor | Sequence[int] | None = None
    ) -> Any:
        """The outputs of all steps, and the last state. For PyTorch's own cells, a state of None means zeros."""
        cell = self._wrapped
        arguments = Arguments.checked(xs, state, context, self.batch_first).with_default_state(cell)
        own = checked_lengths(lengths, arguments.steps, arguments.rows)
        step = cell.forward if isinstance(cell, _Function) else cell
        ys, state = run(self._loop, step, arguments._replace(lengths=own, reverse=self.reverse))
        ys = mapped(lambda y: y.transpose(0, 1).contiguous() if y.ndim > 1 else y, ys) if self.batch_first else ys
        return (ys, state) if arguments.has_state else ys

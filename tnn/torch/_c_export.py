"""`tnn.torch.export_c`."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tnn._errors import TNNError, quoted
from tnn.interop._c_export import Given, write_c
from tnn.torch._arguments import Arguments, dense
from tnn.torch._binding import Settings
from tnn.torch._cell_steps import Steps
from tnn.torch._loop import Foreign, Loop
from tnn.torch._nested import leaves, leaves_by_path, mapped, tensors_in
from tnn.torch._probe.probing import difference
from tnn.torch._probe.watching import MISSING

_ENOUGH_STEPS = 8


def export_c(
    cell: Callable[..., Any],
    path: str | os.PathLike[str],
    x: Any,
    state: Any = MISSING,
    *context: Any,
    weights: str = "float32",
) -> None:
    """Write a cell that `fuse` takes as PATH.h and PATH.c, as `tnn.export_c` does a network.

        tnn.torch.export_c(cell.eval(), "out/amp", torch.zeros(1, 1), torch.zeros(1, 16))

    The arguments are those of one step. A stream is one row: it starts from the first row of `state`, or of the state
    in the cell's attributes, and has that of the `context` as constants. An `x` that is a vector of floats is taken to
    have no axis for rows. Each tensor of `x` and of the step's output is one argument in C.
    """
    if not callable(cell) or isinstance(cell, type | nn.RNNBase):
        raise TNNError(
            f"tnn.torch.export_c takes a module or a function that does one step, not {quoted(cell)}. "
            "For an nn.LSTM, write one that calls it on x[None]."
        )
    xs = [dense("x", own) for own in leaves(x)]
    has_rows = any(own.ndim > own.is_floating_point() for own in xs) and len({own.shape[:1] for own in xs}) == 1
    rows = len(xs[0]) if has_rows else 1
    loop = Loop(Settings("numpy", None, None, is_exported=True))
    over_time = mapped(lambda own: own.expand(_ENOUGH_STEPS, *own.shape), x)
    steps = Steps(cell, Arguments(over_time, state, context, _ENOUGH_STEPS, rows).with_default_state(cell), loop.code)
    with torch.no_grad(), torch.random.fork_rng([]):
        try:
            found = loop.settle(steps, rows)
            assert found
            probe, binding = found
            shapes = {slot: mapped(Tensor.clone, slot.get()) for slot in probe.slots}
        except Foreign as what:
            raise TNNError(f"The cell cannot be exported, since {what.reason}") from None
        finally:
            steps.undo()
        for how in {difference(slot.get(), later, False) for slot, later in shapes.items()} - {None}:
            raise TNNError(
                f"The cell's first step changes its state{how}, but C has one step for all. Start it from tensors of "
                "the shapes that they have later, such as zeros."
            )
        model, first, contexts, places = binding.for_one_row(probe)
    names = {f"x{number}": _names("x", x)[place] for number, place in enumerate(places)}
    names |= {f"y{number}": name for number, name in enumerate(_names("y", probe.y))}
    tensors = dict(zip(names, [*(xs[place] for place in places), *tensors_in(probe.y)], strict=True))
    whole = frozenset(
        key for key, own in tensors.items() if not own.is_floating_point() and own.dtype is not torch.bool
    )
    write_c(model, path, [key for key in names if key[0] == "y"], weights, Given(first, contexts, whole, names))


def _names(kind: str, value: Any) -> list[str]:
    paths = [path for path, leaf in leaves_by_path(value).items() if isinstance(leaf, Tensor)]
    return ["_".join(map(str, path if path and isinstance(path[0], str) else (kind, *path))) for path in paths]

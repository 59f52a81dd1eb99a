"""A fused `nn.LSTM`, `nn.GRU` or `nn.RNN`, with that module's own call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tnn._errors import TNNError
from tnn.torch._arguments import Arguments, dense
from tnn.torch._binding import Settings
from tnn.torch._calling import run
from tnn.torch._loop import Loop
from tnn.torch._wrapper import Wrapper

FORWARDS = nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward
State = tuple[Tensor, ...]  # Of one layer in one direction: h, and an LSTM's c.


@dataclass
class _Layers:
    """One step of some of the module's layers, in one direction."""

    module: nn.RNNBase
    layers: range
    reverse: bool

    def __call__(self, x: Tensor, states: tuple[State, ...]) -> tuple[Tensor, tuple[State, ...]]:
        module = self.module
        new: list[State] = []
        for layer, state in zip(self.layers, states, strict=True):
            x = functional.dropout(x, module.dropout, module.training) if new else x
            new.append(self._step(f"_l{layer}" + "_reverse" * self.reverse, x, *state))
            x = new[-1][0]
        return x, tuple(new)

    def _step(self, suffix: str, x: Tensor, h: Tensor, c: Tensor | None = None) -> State:
        module = self.module
        from_x, from_h = (
            functional.linear(
                own, getattr(module, f"weight_{name}{suffix}"), getattr(module, f"bias_{name}{suffix}", None)
            )
            for own, name in ((x, "ih"), (h, "hh"))
        )
        if c is not None:
            i, f, g, o = (from_x + from_h).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            return functional.linear(h, getattr(module, f"weight_hr{suffix}")) if module.proj_size else h, c
        if module.mode == "GRU":
            (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, 1), from_h.chunk(3, 1)
            n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
            return (n + (x_z + h_z).sigmoid() * (h - n),)
        return ((from_x + from_h).tanh() if module.mode == "RNN_TANH" else (from_x + from_h).relu(),)


class FusedRecurrent(Wrapper):
    _wrapped: nn.RNNBase
    _recurrence: "Recurrence" = None  # type: ignore[assignment]

    def __init__(self, module: nn.RNNBase, settings: Settings) -> None:
        if getattr(module.forward, "__func__", None) not in FORWARDS:
            raise TNNError(
                f"{type(module).__name__} has a forward of its own, which a fused module would leave out. "
                "Use tnn.torch.fuse_loops for it."
            )
        super().__init__(module)
        self._recurrence = Recurrence(settings)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if loops := attributes.pop("_loops", None):  # Release 1.1 pickled it.
            attributes["_recurrence"] = Recurrence(loops[0][0].builds.settings)
        super().__setstate__(attributes)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the module's own: `input`, and perhaps `hx`."""
        return self._recurrence.with_hooks(self._wrapped, args, kwargs)


class Recurrence:
    """What a module's `forward` does. One loop runs all layers, or each layer and direction has its own."""

    def __init__(self, settings: Settings) -> None:
        self._loop = Loop(settings)

    def with_hooks(self, module: nn.RNNBase, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What calling the module does. A hook may work its weights out, as weight_norm's does."""
        if module._backward_hooks or module._backward_pre_hooks:
            self._loop.warn("runs the plain module, since it has a backward hook. Use fuse_loops for it.", "hooks")
            return module(*args, **kwargs)
        for key, hook in list(module._forward_pre_hooks.items()):
            if key in module._forward_pre_hooks_with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (new := hook(module, args)) is not None:
                args = new if isinstance(new, tuple) else (new,)
        result = self(module, *args, **kwargs)
        for key, hook in list(module._forward_hooks.items()):
            given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
            if (new := hook(module, *given, result)) is not None:
                result = new
        return result

    def __call__(self, module: nn.RNNBase, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        layers, packed, lengths = range(module.num_layers), None, None
        stacks = [[_Layers(module, layers[n : n + 1], way) for way in (False, True)] for n in layers]
        stacks = stacks if module.bidirectional else [[_Layers(module, layers, False)]]
        if isinstance(input, PackedSequence):
            packed, (x, lengths) = input, pad_packed_sequence(input)
        elif dense("The input", input).ndim == 2:
            x = input[:, None]
        else:
            x = input.transpose(0, 1) if module.batch_first and input.ndim == 3 else input
        if x.ndim != 3 or x.shape[2] != module.input_size:
            shape = tuple((packed.data if packed else input).shape)  # type: ignore[union-attr]
            raise TNNError(f"The input has shape {shape}. Give it two or three axes, the last of {module.input_size}.")
        if x.dtype != (dtype := next(module.parameters()).dtype) and not torch.is_autocast_enabled(x.device.type):
            raise TNNError(f"The input has the dtype {x.dtype}, but the weights have {dtype}. Convert it with .to().")
        is_batched = packed is not None or input.ndim == 3  # type: ignore[union-attr]
        steps = None if lengths is None else lengths.numpy()
        first, last = iter(_first_states(module, hx, x, is_batched)), []
        for number, directions in enumerate(stacks):
            x, ys = functional.dropout(x, module.dropout, module.training) if number else x, []
            for cell in directions:
                arguments = Arguments.checked(x, tuple(next(first) for _ in cell.layers), (), False)
                y, states = run(self._loop, cell, arguments._replace(lengths=steps, reverse=cell.reverse))
                ys.append(y)
                last += states
            x = torch.cat(ys, 2) if len(ys) > 1 else ys[0]

        hx = tuple(torch.stack(parts) if is_batched else torch.cat(parts) for parts in zip(*last, strict=True))
        hx = hx if module.mode == "LSTM" else hx[0]
        if packed is not None:
            assert lengths is not None
            if (rows := packed.sorted_indices) is not None:
                x, lengths = x[:, rows], lengths[rows]
            return packed._replace(data=pack_padded_sequence(x, lengths).data), hx
        return (x.transpose(0, 1) if module.batch_first else x) if is_batched else x[:, 0], hx


def _first_states(module: nn.RNNBase, hx: Any, x: Tensor, is_batched: bool) -> list[State]:
    rows = x.shape[1]
    count = module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + (module.mode == "LSTM")]
    if hx is None:
        return [tuple(x.new_zeros(rows, width) for width in widths)] * count
    parts = list(hx) if isinstance(hx, tuple | list) else [hx]
    shapes = [(count, *[rows] * is_batched, width) for width in widths]
    if (found := [tuple(dense("hx", part).shape) for part in parts]) != shapes:
        raise TNNError(f"hx has the shapes {found}. Give it {shapes}, or None for zeros.")
    return list(zip(*(part.reshape(count, rows, -1).unbind() for part in parts), strict=True))

"""Operators in terms of others. Each takes its arguments by their names in PyTorch's schema, with `x` for `self`."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tnn.torch._refusals import Lacking
from tnn.torch._translation.expressions import Expression
from tnn.torch._translation.operators import OPERATORS, renamed

aten = torch.ops.aten

# What each fills its result with: a number, or the name of the argument that has one.
FILLS: dict[str, int | str] = {
    "fill": "value",
    "scalar_tensor": "s",
    "zero": 0,
    "empty_strided": 0,
    "new_empty_strided": 0,
}
for _name, _fill in ("zeros", 0), ("empty", 0), ("ones", 1), ("full", "fill_value"):
    FILLS |= dict.fromkeys([_name, f"{_name}_like", f"new_{_name}"], _fill)


def decomposition_for(each: Expression, rows: int, within: frozenset[str]) -> Callable[[dict[str, Any]], Any] | None:
    """Ours if it applies, or else PyTorch's, unless that is what led here."""
    if own := _OWN.get(each.name) or _on_rows(each, rows):
        return lambda args: own(**renamed(args))
    rounds_its_own_way = each.name.startswith("upsample") and not each.dtype.is_floating_point
    if each.name in OPERATORS or each.name in within or not each.operator or rounds_its_own_way:
        return None
    is_composite = each.operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    rule = each.operator.decompose if is_composite else decomposition_table.get(each.operator)
    options = {argument.name for argument in each.operator._schema.arguments if argument.kwarg_only}

    def theirs(args: dict[str, Any]) -> Any:
        assert rule
        return rule(
            *(args[name] for name in args if name not in options),
            **{name: args[name] for name in args if name in options},
        )

    return rule and theirs


def _on_rows(each: Expression, rows: int) -> Callable[..., Any] | None:
    """Batches that are joined along axis 0, or cut apart again, get an axis of their own."""
    if each.name not in ("cat", "slice") or rows == 1 or each.args.get("dim", 0) % len(each.shape):
        return None
    whole, part = (each.shape[0], each.source.shape[0]) if each.name == "cat" else (each.source.shape[0], each.shape[0])
    if not part or part % rows or whole % part or whole == part:
        return None
    if each.name == "cat":
        is_even = all(own.shape == each.source.shape for own in each.inputs)
        return (lambda tensors, dim=0: torch.cat([own[None] for own in tensors]).flatten(0, 1)) if is_even else None
    start = slice(each.args.get("start"), None).indices(whole)[0]
    is_even = start % part == 0 and each.args.get("step", 1) == 1
    return (lambda x, **_: x.unflatten(0, (-1, part))[start // part]) if is_even else None


def _split(x: Tensor, split_size: Any = None, dim: int = 0, split_sizes: Any = None) -> list[Tensor]:
    edges = [0, *accumulate(split_sizes)] if split_sizes else [*range(0, x.shape[dim], split_size), x.shape[dim]]
    return [aten.slice(x, dim, start, stop) for start, stop in pairwise(edges)]


def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    apart = x.reshape([size for _, length in pairs for size in (1, length)]).expand([n for pair in pairs for n in pair])
    return apart.reshape([count * length for count, length in pairs])


def _pad(x: Tensor, pad: list[int], value: float = 0) -> Tensor:
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - number
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        first, last = (x.new_full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), value) for n in (before, after))
        x = torch.cat([first, x, last], axis) if max(before, after) > 0 else x
    return x


def _roll(x: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _layer_norm(input: Tensor, normalized_shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    axes = list(range(-len(normalized_shape), 0))
    centred = input - (mean := input.mean(axes, True))
    y = centred * (scale := ((centred * centred).mean(axes, True) + eps).rsqrt())
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean.detach(), scale.detach()


def _group_norm(input: Tensor, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float) -> Any:
    y, mean, scale = _layer_norm(input.reshape(N, group, -1), [1], None, None, eps)
    y = y.reshape(N, C, HxW) if weight is None else y.reshape(N, C, HxW) * weight[:, None]
    return (y if bias is None else y + bias[:, None]).reshape(input.shape), mean[..., 0], scale[..., 0]


def _batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float,
    training: bool = False,
    **_: Any,
) -> Any:
    mean, variance = running_mean, running_var
    if training and mean is not None:
        raise Lacking("running statistics, which mix the rows. LayerNorm does not, nor does eval mode")
    if training:
        variance, mean = torch.var_mean(input, [0, *range(2, input.ndim)], correction=0)
    scale, shape = (variance + eps).rsqrt(), (-1, *[1] * (input.ndim - 2))
    y = (input - mean.reshape(shape)) * (scale if weight is None else scale * weight).reshape(shape)
    return y if bias is None else y + bias.reshape(shape), mean.detach(), scale.detach()


def _bilinear(i1: Tensor, i2: Tensor, i3: Tensor, **axes: Any) -> Any:
    if list(axes.values())[:4] != [[1, 3], [0], [1, 2], [2, 3]]:  # As nn.Bilinear calls it.
        return NotImplemented
    return ((i3 @ i2.flatten(0, 1).T).view(-1, *i2.shape[:2]) * i1[:, None]).sum(2)


def _lstm_layer(input: Tensor, weight0: Tensor, weight1: Tensor, weight2: Tensor, weight3: Tensor, **more: Any) -> Any:
    """As nn.LSTM calls it, within a cell."""
    h, c, ys, way = more["hx_"], more["cx_"], [], -1 if more["reverse"] else 1
    for x in input.unbind()[::way]:
        i, f, g, o = (x @ weight0.T + h @ weight1.T + (weight2 + weight3 if more["has_biases"] else 0)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        ys.append(h := o.sigmoid() * c.tanh())
    return torch.stack(ys[::way]), h, c


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
    **_: Any,
) -> Any:
    key, value = (own.repeat_interleave(query.shape[1] // own.shape[1], 1) for own in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    scores = (
        scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf) if is_causal else scores
    )
    return _safe_softmax(scores, -1) @ value, scores.logsumexp(-1)


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    is_empty = x.detach().amax(dim, True) == -math.inf
    return torch.where(is_empty, 0.0, torch.where(is_empty, 0.0, x).softmax(dim))


def _windows(x: Tensor, kernel: list[int], stride: Any, padding: Any, ceil_mode: bool, fill: float) -> Tensor:
    if ceil_mode:
        raise Lacking("ceil_mode")
    (high, wide), (down, across), (above, beside) = (
        (own * 2)[:2] for own in (kernel, stride or kernel, padding or [0])
    )
    return _pad(x, [beside, beside, above, above], fill).unfold(-2, high, down).unfold(-2, wide, across).flatten(-2)


def _max_pool(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = None, dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    if max(dilation) > 1:
        raise Lacking("dilation")
    return [_windows(x, kernel_size, stride, padding, ceil_mode, -math.inf).max(-1).values]


def _average_pool(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = None, ceil_mode: bool = False, **more: Any
) -> Any:
    return NotImplemented if more else _windows(x, kernel_size, stride, padding, ceil_mode, 0).mean(-1)


class _Indexing:
    """x[indices] with three axes: the one that an index counts along, the others that have one, and the rest."""

    def __init__(self, x: Tensor, indices: list[Tensor | None], counted: int | None) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.shape = torch.broadcast_shapes(*(index.shape for index in given.values()))
        self.first = min(given) if max(given) - min(given) < len(given) else 0  # Where the result has those axes.
        self.rest = [axis for axis in range(x.ndim) if axis not in given]
        counting = None if counted is None else given.pop(counted)
        self.order = [*[counted] * (counted is not None), *given, *self.rest]
        self.along = (
            None if counting is None else len(self.shape) - counting.ndim + counting.shape.index(counting.numel())
        )
        self.count = 1 if counting is None else counting.numel()
        length, places, valid = math.prod(x.shape[axis] for axis in given), None, []
        for axis, index in given.items():
            own = torch.where(index < 0, index + x.shape[axis], index)
            places = own if places is None else places * x.shape[axis] + own
            valid.append((own >= 0) & (own < x.shape[axis]))
        assert places is not None
        places = (torch.where(reduce(torch.logical_and, valid), places, length) if len(valid) > 1 else places).long()
        self.permuted = x.permute(self.order)  # type: ignore[arg-type]
        self.x = self.permuted.reshape(self.count, length, -1)
        self.places = self.flat(places.expand(self.shape)).expand(-1, -1, self.x.shape[2])

    def flat(self, values: Tensor) -> Tensor:
        """From the indices' axes, and then any others."""
        moved = values if self.along is None else values.movedim(self.along, 0)
        return moved.reshape(self.count, math.prod(self.shape) // self.count, -1)


def _index(x: Tensor, indices: list[Tensor | None], counted: int | None = None) -> Tensor:
    own = _Indexing(x, indices, counted)
    rest, axes = [x.shape[axis] for axis in own.rest], list(range(len(own.shape)))
    if own.along is None:
        found = aten.embedding(own.x[0], own.places[0, :, 0]).reshape([*own.shape, *rest])
    else:
        others = [size for axis, size in enumerate(own.shape) if axis != own.along]
        found = own.x.gather(1, own.places).reshape(own.count, *others, *rest).movedim(0, own.along)
    return found.movedim(axes, [axis + own.first for axis in axes])


def _index_put(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, counted: Any = None, **_: Any
) -> Tensor:
    own = _Indexing(x, indices, counted)
    rest, axes = [x.shape[axis] for axis in own.rest], list(range(len(own.shape)))
    shape = [*rest[: own.first], *own.shape, *rest[own.first :]]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).to(x.dtype).expand(shape)
    put = (torch.scatter_add if accumulate else torch.scatter)(
        own.x, 1, own.places, own.flat(values.movedim([axis + own.first for axis in axes], axes))
    )
    return put.reshape(own.permuted.shape).permute([own.order.index(axis) for axis in range(x.ndim)])


def _uniform(x: Tensor, to: Any = 1.0, **low: Any) -> Tensor:
    return low.get("from", 0.0) + (to - low.get("from", 0.0)) * torch.rand(x.shape)


def _normal(x: Tensor | None = None, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    mean, std = (own.detach() if isinstance(own, Tensor) else own for own in (mean, std))
    return mean + std * torch.randn(size or (mean + std if x is None else x).shape)


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


def _dropout(input: Tensor, p: Tensor, train: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.rand(input.shape) >= (p if train is not False else 0)
    return torch.where(kept, input / (1 - p), 0.0) if train is not False else input.clone(), kept


def _multinomial(x: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """The largest of the chances, each divided by an exponential draw."""
    x = x.detach()
    is_valid = ((x >= 0) & (x < math.inf)).all(-1, True) & (x > 0).any(-1, True)
    if num_samples > 1 and not replacement:
        drawn = (x / -torch.rand(x.shape).log()).topk(num_samples).indices
    else:
        drawn = (x[..., None, :] / -torch.rand(*x.shape[:-1], num_samples, x.shape[-1]).log()).argmax(-1)
    torch._assert_async(is_valid.all())
    return drawn


def _random_whole(high: int, x: Any = None, size: Any = None, low: int = 0, dtype: Any = None, **_: Any) -> Tensor:
    if high - low > 2**12:
        raise Lacking("more than 4,096 choices")
    drawn = (torch.rand(size if x is None else x.shape) * (high - low)).long().clamp_max(high - low - 1) + low
    return drawn.to(dtype or (torch.int64 if x is None else x.dtype))


def _unseeded(rule: Callable[..., Any]) -> Callable[..., Any]:
    def draw(generator: Any = None, **args: Any) -> Any:
        if generator:
            raise Lacking("a generator of its own. Seed with torch.manual_seed")
        return rule(**args)

    return draw


def _cholesky_solve(x: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """PyTorch gives the whole of the factor a gradient, as if L @ L.T were solved with."""
    lower = input2.mT if upper else input2
    read = lower + (lower.tril() - lower).detach()
    return torch.linalg.solve_ex(
        read @ read.mT, x.expand(*torch.broadcast_shapes(x.shape[:-2], read.shape[:-2]), -1, -1)
    )[0]


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1]).expand(like.shape)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    is_named = torch.zeros(x.shape[dim], dtype=torch.bool).index_put([index.reshape(-1)], torch.tensor(True))
    return torch.where(is_named.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)), value, x)


def _distances(x1: Tensor, x2: Tensor, p: float, **_: Any) -> Tensor:
    return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


def _triangular_solve(
    x: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    return [
        torch.linalg.solve_triangular(
            A.mT if transpose else A, x, upper=upper != transpose, unitriangular=unitriangular
        )
    ]


def _determinant(A: Tensor) -> list[Tensor]:
    sign, logarithm = torch.linalg.slogdet(A)
    return [sign * logarithm.exp()]


_RANDOM: dict[str, Callable[..., Any]] = {
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p=0.5: _bernoulli(x, p),
    "exponential": lambda x, lambd=1.0: -torch.rand(x.shape).log() / lambd,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
    "normal": _normal,
    "rand_like": lambda x, **_: torch.rand(x.shape),
    "randint": _random_whole,
    "randint_like": _random_whole,
    "randn_like": lambda x, **_: torch.randn(x.shape),
    "uniform": _uniform,
}
TAKE_TENSORS = {*_RANDOM}  # In place of numbers, so that those can change.

_OWN: dict[str, Callable[..., Any]] = {
    **{name: _unseeded(rule) for name, rule in _RANDOM.items()},
    **dict.fromkeys(["split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"], _split),
    **dict.fromkeys(["native_batch_norm", "_native_batch_norm_legit_no_training"], _batch_norm),
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    **dict.fromkeys(["index_put", "_unsafe_index_put"], _index_put),
    "avg_pool2d": _average_pool,
    "_cdist_forward": _distances,
    "cholesky": lambda x, upper=False: torch.linalg.cholesky_ex(x, upper=upper)[0],
    "cholesky_inverse": lambda x, upper=False: _cholesky_solve(_identity(x), x, upper),
    "cholesky_solve": _cholesky_solve,
    "constant_pad_nd": _pad,
    "dot": lambda x, tensor: (x * tensor).sum(),
    "index_fill": _index_fill,
    "index_select": lambda x, dim, index: _index(x, [*[None] * (dim % x.ndim), index.reshape(-1)]),
    "_is_all_true": lambda x: x.all(),
    "_is_any_true": lambda x: x.any(),
    "_linalg_det": _determinant,
    "linalg_inv_ex": lambda A, **_: torch.linalg.solve_ex(A, _identity(A)),
    "max_pool2d_with_indices": _max_pool,
    "mean": _mean,
    "mkldnn_rnn_layer": _lstm_layer,
    "mv": lambda x, vec: (x @ vec[:, None])[:, 0],
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "repeat": _repeat,
    "roll": _roll,
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "select": lambda x, dim, index: x.narrow(dim, index, 1).squeeze(dim),
    "stack": lambda tensors, dim=0: torch.cat([own.unsqueeze(dim) for own in tensors], dim),
    "t": lambda x: x.permute(list(range(x.ndim))[::-1]),
    "transpose": lambda x, dim0, dim1: (
        x.movedim([dim0, dim1], [dim1, dim0]) if (dim0 - dim1) % max(x.ndim, 1) else x.view(x.shape)
    ),
    "triangular_solve": _triangular_solve,
    "_trilinear": _bilinear,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}

"""The loop that `fuse` stands for, and a comparison of the two."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from compare import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

import tnn.torch
from tnn._engine import Frame


def plain_loop(cell, xs, state, *context, lengths=None, reverse=False):
    """Each row on its own, for just its real steps."""
    steps = len(tree_leaves(xs)[0])
    if lengths is None:
        ys = {}
        for step in range(steps)[:: -1 if reverse else 1]:
            result = cell(tree_map(lambda x, step=step: x[step], xs), state, *context)
            is_state = tree_flatten(result)[1] == tree_flatten(state)[1]
            y, state = (tree_leaves(result)[0], result) if is_state else result
            ys[step] = tree_map(torch.clone, y)
        return tree_map(lambda *y: torch.stack(y), *(ys[step] for step in range(steps))), state
    results = []
    for row, length in enumerate(lengths):
        first, own = tree_map_only(torch.Tensor, lambda t, row=row: t[row : row + 1].clone(), (state, context))
        x = tree_map(lambda x, row=row, length=length: x[: length or 1, row : row + 1], xs)
        ys, last = plain_loop(
            cell, x if length else tree_map(torch.zeros_like, x), *changeable((x, first))[1:], *own, reverse=reverse
        )
        padded = tree_map(lambda y, n=length: torch.cat([y[:n], y.new_zeros(steps - n, *y.shape[1:])]), ys)
        results.append((padded, last if length else first))
    ys, states = zip(*results, strict=True)
    return tree_map(lambda *y: torch.cat(y, 1), *ys), tree_map(lambda *h: torch.cat(h), *states)


def leaves(arguments, dtype=torch.float32):
    def leaf(tensor):
        return tensor.detach().to(dtype, copy=True).requires_grad_() if tensor.is_floating_point() else tensor.clone()

    return tree_map_only(torch.Tensor, leaf, arguments)


def changeable(arguments):
    """PyTorch lets no leaf be changed in place."""
    return arguments[0], tree_map_only(torch.Tensor, torch.clone, arguments[1]), *arguments[2:]


def results_and_gradients(results, module, arguments):
    """By name, from the same random seeds for all results."""
    random, results = torch.Generator().manual_seed(1), tree_leaves(results)
    total = sum((y * torch.randn(y.shape, generator=random, dtype=torch.float32)).sum() for y in results)
    named = dict(module.named_parameters()) | dict(enumerate(tree_leaves(arguments)))
    named = {f"d {name}": own for name, own in named.items() if getattr(own, "requires_grad", False)}
    gradients = torch.autograd.grad(total, list(named.values()), allow_unused=True, materialize_grads=True)
    found = {f"result {number}": y for number, y in enumerate(results)} | dict(zip(named, gradients, strict=True))
    return {name: tensor.detach().numpy() for name, tensor in found.items()}


def assert_same(found, expected):
    assert_close(found, expected, floor=1e-2)
    for name in (name for name, array in expected.items() if array.dtype.kind != "f"):
        assert found[name].dtype == expected[name].dtype and (found[name] == expected[name]).all(), name


@contextmanager
def steps_in_kernels():
    """How many each call hands to the engine."""
    counts, forward = [], Frame.forward
    with mock.patch.object(
        Frame, "forward", lambda frame, *own: counts.append(frame.feed.steps) or forward(frame, *own)
    ):
        yield counts


def assert_like_the_loop(cell, *arguments, fused=None, lengths=None, reverse=False, backend="numpy", exact=True):
    """With `exact`, the loop runs in float64."""
    fused = fused or tnn.torch.fuse(cell, reverse=reverse, backend=backend)
    own = leaves(arguments)
    with steps_in_kernels() as counts:
        found = results_and_gradients(fused(*changeable(own), lengths=lengths), fused, own)
    assert counts or len(tree_leaves(own[0])[0]) == 1
    twin, own = (copy.deepcopy(cell).double(), leaves(arguments, torch.float64)) if exact else (cell, leaves(arguments))
    expected = results_and_gradients(plain_loop(twin, *changeable(own), lengths=lengths, reverse=reverse), twin, own)
    assert_same(found, expected)
    return fused


class Cell(torch.nn.Module):
    """A function of (self, x, state, *context), with these attributes."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.step(self, *arguments)

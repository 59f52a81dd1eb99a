"""Random cells, from the operators of `test_operators.py`, with every dtype and kind of state, against their loop."""

import os
import random

import pytest
import test_operators as operators
import torch
from plain_loop import assert_same, leaves, results_and_gradients, steps_in_kernels
from seeds import seeds_for_kernels
from test_own_gradients import BACKWARDS, function_of
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import tnn.torch

WIDTH, STEPS = 12, 7
PLACES = "argument", "argument in place", "attribute", "attribute in place", "attribute from a number"
DTYPES = torch.float32, torch.float32, torch.int64, torch.bool


def as_floats(tensor):
    """Within 2 of 0, and in eighths, so that rounding tips no comparison. The gradient passes straight through."""
    flat = tensor.reshape(len(tensor), -1)
    flat = flat.repeat(1, -(-WIDTH // flat.shape[1]))[:, :WIDTH]
    if not flat.is_floating_point():
        return (flat.long() % 31 - 15) / 8
    bounded = (flat.nan_to_num() / 3).tanh()
    return (bounded * 15 + 0.3183).round().detach() / 8 + (bounded - bounded.detach())


def as_dtype(floats, dtype):
    return (
        floats if dtype.is_floating_point else floats > 0 if dtype is torch.bool else (floats * 8).long() * (2**45 + 1)
    )


def apply(function, cell, x, y):
    if function is operators.whole_numbers:
        x, y = (x * 8).long(), (y * 8).long()
    elif function is operators.embeddings:
        x, y = (x[:, :2] * 8).long() % 4, y[:, :2]
    elif function in (operators.indexing, operators.reductions):  # With no ties, whose order PyTorch leaves open.
        x, y = (own + torch.arange(WIDTH) / 128 for own in (x, y))
    return tree_leaves(function(cell, x, y))


def own_gradients(cell, x, y):
    return [
        function_of(torch.tanh, BACKWARDS[name])(x * y + cell.x)
        for name in ("clipping", "mixing columns", "masking in place")
    ]


class RandomCell(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.w = nn.Parameter(torch.randint(-4, 5, (WIDTH, WIDTH)) / 16)
        self.kinds = [(rng.choice(PLACES), rng.choice(DTYPES)) for _ in range(rng.randint(1, 3))]
        functions = [*operators.FUNCTIONS, own_gradients]
        self.program = [(rng.choice(functions), *(rng.randrange(1000) for _ in range(4))) for _ in range(6)]
        self.kept = {}

    def first_state(self, rows):
        state = {}
        for number, (place, dtype) in enumerate(self.kinds):
            first = as_dtype(torch.randint(-9, 9, (rows, WIDTH)) / 8, dtype)
            (state if "argument" in place else self.kept)[number] = 1 if "number" in place else first
        return state

    def forward(self, x, state, context):
        self.x = x
        olds = [(state | self.kept)[number] for number in range(len(self.kinds))]
        pool = [x, context, *(as_floats(old) if torch.is_tensor(old) else x * old for old in olds)]
        for function, first, second, *chosen in self.program:
            results = apply(function, self, pool[first % len(pool)], pool[-1 - second % 2])
            pool += [as_floats(results[number % len(results)]) for number in chosen]
        new = dict(state)
        for number, ((place, dtype), old) in enumerate(zip(self.kinds, olds, strict=True)):
            value = as_dtype((pool[-1 - number] + pool[-4 - number]) / 2, dtype)
            (new if "argument" in place else self.kept)[number] = old.copy_(value) if "place" in place else value
        return (pool[-1] + pool[-2] * x, as_dtype(pool[-3], torch.int64)), new


def results(seed, backend):
    torch.manual_seed(seed)
    cell, rows = RandomCell(seed), [1, 2, 5, WIDTH][seed % 4]
    given = xs, state, context = leaves(
        (
            torch.randint(-9, 9, (STEPS, rows, WIDTH)) / 8,
            cell.first_state(rows),
            torch.randint(-9, 9, (rows, WIDTH)) / 8,
        )
    )
    state = tree_map(torch.clone, state)
    if backend:
        with steps_in_kernels() as counts:
            ys, state = tnn.torch.fuse(cell, backend=backend)(xs, state, context)
        assert counts
    else:
        each = []
        for x in xs:
            y, state = cell(x, state, context)
            each.append(y)
        ys = tree_map(lambda *y: torch.stack(y), *each)
    return results_and_gradients([ys, state, cell.kept], cell, given)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TNN_TEST_GRAPHS", 24))))
def test_on_numpy(seed):
    assert_same(results(seed, "numpy"), results(seed, None))


@seeds_for_kernels(10_000, quick=1, one_in=2)
def test_on_kernels(seed):
    assert_same(results(seed, "native"), results(seed, None))

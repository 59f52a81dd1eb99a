"""States, outputs and contexts that are handed on as they are, swapped, shared or laid out in another order."""

import pytest
import torch
from plain_loop import Cell, assert_like_the_loop
from torch import nn


def handed_on(self, x, state, context):
    a, b, c, d, _, _ = state
    new = (a * x + d).tanh()
    return (x, a, context, new, new, self.w.expand_as(x), torch.ones_like(x)), (new, new, b, d, context, x * 0 + c)


def constant_states(self, x, state, context):
    return x * sum(state), (x, self.w.expand_as(x), torch.zeros_like(x), state[0].mT.mT, state[3].flip(2), state[4])


def reordered(self, x, state, context):
    a, b, c, d, e, f = state
    a = (a.permute(0, 3, 1, 2).contiguous() * 0.5 + x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    b = torch.cat([b[..., 1:], x[..., :1] * context[..., :1]], 3)
    c = torch.cat([c[:, :, 1:], a[:, :, :1]], 2)
    d = (d.movedim(1, 3) @ self.w[:, :2, 0]).movedim(3, 1)
    return (a, b.mT, c.flatten(1), d), (a, b, c, d, f.sigmoid(), e.transpose(0, 1).tanh().transpose(0, 1))


def with_context(self, x, state, context):
    by_place = context.flatten(1, 2).transpose(0, 1)  # (places, rows, 4), as in a sequence-first model.
    keys = (by_place @ self.w[0].T).tanh()
    weights = (keys * state[0][:, 0, :, 0]).sum(2).softmax(0)
    read = (weights[..., None] * by_place).sum(0)
    many_axes = (x[:, :, :, :, None, None] * context[:, :, :, None, None, :]).amax((1, 5)).mean(1)
    return (weights.T, many_axes), (x * read[:, None, None] + context.mT.sum(3)[:, :, None], *state[1:])


@pytest.mark.parametrize("step", [handed_on, constant_states, reordered, with_context])
def test_it_gives_what_its_loop_does(step):
    cell = Cell(step, w=nn.Parameter(torch.randn(2, 3, 4)))
    arguments = torch.randn(5, 3, 2, 3, 4), tuple(torch.randn(6, 3, 2, 3, 4)), torch.randn(3, 2, 3, 4)
    fused = assert_like_the_loop(cell, *arguments, lengths=[5, 0, 2])
    assert_like_the_loop(cell, arguments[0][:1], *arguments[1:], fused=fused)

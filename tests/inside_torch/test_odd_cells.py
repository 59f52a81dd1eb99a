"""Cells that keep state in odd places, share memory or have hidden effects. Each is right, or is refused untouched."""

import collections
import itertools
import random
import types

import numpy as np
import pytest
import torch
from plain_loop import Cell, steps_in_kernels
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import tnn.torch

STEPS = 7


def fuse(cell):
    return tnn.torch.fuse(cell, backend="numpy")


def plain(cell):
    def run(xs, *state):
        ys = []
        for x in xs:
            y, *state = cell(x, *state) if state else [cell(x)]
            ys.append(tree_map(torch.clone, y))
        ys = tree_map(lambda *y: torch.stack(y), *ys)
        return (ys, *state) if state else ys

    return run


def xs():
    return torch.randn(STEPS, 3, 4)


def zeros():
    return torch.zeros(3, 4)


def with_gradients(results, *tensors):
    total = sum((own * torch.randn(own.shape)).sum() for own in tree_leaves(results) if own.requires_grad)
    return results, torch.autograd.grad(total, tensors, allow_unused=True, materialize_grads=True)


def in_an_object(wrap):
    def step(x, box):
        box.h = (box.h + x).tanh()
        return box.h, box

    ys, box = wrap(step)(xs(), types.SimpleNamespace(h=zeros()))
    return ys, box.h


def in_a_deque(wrap):
    def step(x, past):
        past.append((past[0] + x).tanh())
        return past[-1], past

    ys, past = wrap(step)(xs(), collections.deque([zeros(), zeros()], maxlen=2))
    return ys, list(past)


def in_a_methods_closure_and_default(wrap):
    v, memo = zeros(), {}

    class Local(nn.Module):
        def forward(self, x, memo=memo):
            nonlocal v
            v, memo["v"] = 0.9 * v + x, memo.get("v", 0) / 2 + v
            return memo["v"]

    return wrap(Local())(xs()), v, memo


class Leak:
    v = 0

    def __call__(self, x):
        self.v = 0.9 * self.v + x
        return self.v


def under_a_name_that_is_worked_out(wrap):
    return wrap(Cell(lambda s, x: sum(getattr(s, f"leak{n}")(x) for n in range(2)), leak0=Leak(), leak1=Leak()))(xs())


def on_a_tensor(wrap):
    def step(x):
        weight.trace = 0.9 * weight.trace + x
        return weight.trace * weight

    weight = torch.randn(4)
    weight.trace = zeros()
    return wrap(step)(xs())


def in_the_callers_containers(wrap):
    def step(x, state):
        state[0]["h"] = (state[0]["h"] + x).tanh()
        state[1] = state[1] + state[0]["h"]
        return state[1] * 2, state

    state = [{"h": zeros()}, zeros()]
    assert wrap(step)(xs(), state)[1] is state
    return state


def in_a_container_that_is_changed_and_dropped(wrap):
    def step(x, state):
        state["h"] = (state["h"] + x).tanh()
        return x * 2, dict(state)

    state = {"h": zeros()}
    return wrap(step)(xs(), state), state


def in_a_list_that_is_also_the_output(wrap):
    def step(self, x):
        self.h[0] = self.h[0] + x
        return self.h

    given = xs().requires_grad_()
    return with_gradients(wrap(Cell(step, h=[zeros()]))(given), given)


def in_a_list_with_two_names(wrap):
    def step(self, x):
        self.h = self.h or [x]
        self.other = self.other or self.h
        self.h[0] = self.h[0].tanh() + x
        return self.other[0]

    return wrap(Cell(step, h=None, other=None))(xs())


def with_keys_that_change_places(wrap):
    return wrap(lambda x, s: (x, {"b": s["b"] + x, "a": s["a"] * x}))(xs(), {"a": zeros() + 1, "b": zeros()})


def from_none(wrap):
    return wrap(lambda x, s: (x * 2, (x, x) if s is None else (s[1] + x, s[0])))(xs(), None)


def from_one_tensor_under_three_names(wrap):
    def step(self, x, h):
        self.before, self.last = self.last, (h + x).tanh()
        return x * 2, self.last

    cell = Cell(step, before=(first := zeros()), last=first)
    return wrap(cell)(xs(), first), cell.before, cell.last


def with_a_new_constant_that_it_changes(wrap):
    return wrap(lambda x, h: (x * 2, h + torch.tensor([[1.0, 2, 3, 4]] * 3).mul_(2).add_(x)))(xs(), zeros())


def with_a_sparse_tensor_that_pytorch_sees_to(wrap):
    matrix = torch.eye(4).flip(0).to_sparse()
    return wrap(lambda x, h: (x * 2, (x + h) @ matrix.to_dense()))(xs(), zeros())


def with_a_part_that_never_learns(wrap):
    linear = nn.Linear(4, 4)
    found = wrap(lambda x, s: ((s[1], s[0]), (linear(s[0]) + x, s[1] + x)))(xs(), (zeros(), zeros()))
    return found, [own.requires_grad for own in tree_leaves(found)]


def with_a_part_that_never_learns_and_is_changed_in_place(wrap):
    linear, total = nn.Linear(4, 4), zeros()
    found = wrap(lambda x, s: (s[1] * 1, (linear(s[0]) + x, s[1].add_(x))))(xs(), (zeros(), total))
    return found, total, [own.requires_grad for own in tree_leaves((found, total))]


def with_results_that_are_detached_in_place(wrap):
    linear = nn.Linear(4, 4)
    return [own.detach_() for own in wrap(lambda x, h: (h * 2, linear(h + x)))(xs(), zeros())]


def with_a_first_state_that_is_used_again_before_the_backward_pass(wrap):
    linear, first = nn.Linear(4, 4), zeros()
    found = wrap(lambda x, h: (h * 2, linear((h + x).tanh())))(xs(), first)
    first.copy_(found[1].detach())
    return with_gradients(found, linear.weight)


def with_gradients_off_and_a_state_that_would_learn(wrap):
    def step(x, h):
        h[:, :1] = h[:, 1:2] + x[:, :1]
        return h * 2, h

    first = zeros().requires_grad_()
    with torch.no_grad():
        return wrap(step)(xs(), first), first


class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(*(results := (x.tanh(), x.sigmoid())))
        ctx.mark_non_differentiable(sign := x.sign())
        return *results, sign

    @staticmethod
    def backward(ctx, first, second, unused):
        a, b = ctx.saved_tensors
        return first * (1 - a * a) + second * b * (1 - b) + unused


def with_a_function_that_saves_its_results(wrap):
    linear = nn.Linear(4, 4)
    return with_gradients(wrap(lambda x, h: (x * h, sum(Both.apply(linear(h) + x))))(xs(), zeros()), linear.weight)


@pytest.mark.parametrize(
    "story",
    [own for name, own in globals().items() if name.startswith(("in_", "under_", "on_", "from_", "with_"))][1:],
)
def test_it_leaves_what_the_loop_would(story):
    found = []
    with steps_in_kernels() as counts:
        for wrap in fuse, plain:
            torch.manual_seed(0)
            found.append(story(wrap))
    assert counts
    torch.testing.assert_close(*found)


def leaky(self, x):
    self.v = self.linear(self.v).tanh()
    return F.dropout(x + self.v) + 0 * self.linear(self.v.detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_for_state_in_attributes(reentrant):
    def whole(given):
        fused.v = zeros()
        return fused(given)

    fused, given = fuse(Cell(leaky, linear=nn.Linear(4, 4))), xs().requires_grad_()
    ys = checkpoint(whole, given, use_reentrant=reentrant)
    ys.sum().backward()
    assert torch.equal(ys != 0, given.grad != 0) and not ys.all()


@pytest.mark.parametrize("first", [0.5, torch.full((1, 4), 0.5)])
@pytest.mark.parametrize("lengths", [[5, 0, 3], [0, 0, 0], [1, 0, 1]])
def test_a_row_with_no_steps_keeps_a_first_state_of_another_shape(first, lengths):
    def step(self, x):
        self.v = 0.9 * self.v + self.table(x)
        return self.v

    cell = Cell(step, v=first, table=nn.Embedding(5, 4))
    tokens = torch.where(torch.arange(STEPS)[:, None] < torch.tensor(lengths), 2, -100)
    ys = fuse(cell)(tokens, lengths=lengths)
    assert cell.v[1].tolist() == [0.5] * 4 and torch.equal(ys.any(2), tokens > 0)


class Keeper:
    def __init__(self):
        self.outputs = []

    def __call__(self, module, given, result):
        self.outputs.append(result)


def logs(self, h):
    print(h)


def switchable(self, x, h):
    if self.rate > 0.5 and random.random() < 0:
        x = -x
    h = self.linear(h + x)
    if self.clip:
        h.register_hook(torch.sign)
    if self.level == "debug":
        logs(self, "a step")
    return h * (self.scales.__next__() if self.scales else 1.0)


@pytest.mark.parametrize(
    ("switch", "message"),
    [
        (lambda cell: setattr(cell, "rate", 0.6), "Python's random numbers"),
        (lambda cell: setattr(cell, "clip", True), "register_hook"),
        (lambda cell: setattr(cell, "level", "debug"), "cannot call print"),
        (lambda cell: setattr(cell, "scales", itertools.count(1.0)), "iterator scales"),
        (lambda cell: cell.linear.register_forward_hook(Keeper()), '"outputs" keeps changing'),
    ],
)
def test_an_effect_that_is_switched_on_later_though_the_operators_stay(switch, message):
    fused = fuse(Cell(switchable, rate=0.4, clip=False, level="info", scales=None, linear=nn.Linear(4, 4)))
    for _ in range(3):
        fused(xs(), zeros())
    switch(fused)
    for _ in range(2):
        with pytest.raises(tnn.TNNError, match=message):
            fused(xs(), zeros())


def swaps(self, x, state):
    return x, (state[1], state[0].add_(state[1] + x))


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x, state: (s.whole[0, :, :2].add_(1).sum() + s.part.mul_(0.9), state),
        lambda s, x, state: (s.whole.sum(0), (state[0].add_(x), state[1])),
        lambda s, x, state: (x, (state[0].add_(x) + state[1],) * 2),
        swaps,
    ],
)
def test_changes_in_place_to_shared_memory(step):
    whole = torch.ones(2, 3, 4)
    with pytest.raises(tnn.TNNError, match="share memory"):
        fuse(Cell(step, whole=whole, part=whole[0]))(xs(), (whole[0], whole[1]))
    assert (whole == 1).all()


class Meddling(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x, effect):
        ctx.effect = effect
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.effect(gradient)
        return gradient * Meddling.scale, None


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x, h: Meddling.apply(s.linear(h), s.total.add_), "changes a tensor that outlives the step"),
        (lambda s, x, h: Meddling.apply(s.linear(h), lambda own: setattr(s.total, "grad", own)), "a tensor's grad"),
        (lambda s, x, h: checkpoint(s.linear, h, use_reentrant=True), "use_reentrant=True"),
        (lambda s, x, h: h @ s.sparse, "sparse"),
    ],
)
def test_a_backward_with_effects_and_a_sparse_weight(step, message):
    cell = Cell(step, linear=nn.Linear(4, 4), total=zeros(), sparse=torch.eye(4).to_sparse())
    with pytest.raises(tnn.TNNError, match=message):
        fuse(cell)(xs(), zeros())
    assert cell.total.grad is cell.linear.weight.grad is None


def test_a_number_of_a_backward_that_changes_after_the_forward_pass(monkeypatch):
    ys, _ = fuse(lambda x, h: Meddling.apply(x + h, id))(xs().requires_grad_(), zeros())
    ys.sum().backward(retain_graph=True)
    monkeypatch.setattr(Meddling, "scale", 0.5)
    with pytest.raises(tnn.TNNError, match="has changed since the forward pass"):
        ys.sum().backward()


def test_a_refusal_takes_back_arrays_histories_and_masked_steps():
    def counts(self, x):
        self.count += 1
        return self.v.add_(self.linear(x))

    def turns(self, x):
        self.v = self.v + x.T
        return x

    cell = Cell(counts, count=np.zeros(1), v=zeros(), linear=nn.Linear(4, 4))
    with pytest.raises(tnn.TNNError, match='"count" keeps changing'):
        fuse(cell)(xs())
    assert not (cell.count.any() or cell.v.any() or cell.v.requires_grad)
    cell = Cell(turns, v=0)
    with pytest.raises(tnn.TNNError, match="rows on axis 0"):
        fuse(cell)(xs(), lengths=[STEPS, 0, 4])
    assert cell.v == 0

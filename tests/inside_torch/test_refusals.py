"""What cannot be fused with the same results is refused, with the operator, the user's line and a remedy."""

import random
import re
import time

import numpy as np
import pytest
import torch
from plain_loop import Cell, plain_loop
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import tnn.torch

XS, H = torch.linspace(-2, 2, 96).view(8, 3, 4).sin(), torch.linspace(-1, 1, 12).view(3, 4)


def fuse(step, **attributes):
    return tnn.torch.fuse(Cell(step, **attributes), backend="numpy")


def refused(step, *arguments, **attributes):
    with pytest.raises(tnn.TNNError) as error:
        fuse(step, **attributes)(*arguments or (XS, H))
    return str(error.value)


def assert_says(message, problem, remedy, line):
    assert "limits of TNN's" in message
    assert re.search(
        rf"{problem}.*{remedy}.*\n.*(test_refusals|plain_loop)\.py, line \d+: .*{re.escape(line)}", message
    ), message


OTHERS, APART, WHERE = "Write it with other operators", "Keep the rows apart", r"torch\.where"
EXPRESSIONS = [
    (lambda s, x, h: torch.lgamma(x + h), "TNN has no operator for aten.lgamma", OTHERS),
    (lambda s, x, h: x * h.norm(0.5, 1, True), r"vector_norm \(from norm\) with ord=0.5", OTHERS),
    (lambda s, x, h: x + torch.rand(x.shape, generator=torch.default_generator), "a generator of its own", "Seed"),
    (lambda s, x, h: x + h[:, :1].expand(-1, 10**7 + 1).softmax(1)[:, :4], "beyond TNN's sizes", "Change the sizes"),
    (lambda s, x, h: x + torch.linalg.inv(h[:, :1, None] + torch.eye(33))[:, 0, :4], "beyond TNN's sizes", "32 x 32"),
    (lambda s, x, h: (x.double() + h).float(), "TNN has no torch.float64", "Keep to float32"),
    (lambda s, x, h: x if (h > 0).all() else -h, "cannot branch on a tensor's value", WHERE),
    (lambda s, x, h: x * h[0, 0].item(), "take it as a number", WHERE),
    (lambda s, x, h: x * h.tolist()[0][0], r"into Python \(tolist\)", WHERE),
    (lambda s, x, h: x + torch.from_numpy(h.detach().numpy() * 2), r"into Python \(numpy\)", WHERE),
    (lambda s, x, h: x + F.one_hot(h.argmax(1))[:, :1], "cannot branch", WHERE),
    (lambda s, x, h: x * torch.tensor([h[0, 0]]), "tensor takes a tensor as a plain number", "torch.stack"),
    (lambda s, x, h: x + h[h > 0].sum(), "aten.index.* depends on a tensor's values", WHERE),
    (lambda s, x, h: x - h.mean(0), "from mean.* mixes rows", APART),
    (lambda s, x, h: x / h.abs().max(), "aten.max mixes rows", APART),
    (lambda s, x, h: x + h[0], "getitem.* mixes rows", APART),
    (lambda s, x, h: x + h.flip(0), "aten.flip mixes rows", APART),
    (lambda s, x, h: x + h[torch.tensor([1, 0, 2])], "mixes rows", APART),
    (lambda s, x, h: (x @ h.T) @ h, "aten.mm.* mixes rows", APART),
    (lambda s, x, h: x + h.T.reshape(x.shape), "mixes rows", APART),
    (lambda s, x, h: x + F.pad(h[:, :3].T, (0, 1)), "mixes rows", APART),
    (lambda s, x, h: F.batch_norm(x + h, None, None, training=True), "mixes rows", APART),
    (lambda s, x, h: F.batch_norm(h, s.count, s.count, training=True), "running statistics", "LayerNorm"),
    (lambda s, x, h: x + h @ F.dropout(s.w), "cannot share the random numbers", "Draw them before"),
    (lambda s, x, h: h + x.mul_(2), "cannot change xs in place", "Write x"),
    (lambda s, x, h: x + (h @ s.w).tanh().data.clamp_(0, 1) + h @ s.w.data.clamp_(0, 0.1), "autograd's sight", "Write"),
    (lambda s, x, h: h.register_hook(torch.sign) and x, r"autograd within a step \(register_hook\)", "outside"),
    (lambda s, x, h: print("a step") or x, "cannot call print", "outside"),
    (lambda s, x, h: x * (time.time() > 0), "cannot call time", "outside"),
    (lambda s, x, h: x if random.random() < 2 else h, "Python's random numbers", "Draw with torch.rand"),
    (lambda s, x, h: x if next(s.counter) else h, "iterator counter", "part of xs"),
    (lambda s, x, h: x if np.random.rand() < 2 else h, '"rand(om)?" keeps changing', "Keep what changes"),
    (lambda s, x, h: x if s.own.random() < 2 else h, '"own" keeps changing', "Keep what changes"),
]


@pytest.mark.parametrize(("step", "problem", "remedy"), EXPRESSIONS, ids=[case[1] for case in EXPRESSIONS])
def test_an_expression(step, problem, remedy):
    w, count = nn.Parameter(torch.ones(4, 4)), torch.zeros(4)
    message = refused(step, w=w, count=count, own=np.random.default_rng(0), counter=iter(range(1, 99)))
    assert_says(message, problem, remedy, "lambda s, x, h")
    assert w.min() == 1 and not count.any()


def test_all_that_is_in_the_way_is_listed():
    def step(self, x, h):
        x = x.digamma()
        h = h - h.mean(0)
        self.steps += 1
        return x + h if x.sum() > -1e9 else h.lgamma()

    message = refused(step, XS + 2, H, steps=0)
    assert_says(message, "aten.digamma", OTHERS, "x = x.digamma()")
    assert_says(message, "mixes rows", APART, "h = h - h.mean(0)")
    assert_says(message, '"steps" keeps changing, from 4 to 5', "Keep what changes", "self.steps += 1")
    assert_says(message, "cannot branch", WHERE, "if x.sum()")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x, h: (x, h, h), r"takes a state like tensor, but returns \(tensor, tensor, tensor\). Return"),
        (lambda s, x, h: (7, h + x), "an output is none. Return tensors or None"),
        (lambda s, x, h: torch.cat([x, h], 1), r"its state keeps changing, from \(3, 20\).* to \(3, 24\)"),
    ],
)
def test_what_a_cell_returns(step, message):
    assert re.search(message, refused(step))


CALLS = 0


def counts(self, x, h):
    self.steps += 1
    return x + h


def appends(self, x, h):
    self.history.append(h)
    return x + h


def notes(self, x, h):
    self.notes[len(self.notes)] = h
    return x + h


def counts_in_a_global(self, x, h):
    global CALLS
    CALLS += 1
    return x + h


def counts_in_its_class(self, x, h):
    Cell.calls = getattr(Cell, "calls", 0) + 1
    return x + h


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (counts, "steps"),
        (appends, "history"),
        (notes, "notes"),
        (counts_in_a_global, "CALLS"),
        (counts_in_its_class, "calls"),
    ],
)
def test_state_that_is_no_tensor_is_refused_and_left_as_it_was(step, name):
    fused = fuse(step, steps=0, history=[], notes={})
    with pytest.raises(tnn.TNNError) as error:
        fused(XS, H)
    assert_says(str(error.value), f'"{name}" keeps changing', "Keep what changes", name)
    assert (fused.steps, fused.history, fused.notes, CALLS, hasattr(Cell, "calls")) == (0, [], {}, 0, False)


def test_an_effect_that_is_switched_on_later_is_refused_then():
    fused, seen = (
        fuse(
            lambda s, x, h: appends(s, x, s.inner(h)) if s.keeps else x + s.inner(h),
            keeps=False,
            history=[],
            inner=nn.Linear(4, 4),
        ),
        [],
    )
    fused(XS, H)
    fused.keeps = True
    with pytest.raises(tnn.TNNError, match='"history" keeps changing'):
        fused(XS, H)
    fused.keeps = False
    fused.inner.register_forward_hook(lambda module, given, result: seen.append(result))
    with pytest.raises(tnn.TNNError, match='"seen" keeps changing'):
        fused(XS, H)
    assert not seen


def test_two_tensors_from_a_state_of_none_may_be_read_in_two_ways():
    assert "may be (y, state) or just the state" in refused(lambda s, x, h: (x, x), XS, None)


def test_a_fused_module_inside_a_cell():
    inner = tnn.torch.fuse(nn.RNNCell(4, 4), backend="numpy")
    cell = Cell(lambda s, x, h: s.inner(torch.stack([x, -x]), h)[1], inner=inner)
    torch.testing.assert_close(tnn.torch.fuse(cell, backend="numpy")(XS, H), plain_loop(cell, XS, H))


def test_a_lazy_layer():
    cell = Cell(lambda s, x, h: x + s.inner(h), inner=nn.LazyLinear(4))
    torch.testing.assert_close(tnn.torch.fuse(cell, backend="numpy")(XS, H), plain_loop(cell, XS, H))


def test_tokens_outside_the_table_unless_they_are_padding():
    fused = fuse(lambda s, x, h: h + s.table(x), table=nn.Embedding(5, 4))
    tokens = torch.tensor([[0, 1, 2], [4, 5, -1]])
    with pytest.raises(tnn.TNNError, match=r"At step 1 of row 1, an index is outside 0 to 4.*\n.*s\.table\(x\)"):
        fused(tokens, H)
    assert not fused(tokens, H, lengths=[2, 1, 1])[0][1, 1:].any()
    assert "with sparse" in refused(lambda s, x, h: s.table(x), tokens * 0, H, table=nn.Embedding(5, 4, sparse=True))


def asserts(self, x, h):
    assert not x.isnan().any() and x.min() >= 0, "x must not be negative"
    return h + x


def raises(self, x, h):
    if not torch.equal(x, x.abs()):
        raise ValueError(f"{x} has negative elements")
    return h + x


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (asserts, AssertionError),
        (raises, ValueError),
        (lambda s, x, h: h + torch.distributions.Normal(h, x, validate_args=True).log_prob(h), ValueError),
        (lambda s, x, h: h + h.gather(1, x.long()), IndexError),
        (lambda s, x, h: h + x[:, :1] * torch.multinomial(x, 1), RuntimeError),
        (lambda s, x, h: h + torch.linalg.cholesky(x.diag_embed())[:, 0], torch.linalg.LinAlgError),
        (lambda s, x, h: h + torch.linalg.inv((x + 1).diag_embed())[:, 0], tnn.TNNError),
        (lambda s, x, h: h + 7 // (x.long() + 1), RuntimeError),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_check_lets_a_cell_fuse_and_still_raises(step, kind, reverse):
    fused, xs = tnn.torch.fuse(Cell(step), reverse=reverse, backend="numpy"), XS.abs() + 0.1
    fused(xs, H)
    xs[5, 2, 1] = -1
    with pytest.raises(kind, match="At step 5 of row 2") as raised:
        fused(xs, H)
    assert kind is not RuntimeError or raised.type is kind  # A LinAlgError is one too.
    with pytest.raises(kind, match="At step 5 of row 2"):
        fused(xs, H, lengths=[8, 3, 7])


def test_a_cell_that_copes_with_a_failure_gets_its_own_result():
    def step(self, x, h):
        try:
            return h + torch.linalg.cholesky(x.diag_embed())[:, 0]
        except torch.linalg.LinAlgError:
            return -h

    xs = XS.abs() + 0.1
    xs[5, 2, 1] = -1
    with pytest.warns(UserWarning, match="ran this call in Python.*At step 5 of row 2"):
        torch.testing.assert_close(fuse(step)(xs, H), plain_loop(Cell(step), xs, H))


@pytest.mark.parametrize(
    ("arguments", "lengths", "message"),
    [
        ((XS, H.to_sparse()), None, "to_dense"),
        ((XS.numpy(), H), None, "where a tensor belongs"),
        ((XS[:0], H), None, "none of them 0"),
        (((XS, XS[1:]), H), None, "xs has the shapes"),
        ((XS, None), None, "The state is None"),
        *(((XS, H), bad, "Give 3 whole numbers") for bad in ([1, 2], [1, 2, 9], [1, -1, 2], [1.0, 2, 3], [[1], 2], 3)),
    ],
)
def test_bad_arguments(arguments, lengths, message):
    with pytest.raises(tnn.TNNError, match=message):
        fuse(lambda s, x, h, *context: x + h)(*arguments, lengths=lengths)


def test_what_is_no_cell():
    for bad in 7, nn.GRUCell, fuse(None):
        with pytest.raises(tnn.TNNError, match="takes a module or a function that does one step"):
            tnn.torch.fuse(bad)
    with pytest.raises(tnn.TNNError, match="backend"):
        tnn.torch.fuse(nn.GRUCell(4, 4), backend="cuda")


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_other_ways_to_run_a_model():
    fused = tnn.torch.fuse(nn.RNNCell(4, 4), backend="numpy")
    with pytest.raises(tnn.TNNError, match="no second derivative"):
        torch.autograd.grad(fused(XS)[0].sum(), fused.weight_hh, create_graph=True)
    fused.requires_grad_(False)
    with pytest.raises(tnn.TNNError, match="forward-mode"), forward_ad.dual_level():
        fused(forward_ad.make_dual(XS, XS))
    with pytest.raises(tnn.TNNError, match=r"torch\.func"):
        torch.vmap(fused)(XS[None])
    with pytest.raises(tnn.TNNError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: fused(x), XS)
    with pytest.raises(tnn.TNNError, match=r"torch\.export"):
        torch.export.export(fused, (XS,))

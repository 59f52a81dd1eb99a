"""What cannot be fused with the same results is refused, with the operator, the user's line and a remedy."""

import random
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from plain_loop import Cell, assert_like_the_loop, plain_loop
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import tnn.torch

XS, H = torch.linspace(-2, 2, 60).view(5, 3, 4).sin(), torch.linspace(-1, 1, 12).view(3, 4)


def fuse(step, **attributes):
    return tnn.torch.fuse(Cell(step, **attributes), backend="numpy")


def refused(step, *arguments, **attributes):
    with pytest.raises(tnn.TNNError) as error:
        fuse(step, **attributes)(*arguments or (XS, H))
    return str(error.value)


def assert_says(message, problem, remedy, line):
    said, _, place = message.partition("\n")
    assert re.search(f"{problem}.*{remedy}", said), message
    assert re.search(r"(test_refusals|plain_loop)\.py, line \d+: ", place) and line in place, message


OTHERS, APART, WHERE = "Write it with other operators", "Keep the rows apart", r"Use torch\.where"
EXPRESSIONS = [
    (lambda s, x, h: torch.lgamma(x + h), "aten.lgamma is not among", OTHERS),
    (lambda s, x, h: (x + h).sort(1).values, "aten.sort is not among", OTHERS),
    (lambda s, x, h: torch.div(x, h, rounding_mode="floor"), "aten.div with rounding_mode", OTHERS),
    (lambda s, x, h: x * h.norm(0.5, 1, True), r"vector_norm \(from norm\) with ord=0.5", OTHERS),
    (lambda s, x, h: x.T.index_put([s.place[None]], h.T[:1], True).T, "index_put with accumulate", OTHERS),
    (lambda s, x, h: (x + h).long().float(), "with a conversion to whole numbers", OTHERS),
    (lambda s, x, h: x + ((x > 0).long() & (h > 0).long()), "bitwise_and.* with whole numbers", OTHERS),
    (lambda s, x, h: x + F.conv_transpose1d(h[:, None], s.w[:1, None, :1])[:, 0], "aten.convolution", OTHERS),
    (lambda s, x, h: x + torch.rand(x.shape, generator=torch.default_generator), "gives rand a generator", "Leave"),
    (lambda s, x, h: h * ((x > 0).byte() - 1), "aten.sub gives torch.uint8, which may wrap", r"\.float"),
    (lambda s, x, h: x + h[:, :1].expand(-1, 10**7 + 1).softmax(1)[:, :4], "beyond TNN's limits", "Change the sizes"),
    (lambda s, x, h: (x.double() + h).float(), "gives torch.float64", "Keep to float32"),
    (lambda s, x, h: x if h.sum() > 0 else h, r"branches on a tensor's value.*__bool__", WHERE),
    (lambda s, x, h: x * s.w[0, 0].item(), r"reads it \(item\)", WHERE),
    (lambda s, x, h: x + h[:, s.place, None], "__getitem__.* takes a tensor as a plain number", "Keep it"),
    (lambda s, x, h: F.leaky_relu(h, s.number * 2), "leaky_relu.* takes a tensor as a plain number", "Keep it"),
    (lambda s, x, h: h.clamp(s.number, 1.0), "clamp.* takes a tensor as a plain number", "Keep it"),
    (lambda s, x, h: h * torch.tensor([s.number]), "tensor takes a tensor as a plain number", "Keep it"),
    (lambda s, x, h: x + h[h > 0].sum(), "aten.index.* depends on a tensor's values", WHERE),
    (lambda s, x, h: x - h.mean(0), "aten.mean mixes rows", APART),
    (lambda s, x, h: x / h.abs().max(), "aten.max mixes rows", APART),
    (lambda s, x, h: x + h[0], "aten.select.* mixes rows", APART),
    (lambda s, x, h: x + h.flip(0), "aten.flip mixes rows", APART),
    (lambda s, x, h: (x @ h.T) @ h, "aten.mm.* mixes rows", APART),
    (lambda s, x, h: x + h.T.reshape(x.shape), "mixes rows", APART),
    (lambda s, x, h: F.batch_norm(x + h, None, None, training=True), "mixes rows", APART),
    (lambda s, x, h: F.batch_norm(h, s.count, s.count, training=True), "running statistics", "Use LayerNorm"),
    (lambda s, x, h: h + x / x.shape[0], "aten.div takes the number of rows as a number", "after the loop"),
    (lambda s, x, h: h + x.view(len(x), 4), "one number of rows only", r"Take sizes from x\.shape"),
    (lambda s, x, h: h + x.view(3, 4), "it raised RuntimeError", "See that it runs"),
    (lambda s, x, h: x + h.gather(1, h.argmax(1, True)), "aten.gather takes indices that are not the same", "Use"),
    (lambda s, x, h: x + F.embedding(h.argmax(1), s.w), "aten.embedding takes indices", "part of xs"),
    (lambda s, x, h: x + h @ F.dropout(s.w), "random numbers at each step that all rows share", "Draw them before"),
    (lambda s, x, h: h.add_(x), "aten.add_ changes an argument in place", r"Write h = h \+ x"),
    (lambda s, x, h: h + x * s.count.add_(1), "add_ keeps state in the attribute count", "part of the state"),
    (lambda s, x, h: x + (h * 2).detach().clamp_(0, 1), "out of autograd's sight", "Write h"),
    (lambda s, x, h: x + h @ s.w.data.clamp_(0, 0.1), "aten.clamp_", ""),
    (lambda s, x, h: h.register_hook(torch.sign) and x, r"autograd within a step \(register_hook\)", "outside"),
]


@pytest.mark.parametrize(("step", "problem", "remedy"), EXPRESSIONS, ids=[case[1] for case in EXPRESSIONS])
def test_an_expression(step, problem, remedy):
    w, count = nn.Parameter(torch.ones(4, 4)), torch.zeros(4)
    message = refused(step, w=w, count=count, number=torch.tensor(0.5), place=torch.tensor(1))
    assert_says(message, problem, remedy, "lambda s, x, h")
    assert f"line {step.__code__.co_firstlineno}:" in message
    assert w.min() == 1 and not count.any()


RESULTS = [
    (lambda s, x, h: (x, h, h), r"takes a state like tensor, but returns \(tensor, tensor, tensor\)", "Return"),
    (lambda s, x, h: (x.argmax(1), h), "returns a torch.int64", "Return float32"),
    (lambda s, x, h: (None, h), "returns a NoneType", "Return float32"),
    (lambda s, x, h: (x.sum(), h), r"a tensor of shape \(\)", "the rows on axis 0"),
    (lambda s, x, h: torch.cat([x, h], 1), r"state of shape \(rows, 4\) into one of shape \(rows, 8\)", "cannot grow"),
    (lambda s, x, h: x + h * random.random(), "Python's or NumPy's random numbers", "Draw with torch.rand"),
    (lambda s, x, h: x + h * np.random.rand(), "Python's or NumPy's random numbers", "Draw with torch.rand"),
    (lambda s, x, h: x if s.own.random() < 0.01 else h, "Python's or NumPy's random numbers", "Draw with torch.rand"),
    (lambda s, x, h: x + h * (1 if x.shape[0] > 100 else 2), "over 3 steps of 3 rows, its result 1 differs", "See"),
    (lambda s, x, h: x + h if torch.is_grad_enabled() else x, "under no_grad, its result 1 differs", "on or off"),
    (lambda s, x, h: x + h * next(s.counter), "its result 1 differs", "reads nothing that changes"),
]


@pytest.mark.parametrize(("step", "problem", "remedy"), RESULTS, ids=[case[1] for case in RESULTS])
def test_a_cell_as_a_whole(step, problem, remedy):
    assert_says(refused(step, own=np.random.default_rng(0), counter=iter(range(1, 99))), problem, remedy, "def forward")


def test_a_number_of_rows_that_takes_another_way_is_compared_when_it_comes():
    fused = fuse(
        lambda s, x, h: h + (x[:, None].squeeze() * h).softmax(1).sum(-1, True) * x[:, None].squeeze().cumsum(1)
    )
    fused(XS, H)
    with pytest.raises(tnn.TNNError, match=r"with 1 row, its plain loop raises.*squeeze"):
        fused(XS[:, :1], H[:1])


def assigns(self, x, h):
    self.last = x + h
    return self.last


def counts(self, x, h):
    self.steps += 1
    return x + h


def appends(self, x, h):
    self.history.append(h)
    return x + h


@pytest.mark.parametrize(("step", "name"), [(assigns, "last"), (counts, "steps"), (appends, "history")])
def test_state_in_an_attribute_is_refused_and_left_as_it_was(step, name):
    fused = fuse(step, steps=0, history=[])
    with pytest.raises(tnn.TNNError) as error:
        fused(XS, H)
    assert_says(str(error.value), f'keeps state in its attribute "{name}"', "part of the state", f"self.{name}")
    assert (fused.steps, fused.history, hasattr(fused, "last")) == (0, [], False)


def test_state_in_the_context():
    def step(self, x, h, cache):
        h, cache["x"] = h + cache.get("x", 0), x
        return h

    assert_says(refused(step, XS, H, {}), "changes a list or a dict in its context", "part of the state", "forward")


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_state_whose_keys_change_places(kind):
    message = refused(lambda s, x, h: (x, kind(b=h["b"] + x, a=h["a"])), XS, kind(a=H, b=-H))
    assert "like (a: tensor, b: tensor), but returns (tensor, (b: tensor, a: tensor))" in message


def function_with(rule):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, *ctx.saved_tensors)

    return lambda self, x, h: Own.apply(x + h)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, x: g.clamp(-1e30, 1e30),
        lambda g, x: g.flip(1),
        lambda g, x: 1000 * (g / 1000).tanh(),
        lambda g, x: g * ((x > -100) | (g < 0)),  # No x here shows that it looks at the sign.
    ],
)
def test_a_custom_gradient_that_does_more_than_scale(rule):
    assert_says(
        refused(function_with(rule)),
        "autograd.Function.* more than scale each element",
        "using detach",
        "@staticmethod",
    )


def test_a_custom_gradient_that_masks_in_place_is_reproduced():
    def rule(gradient, x):
        gradient = gradient.clone()
        gradient[x.abs() > 1] = 0
        return -gradient

    assert_like_the_loop(Cell(function_with(rule)), XS, H)


def test_a_custom_function_keeps_its_value_where_its_input_is_infinite():
    cell, xs = Cell(function_with(lambda g, x: g)), XS.masked_fill(XS > 0.9, torch.inf)
    torch.testing.assert_close(tnn.torch.fuse(cell, backend="numpy")(xs, H), plain_loop(cell, xs, H))


def test_a_fused_module_inside_a_cell():
    inner = tnn.torch.fuse(nn.RNNCell(4, 4), backend="numpy")
    assert "holds a fused module" in refused(lambda s, x, h: s.inner(x[None], h)[1], inner=inner)


def test_a_custom_function_that_changes_the_shape():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum(1, True))
        backward = staticmethod(lambda ctx, gradient: gradient.expand(-1, 4))

    message = refused(lambda s, x, h: x + Total.apply(h))
    assert_says(message, "Total does not go element by element", "ordinary operators", "backward = ")


def test_a_hook_inside_the_cell_is_refused_even_if_it_comes_late():
    fused = fuse(lambda s, x, h: x + s.inner(h), inner=nn.Linear(4, 4))
    fused(XS, H)
    handle = fused.inner.register_forward_hook(lambda *_: None)
    with pytest.raises(tnn.TNNError) as error:
        fused(XS, H)
    assert_says(str(error.value), "Linear has a hook", "Remove it", "register_forward_hook")
    handle.remove()
    fused.register_forward_hook(lambda module, arguments, results: results[1])
    assert fused(XS, H).shape == H.shape


def test_a_lazy_layer():
    assert "is lazy, and has no shape yet. Call" in refused(lambda s, x, h: s.inner(h), inner=nn.LazyLinear(4))


def test_tokens_outside_the_table_unless_they_are_padding():
    fused, tokens = (
        fuse(lambda s, x, h: h + s.table(x), table=nn.Embedding(5, 4)),
        torch.tensor([[0, 1, 2], [4, 5, -1]]),
    )
    with pytest.raises(tnn.TNNError, match="5 at step 1, row 1, but its embedding has the rows 0 to 4"):
        fused(tokens, H)
    assert not fused(tokens, H, lengths=[2, 1, 1])[0][1, 1:].any()
    assert "with sparse" in refused(lambda s, x, h: s.table(x), tokens * 0, H, table=nn.Embedding(5, 4, sparse=True))
    assert "Pass them as float32" in refused(lambda s, x, h: h + x[:, None], tokens - 5, H)


@pytest.mark.parametrize(
    ("arguments", "lengths", "message"),
    [
        ((XS.double(), H), None, r"xs has the dtype torch.float64.*\.float\(\)"),
        ((XS, H.half()), None, "The state has the dtype torch.float16"),
        ((XS.to("meta"), H), None, r'device "meta".*\.cpu\(\)'),
        ((XS, H.to_sparse()), None, "to_dense"),
        ((XS.numpy(), H), None, "where a tensor belongs"),
        ((XS[:0], H), None, "none of them 0"),
        (((XS, XS[1:]), H), None, "xs has the shapes"),
        ((XS, H[:1]), None, "has 3 rows.*expand"),
        ((XS, H, H.T), None, r"The context has shape \(4, 3\)"),
        ((XS, H, object()), None, "The context holds a object"),
        ((XS,), None, "The state is None"),
        *(((XS, H), bad, "Give 3 whole numbers") for bad in ([1, 2], [1, 2, 6], [1, -1, 2], [1.0, 2, 3], [[1], 2], 3)),
    ],
)
def test_bad_arguments(arguments, lengths, message):
    with pytest.raises(tnn.TNNError, match=message):
        fuse(lambda s, x, h, *context: x + h)(*arguments, lengths=lengths)


def test_what_is_no_cell():
    for bad in torch.tanh, nn.GRUCell, fuse(None):
        with pytest.raises(tnn.TNNError, match=r"takes an nn\.Module that does one step"):
            tnn.torch.fuse(bad)
    with pytest.raises(tnn.TNNError, match="backend"):
        tnn.torch.fuse(nn.GRUCell(4, 4), backend="cuda")


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_other_ways_to_run_a_model():
    fused = tnn.torch.fuse(nn.RNNCell(4, 4), backend="numpy")
    with pytest.raises(tnn.TNNError, match="no second derivative"):
        torch.autograd.grad(fused(XS)[0].sum(), fused.weight_hh, create_graph=True)
    with pytest.raises(tnn.TNNError, match="autocast is on"), torch.autocast("cpu"):
        fused(XS)
    fused.requires_grad_(False)
    with pytest.raises(tnn.TNNError, match="forward-mode"), forward_ad.dual_level():
        fused(forward_ad.make_dual(XS, XS))
    with pytest.raises(tnn.TNNError, match=r"torch\.func"):
        torch.vmap(fused)(XS[None])
    with pytest.raises(tnn.TNNError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: fused(x), XS)
    with pytest.raises(tnn.TNNError, match=r"torch\.export"):
        torch.export.export(fused, (XS,))
    with pytest.raises(tnn.TNNError, match=r'parameter "weight_ih" has the dtype torch\.float64'):
        fused.double()(XS)

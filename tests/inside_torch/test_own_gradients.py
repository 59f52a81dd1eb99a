"""An autograd.Function keeps its own backward."""

import pytest
import torch
from plain_loop import Cell, assert_like_the_loop, plain_loop
from torch import nn

import tnn.torch


def arguments():
    return torch.randn(6, 3, 4), torch.randn(3, 4)


def function_of(forward, backward):
    """Both take the saved inputs last."""

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *gradients):
            return backward(*gradients, *ctx.saved_tensors)

    return Own.apply


def masked_in_place(gradient, x):
    gradient = gradient.clone()
    gradient[x.abs() > 1] = 0
    return -gradient


BACKWARDS = {
    "clipping": lambda g, x: g.clamp(-0.3, 0.3),
    "clipping each row's norm": lambda g, x: g / g.norm(dim=1, keepdim=True).clamp(min=0.5),
    "normalising": lambda g, x: g / g.norm(dim=1, keepdim=True),
    "mixing columns": lambda g, x: g.flip(1) * x,
    "by its sign": lambda g, x: g * ((x > 0) | (g < 0)),
    "a penalty of its own": lambda g, x: g + 0.1 * x.sign() + 0.2,
    "masking in place": masked_in_place,
}


@pytest.mark.parametrize("name", BACKWARDS)
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_whatever_the_backward_computes(name, backend):
    own = function_of(torch.tanh, BACKWARDS[name])
    cell = Cell(lambda self, x, h: own(x + self.linear(h)), linear=nn.Linear(4, 4))
    assert_like_the_loop(cell, *arguments(), lengths=[6, 2, 5], backend=backend)


STEPS = {
    "another shape": lambda s, x, h: x + function_of(lambda h: h.sum(1, True), lambda g, h: 2 * g.expand(-1, 4))(h),
    "its input as it is": lambda s, x, h: function_of(lambda x: x, lambda g, x: -0.5 * g)(x + h).tanh(),
    "changed in place later": lambda s, x, h: function_of(torch.sin, lambda g, x: g * x)(x * h).mul_(0.5),
    "an input that it does not read": lambda s, x, h: function_of(lambda a, b: b + 0, lambda g, a, b: (g, None))(h, x),
    "two results": lambda s, x, h: torch.mul(
        *function_of(lambda a, b: (a.sin(), b.cos()), lambda g, k, a, b: ((g + k).clamp(-1, 1), g * k))(x, h)
    ),
    "a weight's gradient": lambda s, x, h: function_of(
        lambda h, w: (h @ w).tanh(), lambda g, h, w: (g @ w.T.sign(), h.T @ g)
    )(x + h, s.w),
    "on a weight alone": lambda s, x, h: (x + h @ function_of(torch.sign, masked_in_place)(s.w)).tanh(),
    "a gradient within the step": lambda s, x, h: (
        h - 0.1 * torch.autograd.grad(((h + x) @ s.w).tanh().square().sum(), h, create_graph=True)[0]
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_wherever_it_stands(name):
    assert_like_the_loop(Cell(STEPS[name], w=nn.Parameter(torch.randn(4, 4))), *arguments())


def test_a_value_stays_where_the_input_is_infinite():
    cell, (xs, h) = Cell(lambda s, x, h: function_of(torch.tanh, lambda g, x: g)(x + h)), arguments()
    xs = xs.masked_fill(xs > 0.9, torch.inf).requires_grad_()
    torch.testing.assert_close(tnn.torch.fuse(cell, backend="numpy")(xs, h), plain_loop(cell, xs, h))


spike = function_of(lambda v: (v >= 0).float(), lambda g, v: g * (1 - v.abs()).relu())
library = torch.library.Library("tnn_tests", "DEF")
library.define("spike(Tensor v) -> Tensor")
library.impl("spike", lambda v: spike(v) * 1.0, "AutogradCPU")


@torch.library.custom_op("tnn_tests::fire", mutates_args=())
def fire(v: torch.Tensor) -> torch.Tensor:
    return (v >= 0).float()


fire.register_autograd(
    lambda ctx, g: g * (1 - ctx.saved_tensors[0].abs()).relu(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("operator", [torch.ops.tnn_tests.spike, torch.ops.tnn_tests.fire], ids=str)
def test_within_a_registered_operator_even_if_the_first_steps_are_silent(operator):
    def step(self, x, v):
        v = (v + x) / 2
        y = operator(v - 1)
        return y + v, v * (1 - y)

    xs = 2 * torch.randn(9, 3, 8)
    xs[:5] = 0
    assert_like_the_loop(Cell(step), xs, torch.zeros(3, 8), exact=False)


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (lambda s, x, h: x + h @ function_of(torch.sign, BACKWARDS["clipping"])(s.w), "backward that is not linear"),
        (lambda s, x, h: function_of(torch.sin, lambda g, x: g / g.norm())(x + h), "mixes rows"),
        (lambda s, x, h: function_of(torch.mul, lambda g, h, w: (g, (g * h).sum(0).tanh()))(h, s.w[0]), "not linear"),
    ],
)
def test_a_backward_that_needs_all_rows_at_once_is_refused(step, problem):
    with pytest.raises(tnn.TNNError, match=problem):
        tnn.torch.fuse(Cell(step, w=nn.Parameter(torch.randn(4, 4))), backend="numpy")(*arguments())

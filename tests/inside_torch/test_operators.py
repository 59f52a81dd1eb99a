"""Every operator in the table, with its gradient, against PyTorch's own."""

import math

import pytest
import torch
from plain_loop import Cell, assert_like_the_loop
from torch import nn
from torch.nn import functional as F

import tnn.torch
from tnn.torch._translation.expressions import RESHAPES
from tnn.torch._translation.lowering import Lowering
from tnn.torch._translation.operators import OPERATORS

KINKS = torch.tensor([-6.0, -3, -1, -0.5, 0, 0.5, 1, 3, 6])


def smooth(self, x, y):
    positive = x.abs() + 0.5
    signed = torch.cos, torch.erf, torch.exp, torch.expm1, torch.sigmoid, torch.sin, torch.tanh, torch.exp2, torch.sinh
    signed += torch.cosh, torch.neg, F.silu, F.gelu, F.softplus, F.logsigmoid, F.mish, F.softsign
    of_positive = torch.log, torch.log1p, torch.log2, torch.log10, torch.sqrt, torch.rsqrt, torch.reciprocal
    return (
        [f(x) for f in signed] + [f(positive) for f in of_positive],
        (x.tanh().tan(), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.softplus(30 * x), F.glu(x)),
        (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=3), 1 - x, x * y.detach(), x / positive, 2 / positive),
        (x**2, x**0, x**9, positive**0.5, positive**-0.5, positive**-2, positive**y, 2**x, torch.lerp(x, y, 0.3)),
    )


def kinks(self, x, y):
    """Its inputs lie on the kinks, and tie."""
    bent = torch.relu, torch.abs, torch.sign, F.elu, F.selu, F.leaky_relu, F.hardtanh, F.relu6, F.hardsigmoid
    bent += F.hardswish, F.softshrink, F.hardshrink
    return (
        [f(x) for f in bent],
        (F.celu(x, 2.0), F.threshold(x, 0.5, 2.0), F.prelu(x, self.w[0, :1]), torch.maximum(x, y), torch.min(x, y)),
        (x.clamp(-1, 0.5), x.clamp(min=0), x.clamp_max(1), x.clamp(min=y), x.clamp(max=y), x.clamp(y, y.flip(1))),
        (x.amax(1), x.amin(1), x.max(1).values, x.min(1, True).values, x.argmax(1).float(), x.argmin(1).float()),
        (x.norm(1, 1), x.norm(math.inf, 1), x.norm(-math.inf, 1), (x - x.detach()).norm(2, 1), F.normalize(x * 0)),
        (x.abs() ** y.abs().clamp(min=1), (x * 0).std(1)),
    )


def logic(self, x, y):
    a, b = x > 0, y <= 0.5
    masks = x > y, x >= y, x < y, x <= y, x == y, x != y, ~a, a & b, a | b, a ^ b, a + b, a * b, x.bool()
    masks += x.logical_not(), x.logical_and(y), x.logical_or(y), x.logical_xor(y), a.any(1), a.all(1), a.sum(1)
    masks += (x.detach() / y.detach()).isnan(), (x.detach() / y.detach()).isinf()
    hard = F.one_hot(x.argmax(1), 12)
    return [mask.float() for mask in masks], torch.where(a, x, y), x.masked_fill(b, 2.0), torch.where(a, 1, x), x * hard


def reductions(self, x, y):
    m = x.view(-1, 3, 4)
    return (
        (
            m.sum(1),
            m.sum((1, 2)),
            m.mean(-1, True),
            m.logsumexp(1),
            m.cumsum(1),
            m.mT.cumsum(1),
            m.permute(1, 0, 2).sum(0),
        ),
        (m.var(1), m.std(2, correction=0), *torch.var_mean(m, (1, 2)), m.norm(dim=1), m.norm(3, 2)),
        (m.softmax(1), m.log_softmax(2), F.cosine_similarity(x, y), F.mse_loss(x, y, reduction="none")),
        (F.layer_norm(m, (3, 4)), F.rms_norm(x, (12,), self.w[0]), F.group_norm(x, 3, self.w[1], self.w[2])),
        (F.batch_norm(x, self.w[0].detach(), self.w[1].detach().exp(), self.w[2], self.w[3]), F.instance_norm(m)),
    )


def moves(self, x, y):
    m, picks = x.view(-1, 3, 4), torch.tensor([3, 0, 0, 2])
    return (
        (m.mT, m[:, 1], m[:, ::2, 1:], x[...], m[:, None].expand(-1, 2, -1, -1), m[:, :1].squeeze(1), m.mT.flatten(1)),
        (*x.split([5, 7], 1), *m.unbind(2), m.diagonal(1, 1, 2), x.unfold(1, 4, 2), x.t().clone().t(), m.tril()),
        (torch.cat([x, y], 1), torch.cat([m, m.tanh()], 2), torch.stack([x, y], 2), torch.stack([x, y]).mean(0)),
        (m.flip(1, 2), x.roll(5, 1), x.repeat(1, 2), x.repeat_interleave(2, 1), m[:, :, picks], x[:, [1, 7, 2]]),
        (m.index_select(2, picks), x.gather(1, picks.expand(x.shape[0], -1))),
        (F.pad(m, (1, 2, 0, -1), value=0.5), torch.cat([x.new_ones(x.shape[0], 1), self.w[:1].expand_as(x)], 1)),
        (torch.cat([x, y]).tanh().chunk(2)[1], x * torch.tensor(2.0), torch.diag_embed(x[:, :3])),
    )


def in_place(self, x, y):
    a, b, c, d = x.clone(), torch.zeros_like(x), x * 2, x + y
    a[:, 2:5] = y[:, :3]
    a[:, 0] += y[:, 1]
    b[:, [1, 4]] = x[:, :2]
    c[y > 0] = 0.5
    d.view(-1, 3, 4)[:, 1].mul_(2)
    with torch.no_grad():
        scale = x.abs().amax(1, True)
    scores, seen = x @ self.w, d[:, 3:6]
    scores.data.masked_fill_(y > 1, -30)
    return (
        scores.softmax(1),
        seen,
        (x + 1).unsqueeze_(1),
        torch.add(x, y).detach().mul(2),
        a,
        b,
        c,
        F.relu(d, inplace=True),
        x / scale,
        x * y.data,
    )


def products(self, x, y):
    m, n, w = x.view(-1, 3, 4), y.view(-1, 4, 3), self.w
    heads = m[:, None], n.mT[:, None], m[:, None].tanh()
    return (
        (x @ w, x @ w.T, (w @ x.T).T, x @ w[0], x[:, :5] @ w[2:7, 3:9], torch.addmm(y, x, w, beta=0.5, alpha=2)),
        (
            m @ n,
            m @ w[:4],
            w[:5, :3] @ m,
            torch.baddbmm(m[:, :, :3], m, n),
            F.linear(torch.cat([x, y], 1), w.view(6, 24)),
        ),
        (torch.einsum("bi,bj->bij", x, y), torch.einsum("bhi,hio->bho", m, w.view(3, 4, 12))),
        (torch.einsum("bi,oij,bj->bo", x[:, :4], w.view(12, 4, 3), y[:, :3]), torch.einsum("bij,bji->b", m, n)),
        (F.bilinear(x[:, :4], y[:, :3], w.view(12, 4, 3), w[0]), F.scaled_dot_product_attention(*[heads[0]] * 3)),
        (F.conv1d(m, w.view(-1)[:12].view(2, 3, 2), stride=2, padding=1), F.scaled_dot_product_attention(*heads)),
    )


def embeddings(self, x, y):
    return F.embedding(x, self.w, padding_idx=2), F.embedding(x[:, 0], self.w.tanh()) @ self.w.T, (x == 2) * y


def rounding(self, x, y):
    """Its inputs are eighths, so some are whole and some halves."""
    divisor = y.abs() + 0.25
    return (
        (
            x.floor(),
            x.ceil(),
            x.round(),
            x.trunc(),
            x.frac(),
            x.sgn(),
            (x / 8).round(decimals=1),
            x.long(),
            x.int().float(),
        ),
        (x % divisor, x.fmod(-divisor), x % -0.75, (x // divisor).detach(), x.div(divisor, rounding_mode="trunc")),
        (x.atan(), x.asinh(), torch.atan2(x, divisor * y.sign().add(0.5).sign()), torch.hypot(x, divisor)),
        (x.tanh().mul(0.9).asin(), x.tanh().mul(0.9).acos(), x.tanh().mul(0.9).atanh(), torch.logaddexp(x, y)),
        (x.addcmul(x, y, value=2), x.addcdiv(y, divisor), x.lerp(y, y.sigmoid()), x.prod(1), x.cumprod(1)),
        (*torch.std_mean(x, 1), x.clamp(x, x), x.clamp(y, y), (x > 0).sum(1, dtype=torch.bool), (x == y).all(1)),
    )


def whole_numbers(self, x, y):
    large, odd = x * (2**55 + 3) + y, 2 * y + 1
    return (
        self.w[0] * x,
        (
            large * large,
            large // odd,
            large % odd,
            large.fmod(odd),
            large.div(odd, rounding_mode="trunc"),
            -large,
            odd**5,
        ),
        (large > large.flip(1), large.abs(), large.sign(), large.clamp(-(2**56), 2**57 + 1), large.maximum(odd)),
        (large & odd, large | 2**40, large ^ large.flip(1), ~large, large >> 7, odd << 50, large.float() / 2**55),
        (torch.bitwise_left_shift(odd, x.abs()), torch.bitwise_right_shift(large, x.abs())),
        (large.sum(1), large.cumsum(1), *large.max(1), large.amin(1), *large.sort(stable=True), odd.prod(1)),
        (
            large.int(),
            large.byte() - 200,
            x.char() * 100,
            large.short().sum(1),
            large.bool(),
            torch.cat([large, x > 0], 1),
        ),
    )


def indexing(self, x, y):
    m, order, rows = x.view(-1, 3, 4), y.argsort(1), torch.arange(len(x))
    few, one, masked, changed = order[:, :5] // 3, y.argmax(1), x.clone(), m.clone()
    masked[y > 0] -= 2 * y[y > 0]
    changed[rows, one % 3, -1 - one % 4] = y[:, 0]
    return (
        (*x.sort(1, True), *m.topk(2, 1), *x.topk(3, largest=False), x.gather(1, order), m.gather(2, few[:, None, :2])),
        (
            x.scatter(1, order[:, :4], y.detach()),
            x.scatter(1, few, y[:, :5]),
            x.scatter_add(1, few, y[:, :5]),
            x.scatter(1, one[:, None], 2.0),
        ),
        (
            x[rows, one],
            m[rows, one % 3],
            m[rows[:, None], :, few],
            self.w[few],
            self.w[one, one - 12],
            self.w.T[:, one].T,
        ),
        (
            masked,
            changed,
            x.index_put([rows[:, None], few], y[:, :5], True),
            x.take_along_dim(few, 1),
            F.one_hot(few, 4),
        ),
        (
            F.embedding(order.repeat(1, 2), self.w),
            order.scatter_add(1, few, order * 2**40),
            F.nll_loss(x, one, reduction="none"),
        ),
    )


def linear_algebra(self, x, y):
    a, b, linalg = x[:, :9].view(-1, 3, 3) / 3 + 2 * torch.eye(3).flip(0), y.view(-1, 3, 4), torch.linalg
    positive = a @ a.mT + torch.eye(3)
    factor = linalg.cholesky(positive)
    return (
        (linalg.solve(a, b), linalg.solve(a, y[:, :3]), linalg.solve(a, b.mT, left=False), linalg.inv(a), factor),
        (linalg.solve(self.w[:3, :3] + 3 * torch.eye(3), b), *linalg.slogdet(a), linalg.det(a), positive.logdet()),
        (linalg.cholesky(positive, upper=True), torch.cholesky_solve(b, factor), torch.cholesky_inverse(factor)),
        (
            linalg.solve_triangular(positive, b, upper=True),
            linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
        ),
        torch.distributions.MultivariateNormal(y[:, :3], positive).log_prob(x[:, 9:]),
    )


def images(self, x, y):
    image, w = torch.cat([x, y, x * y, x - y], 1).view(-1, 4, 3, 4), self.w.view(-1)
    return (
        (
            F.conv2d(image, w[:72].view(2, 4, 3, 3), w[:2], 2, 1),
            F.conv2d(image, w[:24].view(6, 2, 1, 2), None, 1, 0, 2, 2),
        ),
        (
            F.conv2d(image, w[:16].view(4, 1, 2, 2), groups=4),
            F.conv_transpose2d(image, w[:96].view(4, 6, 2, 2), None, 2, 1, 1, 2),
        ),
        (
            F.max_pool2d(image, 2, 1, 1),
            F.avg_pool2d(image, 2),
            F.interpolate(image, scale_factor=2),
            F.pad(image, (1, 2, 0, 0), "reflect"),
        ),
    )


def inputs(function):
    if function is whole_numbers:
        return tuple(torch.randint(-60, 60, (2, 2, 3, 12)))
    if function is rounding:
        return tuple(torch.randint(-20, 20, (2, 2, 3, 12)) / 8)
    if function is embeddings:
        return torch.randint(4, (2, 3, 2)), torch.randn(2, 3, 2)
    return tuple(KINKS[torch.randint(9, (2, 2, 9, 12))] if function in (kinks, logic) else torch.randn(2, 2, 3, 12))


FUNCTIONS = smooth, kinks, logic, reductions, moves, in_place, products, embeddings
FUNCTIONS += rounding, whole_numbers, indexing, linear_algebra, images


def stateless(function):
    return Cell(lambda self, x, state: (function(self, *x), ()), w=nn.Parameter(torch.randn(12, 12) / 3))


def random_numbers(self, x, state):
    kept = F.dropout(x, 0.25), torch.bernoulli(x * 0.3), torch.empty_like(x).bernoulli_(0.6), F.dropout1d(x[..., None])
    kept += torch.randint(3, x.shape), torch.multinomial(torch.stack([x, 3 * x], 2).flatten(0, 1), 1).view(x.shape)
    kept += (F.gumbel_softmax(torch.stack([3 * x, x], 2).log(), hard=True)[..., 0],)
    return (torch.rand_like(x), torch.randn_like(x), torch.normal(x, 2.0), *kept), ()


def test_random_operators_have_their_distributions_and_are_independent():
    ys, _ = tnn.torch.fuse(Cell(random_numbers), backend="numpy")(torch.ones(20, 20, 50), ())
    drawn = torch.stack([y.flatten() for y in ys])
    assert drawn.mean(1).tolist() == pytest.approx([0.5, 0, 1, 1, 0.3, 0.6, 1, 1, 0.75, 0.75], abs=0.05)
    assert drawn.var(1).tolist() == pytest.approx([1 / 12, 1, 4, 1 / 3, 0.21, 0.24, 1, 2 / 3, 3 / 16, 3 / 16], rel=0.05)
    neighbours = torch.stack([ys[0].roll(1, axis).flatten() for axis in range(3)])
    assert (torch.cat([drawn, neighbours]).corrcoef() - torch.eye(13)).abs().max() < 0.04


@pytest.fixture(scope="module")
def reached():
    """Each function's fused cell, and the operators that were lowered for them all."""
    found, lowered, cells = set(), Lowering._lowered, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lowering, "_lowered", lambda self, each: found.add(each.name) or lowered(self, each))

        def fused(function):
            if function not in cells:
                cell = stateless(function)
                cells[function] = cell, tnn.torch.fuse(cell, backend="numpy")
                cells[function][1](inputs(function), ())
            return cells[function]

        yield fused, found


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_gradients(function, reached):
    cell, fused = reached[0](function)
    assert_like_the_loop(cell, inputs(function), (), fused=fused, exact=False)


@pytest.mark.parametrize("function", [kinks, rounding, whole_numbers, indexing, linear_algebra, images])
def test_on_kernels(function):
    assert_like_the_loop(stateless(function), inputs(function), (), backend="native", exact=False)


def test_zero_to_a_negative_power():
    xs = torch.tensor([-2.0, -0.5, 0, 3]).repeat(2, 2, 1)
    assert torch.equal(tnn.torch.fuse(lambda x: (0**x, (x * 0) ** -2), backend="numpy")(xs)[0], 0**xs)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize("tiny", [1e-45, torch.tensor(1e-42)])
def test_a_subnormal_constant(tiny, backend):
    def step(self, x, h):
        p = (h + ((x > 0) + tiny).log()).softmax(1)
        return (p * (x > 0) + tiny).log().detach(), p

    assert_like_the_loop(Cell(step), torch.randn(4, 6, 2), torch.randn(6, 2), backend=backend, exact=False)


def test_every_operator_is_reached(reached):
    fused, found = reached
    for function in FUNCTIONS:
        fused(function)
    tnn.torch.fuse(Cell(random_numbers), backend="numpy")(torch.ones(2, 2, 2), ())
    assert set(OPERATORS) - found - RESHAPES <= {"own_gradient"}  # Which has tests of its own.

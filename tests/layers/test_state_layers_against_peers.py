"""The layers with a state or a window of their own, against mambapy, xlstm, PyTorch and plain loops."""

from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
from compare import assert_close
from mambapy.mamba import MambaBlock, MambaConfig
from peers import CHUNK, Case, assert_agrees, expected_chunks, mirrored, side_by_side, stepwise
from tables import exact, one_layer
from torch.nn import functional
from xlstm.blocks.mlstm.backends import recurrent_step_stabilized_simple
from xlstm.blocks.mlstm.cell import mLSTMCell, mLSTMCellConfig

import tnn
from tnn._engine import plan_for
from tnn._plan.commands import ScanLoop

MAMBAPY_NAMES = {
    "in_proj": "in_proj.weight",
    "conv_weight": "conv1d.weight",
    "conv_bias": "conv1d.bias",
    "x_proj": "x_proj.weight",
    "dt_proj": "dt_proj.weight",
    "dt_bias": "dt_proj.bias",
    "a_log": "A_log",
    "d": "D",
    "out_proj": "out_proj.weight",
}


def mamba(width, state, expand, conv, rank):
    block = MambaBlock(MambaConfig(width, 1, rank, state, expand, conv))
    empty = None, torch.zeros(1, expand * width, conv - 1, dtype=torch.float64)
    continued = stepwise(lambda _, x, state: block.step(x[None], state or empty))

    def peer(params, past, x):
        for ours, theirs in MAMBAPY_NAMES.items():
            module, _, name = theirs.rpartition(".")
            setattr(block.get_submodule(module), name, getattr(params, ours))
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):  # The block rounds A and D to float32.
            return continued(params, past, x) if len(past) else block(x[None])[0]

    return Case(width, {"type": "Mamba", "state": state, "expand": expand, "conv": conv, "rank": rank}, peer)


def mlstm(heads, size, **options):
    def step(p, x, state):
        q, k, v, o, i, f = (
            functional.linear(x, getattr(p, f"weight_{name}"), getattr(p, f"bias_{name}")).view(1, heads, 1, -1).clone()
            for name in "qkvoif"
        )
        state = state or [x.new_zeros(1, heads, *shape) for shape in [(size, size), (size, 1), (1, 1)]]
        h, state = recurrent_step_stabilized_simple(*state, q, k, v, i, f)
        return o.sigmoid() * h, state

    return Case(11, {"type": "mLSTM", "dim": heads * size, "heads": heads, **options}, stepwise(step))


def delta_net(heads, size, gated):
    """As the papers write it: S = alpha S (I - beta k k') + beta v k', and y = S q. Their code scales q."""

    def step(p, x, memory):
        q, k, v = (functional.silu(w @ x).view(heads, size, 1) for w in (p.weight_q, p.weight_k, p.weight_v))
        q, k = (part / (part.mT @ part + 1e-6).sqrt() for part in (q, k))
        beta = (p.weight_beta @ x).sigmoid().view(heads, 1, 1)
        alpha = (-p.a_log.exp() * functional.softplus(p.weight_dt @ x + p.dt_bias)).exp().view(-1, 1, 1) if gated else 1
        memory = x.new_zeros(heads, size, size) if memory is None else memory
        memory = alpha * memory @ (torch.eye(size) - beta * k @ k.mT) + beta * v @ k.mT
        return memory @ q / size**0.5, memory

    return Case(11, {"type": "DeltaNet", "dim": heads * size, "heads": heads, "gated": gated}, stepwise(step))


def min_gru_step(p, x, h):
    z, candidate = functional.linear(x, p.weight, p.bias).chunk(2)
    h = (1 - z.sigmoid()) * (0 if h is None else h) + z.sigmoid() * candidate
    return h, h


def conv(width, dim, kernel, dilation=1, groups=1, ahead=0, bias=True):
    def peer(p, past, x):
        padded = functional.pad(torch.cat([past, x]).T, ((kernel - 1 - ahead) * dilation, ahead * dilation))
        y = functional.conv1d(padded, p.weight, p.bias if bias else None, dilation=dilation, groups=groups)
        return y.T[len(past) :]

    options = {"kernel": kernel, "dilation": dilation, "groups": groups, "ahead": ahead, "bias": bias}
    return Case(width, {"type": "Conv", "dim": dim, **options}, peer)


def attention(width, heads, size, window):
    module = torch.nn.MultiheadAttention(heads * size, heads)

    def peer(p, past, x):
        ages = torch.arange(len(x))[:, None] - torch.arange(-len(past), len(x))
        seen = (ages >= 0) & (ages < window)
        if width == heads * size and not len(past):
            module.in_proj_weight, module.in_proj_bias = p.in_proj_weight, p.in_proj_bias
            module.out_proj.weight, module.out_proj.bias = p.out_proj_weight, p.out_proj_bias
            return module(x, x, x, attn_mask=~seen)[0]
        # The module cannot take keys and values that were projected in an earlier chunk.
        project = partial(functional.linear, weight=p.in_proj_weight, bias=p.in_proj_bias)
        q, k, v = torch.cat([project(past).detach(), project(x)]).view(-1, 3, heads, size).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(q[:, len(past) :], k, v, seen)
        return functional.linear(mixed.transpose(0, 1).flatten(1), p.out_proj_weight, p.out_proj_bias)

    return Case(width, {"type": "Attention", "dim": heads * size, "heads": heads, "window": window}, peer)


def plain(kind, function, **options):
    return Case(19, {"type": kind, **options}, lambda p, past, x: function(x, *vars(p).values()))


def rms_norm(x, weight, eps=torch.finfo(torch.float32).eps):  # noqa: B008
    return functional.rms_norm(x, weight.shape, weight, eps)


# A state is stored below 256 floats, replayed from there on, and cut into parts from 2,048.
CASES = {
    "mamba_stored": mamba(5, state=3, expand=1, conv=2, rank=2),
    "mamba_replayed": mamba(7, state=13, expand=3, conv=3, rank=1),
    "mamba_in_parts": mamba(35, state=31, expand=2, conv=4, rank=3),
    "mlstm_stored": mlstm(3, 5),
    "mlstm_replayed": mlstm(1, 17),
    "mlstm_in_parts": mlstm(3, 33),
    "delta_stored": delta_net(3, 5, gated=True),
    "delta_replayed": delta_net(3, 11, gated=False),
    "delta_in_parts": delta_net(2, 33, gated=True),
    "min_gru": Case(11, {"type": "MinGRU", "dim": 37}, stepwise(min_gru_step)),
    "conv": conv(11, 7, 3),
    "conv_of_one_tap": conv(6, 4, 1, groups=2),
    "conv_dilated": conv(15, 21, 4, dilation=3, groups=3, ahead=1, bias=False),
    "conv_depthwise": conv(19, 19, 5, dilation=2, groups=19, ahead=2),
    "conv_two_filters_a_channel": conv(5, 10, 2, groups=5, ahead=1),
    "conv_longer_than_a_chunk": conv(3, 2, 3, dilation=20),
    "attention": attention(21, heads=3, size=7, window=5),
    "attention_to_itself": attention(5, heads=1, size=3, window=1),
    "attention_longer_than_a_chunk": attention(7, heads=2, size=5, window=41),
    "rms_norm": plain("RMSNorm", rms_norm),
    "rms_norm_with_eps": plain("RMSNorm", partial(rms_norm, eps=0.25), eps=0.25),
    "silu": plain("SiLU", functional.silu),
    "gelu": plain("GELU", functional.gelu),
    "log_softmax": plain("LogSoftmax", partial(functional.log_softmax, dim=-1)),
}


def named(*names):
    return {name: CASES[name] for name in names}


REVERSIBLE = named("mamba_in_parts", "mlstm_replayed", "delta_in_parts", "min_gru", "conv_dilated", "attention")
# Each group is one network, with the number of steps that it is fed.
GROUPS = {
    "all": (CASES, CHUNK + 19),
    "reversed": ({name: mirrored(case) for name, case in REVERSIBLE.items()}, CHUNK),
    "scans": (named("mamba_in_parts", "mlstm_in_parts", "delta_in_parts"), 83),
    "one scan": (named("mlstm_in_parts"), CHUNK + 19),  # The GPU family is slow to compile for a CPU.
    "others": (named("min_gru", "conv_dilated", "attention", "gelu"), CHUNK + 19),
}


@cache
def expected(group):
    cases, steps = GROUPS[group]
    return expected_chunks(side_by_side(cases, backend="numpy"), cases, steps)


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
@pytest.mark.parametrize("group", ["all", "reversed"])
def test_outputs_and_gradients_in_float64(group, schedule):
    net = side_by_side(GROUPS[group][0], backend="numpy", dtype="float64", schedule=schedule)
    assert_agrees(net, expected(group), 1e-10)


@pytest.mark.parametrize(
    ("group", "kernels"),
    [
        *((group, kernels) for group in ("scans", "others") for kernels in ("native", "opencl-cpu")),
        *((group, "opencl-gpu") for group in ("one scan", "others")),
    ],
    indirect=["kernels"],
)
def test_outputs_and_gradients_on_kernels(group, kernels):
    assert_agrees(side_by_side(GROUPS[group][0], backend=kernels), expected(group), 1e-4)


@pytest.mark.parametrize("cell", ["mamba", "mlstm", "delta"])
@pytest.mark.parametrize(("kind", "is_cut"), [("stored", []), ("replayed", [False]), ("in_parts", [True])])
def test_the_cases_are_planned_as_their_names_say(cell, kind, is_cut):
    plan = plan_for(side_by_side(named(f"{cell}_{kind}"), backend="numpy"), train=True)
    assert [command.parts > 1 for command in plan.forward if isinstance(command, ScanLoop)] == is_cut


def test_mlstm_with_input_gates_that_would_overflow():
    cases = {"cell": mlstm(2, 3, init={"weight_i": {"type": "normal", "scale": 60}})}
    net = side_by_side(cases, backend="numpy")
    ((flags, feed, seeds, outputs, *_),) = expected_chunks(net, cases, CHUNK)
    assert np.nanmax(feed["cell"] @ net.params["cell.weight_i"].T) > np.log(np.finfo(np.float32).max)
    assert_close(net.propagate(feed, flags, train=True), outputs, 1e-3)  # A gate of 500 is known to 3e-5.
    net.backpropagate(seeds)
    assert all(np.isfinite(gradient).all() for gradient in net.grads.values())


def test_mamba_has_the_default_sizes_and_initial_values_of_mambapy():
    torch.manual_seed(0)
    theirs = MambaBlock(MambaConfig(200, 1)).state_dict()
    ours = exact(one_layer({"type": "Mamba"}, 200)).params
    assert {name: value.shape for name, value in ours.items()} == {
        f"layer.{name}": theirs[key].shape for name, key in MAMBAPY_NAMES.items()
    }
    assert_close(ours["layer.a_log"], theirs["A_log"].numpy(), 1e-6)
    assert_close(ours["layer.d"], theirs["D"].numpy(), 0)
    for name in MAMBAPY_NAMES.keys() - {"a_log", "d"}:
        quantiles = [np.quantile(draw, [0, 0.5, 1]) for draw in (ours[f"layer.{name}"], theirs[MAMBAPY_NAMES[name]])]
        assert_close(*quantiles, 0.15, name=name)  # The medians of 400 draws differ by about 0.07 of the bound.


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "mLSTM", "dim": 8, "heads": 3}, "dim of 8 cannot be shared among 3 heads"),
        ({"type": "DeltaNet", "dim": 2, "heads": 4}, "dim of 2 cannot be shared among 4 heads"),
        ({"type": "Attention", "dim": 6, "heads": 2}, "window"),
        ({"type": "Conv", "dim": 8, "kernel": 3, "groups": 4}, "4 groups must divide both its dim, 8, and the 6"),
        ({"type": "Conv", "dim": 8, "kernel": 3, "ahead": 3}, "ahead = 3, but a kernel of 3"),
        ({"type": "Mamba", "state": 0}, "state"),
        ({"type": "Mamba", "dim": 8}, "8"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(spec, message):
    with pytest.raises(tnn.ConfigError, match=message):
        exact(one_layer(spec, 6))


def test_mlstms_gates_start_as_those_of_its_authors_cell():
    theirs = mLSTMCell(mLSTMCellConfig(context_length=1, embedding_dim=500, num_heads=500))
    ours = exact(one_layer({"type": "mLSTM", "dim": 500, "heads": 500}, 3)).params
    for name, gate in ("i", theirs.igate), ("f", theirs.fgate):
        assert not gate.weight.any() and not ours[f"layer.weight_{name}"].any()
    assert_close(ours["layer.bias_f"], theirs.fgate.bias.detach(), 1e-6)
    assert_close(ours["layer.bias_i"].std(), theirs.igate.bias.std().item(), 0.25)

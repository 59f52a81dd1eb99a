"""The cells in examples/ against float64 loops in PyTorch, each written another way."""

import inspect
import math
import runpy
from pathlib import Path

import pytest
import torch
from from_outside import main
from own_types import forget_own_types  # noqa: F401
from peers import CHUNK, Case, assert_agrees, expected_chunks, side_by_side, stepwise
from torch.nn import functional

import tnn
from tnn.layers._registry import TYPES

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def tables():
    return runpy.run_path(str(EXAMPLES / "cells.py"))["TABLES"]


def affine(p, name, *inputs):
    return functional.linear(torch.cat(inputs), getattr(p, name), getattr(p, f"{name}_bias"))


def rwkv7(p, x, state):
    heads, _, size = p.erase.shape
    last, memory = state or (torch.zeros_like(x), x.new_zeros(heads, size, size))
    xr, xk, xv, xw, xa, xg = torch.lerp(x, last, p.mix)
    w = (-math.exp(-0.5) * (p.decay + p.decay_up @ (p.decay_down @ xw).tanh()).sigmoid()).exp()
    a = (p.rate + p.rate_up @ p.rate_down @ xa).sigmoid()
    r, k, v, w, a = (part.view(heads, size) for part in (p.r @ xr, p.k @ xk, p.v @ xv, w, a))
    kappa = k * p.erase[:, 0]
    kappa = kappa / (kappa.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    k = torch.lerp(k, k * a, p.replace[:, 0])
    transition = torch.diag_embed(w) - torch.einsum("hi,hj->hij", kappa, a * kappa)
    memory = memory @ transition + torch.einsum("hv,hk->hvk", v, k)
    read = torch.einsum("hvk,hk->hv", memory, r).view(1, -1)
    y = functional.group_norm(read, heads, p.gain.flatten(), p.bias.flatten(), 64e-5)[0]
    y = y + torch.einsum("hk,hk,hk,hv->hv", r, k, p.bonus[:, 0], v).flatten()
    return p.out @ (y * (p.gate_up @ (p.gate_down @ xg).sigmoid())), (x, memory)


def s4d(p, x, state):
    a = torch.complex(-p.log_damping.exp(), p.frequency)
    turn = (p.log_dt.exp() * a).exp()
    state = (0 if state is None else turn * state) + (turn - 1) / a * x[:, None]
    return 2 * (torch.complex(p.c_re, p.c_im) * state).sum(-1).real + p.d * x, state


def on_lstm(p, x, state, levels=3, dim=15):
    h, c = state or x.new_zeros(2, dim)
    master_f, master_i, i, f, g, o = affine(p, "weight", x, h).split([levels] * 2 + [dim] * 4)
    master_f, master_i = (gate.softmax(0).cumsum(0).repeat_interleave(dim // levels) for gate in (master_f, master_i))
    master_i = 1 - master_i
    f = master_f * (f.sigmoid() * master_i + 1 - master_i)
    i = master_i * (i.sigmoid() * master_f + 1 - master_f)
    c = f * c + i * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h, (h, c)


def slstm(p, x, state):
    """With no stabiliser, since that cancels."""
    heads, size, _ = p.recurrent.shape
    h, c, n = state or x.new_zeros(3, heads, size)
    gates = affine(p, "weight", x) + h.flatten() @ torch.block_diag(*p.recurrent)
    i, f, z, o = gates.view(heads, 4, size).unbind(1)
    c, n = f.sigmoid() * c + i.exp() * z.tanh(), f.sigmoid() * n + i.exp()
    h = o.sigmoid() * c / n
    return h, (h, c, n)


def ltc(p, x, v, unfolds=2):
    v, dt = torch.zeros_like(p.rest) if v is None else v, 1 / unfolds
    slope, mid, weight, potential = (
        torch.cat([getattr(p, f"sensory_{name}"), getattr(p, f"inner_{name}")])
        for name in ("slope", "mid", "weight", "potential")
    )
    capacity, leak = functional.softplus(p.capacity), functional.softplus(p.leak)
    for _ in range(unfolds):
        conductance = functional.softplus(weight) * (slope * (torch.cat([x, v])[:, None] - mid)).sigmoid()
        drive, loss = leak * p.rest + (conductance * potential).sum(0), leak + conductance.sum(0)
        v = (v + dt * drive / capacity) / (1 + dt * loss / capacity)
    return v, v


def conv_lstm(p, x, state, side=5, channels=3):
    h, c = state or x.new_zeros(2, channels, side, side)
    image = torch.cat([x.view(side, side, -1).permute(2, 0, 1), h])
    filters = p.weight.view(4 * channels, 3, 3, -1).permute(0, 3, 1, 2)
    i, f, g, o = functional.conv2d(image, filters, p.weight_bias, padding=1).chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h.permute(1, 2, 0), (h, c)


def vrnn(p, x, h, noise):
    def gaussian(name, *given):
        mean, spread = affine(p, f"{name}_out", affine(p, name, *given).relu()).chunk(2)
        return torch.distributions.Normal(mean, functional.softplus(spread))

    h, seen = torch.zeros_like(p.prior_bias) if h is None else h, affine(p, "x_features", x).relu()
    posterior = gaussian("encoder", seen, h)
    drawn = affine(p, "z_features", posterior.loc + posterior.scale * noise).relu()
    bound = gaussian("decoder", drawn, h).log_prob(x).sum()
    bound = bound - torch.distributions.kl_divergence(posterior, gaussian("prior", h)).sum()
    gate, new = affine(p, "recurrence", seen, drawn, h).chunk(2)
    return -bound - len(x) * math.log(2 * math.pi) / 2, torch.lerp(h, new.tanh(), gate.sigmoid())


CASES = {
    "rwkv7": Case(33, {"type": "RWKV7", "heads": 3, "rank": 5}, stepwise(rwkv7)),
    "s4d": Case(29, {"type": "S4D", "modes": 9}, stepwise(s4d)),
    "on_lstm": Case(7, {"type": "ONLSTM", "dim": 15, "levels": 3}, stepwise(on_lstm)),
    "slstm": Case(7, {"type": "sLSTM", "dim": 15, "heads": 3}, stepwise(slstm)),
    "ltc": Case(7, {"type": "LTC", "dim": 5, "unfolds": 2}, stepwise(ltc)),
    "conv_lstm": Case(5 * 5 * 2, {"type": "ConvLSTM", "side": 5, "channels": 3}, stepwise(conv_lstm)),
}
STEPS = CHUNK + 6


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name, tables):
    cases = {name: CASES[name]}
    net = side_by_side(cases, backend="numpy", dtype="float64")
    assert_agrees(net, expected_chunks(net, cases, STEPS), 1e-9)


def test_the_variational_rnn_with_the_noise_that_it_draws(tables):
    """Noise depends on the layer's name and not its type, so another type shows it. It is looked up by x."""
    tnn.layer("Noise")(lambda step, x: step.noise("z", 3))
    shown = side_by_side({"vrnn": Case(7, {"type": "Noise"}, None)}, backend="numpy", dtype="float64")
    noise = {}
    cases = {
        "vrnn": Case(
            7, {"type": "VRNN", "hidden": 11, "latent": 3}, stepwise(lambda p, x, h: vrnn(p, x, h, noise[x[0].item()]))
        )
    }
    for flags, feed, *_ in expected_chunks(shown, {"vrnn": Case(7, {}, lambda p, past, x: x[:, :3])}, STEPS):
        drawn = torch.tensor(shown.propagate(feed, flags, train=True)["vrnn"])
        noise |= zip(feed["vrnn"][..., 0].ravel().tolist(), drawn.view(-1, 3), strict=True)
    net = side_by_side(cases, backend="numpy", dtype="float64")
    assert_agrees(net, expected_chunks(net, cases, STEPS), 1e-9)


def test_each_table_is_a_network_of_a_cell_in_under_25_lines(tables):
    assert len(tables) == 7
    for config in tables.values():
        assert len(inspect.getsourcelines(TYPES[config["layers"]["cell"]["type"]].define)[0]) < 25
        assert tnn.Network(config, backend="numpy").outputs.keys() == {"y"}


def test_rwkv7_learns_to_recall():
    example = runpy.run_path(str(EXAMPLES / "rwkv7.py"))
    assert example["share_recalled"](example["train"]("numpy")) > 0.9


def test_rwkv7_is_a_plugin_and_its_memory_a_scan(tmp_path, capsys):
    (config := tmp_path / "mix.lua").write_text(
        'return {inputs = {x = 64}, layers = {mix = {type = "RWKV7"}},'
        ' connections = {{"<input>.x", "mix"}, {"mix", "<output>.y"}}}'
    )
    assert main(["explain", str(config), "--plugin", str(EXAMPLES / "rwkv7.py")]) == 0
    assert "scan" in capsys.readouterr().out

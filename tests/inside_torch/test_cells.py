"""Whole cells, ours and other people's: outputs, last states and every gradient against the plain loop, ragged."""

import math

import ncps.torch
import pytest
import torch
from plain_loop import Cell, assert_like_the_loop, assert_same, leaves, plain_loop, results_and_gradients
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map

import tnn.torch
from benchmarks import applied_cells, torch_cells

STEPS, LENGTHS = 19, [19, 3, 0, 16, 1]  # A scan's segment has 16 steps.
ROWS = len(LENGTHS)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, sharpness):
        ctx.save_for_backward(v)
        ctx.sharpness = sharpness
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (v,) = ctx.saved_tensors
        return gradient / (1 + ctx.sharpness * v.abs()) ** 2, None


def straight_through(v, sharpness):
    soft = torch.sigmoid(sharpness * v)
    return soft + ((v > 0).to(v.dtype) - soft).detach()


class Spiking(nn.Module):
    def __init__(self, fire):
        super().__init__()
        self.fire, self.feed, self.back = fire, nn.Linear(6, 20), nn.Linear(20, 20, bias=False)
        self.decay = nn.Parameter(torch.rand(20))

    def forward(self, x, state):
        v, spikes = state
        v = self.decay.clamp(0.1, 0.9) * v * (1 - spikes.detach()) + self.feed(x) + self.back(spikes)
        spikes = self.fire(v - 0.5, 4.0)
        return spikes, (v, spikes)


class Decoder(nn.Module):
    """Additive attention over an encoder's outputs, from tokens."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(11, 5, padding_idx=0), nn.GRUCell(5 + 18, 12)
        self.key, self.query = nn.Linear(18, 17), nn.Linear(12, 17, bias=False)
        self.score = nn.Linear(17, 1, bias=False)  # A softmax ignores a bias, whose gradient would be all rounding.
        self.out = nn.Linear(12 + 18, 11)

    def forward(self, token, h, memory, is_padding):
        scores = self.score(torch.tanh(self.key(memory) + self.query(h).unsqueeze(1))).squeeze(2)
        weights = functional.softmax(scores.masked_fill(is_padding, -math.inf), dim=1)
        read = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        h = self.gru(torch.cat([self.embed(token), read], 1), h)
        return (self.out(torch.cat([h, read], 1)).log_softmax(-1), weights), h


class MultiHeadDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.lstm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LSTM(6 + 8, 8, 2)

    def forward(self, x, state, memory):
        h, c = (part.transpose(0, 1).contiguous() for part in state)
        read = self.attention(h[-1, :, None], memory, memory)[0][:, 0]
        y, (h, c) = self.lstm(torch.cat([x, read], 1)[None], (h, c))
        return y[0], (h.transpose(0, 1), c.transpose(0, 1))


class Timed(nn.Module):
    """A CfC cell takes each step's duration as its third argument."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, h):
        return self.cell(x[0], h, x[1])


class StabilisedMatrixLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gates, self.norm = nn.Linear(6, 3 * 32), nn.Linear(6, 4), nn.GroupNorm(2, 32)

    def forward(self, x, state):
        q, k, v = self.qkv(x).view(x.size(0), 3, 2, 16, 1).unbind(1)
        log_i, f = self.gates(x)[..., None, None].chunk(2, 1)
        kept = functional.logsigmoid(f) + state["m"]
        m = torch.max(kept, log_i)
        f, i = (kept - m).exp(), (log_i - m).exp()
        c, n = f * state["c"] + i * (k @ v.transpose(-1, -2)), f * state["n"] + i * k
        y = (q.mT @ c) / torch.maximum((q.mT @ n).abs(), torch.exp(-m))
        return self.norm(y.reshape(-1, 32)), {"c": c, "n": n, "m": m}


def applied(cell):
    xs, state, *context = cell.arguments(STEPS, ROWS)
    return cell, xs, state, *context


def ours(kind, width):
    cell = kind(6, width)
    return cell, xs(), tree_map(torch.randn_like, cell.first_state(ROWS))


def xs(*shape):
    return torch.randn(STEPS, ROWS, *shape or [6])


def rows(*shape):
    return torch.randn(ROWS, *shape)


def decoder():
    is_padding = torch.arange(7) >= torch.tensor([7, 2, 5, 1, 6])[:, None]
    return Decoder(), torch.randint(11, (STEPS, ROWS)), rows(12), rows(7, 18), is_padding


def wired(kind):
    wiring = ncps.wirings.AutoNCP(12, 3)
    wiring.build(6)
    return kind(wiring) if kind is ncps.torch.LTCCell else kind(6, wiring)


CASES = {
    "GRUCell": lambda: (nn.GRUCell(6, 20), xs(), rows(20)),
    "LSTMCell": lambda: (nn.LSTMCell(6, 17), xs(), (rows(17), rows(17))),
    "RNNCell": lambda: (nn.RNNCell(6, 9, nonlinearity="relu"), xs(), rows(9)),
    "CfC": lambda: (Timed(ncps.torch.CfCCell(6, 10, backbone_units=24)), (xs(), xs(1).abs()), rows(10)),
    "pure CfC": lambda: (ncps.torch.CfCCell(6, 10, mode="pure", backbone_layers=0), xs(), rows(10), 0.7),
    "wired CfC": lambda: (wired(ncps.torch.WiredCfCCell), xs(), rows(12), 1.0),
    "LTC": lambda: (wired(ncps.torch.LTCCell), xs(), rows(12)),
    "straight through": lambda: (Spiking(straight_through), xs(), (rows(20), (rows(20) > 0).float())),
    "surrogate": lambda: (Spiking(Spike.apply), xs(), (rows(20), (rows(20) > 0).float())),
    "decoder": decoder,
    "multi-head decoder": lambda: (MultiHeadDecoder(), xs(), (rows(2, 8), rows(2, 8)), rows(5, 8)),
    "mLSTM": lambda: (StabilisedMatrixLSTM(), xs(), {"c": rows(2, 16, 16), "n": rows(2, 16, 1), "m": rows(2, 1, 1)}),
    "ConvLSTM": lambda: applied(applied_cells.ConvLSTM(6, 4)),
    "Kalman": lambda: applied(applied_cells.Kalman()),
    "neural computer": lambda: applied(applied_cells.NeuralComputer(12, 6, 5)),
    "Viterbi": lambda: applied(applied_cells.Viterbi(9)),
    "greedy decoder": lambda: applied(applied_cells.GreedyDecoder(12, 20)),
    "speech decoder": lambda: applied(applied_cells.SpeechDecoder(32, 11)),
    "layer norm": lambda: ours(torch_cells.NormalisedLSTM, 18),
    "minimal gated unit": lambda: ours(torch_cells.MinimalGatedUnit, 18),
    "fast weights": lambda: ours(torch_cells.FastWeights, 20),
    "slots": lambda: ours(torch_cells.MemoryGRU, 10),
    "Mamba": lambda: ours(torch_cells.Mamba, 64),
    "linear attention": lambda: ours(torch_cells.GatedLinearAttention, 96),
    "delta rule": lambda: ours(torch_cells.GatedDeltaRule, 40),
}


@pytest.mark.parametrize("name", CASES)
def test_a_cell_gives_what_its_loop_does(name):
    assert_like_the_loop(*CASES[name](), lengths=LENGTHS, backend="native")


def test_a_world_model_draws_from_its_posterior_and_passes_the_gradient_straight_through(monkeypatch):
    cell = applied_cells.WorldModel(12, 3, 4)
    arguments = leaves(cell.arguments(40, 50))
    (hs, codes, _), _ = results = tnn.torch.fuse(cell, backend="native")(*arguments)
    chances = cell.posterior(torch.cat([hs, arguments[0][1]], 2)).view(codes.shape).softmax(3)
    assert (codes.round().sum(3) == 1).all()
    assert (codes * chances).sum(3).mean().item() == pytest.approx(chances.square().sum(3).mean().item(), abs=0.005)
    found, drawn = results_and_gradients(results, cell, arguments), iter(codes.argmax(3))
    monkeypatch.setattr(torch, "multinomial", lambda *_: next(drawn).view(-1, 1))
    assert_same(found, results_and_gradients(plain_loop(cell, *arguments), cell, arguments))


def test_contexts_lengths_and_a_key_for_the_state_on_opencls_gpu_kernels(monkeypatch):
    def step(self, x, state, gain, memory):
        h = torch.tanh(self.linear(torch.cat([x, state[0]], 1)) + gain)
        matrix = 0.8 * state[1] + memory * h[:, None]
        return matrix.sum(2), (h, matrix)

    monkeypatch.setenv("TNN_KERNELS", "gpu")
    arguments = xs(), (rows(17), rows(16, 17)), rows(17), rows(16, 1)
    assert_like_the_loop(Cell(step, linear=nn.Linear(6 + 17, 17)), *arguments, lengths=LENGTHS, backend="opencl")


@pytest.mark.parametrize("name", ["LSTMCell", "decoder", "Mamba", "fast weights"])
@pytest.mark.parametrize(("lengths", "reverse"), [(None, False), (None, True), (LENGTHS, False), (LENGTHS, True)])
def test_both_ways_round_on_numpy(name, lengths, reverse):
    assert_like_the_loop(*CASES[name](), lengths=lengths, reverse=reverse)

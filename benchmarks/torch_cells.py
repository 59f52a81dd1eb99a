"""Cells in ordinary PyTorch style, to time with `tnn.torch.fuse` and without. Each says what its first state is."""

import torch
from torch import nn
from torch.nn import functional


class GRU(nn.GRUCell):
    def first_state(self, rows):
        return torch.zeros(rows, self.hidden_size)


class LSTM(nn.LSTMCell):
    def first_state(self, rows):
        return torch.zeros(rows, self.hidden_size), torch.zeros(rows, self.hidden_size)


class NormalisedLSTM(nn.Module):
    """One product with the input and the state joined, and layer norm."""

    def __init__(self, inputs, width):
        super().__init__()
        self.width, self.gates = width, nn.Linear(inputs + width, 4 * width)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * width), nn.LayerNorm(width)

    def first_state(self, rows):
        return torch.zeros(rows, self.width), torch.zeros(rows, self.width)

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.gate_norm(self.gates(torch.cat([x, h], 1))).chunk(4, 1)
        c = torch.sigmoid(f + 1) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(self.cell_norm(c))
        return h, (h, c)


class MinimalGatedUnit(nn.Module):
    """Zhou et al. 2016. Its second product waits for its first."""

    def __init__(self, inputs, width):
        super().__init__()
        self.forget, self.candidate = nn.Linear(inputs + width, width), nn.Linear(inputs + width, width)

    def first_state(self, rows):
        return torch.zeros(rows, self.forget.out_features)

    def forward(self, x, h):
        f = self.forget(torch.cat([x, h], -1)).sigmoid()
        return torch.lerp(h, self.candidate(torch.cat([x, f * h], -1)).tanh(), f)


class FastWeights(nn.Module):
    """After Ba et al. 2016: a memory of outer products of the cell's own past outputs."""

    def __init__(self, inputs, width):
        super().__init__()
        self.width, self.norm = width, nn.LayerNorm(width)
        self.from_x, self.from_h = nn.Linear(inputs, width), nn.Linear(width, width, bias=False)

    def first_state(self, rows):
        return torch.zeros(rows, self.width), torch.zeros(rows, self.width, self.width)

    def forward(self, x, state):
        h, memory = state
        drive = self.from_x(x) + self.from_h(h)
        h = torch.tanh(self.norm(drive + torch.bmm(memory, torch.tanh(drive).unsqueeze(2)).squeeze(2)))
        return h, (h, 0.9 * memory + 0.1 * torch.bmm(h.unsqueeze(2), h.unsqueeze(1)))


class MemoryGRU(nn.Module):
    """A GRU that reads and writes a matrix of slots, which it addresses by content."""

    def __init__(self, inputs, width, slots=16, size=32):
        super().__init__()
        self.controller, self.head = nn.GRUCell(inputs + size, width), nn.Linear(width, 3 * size)
        self.memory = nn.Parameter(torch.randn(slots, size) / 4)

    def first_state(self, rows):
        h, read = torch.zeros(rows, self.controller.hidden_size), torch.zeros(rows, self.memory.shape[1])
        return h, read, self.memory.expand(rows, -1, -1)

    def forward(self, x, state):
        h, read, memory = state
        h = self.controller(torch.cat([x, read], 1), h)
        key, erase, add = self.head(h).chunk(3, 1)
        weights = torch.einsum("bsd,bd->bs", memory, key).softmax(1)
        read = torch.einsum("bs,bsd->bd", weights, memory)
        memory = (
            memory * (1 - weights[:, :, None] * erase.sigmoid()[:, None]) + weights[:, :, None] * add.tanh()[:, None]
        )
        return h, (h, read, memory)


class Mamba(nn.Module):
    def __init__(self, inputs, width, state=16, conv=4):
        super().__init__()
        inner, self.sizes = 2 * width, [-(-width // 16), state, state]
        self.in_proj, self.out_proj = nn.Linear(inputs, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)
        self.conv = nn.Conv1d(inner, inner, conv, groups=inner)
        self.x_proj, self.dt_proj = nn.Linear(inner, sum(self.sizes), bias=False), nn.Linear(self.sizes[0], inner)
        self.a_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(inner, 1))
        self.d = nn.Parameter(torch.ones(inner))
        nn.init.uniform_(self.dt_proj.bias, -6, -2)

    def first_state(self, rows):
        return torch.zeros(rows, len(self.d), self.conv.kernel_size[0] - 1), torch.zeros(rows, *self.a_log.shape)

    def forward(self, x, state):
        recent, h = state
        u, gate = self.in_proj(x).chunk(2, -1)
        window = torch.cat([recent, u[:, :, None]], 2)
        u = functional.silu((window * self.conv.weight[:, 0]).sum(2) + self.conv.bias)
        low, b, c = self.x_proj(u).split(self.sizes, -1)
        dt = functional.softplus(self.dt_proj(low))
        h = torch.exp(dt[..., None] * -self.a_log.exp()) * h + (dt * u)[..., None] * b[:, None]
        y = (h * c[:, None]).sum(-1) + self.d * u
        return self.out_proj(y * functional.silu(gate)), (window[:, :, 1:], h)


class GatedLinearAttention(nn.Module):
    def __init__(self, inputs, width, heads=4):
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.q, self.k, self.v = (nn.Linear(inputs, width, bias=False) for _ in "qkv")
        self.gate, self.out = nn.Linear(inputs, heads, bias=False), nn.Linear(width, width, bias=False)

    def first_state(self, rows):
        return torch.zeros(rows, self.heads, self.size, self.size)

    def forward(self, x, memory):
        q, k, v = (project(x).view(-1, self.heads, self.size) for project in (self.q, self.k, self.v))
        memory = self.gate(x).sigmoid()[..., None, None] * memory + torch.einsum("bhk,bhv->bhkv", k, v)
        return self.out(torch.einsum("bhk,bhkv->bhv", q, memory).flatten(1)), memory


class GatedDeltaRule(GatedLinearAttention):
    def __init__(self, inputs, width, heads=4):
        super().__init__(inputs, width, heads)
        self.beta = nn.Linear(inputs, heads, bias=False)
        self.a_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.full([heads], -3.0))

    def forward(self, x, memory):
        q, k, v = (
            functional.silu(project(x)).view(-1, self.heads, 1, self.size) for project in (self.q, self.k, self.v)
        )
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        keep = torch.exp(-self.a_log.exp() * functional.softplus(self.gate(x) + self.dt_bias))
        memory = keep[..., None, None] * memory
        memory = memory + k.mT * (self.beta(x).sigmoid()[..., None, None] * (v - k @ memory))
        return self.out((q @ memory).flatten(1)), memory

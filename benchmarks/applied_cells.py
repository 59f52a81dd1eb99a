"""Cells from fields that use more than gates, each after its paper and at a usual size by default.

`arguments(steps, rows)` gives what `fuse(cell)` is called with: xs and then, unless it is in attributes, the state
and the context.
"""

import math

import torch
from torch import distributions, nn
from torch.nn import functional


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + (math.pi * ctx.saved_tensors[0]) ** 2)


class Spiking(nn.Module):
    """Leaky integrate-and-fire neurons with a surrogate gradient, and their potential in an attribute."""

    def __init__(self, width=256):
        super().__init__()
        self.leak, self.potential = nn.Parameter(torch.full([width], 0.875)), 0.0

    def arguments(self, steps, rows):
        return (torch.randint(-8, 17, (steps, rows, len(self.leak))) / 16,)

    def reset(self):
        self.potential = 0.0

    def forward(self, x):
        potential = self.leak * self.potential + x
        spikes = _Spike.apply(potential - 0.99)
        self.potential = potential - spikes.detach()
        return spikes


class LightGRU(nn.Module):
    """Ravanelli et al. 2018. The input's product comes before the loop, and one dropout mask serves all steps."""

    def __init__(self, width=256):
        super().__init__()
        self.from_h, self.mask = nn.Linear(width, 2 * width, bias=False), None

    def arguments(self, steps, rows):
        width = self.from_h.in_features
        self.mask = functional.dropout(torch.ones(rows, width), 0.2)
        return torch.randn(steps, rows, 2 * width), torch.zeros(rows, width)

    def forward(self, x, h):
        candidate, keep = (x + self.from_h(h)).chunk(2, 1)
        return keep.sigmoid() * h + (1 - keep.sigmoid()) * candidate.relu() * self.mask


class Kalman(nn.Module):
    """A filter that learns its model, and gives the likelihood of each observation."""

    def __init__(self, width=8):
        super().__init__()
        seen = width // 2
        self.moves = nn.Parameter(0.9 * torch.eye(width) + torch.randn(width, width) / (8 * width))
        self.sees = nn.Parameter(torch.randn(seen, width) / 2)
        self.drift, self.noise = nn.Parameter(torch.full([width], -2.0)), nn.Parameter(torch.zeros(seen))

    def arguments(self, steps, rows):
        seen, width = self.sees.shape
        return torch.randn(steps, rows, seen), (torch.zeros(rows, width), torch.eye(width).repeat(rows, 1, 1))

    def forward(self, x, state):
        mean, covariance = state[0] @ self.moves.T, self.moves @ state[1] @ self.moves.T + self.drift.exp().diag()
        shared, surprise = self.sees @ covariance, x - mean @ self.sees.T
        spread = shared @ self.sees.T + self.noise.exp().diag()
        gain = torch.linalg.solve(spread, shared).mT
        factor = torch.linalg.cholesky(spread)
        white = torch.linalg.solve_triangular(factor, surprise[..., None], upper=False)
        likelihood = -white.square().sum((1, 2)) / 2 - factor.diagonal(dim1=1, dim2=2).log().sum(1)
        covariance = covariance - gain @ shared
        return likelihood, (mean + (gain @ surprise[..., None])[..., 0], (covariance + covariance.mT) / 2)


class NeuralComputer(nn.Module):
    """Graves et al. 2016: a memory with addressing by content, by usage and by the order of writing."""

    def __init__(self, width=64, slots=32, size=16, heads=2):
        super().__init__()
        self.sizes = slots, size, heads
        self.parts = [heads * size, heads, size, 1, size, size, heads, 1, 1, 3 * heads]
        self.controller, self.interface = nn.LSTMCell(8 + heads * size, width), nn.Linear(width, sum(self.parts))
        self.out = nn.Linear(width + heads * size, 8)

    def arguments(self, steps, rows):
        (slots, size, heads), width = self.sizes, self.controller.hidden_size
        shapes = [width], [width], [slots, slots], [slots], [slots], [heads, slots], [heads, size]
        memory = torch.randn(rows, slots, size) / 4
        usage = torch.rand(rows, slots).argsort(1) / slots  # Far apart, since rounding decides how a near tie sorts.
        return torch.randn(steps, rows, 8), (memory, usage, *(torch.zeros(rows, *shape) for shape in shapes))

    def forward(self, x, state):
        memory, usage, h, c, links, order, written, reads, read = state
        (slots, size, heads), rows = self.sizes, x.shape[0]
        h, c = self.controller(torch.cat([x, read.flatten(1)], 1), (h, c))
        keys, focus, key, strength, erase, new, free, fresh, gate, modes = self.interface(h).split(self.parts, 1)

        def by_content(memory, keys, strength):
            alike = functional.normalize(keys, dim=2) @ functional.normalize(memory, dim=2).mT
            return (alike * (1 + functional.softplus(strength))[..., None]).softmax(2)

        usage = (usage + written - usage * written) * (1 - free.sigmoid()[..., None] * reads).prod(1)
        least, places = usage.sort(dim=1, stable=True)
        shares = (1 - least) * torch.cat([least.new_ones(rows, 1), least[:, :-1]], 1).cumprod(1)
        unused = torch.zeros_like(usage).scatter(1, places, shares)
        written = gate.sigmoid() * torch.lerp(by_content(memory, key[:, None], strength)[:, 0], unused, fresh.sigmoid())
        memory = memory * (1 - written[..., None] * erase.sigmoid()[:, None]) + written[..., None] * new[:, None]
        links = (1 - written[:, :, None] - written[:, None]) * links + written[:, :, None] * order[:, None]
        links, order = links * (1 - torch.eye(slots)), (1 - written.sum(1, True)) * order + written
        ways = reads @ links, by_content(memory, keys.view(rows, heads, size), focus), reads @ links.mT
        reads = (modes.view(rows, heads, 3, 1).softmax(2) * torch.stack(ways, 2)).sum(2)
        read = reads @ memory
        return self.out(torch.cat([h, read.flatten(1)], 1)), (memory, usage, h, c, links, order, written, reads, read)


class WorldModel(nn.Module):
    """Hafner et al. 2021: a recurrent state beside categorical ones, with straight-through draws."""

    def __init__(self, width=200, groups=16, classes=16):
        super().__init__()
        self.shape, codes = (groups, classes), groups * classes
        self.join, self.gru = nn.Linear(codes + 4, width), nn.GRUCell(width, width)
        self.prior, self.posterior = nn.Linear(width, codes), nn.Linear(width + 64, codes)

    def arguments(self, steps, rows):
        state = torch.zeros(rows, self.gru.hidden_size), torch.zeros(rows, *self.shape)
        return (torch.randn(steps, rows, 4), torch.randn(steps, rows, 64)), state

    def forward(self, x, state):
        (action, seen), (h, code) = x, state
        h = self.gru(functional.elu(self.join(torch.cat([code.flatten(1), action], 1))), h)
        prior, posterior = (
            distributions.Independent(
                distributions.OneHotCategoricalStraightThrough(logits=own.view(-1, *self.shape)), 1
            )
            for own in (self.prior(h), self.posterior(torch.cat([h, seen], 1)))
        )
        code = posterior.rsample()
        return (h, code, distributions.kl_divergence(posterior, prior)), (h, code)


class Viterbi(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(width, width))

    def arguments(self, steps, rows):
        return torch.randn(steps, rows, len(self.transitions)), torch.zeros(rows, len(self.transitions))

    def forward(self, x, scores):
        best, back_pointers = (scores[:, :, None] + self.transitions).max(1)
        return back_pointers, best + x


class GreedyDecoder(nn.Module):
    def __init__(self, width=128, vocab=100):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(vocab, 64), nn.GRUCell(64 + 16, width), nn.Linear(width, vocab)

    def arguments(self, steps, rows):
        state = torch.zeros(rows, dtype=torch.long), torch.zeros(rows, self.gru.hidden_size)
        return torch.randn(steps, rows, 16), state

    def forward(self, x, state):
        h = self.gru(torch.cat([self.embed(state[0]), x], 1), state[1])
        logits = self.out(h)
        return (logits, token := logits.argmax(1)), (token, h)


class SpeechDecoder(nn.Module):
    """Shen et al. 2018: two LSTMs round an attention that looks at where it has been. The paper's width is 1,024."""

    def __init__(self, width=1024, length=100):
        super().__init__()
        self.length, half, inner = length, width // 2, width // 8
        self.first, self.second = nn.LSTMCell(width // 4 + half, width), nn.LSTMCell(width + half, width)
        self.query, self.score = nn.Linear(width, inner, bias=False), nn.Linear(inner, 1, bias=False)
        self.filters, self.place = nn.Conv1d(2, 32, 31, padding=15, bias=False), nn.Linear(32, inner, bias=False)
        self.out = nn.Linear(width + half, 81)

    def arguments(self, steps, rows):
        width, length = self.first.hidden_size, self.length
        state = tuple(torch.zeros(rows, own) for own in (*[width] * 4, length, length, width // 2))
        is_padding = torch.arange(length) >= torch.randint(length // 2, length + 1, (rows, 1))
        memory, keys = (torch.randn(rows, length, own) for own in (width // 2, width // 8))
        return torch.randn(steps, rows, width // 4), state, memory, keys, is_padding

    def forward(self, x, state, memory, keys, is_padding):
        h, c, second_h, second_c, weights, so_far, read = state
        h, c = self.first(torch.cat([x, read], 1), (h, c))
        places = self.place(self.filters(torch.stack([weights, so_far], 1)).mT)
        scores = self.score(torch.tanh(self.query(h)[:, None] + places + keys))[..., 0]
        weights = scores.masked_fill(is_padding, -math.inf).softmax(1)
        read = torch.bmm(weights[:, None], memory)[:, 0]
        so_far += weights
        second_h, second_c = self.second(torch.cat([h, read], 1), (second_h, second_c))
        return self.out(torch.cat([second_h, read], 1)), (h, c, second_h, second_c, weights, so_far, read)


class ConvLSTM(nn.Module):
    """Shi et al. 2015, on an image this wide and high."""

    def __init__(self, width=16, channels=16):
        super().__init__()
        self.shape, self.gates = (channels, width, width), nn.Conv2d(1 + channels, 4 * channels, 3, padding=1)

    def arguments(self, steps, rows):
        return torch.randn(steps, rows, 1, *self.shape[1:]), tuple(torch.zeros(2, rows, *self.shape))

    def forward(self, x, state):
        i, f, g, o = self.gates(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

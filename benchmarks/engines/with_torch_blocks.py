"""PyTorch: a loop round one step, eager or under torch.compile, with all projections hoisted; or a derived form."""

import torch
from torch.nn import functional

from benchmarks.blocks import CONV, HEADS, STATE, checked_weight, fingerprint, initial_weights, input_and_seed

CHUNK = 32  # steps, of the chunkwise form


def mamba_step(h, dt, u, b, c, a):
    h = torch.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def gla_step(memory, q, k, v, keep):
    memory = keep[..., None, None] * memory + k[..., None] * v[..., None, :]
    return memory, (q[..., None, :] @ memory)[..., 0, :]


def delta_step(memory, q, k, v, keep, beta):
    memory = keep[..., None, None] * memory
    change = beta[..., None] * (v - (k[..., None, :] @ memory)[..., 0, :])
    memory = memory + k[..., None] * change[..., None, :]
    return memory, (q[..., None, :] @ memory)[..., 0, :]


def loop(step, state, sequences, *constants):
    ys = []
    for at_step in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        state, y = step(state, *at_step, *constants)
        ys.append(y)
    return torch.stack(ys)


def chunkwise(q, k, v, log_keep):
    """Gated linear attention as masked attention within a chunk, and a recurrence between chunks."""
    q, k, v, log_keep = (x.unflatten(0, (-1, CHUNK)).movedim(1, 3) for x in (q, k, v, log_keep))
    since = log_keep.cumsum(-1)
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool).tril()
    decay = (since[..., :, None] - since[..., None, :]).masked_fill(~causal, -torch.inf).exp()
    added = (k * (since[..., -1:] - since).exp()[..., None]).mT @ v
    memories = [torch.zeros_like(added[0])]
    for kept, more in zip(since[:-1, ..., -1, None, None].exp().unbind(), added[:-1].unbind(), strict=True):
        memories.append(kept * memories[-1] + more)
    y = (q @ k.mT * decay) @ v + (q * since.exp()[..., None]) @ torch.stack(memories)
    return y.movedim(3, 1).flatten(0, 1)


def mamba(work, w, x, step):
    u, gate = (x @ w["in_proj"].T).chunk(2, -1)
    u = functional.conv1d(u.permute(1, 2, 0), w["conv_weight"], w["conv_bias"], padding=CONV - 1, groups=u.shape[-1])
    u = functional.silu(u[..., : work.steps].permute(2, 0, 1).contiguous())
    low, b, c = (u @ w["x_proj"].T).split([work.rank, STATE, STATE], -1)
    dt, a = functional.softplus(low @ w["dt_proj"].T + w["dt_bias"]), -w["a_log"].exp()
    if work.form == "derived":
        from mambapy.pscan import pscan

        decay, added = torch.exp(dt[..., None] * a), (dt * u)[..., None] * b[:, :, None]
        y = (pscan(decay.transpose(0, 1), added.transpose(0, 1)).transpose(0, 1) @ c[..., None])[..., 0]
    else:
        y = loop(step, torch.zeros(work.rows, *a.shape), (dt, u, b, c), a)
    return ((y + w["d"] * u) * functional.silu(gate)) @ w["out_proj"].T


def with_heads(work, w, x, step):
    q, k, v = ((x @ w[f"weight_{name}"].T).unflatten(-1, (HEADS, -1)) for name in "qkv")
    gate, empty = x @ w["weight_dt"].T, torch.zeros(work.rows, HEADS, q.shape[-1], q.shape[-1])
    if work.kind == "delta":
        q, k, v = map(functional.silu, (q, k, v))
        q, k = (each * torch.rsqrt((each * each).sum(-1, keepdim=True) + 1e-6) for each in (q, k))
        q = q * q.shape[-1] ** -0.5
        keep = torch.exp(-w["a_log"].exp() * functional.softplus(gate + w["dt_bias"]))
        y = loop(step, empty, (q, k, v, keep, torch.sigmoid(x @ w["weight_beta"].T)))
    elif work.form == "derived":
        y = chunkwise(q, k, v, functional.logsigmoid(gate))
    else:
        y = loop(step, empty, (q, k, v, gate.sigmoid()))
    return y.flatten(2) @ w["out_proj"].T


def train(work, gpu):
    if gpu:
        raise ImportError("these peers are written for the CPU")
    torch.set_flush_denormal(True)  # As TNN and JAX do.
    weights = {name: torch.tensor(weight, requires_grad=True) for name, weight in initial_weights(work).items()}
    x, seed = map(torch.from_numpy, input_and_seed(work))
    one_step = {"mamba": mamba_step, "gla": gla_step, "delta": delta_step}[work.kind]
    one_step = torch.compile(one_step, dynamic=False) if work.form == "compiled" else one_step
    block = mamba if work.kind == "mamba" else with_heads

    def step():
        y = block(work, weights, x.requires_grad_(), one_step)
        dx, *gradients = torch.autograd.grad(y, [x, *weights.values()], seed)
        return fingerprint(work, y.detach(), dx, gradients[list(weights).index(checked_weight(work))])

    return step, torch.__version__

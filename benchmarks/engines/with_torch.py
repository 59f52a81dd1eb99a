"""PyTorch: nn.LSTM and nn.GRU (oneDNN or cuDNN), and otherwise a loop with the input product hoisted."""

import itertools

import torch
from torch.nn import functional

from benchmarks.workloads import CLIP_NORM, FAR_DELAY, LAYERS, LEARNING_RATE, initial_weights, token_batches


def peephole(inputs, state, weights):
    h, c = state
    recurrent, (see_i, see_f, see_o), outputs = weights["weight_hh"].T, weights["peepholes"], []
    for a in inputs:
        i, f, g, o = torch.addmm(a, h, recurrent).chunk(4, 1)
        c = torch.addcmul(f.addcmul(see_f, c).sigmoid() * c, i.addcmul(see_i, c).sigmoid(), g.tanh())
        h = o.addcmul(see_o, c).sigmoid() * c.tanh()
        outputs.append(h)
    return outputs, [h, c]


def minimal(inputs, state, weights):
    [h], (to_f, to_n), outputs = state, weights["weight_hh"].T.chunk(2, 1), []
    for a_f, a_n in zip(*inputs.chunk(2, 2), strict=True):
        f = torch.addmm(a_f, h, to_f).sigmoid()
        h = h.lerp(torch.addmm(a_n, f * h, to_n).tanh(), f)
        outputs.append(h)
    return outputs, [h]


def delays(inputs, state, weights):
    history, (near, far) = list(state), weights["weight_hh"].T.chunk(2, 1)
    for a in inputs:
        history.append(a.addmm(history[-1], near).addmm(history[-FAR_DELAY], far).tanh())
    return history[FAR_DELAY:], history[-FAR_DELAY:]


LOOPS = {"peephole": (peephole, 2), "minimal": (minimal, 1), "delays": (delays, FAR_DELAY)}


def parameters(arrays, device):
    return {name: torch.from_numpy(array).to(device).requires_grad_() for name, array in arrays.items()}


def looped(work, layers, device):
    loop, state_size = LOOPS[work.cell]
    layers = [parameters(weights, device) for weights in layers]
    states = [[torch.zeros(work.rows, work.width, device=device)] * state_size for _ in layers]

    def forward(x):
        for weights, state in zip(layers, states, strict=True):
            outputs, last = loop(functional.linear(x, weights["weight_ih"], weights["bias"]), state, weights)
            state[:] = [part.detach() for part in last]
            x = torch.stack(outputs)
        return x

    return forward, [param for weights in layers for param in weights.values()]


def built_in(work, layers, device):
    module = getattr(torch.nn, work.cell.upper())(work.width, work.width, LAYERS, device=device)
    for name, param in module.named_parameters():
        name, layer = name.replace("bias_ih", "bias").rsplit("_l", 1)
        if name in layers[int(layer)]:
            param.data.copy_(torch.from_numpy(layers[int(layer)][name]))
        else:  # the LSTM's second bias, which the other engines do without
            param.requires_grad_(False).zero_()
    state = None

    def forward(x):
        nonlocal state
        y, last = module(x, state)
        state = tuple(part.detach() for part in last) if work.cell == "lstm" else last.detach()
        return y

    return forward, [param for param in module.parameters() if param.requires_grad]


def train(work, gpu):
    if gpu and not torch.cuda.is_available():
        raise ImportError("this build of PyTorch sees no GPU")
    device = "cuda" if gpu else "cpu"
    torch.set_flush_denormal(True)
    torch.backends.cudnn.allow_tf32 = False  # float32, as in the other engines
    outer, layers = initial_weights(work)
    outer = parameters(outer, device)
    recurrent, params = (looped if work.cell in LOOPS else built_in)(work, layers, device)
    params += outer.values()
    batches = itertools.cycle(token_batches(work))

    def step():
        tokens, targets = (torch.from_numpy(array).to(device) for array in next(batches))
        top = recurrent(functional.embedding(tokens, outer["embed.weight"]))
        logits = functional.linear(top.flatten(0, 1), outer["out.weight"], outer["out.bias"])
        loss = functional.cross_entropy(logits, targets.flatten(), reduction="sum")
        grads = torch.autograd.grad(loss / work.rows, params)
        with torch.no_grad():  # clipping folded into the rate: a pass fewer than clip_grad_norm_ and optim.SGD take
            scale = min(1.0, CLIP_NORM / (torch.nn.utils.get_total_norm(grads).item() + 1e-6))
            torch._foreach_add_(params, grads, alpha=-LEARNING_RATE * scale)
        return loss.item()

    where = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} threads"
    return step, f"{torch.__version__}, {where}"

"""A PyTorch cell through autograd, to the gradients of its weights and input: fused, or in a Python loop."""

import torch
from torch.utils._pytree import tree_leaves

import tnn.torch
from benchmarks import torch_cells


def loop_over(step):
    def loop(xs, state):
        ys, has_own_output = [], None
        for x in xs.unbind():
            result = step(x, state)
            if has_own_output is None:
                has_own_output = len(tree_leaves(result)) > len(tree_leaves(state))
            y, state = result if has_own_output else (result[0] if isinstance(result, tuple) else result, result)
            ys.append(y)
        return torch.stack(ys), state

    return loop


def train(work, gpu):
    torch.set_flush_denormal(True)  # As TNN does.
    torch.manual_seed(0)
    cell = getattr(torch_cells, work.cell)(work.width, work.width)
    xs, seed = torch.randn(2, work.steps, work.rows, work.width)
    if work.form == "fused":
        loop = tnn.torch.fuse(cell, device="cpu")
    else:
        loop = loop_over(torch.compile(cell, dynamic=False) if work.form == "compiled" else cell)
    first = next(cell.parameters())

    def step():
        with torch.no_grad():
            first.view(-1)[0].add_(1e-4)  # As after an optimiser's step, the weights are not those of the last call.
        ys = loop(xs.requires_grad_(), cell.first_state(work.rows))[0]
        dx, *_ = torch.autograd.grad(ys, [xs, *cell.parameters()], seed)
        return torch.cat([ys[-1, 0].detach(), dx[0, 0]]).numpy()

    return step, torch.__version__

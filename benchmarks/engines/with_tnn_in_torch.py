"""A PyTorch cell through autograd, to the gradients of its weights and input: fused, or in a Python loop."""

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import tnn.torch
from benchmarks import applied_cells, torch_cells


def loop_over(step):
    def loop(xs, *others):
        (leaves, spec), ys, has_own_output = tree_flatten(xs), [], None
        for x in zip(*(leaf.unbind() for leaf in leaves), strict=True):
            y = result = step(x[0] if spec.is_leaf() else tree_unflatten(x, spec), *others)
            if others:
                if has_own_output is None:
                    has_own_output = len(tree_leaves(result)) > len(tree_leaves(others[0]))
                y, state = result if has_own_output else (result[0] if isinstance(result, tuple) else result, result)
                others = state, *others[1:]
            ys.append(y)
        ys = tuple(map(torch.stack, zip(*ys, strict=True))) if isinstance(ys[0], tuple) else torch.stack(ys)
        return (ys, others[0]) if others else ys

    return loop


def train(work, gpu):
    torch.set_flush_denormal(True)  # As TNN does.
    torch.manual_seed(0)
    if hasattr(applied_cells, work.cell):
        cell = getattr(applied_cells, work.cell)(work.width)
        xs, *others = cell.arguments(work.steps, work.rows)
    else:
        cell = getattr(torch_cells, work.cell)(work.width, work.width)
        xs, others = torch.randn(work.steps, work.rows, work.width), [cell.first_state(work.rows)]
    if work.form == "fused":
        loop = tnn.torch.fuse(cell, device="cpu")
    else:
        loop = loop_over(torch.compile(cell, dynamic=False) if work.form == "compiled" else cell)
    learned = [*(x.requires_grad_() for x in tree_leaves(xs)), *cell.parameters()]
    first, seeds = next(cell.parameters()), []

    def step():
        with torch.no_grad():
            first.view(-1)[0].add_(1e-4)  # As after an optimiser's step, the weights are not those of the last call.
        getattr(cell, "reset", lambda: None)()
        results = loop(xs, *tree_map(torch.clone, others[:1]), *others[1:])
        ys = [y for y in tree_leaves(results[0] if others else results) if y.requires_grad] or [results[1]]
        seeds[:] = seeds or [torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) for y in ys]
        dx, *_ = torch.autograd.grad(ys, learned, seeds)
        return torch.cat([ys[0][-1].detach().flatten()[: work.width], dx[0, 0].flatten()]).numpy()

    return step, torch.__version__

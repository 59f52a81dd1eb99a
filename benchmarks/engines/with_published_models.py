"""A whole training step of a published model: as it is, under `fuse_loops`, or under `torch.compile`."""

import time

import torch
from torch.utils._pytree import tree_leaves

import tnn.torch
from benchmarks import published_models

_FORMS = {"plain": lambda model: model, "fused": tnn.torch.fuse_loops, "compiled": torch.compile}


def train(work, gpu):
    """The description is the first step's time."""
    torch.set_flush_denormal(True)  # As TNN does.
    torch.manual_seed(0)
    model, arguments = getattr(published_models, work.model)()
    run, given = _FORMS[work.form](model), arguments(work.rows, work.steps)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        torch.manual_seed(0)
        optimizer.zero_grad()
        y = tree_leaves(run(*given))[work.model == "spiking"]
        y.square().mean().sqrt().backward()
        optimizer.step()
        gradients = [own.grad.flatten()[:9] for own in model.parameters() if own.grad is not None]
        return torch.cat([y.detach().flatten()[-9:], *gradients]).numpy()

    start = time.perf_counter()
    step()
    return step, f"{time.perf_counter() - start:.1f}"

"""A fused cell's plan, beside that of the layer as it would be written by hand."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from own_types import forget_own_types  # noqa: F401
from tables import table
from torch.utils._pytree import tree_leaves

import tnn.torch
from benchmarks import torch_cells
from tnn._engine import Frame
from tnn._plan.commands import Fusions, Loop, OuterProducts, Product, ScanLoop, stages_of

STEPS, ROWS, WIDTH = 32, 2, 64
OUT = {"type": "Affine", "dim": WIDTH, "bias": False}


def linear_attention(step, x):
    q, k, v = (step.linear(x, name, WIDTH).reshape(4, 1, -1) for name in "qkv")
    gate = tnn.ops.sigmoid(step.linear(x, "gate", 4))[:, None, None]
    step.update("memory", memory := gate * step.state("memory", (4, 16, 16)) + k.transpose(0, 2, 1) * v)
    return q @ memory


@pytest.fixture
def plans(monkeypatch):
    """Of each backward pass so far."""
    found, backward = [], Frame.backward

    def noting(frame, *args, **kwargs):
        gradients = backward(frame, *args, **kwargs)
        found.append(frame.plan)
        return gradients

    monkeypatch.setattr(Frame, "backward", noting)
    return found


def train_fused(kind, inputs=WIDTH):
    """Returns the floats in a row of its state."""
    cell, xs = kind(inputs, WIDTH), torch.randn(STEPS, ROWS, inputs, requires_grad=True)
    tnn.torch.fuse(cell, backend="numpy")(xs, cell.first_state(ROWS))[0].sum().backward()
    return sum(part.numel() for part in tree_leaves(cell.first_state(1)))


def train_by_hand(*specs):
    layers = {f"layer{number}": spec for number, spec in enumerate(specs)}
    config = table({"x": WIDTH}, layers, *pairwise(["<input>.x", *layers, "<output>.y"]))
    net = tnn.Network(config, ROWS, STEPS, backend="numpy")
    net.propagate({"x": np.ones((STEPS, ROWS, WIDTH))}, train=True)
    net.backpropagate({"y": 1.0}, wrt_inputs=True)


def stages(commands, kind):
    return [stage for command in commands for stage in stages_of(command) if isinstance(stage, kind)]


def copied(plan):
    """The floats at each site that fusions only move."""
    fusions = [
        fusion
        for stage in stages(plan.forward + plan.backward, Fusions)
        if type(stage) is Fusions
        for fusion in stage.fusions
    ]
    return sum(view.width for fusion in fusions for node, view in fusion.writes if node in fusion.loads)


def scanned(plan):
    return sorted(
        saved.state.width for loop in plan.backward if isinstance(loop, ScanLoop) for saved in loop.checkpoints
    )


@pytest.mark.parametrize("kind", [torch_cells.NormalisedLSTM, torch_cells.MinimalGatedUnit])
def test_the_inputs_half_of_a_product_leaves_the_loop(kind, plans):
    train_fused(kind, inputs=24)
    plan = plans[-1]
    (loop,), (back,) = ([each for each in phase if isinstance(each, Loop)] for phase in (plan.forward, plan.backward))
    assert {product.depth for product in stages([loop], Product)} == {WIDTH}
    assert [each.depth for each in plan.forward if isinstance(each, Product)] == [24]
    assert {product.width for product in stages([back], Product)} == {WIDTH} and not stages([back], OuterProducts)
    assert not [stage for stage in stages(plan.forward, Fusions) if stage.once], "the weights are copied"


# A cell, its layers, and the floats at each site that it may store beyond them: a vector state's gradient.
BLOCKS = {
    "LSTM": (torch_cells.LSTM, [{"type": "LSTM", "dim": WIDTH}], WIDTH),
    "GRU": (torch_cells.GRU, [{"type": "GRU", "dim": WIDTH}], WIDTH),
    "linear attention": (torch_cells.GatedLinearAttention, [{"type": "LinearAttentionByHand"}, OUT], 0),
    "delta rule": (torch_cells.GatedDeltaRule, [{"type": "DeltaNet", "dim": WIDTH, "heads": 4}, OUT], 0),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_no_more_stores_or_copies_than_by_hand(name, plans):
    kind, layers, extra = BLOCKS[name]
    tnn.layer("LinearAttentionByHand")(linear_attention)
    state = train_fused(kind)
    train_by_hand(*layers)
    ours, theirs = plans[-2:]
    assert sum(ours.kept.values()) <= sum(theirs.kept.values()) + 16
    # The last state's seed has room too.
    assert sum(ours.scratch.values()) <= sum(theirs.scratch.values()) + ROWS * (state + STEPS * extra)
    assert copied(ours) <= copied(theirs)
    assert scanned(ours) == scanned(theirs) == ([] if extra else [state])


def test_mamba_differs_only_in_shifting_its_convolutions_inputs_along(plans):
    train_fused(torch_cells.Mamba)
    train_by_hand({"type": "Mamba"})
    ours, theirs = plans[-2:]
    assert scanned(ours) == [2 * WIDTH * 3, *scanned(theirs)] and scanned(theirs) == [2 * WIDTH * 16]
    assert sum(ours.kept.values()) <= sum(theirs.kept.values())
    assert sum(ours.spaces.values()) <= 1.15 * sum(theirs.spaces.values())

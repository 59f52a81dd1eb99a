"""Runs layers side by side in one network, and compares each with a peer in PyTorch, chunk by chunk.

A peer is `peer(params, past, x)`. It gives the outputs for the steps `x` of one sequence, which follow the steps
`past` of earlier chunks. What it works out at those earlier steps must pass no gradient.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from compare import assert_close
from tables import END, LIVE, START, table

import tnn

CHUNK = 37  # Two of a scan's segments, and part of a third.
# For each row, the lengths of its sequences; a negative one is padding. They end inside segments, at a segment's edge
# (16) and at a chunk's (37), and one row runs on through all three chunks.
ROWS = [[5, 1, 10, 21, 30, -3, 13], [83], [-2, 19, -4, 17, 33, -8]]


class Case(NamedTuple):
    width: int
    spec: dict
    peer: object


def stepwise(step):
    """The peer for `step(params, x, state) -> y, state`, whose state is None where a sequence begins."""

    def peer(params, past, x):
        state, ys = None, []
        with torch.no_grad():
            for earlier in past:
                _, state = step(params, earlier, state)
        for now in x:
            y, state = step(params, now, state)
            ys.append(y.flatten())
        return torch.stack(ys)

    return peer


def mirrored(case):
    """The case with `reverse`, which holds for sequences within one chunk."""
    return Case(case.width, case.spec | {"reverse": True}, lambda p, past, x: case.peer(p, past, x.flip(0)).flip(0))


def side_by_side(cases, **options):
    """Each layer has an input and an output of its name. The weights are moved off their ones and zeros."""
    wires = [wire for name in cases for wire in [(f"<input>.{name}", f"{name}.x"), (name, f"<output>.{name}")]]
    inputs, layers = ({name: case[field] for name, case in cases.items()} for field in (0, 1))
    net = tnn.Network(table(inputs, layers, *wires), len(ROWS), CHUNK, **options)
    rng = np.random.default_rng(0)
    for name in sorted(net.params):
        net.params[name] = (net.params[name] + rng.normal(0, 0.1, net.params[name].shape)).astype(np.float32)
    return net


def sequences_and_flags(steps):
    """Each sequence as (row, start, stop), and the flags. Sequences are parted by either flag, or by padding alone."""
    sequences, flags = [], np.zeros((sum(map(abs, ROWS[0])), len(ROWS)), int)
    for row, lengths in enumerate(ROWS):
        for number, (length, stop) in enumerate(zip(lengths, np.cumsum(np.abs(lengths)), strict=True)):
            if length > 0:
                sequences.append((row, stop - length, min(stop, steps)))
                flags[stop - length : stop, row] = LIVE
                if number and lengths[number - 1] > 0:
                    flags[stop - length - number % 2, row] |= END if number % 2 else START
    return sequences, flags[:steps]


def expected_chunks(net, cases, steps=83):
    """For each chunk: the feed, with NaN in its padding, the flags, the seeds, and what the peers make of them."""
    rng, (sequences, flags) = np.random.default_rng(1), sequences_and_flags(steps)
    xs = {name: rng.normal(size=(*flags.shape, case.width)).astype(np.float32) for name, case in cases.items()}
    xs = {name: torch.tensor(np.where(flags[..., None], x, np.nan), dtype=torch.float64) for name, x in xs.items()}
    params = {name: torch.nn.Parameter(torch.tensor(value, dtype=torch.float64)) for name, value in net.params.items()}
    chunks = []
    for first in range(0, steps, CHUNK):
        last, emitted = min(first + CHUNK + net.lookahead, steps), min(CHUNK, steps - first)
        fed, ys = {name: x[first:last].clone().requires_grad_() for name, x in xs.items()}, {}
        for name, case in cases.items():
            own = SimpleNamespace(**{key.split(".")[1]: p for key, p in params.items() if key.startswith(f"{name}.")})
            y = torch.zeros(last - first, len(ROWS), net.outputs[name], dtype=torch.float64)
            for row, start, stop in sequences:
                if start < last and stop > first:
                    here = slice(max(start - first, 0), stop - first)
                    y[here, row] = case.peer(own, xs[name][start:first, row], fed[name][here, row])
            ys[name] = y[:emitted]
        seeds = {name: torch.tensor(rng.normal(size=y.shape)) for name, y in ys.items()}
        torch.autograd.backward(list(ys.values()), list(seeds.values()))
        gradients = [{name: leaf.grad for name, leaf in leaves.items()} for leaves in (fed, params)]
        chunks.append((flags[first:last], *map(_arrays, (fed, seeds, ys, *gradients))))
        for parameter in params.values():
            parameter.grad = None
    return chunks


def assert_agrees(net, chunks, tolerance):
    for flags, feed, seeds, outputs, input_gradients, gradients in chunks:
        assert_close(net.propagate(feed, flags, train=True), outputs, tolerance, name="outputs")
        assert_close(net.backpropagate(seeds, wrt_inputs=True), input_gradients, tolerance, name="input gradients")
        assert_close(net.grads, gradients, tolerance, name="gradients")


def _arrays(tensors):
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}

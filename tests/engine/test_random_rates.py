"""Random networks with rates and pools against the naive reference.

TNN_TEST_GRAPHS and TNN_TEST_KERNEL_GRAPHS say how many to try. A test's id is its graph's seed.
"""

import copy
import itertools
import os
import random

import numpy as np
import pytest
import torch
from compare import assert_close
from reference.cases import FLOOR
from reference.rate_cases import check_rated_case, packed_feed, random_rated_case, roundabout
from reference.rates import POOLED, RatedReference, RatedWiring
from seeds import seeds_for_kernels
from tables import END, LIVE, exact, in_chunks, random_feed, table

import tnn
import tnn.torch
from tnn._check.plan_order import misordered_read
from tnn._engine import frame_of
from tnn._plan import PASSES

GRAPHS = int(os.environ.get("TNN_TEST_GRAPHS", 6))


def network(case, seed, **options):
    """Every other one was made for larger sizes, so its plans have room to spare."""
    sizes = case.options["batch_size"], case.options["chunk_size"]
    usual = [size + seed % 2 * more for size, more in zip(sizes, (3, 2), strict=True)]
    net = tnn.Network(case.config, *usual, lookahead=case.lookahead, **options)
    net.resize(*sizes)
    return net


def reference_for(case, rows, steps):
    reference = RatedReference(case.config, rows, steps, 0)
    reference.params = case.params
    return reference


def check_plans(case, seed):
    disabled = random.Random(seed).sample(sorted(PASSES), 1 + seed % 3)
    for options, tolerance in [
        ({"dtype": "float64"}, 1e-9),
        ({"dtype": "float64", "schedule": "dfs"}, 1e-9),
        ({"dtype": "float32", "disable": disabled}, 1e-4),
    ]:
        net = network(case, seed, backend="numpy", **options)
        check_rated_case(net, case, tolerance)
        assert misordered_read(frame_of(net).plan) is None
    check_rated_case(exact(case.config, **case.options), case, 1e-9, roundabout)


def check_sequences(case, rng):
    """With the look-ahead that the network chooses, each sequence gives what it gives alone."""
    for steps in range(30, 0, -6):  # Some loops overflow on long ones.
        reference = reference_for(case, 1, steps)
        feed, flags, spans = packed_feed(rng, reference, steps, 1, unlabelled=0)
        whole = reference.propagate(feed, flags)
        if all(np.abs(y).max() < 1e4 for y in whole.values()):
            break
    net, sequences, expected = exact(case.config, 2, rng.integers(1, 8)), [], []
    net.params.update(case.params)
    assert net.period == reference.period
    for _, span in spans:
        sequences.append({key: array[span, 0] for key, array in feed.items()})
        expected.append({})
        for key, rate in reference.output_rates.items():
            steps = span.stop - 1 if rate == POOLED else slice(span.start // rate, -(-span.stop // rate))
            expected[-1][key] = whole[key][steps, 0]
    keys = [key for key, rate in reference.output_rates.items() if rate != POOLED]
    if any(spec.get("axis") == "batch" for spec in reference.wiring.layers.values()):
        net.resize(1)
    for outputs in list(net.outputs), keys:
        for found, own in zip(net.run(sequences, outputs=outputs), expected, strict=True):
            assert_close(found, {key: own[key] for key in outputs}, 1e-9, floor=FLOOR, name="run")
    net.resize(1)
    stream, in_time = net.stream(outputs=keys), {key: whole[key] for key in keys}
    for sequence, own in zip(sequences, expected, strict=True):
        cuts = [0, *sorted(rng.integers(len(sequence["x0"]) + 1, size=3)), None]
        pushes = [{key: array[a:b] for key, array in sequence.items()} for a, b in itertools.pairwise(cuts)]
        pieces = [*map(stream.push, pushes), stream.flush()]
        found = {key: np.concatenate([piece[key] for piece in pieces]) for key in keys}
        assert_close(found, {key: own[key] for key in keys}, 1e-9, floor=FLOOR, name="stream")
    if not reference.wiring.has_backward_loop():
        assert_close(in_chunks(net, feed, flags, outputs=keys), in_time, 1e-9, floor=FLOOR, name="chunks")


def with_dropout(config):
    layers = config["layers"]
    for name, spec in layers.items():
        if spec["type"] == "Graph":
            with_dropout(spec)
        elif spec["type"] in ("Dropout", "Identity"):
            layers[name] = spec | {"type": "Dropout", "rate": 0.3}
    return config


def check_masks(case, config):
    """The reference draws none, so the witness is the plain schedule."""
    net, plain = (exact(config, **case.options, schedule=schedule) for schedule in ("fused", "dfs"))
    for each in net, plain:
        each.params.update(case.params)
    for call, expected in zip(case.calls, case.expected, strict=True):
        found, wanted = (
            each.propagate(call.feed, call.flags, train=True, outputs=list(expected["outputs"]))
            | each.backpropagate(call.seeds, wrt_inputs=True)
            | dict(each.grads)
            for each in (net, plain)
        )
        assert_close(found, wanted, 1e-9, floor=FLOOR, name="with masks")


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_numpy(seed):
    case = random_rated_case(seed)
    check_plans(case, seed)
    check_sequences(case, np.random.default_rng(seed))
    if (config := with_dropout(copy.deepcopy(case.config))) != case.config:
        check_masks(case, config)


def only_looks_back(config):
    wiring = RatedWiring(config)
    rows_meet = any(spec["type"] == "BatchNorm" or spec.get("axis") == "batch" for spec in wiring.layers.values())
    return not rows_meet and all(wire.offset >= 0 for wire in wiring.wires.values())


@pytest.mark.parametrize("seed", range(20_000, 20_000 + GRAPHS // 3))
def test_gradients_pass_through_the_carried_state_in_pytorch(seed):
    """Calls of a module, whose rows stop anywhere, against one long feed."""
    case, rng = random_rated_case(seed, accepts=only_looks_back), np.random.default_rng(seed)
    period = reference_for(case, 1, 1).period
    cuts = period * np.cumsum([0, *rng.integers(1, 4, 3)])
    lengths, steps = np.array([cuts[-1] - rng.integers(period), *rng.integers(1, cuts[-1], 2)]), cuts[-1]
    reference, live = reference_for(case, 3, steps), np.arange(steps)[:, None] < lengths
    keys = [key for key, rate in reference.output_rates.items() if rate != POOLED]
    feed = random_feed(reference.wiring, rng, steps, 3)
    expected = {key: y for key, y in reference.propagate(feed, live * int(LIVE)).items() if key in keys}
    seeds = {key: rng.normal(size=y.shape) for key, y in expected.items()}
    grads, input_grads = reference.backpropagate(seeds)

    module, state, pieces = tnn.torch.Module(case.config, backend="numpy"), None, []
    module.load_state_dict({name: torch.tensor(value) for name, value in case.params.items()})
    fed = {key: torch.tensor(x).float().requires_grad_() if x.ndim == 3 else torch.tensor(x) for key, x in feed.items()}
    for start, stop in itertools.pairwise([*cuts[:-1], lengths.max()]):
        own = np.clip(lengths - start, 0, stop - start)
        outputs, state = module({key: x[start:stop] for key, x in fed.items()}, state, own, outputs=keys)
        pieces.append(outputs)
    found = {key: torch.cat([piece[key] for piece in pieces]) for key in keys}
    sum((y * torch.tensor(seeds[key][: len(y)])).sum() for key, y in found.items()).backward()
    leaves = {key: fed[key] for key in input_grads} | dict(module.named_parameters())
    found |= {key: torch.zeros(leaf.shape) if leaf.grad is None else leaf.grad for key, leaf in leaves.items()}
    expected = {key: y[: len(found[key])] for key, y in expected.items()} | grads | input_grads
    assert_close({key: tensor.detach().numpy() for key, tensor in found.items()}, expected, floor=FLOOR)


@seeds_for_kernels(10_000, quick=1, one_in=8)
def test_kernels(seed, kernels):
    case = random_rated_case(seed, steady=True)
    options = [{}, {"disable": ["loop_kernels"]}, {}, {"schedule": "dfs"}][seed % 4]
    check_rated_case(network(case, seed, backend=kernels, **options), case, 1e-4)


def test_masks_at_each_rate_are_those_of_numpy(kernels):
    layers = {"down": {"type": "Subsample", "every": 3}, "slow": {"type": "Dropout"}}
    layers |= {"pool": {"type": "Pool", "mode": "mean"}, "pooled": {"type": "Dropout"}}
    config = table({"x": 20}, layers, *itertools.pairwise(["<input>.x", *layers, "<output>.y"]))
    nets, flags = [tnn.Network(config, 2, 12, backend=name) for name in (kernels, "numpy")], np.full((12, 2), LIVE)
    flags[5::6] |= END
    for _ in range(2):
        assert_close(*(net.propagate({"x": np.ones((12, 2, 20))}, flags, train=True) for net in nets))

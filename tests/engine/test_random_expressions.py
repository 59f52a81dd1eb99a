"""Random tensor expressions with state, against the same source run on plain PyTorch.

TNN_TEST_GRAPHS and TNN_TEST_KERNEL_GRAPHS say how many to try. A test's id is its seed. A failure prints the source.
"""

import os
import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from compare import assert_close
from random_layers import registered
from reference.cases import FLOOR
from reference.tensor_cases import (
    Call,
    Run,
    check_tensor_case,
    random_feed,
    random_network,
    random_params,
    random_tensor_case,
)
from seeds import seeds_for_kernels

import tnn
from tnn._check.plan_order import misordered_read
from tnn._engine import plan_for
from tnn._plan import PASSES, parts, scans
from tnn._plan.commands import Fusions, Product, ScanLoop
from tnn._plan.planner import GradientRequest
from tnn._plan.stores import SEGMENT
from tnn._primitives.axes import Window
from tnn._primitives.reductions import SegmentSum

CASES = int(os.environ.get("TNN_TEST_GRAPHS", 36))
FIRST_KERNEL_SEED = 3
PLANNER_PASSES = [name for name in PASSES if name not in ("loop_kernels", "chain", "wavefront")]


@pytest.fixture
def network(monkeypatch):
    """Small states are scanned too, and half of the networks have room to spare."""

    def make(case, seed, **options):
        print(case, options)
        monkeypatch.setattr(scans, "SMALLEST_STATE", 8)
        monkeypatch.setattr(parts, "SMALLEST_PART", (2, 16, 48)[seed % 3])
        spare = seed // 2 % 2
        sizes = case.rows + 3 * spare, case.chunk + 2 * spare
        net = tnn.Network(registered(case), *sizes, lookahead=case.lookahead, **options)
        net.resize(case.rows, case.chunk)
        return net

    return make


def training_plan(net):
    return plan_for(net, True, gradients=GradientRequest(tuple(net.outputs), wrt_inputs=True))


@pytest.mark.parametrize("seed", range(CASES))
def test_numpy(seed, network):
    """Each case also takes its turn with `dfs`, or without one pass."""
    case, others = random_tensor_case(seed), [{"schedule": "dfs"}, *({"disable": [name]} for name in PLANNER_PASSES)]
    for options in {}, others[seed // 2 % len(others)]:
        net = network(case, seed, backend="numpy", dtype="float64", **options)
        check_tensor_case(net, case, 1e-9)
        assert misordered_read(training_plan(net)) is None
        assert misordered_read(plan_for(net, False)) is None


@pytest.mark.parametrize("seed", range(100, 100 + CASES // 6))
def test_a_saved_model_runs_and_streams_in_any_chunks(seed, network, tmp_path):
    """Here the network finds its own look-ahead, and the reference sees each sequence whole."""
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    case = random_network(choices, has_memory=seed % 2 == 1)
    net = network(
        replace(case, chunk=choices.choice([1, 2, 5]), lookahead=None), seed, backend="numpy", dtype="float64"
    )
    whole = replace(case, rows=1, chunk=20, lookahead=0)
    params, sequences, expected = random_params(rng, Run(case).shapes), [], []
    for flags in np.ones((20, 1), int), np.ones((1, 1), int), np.ones((6, 1), int):
        feed = random_feed(rng, case, flags)
        outputs = Run(whole).answer(Call(params, feed, flags, train=False, seeds={}))["outputs"]
        sequences.append({key: array[:, 0] for key, array in feed.items()})
        expected.append({key: array[:, 0] for key, array in outputs.items()})
    for name, value in params.items():
        net.params[name] = value
    for actual, wanted in zip(net.run(sequences), expected, strict=True):
        assert_close(actual, wanted, 1e-9, floor=FLOOR, name="run")

    net.save(tmp_path / "model")
    stream = tnn.load(tmp_path / "model", batch_size=1, backend="numpy", dtype="float64").stream()
    pieces = [stream.push({key: x[span] for key, x in sequences[0].items()}) for span in (slice(3), slice(3, None))]
    pieces.append(stream.flush())
    streamed = {key: np.concatenate([piece[key] for piece in pieces]) for key in case.outputs}
    assert_close(streamed, expected[0], 1e-9, floor=FLOOR, name="stream")


@seeds_for_kernels(FIRST_KERNEL_SEED, quick=1)
def test_kernels(seed, kernels, network):
    case = random_tensor_case(seed, steady=True)
    options = {4: {"schedule": "dfs"}, 7: {"disable": ["loop_kernels"]}}.get(seed % 10, {})
    check_tensor_case(network(case, seed, backend=kernels, **options), case, 1e-4)


def fusions_of(commands):
    stages = [stage for command in commands for stage in getattr(command, "stages", [command])]
    return [fusion for stage in stages if isinstance(stage, Fusions) for fusion in stage.fusions]


def reached(case, net):
    """For each of the things that are hardest to get right, whether the case's plan does it."""
    with patch.object(scans, "in_two_steps", wraps=parts.in_two_steps) as in_two_steps:
        plan = training_plan(net)
    replays = [command for command in plan.backward if isinstance(command, ScanLoop) and command.replay]
    written = [node.primitive for fusion in fusions_of(replays) for node, _ in fusion.writes]
    computed = [node.primitive for fusion in fusions_of(plan.forward) for node in fusion.computed()]
    return {
        "a replay of several segments": bool(replays) and max(len(call.flags) for call in case.calls) > SEGMENT,
        "a replay with look-ahead": bool(replays) and case.lookahead > 0,
        "a replay forwards": any(loop.direction < 0 for loop in replays),
        "a replay in reverse": any(loop.direction > 0 for loop in replays),
        "parts": any(loop.parts > 1 for loop in replays),
        "partial sums": in_two_steps.called,
        "sums by segment": any(isinstance(primitive, SegmentSum) for primitive in written),
        "a product in a scan": any(isinstance(stage, Product) for loop in replays for stage in loop.stages),
        "windows": any(isinstance(primitive, Window) for primitive in computed),
    }


def test_the_default_seeds_reach_the_hard_parts(network):
    def reached_by(seed, steady):
        case = random_tensor_case(seed, steady)
        return reached(case, network(case, seed, backend="numpy"))

    on_numpy = [reached_by(seed, steady=False) for seed in range(1, 10, 2)]
    assert [name for name in on_numpy[0] if not any(found[name] for found in on_numpy)] == []
    on_kernels = reached_by(FIRST_KERNEL_SEED, steady=True)
    assert all(on_kernels[name] for name in ("a replay of several segments", "parts", "partial sums")), on_kernels

"""Random tensor expressions with state, against the same source run on plain PyTorch.

TNN_TEST_GRAPHS and TNN_TEST_OPENCL_GRAPHS say how many to try. A test's id is its seed, and a failure prints the source.
"""

import os
from collections import Counter

import pytest
from random_layers import registered
from reference.tensor_cases import check_tensor_case, random_tensor_case

import tnn
from tnn._check.plan_order import misordered_read
from tnn._engine import plan_for
from tnn._plan import PASSES, scans
from tnn._plan.commands import ScanLoop
from tnn._plan.planner import GradientRequest

FEWEST = 24
CASES = int(os.environ.get("TNN_TEST_GRAPHS", FEWEST))
OPENCL_CASES = int(os.environ.get("TNN_TEST_OPENCL_GRAPHS", 1))
FIRST_OPENCL_SEED = 1001
PLANNER_PASSES = [name for name in PASSES if name != "loop_kernels"]


@pytest.fixture
def network(monkeypatch):
    """Small states are scanned too, and half of the networks have room to spare."""

    def make(case, seed, **options):
        print(case, options)
        monkeypatch.setattr(scans, "SMALLEST_STATE", 8)
        monkeypatch.setattr(scans, "SMALLEST_PART", (2, 16, 48)[seed % 3])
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


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(FIRST_OPENCL_SEED, FIRST_OPENCL_SEED + OPENCL_CASES))
def test_opencl(seed, family, network, monkeypatch):
    monkeypatch.setenv("TNN_KERNELS", family)
    case = random_tensor_case(seed, steady=True)
    options = {4: {"schedule": "dfs"}, 7: {"disable": ["loop_kernels"]}}.get(seed % 10, {})
    check_tensor_case(network(case, seed, backend="opencl", **options), case, 1e-4)

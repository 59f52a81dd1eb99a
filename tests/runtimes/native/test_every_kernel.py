"""Networks that between them use every kernel, on several threads and between guard pages."""

import pytest
from every_kernel import NETWORKS, assert_like_numpy

import tnn
from tnn._codegen import families, runs
from tnn._plan import parts, scans

pytestmark = pytest.mark.each_processor


@pytest.mark.parametrize("kernels", ["native"], indirect=True)
@pytest.mark.parametrize("disable", [["chain"], ["chain", "loop_kernels"]], ids=["whole", "stepped"])
@pytest.mark.parametrize("name", NETWORKS)
def test_they_train_like_numpy(name, disable, kernels, monkeypatch):
    monkeypatch.setattr(families, "_WORTH_A_CORE", 1)
    monkeypatch.setattr(scans, "SMALLEST_STATE", 16)
    monkeypatch.setattr(parts, "SMALLEST_PART", 32)
    monkeypatch.setattr(runs, "_SHORTEST_SEGMENT", 2)
    config, rows, chunk = NETWORKS[name]
    assert_like_numpy(name, tnn.Network(config, rows, chunk, lookahead=1, backend=kernels, disable=disable, threads=3))

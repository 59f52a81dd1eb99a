"""Other devices' tiles, core counts and limits, tried on this one."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from compare import assert_close
from tables import random_feed, table

import tnn
from tnn._cli import tuning
from tnn._codegen import families
from tnn._codegen.tiles import CpuTiles, GpuTiles
from tnn._engine import model_of, plan_for
from tnn._runtimes.compiled import DoesNotFit

pytestmark = pytest.mark.each_processor


def mixed(width, vocab):
    """Products that are merged, tied, transposed and in a loop."""
    layers = {
        "embed": {"type": "Embedding", "vocab": vocab, "dim": width},
        "cell": {"type": "LSTM", "dim": width},
        "left": {"type": "Affine", "dim": 21},
        "right": {"type": "Affine", "dim": width + 3},
        "join": {"type": "Concat"},
        "back": {"type": "Affine", "dim": width, "transpose": True},
        "out": {"type": "Affine", "dim": vocab, "params": {"weight": "embed.weight"}},
        "ce": {"type": "SoftmaxCE"},
    }
    chain = ["<input>.tokens", "embed", "cell", "left", "join", "back", "out", "ce", "<output>.loss"]
    others = ("cell", "right"), ("right", "join[2]"), ("<input>.targets", "ce.label")
    return table({"tokens": "index", "targets": "index"}, layers, *pairwise(chain), *others)


def assert_trains_like_numpy(net):
    plain = tnn.Network(net.config, net.batch_size, net.chunk_size, backend="numpy", dtype="float64")
    rng, optimizers = np.random.default_rng(0), [tnn.SGD(each, 0.5, clip_norm=1.0) for each in (net, plain)]
    for steps in net.chunk_size, 2:
        feed = random_feed(net, rng, steps, net.batch_size, vocab=len(net.params["embed.weight"]))
        assert_close(net.propagate(feed, train=True), plain.propagate(feed, train=True))
        for each, optimizer in zip((net, plain), optimizers, strict=True):
            each.backpropagate({"loss": 1.0})
            optimizer.step()
        assert_close(net.grads, plain.grads)
    assert_close(net.params, plain.params)


@pytest.mark.parametrize(
    ("tiles", "cores"),
    [
        (CpuTiles(16, 6, 4), 32),  # AVX-512
        (CpuTiles(8, 6, 2, block_depth=48, block=2048), 3),  # AVX2, with blocks so small that there are several
        (CpuTiles(4, 6, 4), 7),  # NEON
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["native", "opencl"])
def test_vector_widths_and_core_counts(tiles, cores, backend):
    net = tnn.Network(mixed(83, 531), 13, 35, backend=backend)
    model_of(net).runtime.tiles, model_of(net).runtime.cores = [tiles], cores
    assert_trains_like_numpy(net)


@pytest.mark.parametrize(
    ("kernels", "launches_a_step"), [("native", 2), ("opencl-cpu", 2), ("opencl-gpu", 1)], indirect=["kernels"]
)
def test_large_weights_and_few_rows_are_split_by_columns(kernels, launches_a_step):
    """On a GPU the product and the cell's arithmetic are one launch."""
    net = tnn.Network(mixed(403, 11), 2, 5, backend=kernels)
    model_of(net).runtime.cores = 16
    assert_trains_like_numpy(net)
    counts = []
    for steps in 4, 4, 5:
        before = net.launches
        net.propagate(random_feed(net, np.random.default_rng(0), steps, 2), train=True)
        counts.append(net.launches - before)
    assert counts[2] - counts[1] == launches_a_step


def test_every_core_gets_a_share_of_a_product_with_one_row():
    work_groups, across = families.CpuFamily(CpuTiles(16, 6, 4), 32).product_grid(1, 1024, 4096, packs=False)
    assert (work_groups, across) == (32, 32)


def test_tiles_that_an_opencl_kernel_cannot_take_give_way_to_the_fallback(monkeypatch):
    def on_a_small_device(device, tiles, kernel):
        if tiles.threads > 1:
            raise DoesNotFit

    monkeypatch.setenv("TNN_KERNELS", "gpu")
    monkeypatch.setattr("tnn._runtimes.opencl.linker._check_fit", on_a_small_device)
    net = tnn.Network(mixed(9, 11), 3, 4, backend="opencl")
    model_of(net).runtime.tiles = [model_of(net).runtime.tiles[0], model_of(net).runtime.tiles[-1]]
    assert_trains_like_numpy(net)


@pytest.mark.parametrize("backend", ["native", "opencl"])
def test_stores_spread_over_several_buffers(backend):
    net = tnn.Network(mixed(83, 531), 13, 35, backend=backend)
    model_of(net).runtime.largest_buffer = 1_100_000
    assert {"work1", "kept1"} <= set(plan_for(net, train=True).spaces)
    assert_trains_like_numpy(net)


def test_a_store_larger_than_the_largest_buffer_is_refused():
    net = tnn.Network(mixed(83, 531), 13, 35, backend="native")
    model_of(net).runtime.largest_buffer = 1_100_000
    with pytest.raises(tnn.TNNError, match=r'2\.76 MB for the store of "out.y".*1\.1 MB in one buffer.*chunk_size'):
        net.resize(13, 100)
    assert net.chunk_size == 35


def test_tuning_on_opencl_remembers_a_winner_that_fits(monkeypatch, tmp_path):
    too_large, small = GpuTiles(4096, 4096, 4, 1, 1), GpuTiles(16, 16, 8, 4, 4)
    monkeypatch.setenv("TNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TNN_KERNELS", "gpu")
    monkeypatch.setattr(tuning, "_REPEATS", 1)
    monkeypatch.setattr("tnn._runtimes.opencl.tiles.GPU_TILES", [too_large, small])
    monkeypatch.setattr("tnn._codegen.tiles.STEP_TILES", [(1 << 20, 16), (2, 8)])
    trials = tuning.tune("opencl", None)
    assert [(trial.gflops is None, trial.chosen) for trial in trials] == [(False, True), (True, False), (False, True)]
    assert [str(trials[0]), str(trials[2])] == [str(small), "a step's 2 x 8"]
    monkeypatch.setattr("tnn._runtimes.opencl.tiles.GPU_TILES", [GpuTiles(32, 32, 16, 4, 4), small])
    assert first_tiles("opencl") == replace(small, step_m=2, step_n=8)


def first_tiles(backend):
    return model_of(tnn.Network(mixed(9, 11), backend=backend)).runtime.tiles[0]


def test_tuning_the_native_runtime_remembers_its_winner(monkeypatch, tmp_path):
    wrong, right = CpuTiles(4, 6, 5), CpuTiles(4, 4, 2)  # No tile has five vectors.
    monkeypatch.setenv("TNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tnn._runtimes.native.targets.cpu_tiles", lambda *_: [wrong, right])
    assert first_tiles("native") == wrong
    assert [(trial.gflops is None, trial.chosen) for trial in tuning.tune("native", None)] == [
        (True, False),
        (False, True),
    ]
    assert first_tiles("native") == right


def test_tuning_on_opencl_rejects_tiles_that_give_wrong_answers(monkeypatch):
    monkeypatch.setenv("TNN_KERNELS", "gpu")
    # A slab that is 6 deep cannot be loaded four at a time.
    monkeypatch.setattr("tnn._runtimes.opencl.tiles.GPU_TILES", [GpuTiles(16, 16, 6, 4, 4)])
    with pytest.raises(tnn.DeviceError, match="No tile size gives the right answers"):
        tuning.tune("opencl", None)

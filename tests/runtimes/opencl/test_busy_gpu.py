"""The GPU family on a device of 132 compute units: its launches are counted, and its results are checked here."""

import pytest
from reference import case_for, check_case, random_case
from seeds import seeds_for_kernels
from tables import table

import tnn
from tnn._codegen import families
from tnn._codegen.costs import on_one_core
from tnn._codegen.families import GpuFamily
from tnn._codegen.tiles import GpuTiles
from tnn._codegen.translation import Translation
from tnn._engine import model_of, plan_for
from tnn._plan.commands import Loop, OuterProducts, ScanLoop

CORES = 132
LARGE_GPU = GpuFamily(GpuTiles(32, 64, 32, 4, 4), CORES, 48 << 10)
SMALL_GPU = GpuFamily(LARGE_GPU.tiles, 2)


def launches(name, rows, steps, kind, family=LARGE_GPU, **variables):
    """For each command of that kind in a training step, its calls with their spans."""
    plan = plan_for(tnn.Network(tnn.load_config(name, **variables), rows, steps, backend="numpy"), train=True)
    translation = Translation(plan, list(plan.phases), family)
    commands = [command for command in plan.forward + plan.backward if isinstance(command, kind)]
    assert commands
    return {command: [own[:2] for own in translation.launches(command, rows, plan.extent)] for command in commands}


@pytest.mark.parametrize(
    ("name", "variables"), [("ptb_small", {"vocab": 10_000}), ("gru_lm", {"vocab": 65, "hidden": 256})]
)
def test_a_step_is_one_launch_each_way_with_a_product_on_many_work_groups(name, variables):
    loops = launches(name, 20, 20, Loop, **variables)
    assert [loop.direction for loop in loops] == [1, 1, -1, -1]
    for loop, own in loops.items():
        if loop.direction < 0:  # The last step's arithmetic has no product before it.
            assert "multiply" not in own.pop(0)[0].kernel.body
        assert sorted(span.start for _, span in own) == list(range(20))
        assert all("multiply_narrow" in call.kernel.body and call.grid(20, 1).work_groups >= 32 for call, _ in own)


def test_many_rows_get_wide_tiles():
    for own in launches("lstm_lm", 512, 3, Loop, vocab=65, hidden=1024).values():
        call = own[-1][0]
        assert "multiply_tile" in call.kernel.body
        assert call.grid(512, 1).work_groups >= CORES


@pytest.mark.parametrize(("name", "vocab", "size"), [("lstm_lm", 65, 50), ("ptb_small", 10_000, 20)])
def test_weight_gradients_fill_the_device(name, vocab, size):
    for (call, _), *_ in launches(name, size, size, OuterProducts, vocab=vocab).values():
        assert call.grid(size, size).work_groups >= CORES


@pytest.mark.parametrize("name", ["mamba_lm", "deltanet_lm", "mlstm_lm"])
def test_matrix_states_spread_over_rows_and_heads(name):
    for scan, [(call, span)] in launches(name, 8, 64, ScanLoop, vocab=65).items():
        assert scan.parts > 1
        assert call.grid(8, len(span)).work_groups == 8 * scan.parts


@pytest.mark.parametrize(("hidden", "fits"), [(48, True), (64, False)])
def test_weights_that_fit_in_local_memory_are_loaded_once(hidden, fits):
    for [(call, _)] in launches("lstm_lm", 8, 50, Loop, vocab=65, hidden=hidden).values():
        before, rounds = call.kernel.body.split("for (int round")
        assert ("hold(" in before, "multiply_by_held" in rounds, "multiply_own_rows" not in rounds) == (fits,) * 3


@pytest.mark.parametrize("name", ["lstm_lm", "mamba_lm"])
def test_no_launch_of_a_long_chunk_is_long(name):
    rows, steps = 8, 20_000
    for command, own in launches(name, rows, steps, object, SMALL_GPU, vocab=500).items():
        if command.__class__.__name__ not in ("Carry", "Clear") and not getattr(command, "once", False):
            each = 16 if isinstance(command, ScanLoop) else 1
            spans = [len(span) * each for call, span in own if call.kernel.name != "pack"]
            assert on_one_core(command, rows, max(spans), 16) <= 5e7, command
            assert max(spans) <= (1024 if isinstance(command, Loop) else 65_536 // rows), command


def on_a_large_gpu(case, monkeypatch, cores=CORES, **options):
    monkeypatch.setenv("TNN_KERNELS", "gpu")
    net = tnn.Network(case.config, **case.options, backend="opencl", **options)
    model_of(net).runtime.cores = cores
    return net


@pytest.mark.parametrize("cores", [1, CORES], ids=["wide", "narrow"])
def test_steps_and_split_gradients_are_right(cores, monkeypatch):
    """The cells' depths pass a slab of the narrow tile, and the chunk goes in ranges."""
    monkeypatch.setattr(families, "_LAUNCH_SITES", 40)
    layers = {"a": {"type": "LSTM", "dim": 133}, "b": {"type": "GRU", "dim": 19, "reverse": True}}
    case = case_for(table({"x": 5}, layers, ("<input>.x", "a"), ("a", "b"), ("b", "<output>.y")), 11, 5, steady=True)
    check_case(on_a_large_gpu(case, monkeypatch, cores, disable=["loop_kernels"]), case, 1e-4)


def test_a_loop_whose_weights_are_not_held_is_right(monkeypatch):
    case = case_for(table({"x": 5}, {"a": {"type": "GRU", "dim": 19}}, ("<input>.x", "a"), ("a", "<output>.y")), 7, 5)
    model_of(net := on_a_large_gpu(case, monkeypatch, 2)).runtime.local_bytes = 0
    check_case(net, case, 1e-4)


@seeds_for_kernels(20_000, quick=1, one_in=2)
def test_kernels_step_by_step_on_random_networks(seed, monkeypatch):
    case = random_case(seed, steady=seed % 4 != 3)
    check_case(on_a_large_gpu(case, monkeypatch, 1 if seed % 3 == 2 else CORES, disable=["loop_kernels"]), case, 1e-4)

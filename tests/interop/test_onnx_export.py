"""Exported models, run in onnxruntime, against the naive reference and against TNN itself."""

import json
import random
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from compare import assert_close, relative_error
from from_outside import description, main
from own_types import forget_own_types  # noqa: F401
from reference import Reference
from reference.graphs import VOCAB, random_table

import tnn
from tnn._engine import model_of
from tnn.interop._onnx_writer import graph

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests" / "data" / "model_v1.safetensors"
# The naive reference knows no layer with axes. test_onnx_axes.py exports those, and test_onnx_rates.py the last two.
ELSEWHERE = {"mamba_lm", "mlstm_lm", "deltanet_lm", "sequence_classifier", "speech_recogniser"}
CONFIGS = sorted({path.stem for path in (ROOT / "configs").glob("*.lua")} - ELSEWHERE)
MODES = pytest.mark.parametrize(("flags", "streaming"), [(False, False), (True, False), (False, True), (True, True)])
STEPS = 17
FLOOR = 0.1  # Feeds are of order 1, and some outputs are zero but for rounding.


class Exported:
    """A checked model in onnxruntime, with the state that it carries."""

    def __init__(self, path, rows):
        self.model = onnx.load(path)
        onnx.checker.check_model(self.model, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]
        self.state = {
            port.name: np.zeros([port.shape[0], rows, *port.shape[2:]], "int32" if "int" in port.type else "float32")
            for port in self.session.get_inputs()
            if port.name.startswith("state.")
        }
        self.loops = Counter(n.op_type for n in self.model.graph.node if n.op_type in ("LSTM", "GRU", "RNN", "Scan"))

    def __call__(self, feed):
        feed = feed | self.state
        results = self.session.run(None, {name: feed[name] for name in self.inputs})
        results = dict(zip(self.outputs, results, strict=True))
        self.state = {name: results.pop(f"next_{name}") for name in self.state}
        return results


def randomised(config, rng, **options):
    net = tnn.Network(config, backend="numpy", **options)
    for name, value in dict(net.params).items():
        net.params[name] = rng.normal(size=value.shape) * (0.7 if value.ndim == 1 else max(value.shape) ** -0.5)
    for name, value in dict(net.statistics).items():
        net.statistics[name] = rng.uniform(0.5, 1.5, value.shape)
    return net


def random_data(net, rng, flagged):
    """With flags, what must be ignored is NaN or a bad index."""
    shape = STEPS, net.batch_size
    flags = np.full(shape, 3, np.int32)
    if flagged:
        flags[:] = sum(bit * (rng.random(shape) < share) for bit, share in {1: 0.9, 2: 0.8, 4: 0.08, 8: 0.08}.items())
    data = {}
    for key, width in net.inputs.items():
        needed = 3 if key.startswith(("target", "label")) else 1
        used = flags & needed == needed
        if width == "index":
            data[key] = np.where(used, rng.integers(-1, VOCAB, shape), 10**6)
        else:
            data[key] = np.where(used[..., None], rng.standard_normal((*shape, width), np.float32), np.nan)
    return data, flags


class IllConditioned(Exception):
    """The reference itself cannot compute this case in float32."""


def reference_outputs(config, net, calls, dtype):
    reference = Reference(config, net.batch_size, net.chunk_size, net.lookahead, dtype)
    reference.params, reference.statistics = dict(net.params), dict(net.statistics)
    return [reference.propagate(feed, flags) for feed, flags in calls]


def check_export(config, folder, seed, flagged, streaming, lookahead=None):
    rng = np.random.default_rng(seed)
    rows, chunk = int(rng.integers(1, 5)), int(rng.choice([1, 2, 5])) if streaming else STEPS
    net = randomised(config, rng, batch_size=rows, chunk_size=chunk, lookahead=lookahead)
    if streaming and model_of(net).needs_whole_sequences:
        net = randomised(config, rng, batch_size=rows, chunk_size=chunk, lookahead=int(rng.choice([0, 3])))
    data, flags = random_data(net, rng, flagged)
    windows = [slice(start, start + chunk + net.lookahead) for start in range(0, STEPS, chunk)]
    calls = [({key: array[window] for key, array in data.items()}, flags[window]) for window in windows]
    exact, rounded = (reference_outputs(config, net, calls, dtype) for dtype in (torch.float64, torch.float32))
    if any(relative_error(b[key], a[key], FLOOR) > 1e-5 for a, b in zip(exact, rounded, strict=True) for key in a):
        raise IllConditioned
    tnn.export_onnx(net, folder / "model.onnx", flags=flagged, streaming=streaming, outputs=net.outputs)
    exported = Exported(folder / "model.onnx", rows)
    for (feed, flags), expected in zip(calls, exact, strict=True):
        outputs = exported(feed | {"flags": flags, "emit": np.array(chunk)})
        assert_close(outputs, net.propagate(feed, flags), floor=FLOOR, name="against TNN")
        assert_close(outputs, expected, floor=FLOOR, name="against the reference")
    return exported


def shipped(name):
    return tnn.load_config(name, vocab=VOCAB, hidden=6)


@MODES
@pytest.mark.parametrize("name", CONFIGS)
def test_shipped_configs(name, flags, streaming, tmp_path):
    check_export(shipped(name), tmp_path, 0, flags, streaming)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed, tmp_path):
    lookahead, choices = 1 if seed % 5 == 0 else None, random.Random(seed)
    for _ in range(4):
        with suppress(IllConditioned):
            check_export(random_table(choices), tmp_path, seed, seed % 2 == 1, seed % 4 > 1, lookahead)
            return
    pytest.fail("No table was fit to compare.")


def one_cell(cell, *connections):
    connections = [("<input>.x", "cell"), ("cell", "<output>.y"), *connections]
    return {"inputs": {"x": 3}, "layers": {"cell": {"dim": 3} | cell}, "connections": connections}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("config", "node"),
    [
        (one_cell({"type": "LSTM", "peephole": True}), "LSTM"),
        (one_cell({"type": "LSTM", "reverse": True}, ("cell.h", "<output>.before", 2)), "LSTM"),
        (one_cell({"type": "LSTM"}, ("cell.h", "<output>.before", 3), ("cell.h", "<output>.after", -2)), "LSTM"),
        (one_cell({"type": "GRU"}, ("cell.h", "cell.h_prev", 1), ("cell.state", "<output>.before", 2)), "GRU"),
        (one_cell({"type": "GRU", "reset_after": False, "integrate_bias": True, "activation": "relu"}), "GRU"),
        (one_cell({"type": "GRU", "bias": False, "reverse": True, "recurrent_activation": "tanh"}), "GRU"),
        (one_cell({"type": "RNN", "activation": "relu"}), "RNN"),
        (one_cell({"type": "RNN", "reverse": True}), "RNN"),
        (one_cell({"type": "RNN", "activation": "selu"}), "Scan"),
        (one_cell({"type": "RNN"}, ("cell.h", "cell.h_prev", 2)), "Scan"),
        (one_cell({"type": "RNN"}, ("cell.h", "cell.h_prev", 1, {"fallback": "<input>.x"})), "Scan"),
        (one_cell({"type": "LSTM"}, ("cell.c", "<output>.c")), "Scan"),
        (one_cell({"type": "LSTM"}, ("cell.c", "cell.h_prev", 1), ("cell.h", "cell.c_prev", 1)), "Scan"),
        (one_cell({"type": "LSTM", "projection": 2}), "Scan"),
        (one_cell({"type": "LSTM", "layer_norm": True}), "Scan"),
    ],
)
def test_plain_cells_become_their_own_nodes(config, node, streaming, tmp_path):
    assert set(check_export(config, tmp_path, 1, False, streaming).loops) == {node}


@MODES
@pytest.mark.parametrize("sign", [1, -1])
def test_a_loop_of_mixed_signs_with_a_mean_over_rows(sign, flags, streaming, tmp_path):
    layers = {"add": {"type": "Add"}, "mean": {"type": "Mean", "axis": "batch"}, "tanh": {"type": "Tanh", "dim": 3}}
    connections = [("<input>.x", "add[1]"), ("add", "mean", -2 * sign), ("mean", "tanh"), ("tanh", "add[2]", 3 * sign)]
    config = {"inputs": {"x": 3}, "layers": layers, "connections": [*connections, ("add", "<output>.y")]}
    assert check_export(config, tmp_path, 2, flags, streaming).loops == {"Scan": 1}


def test_a_language_model_needs_no_targets_and_takes_its_vocabulary(tmp_path, capsys):
    assert main(["export", str(MODEL), str(tmp_path / "lm.onnx")]) == 0
    exported = Exported(tmp_path / "lm.onnx", 2)
    assert (exported.inputs, exported.outputs) == (["tokens"], ["logits"])
    metadata = {entry.key: entry.value for entry in exported.model.metadata_props}
    assert json.loads(metadata["vocabulary"]) == description(MODEL)["extras"]["vocabulary"]
    for steps, rows in (1, 1), (9, 4):
        feed = {"tokens": np.arange(steps * rows).reshape(steps, rows) % 6}
        net = tnn.load(MODEL, batch_size=rows, chunk_size=steps, backend="numpy")
        assert_close(exported(feed), net.propagate(feed, outputs=["logits"]))

    assert main(["export", str(MODEL), str(tmp_path / "lm.onnx"), "--flags", "--streaming", "--output", "loss"]) == 0
    exported = Exported(tmp_path / "lm.onnx", 2)
    assert {"targets", "flags", "state.lstm.c"} < set(exported.inputs) and exported.outputs[0] == "loss"

    (tmp_path / "model").write_bytes(MODEL.read_bytes())
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "model")]) == 2
    assert "the model itself" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "port", "names"), [([2], "[1]", ["input.1", "output.1"]), ({"x": 2}, ".x", ["x", "output.x"])]
)
def test_ports_that_would_share_a_name(inputs, port, names, tmp_path):
    connections = [(f"<input>{port}", 'é "q"'), ('é "q"', f"<output>{port}")]
    config = {"inputs": inputs, "layers": {'é "q"': {"type": "Bias", "init": 2}}, "connections": connections}
    tnn.export_onnx(tnn.Network(config, backend="numpy", dtype="float64"), tmp_path / "model.onnx")
    outputs = Exported(tmp_path / "model.onnx", 1)({names[0]: np.ones((4, 1, 2), np.float32)})
    assert_close(outputs, {names[1]: np.full((4, 1, 2), 3)})


def test_a_layer_of_the_user(tmp_path):
    @tnn.layer("ExportedCell", outputs=["h"])
    def cell(step, x, h_prev):
        z, new = tnn.ops.split(step.linear(tnn.ops.concat(x, h_prev, step.constant(1)), "weight", 2 * step.dim), 2)
        return tnn.ops.minimum(h_prev + tnn.ops.softmax(z) * (new - h_prev), 0.5)

    rng = np.random.default_rng(0)
    net = randomised(one_cell({"type": "ExportedCell"}), rng, batch_size=2, chunk_size=STEPS)
    tnn.export_onnx(net, tmp_path / "model.onnx")
    feed, _ = random_data(net, rng, flagged=False)
    assert_close(Exported(tmp_path / "model.onnx", 2)(feed), net.propagate(feed))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_users_cell_with_a_built_in_name_is_not_taken_for_that(name, tmp_path):
    @tnn.layer(name, outputs=["h"])
    def leaky(step, x, h_prev, *, activation: str = "tanh"):
        total = step.linear(x, "weight_ih", step.dim) + step.linear(h_prev, "weight_hh", step.dim)
        return 0.9 * h_prev + 0.1 * tnn.ops.tanh(total)

    rng = np.random.default_rng(0)
    net = randomised(one_cell({"type": name}), rng, batch_size=2, chunk_size=STEPS)
    tnn.export_onnx(net, tmp_path / "model.onnx")
    feed, _ = random_data(net, rng, flagged=False)
    h, expected = np.zeros((2, 3)), []
    for x in feed["x"]:
        h = 0.9 * h + 0.1 * np.tanh(x @ net.params["cell.weight_ih"].T + h @ net.params["cell.weight_hh"].T)
        expected.append(h)
    assert_close(Exported(tmp_path / "model.onnx", 2)(feed)["y"], np.array(expected))


def test_refusals_name_the_cause_and_write_nothing(tmp_path, monkeypatch):
    def refused(config, message, **options):
        with pytest.raises(tnn.TNNError, match=message):
            tnn.export_onnx(tnn.Network(config, backend="numpy"), tmp_path / "model.onnx", **options)
        assert not list(tmp_path.iterdir())

    lstm = one_cell({"type": "LSTM"})
    refused(one_cell({"type": "GRU", "reverse": True}), '"cell".*backwards', streaming=True)
    refused(lstm, 'no output "z"', outputs=["z"])
    refused(lstm, "no output to export", outputs=[])
    refused(one_cell({"type": "RNN"}, ("cell", "<output>.flags")), '"flags".*Rename', flags=True)
    monkeypatch.setattr(graph, "MOST_WEIGHT_BYTES", 200)
    refused(lstm, "params.cell.*one ONNX file")
    monkeypatch.setitem(sys.modules, "onnx", None)
    refused(lstm, "onnx extra")

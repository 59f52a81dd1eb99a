"""Networks with rates and pools, exported and run in onnxruntime, against TNN itself."""

import numpy as np
import pytest
from compare import assert_close
from rate_tables import chain, classifier, every, pool, pyramid, recogniser
from tables import END, LIVE, START, random_feed
from test_onnx_export import FLOOR, MODES, Exported, randomised

import tnn

STEPS, ROWS = 41, 4


def made_up(net, rng, flagged, always_ends=False):
    """With flags: sequences that stop on and off the period, in each way that one can, NaN between, and an idle row."""
    feed, flags = random_feed(net, rng, STEPS, ROWS, vocab=4), np.full((STEPS, ROWS), LIVE, np.int32)
    if flagged:
        flags[:] = 0
        for row in flags.T[:-1]:
            start = 0
            while start < STEPS:
                own = row[start : start + rng.choice([1, 2, 5, 6, 12, 17])]
                own[:] = np.where(rng.random(len(own)) < 0.8, LIVE, tnn.Flag.HAS_INPUT)
                own[0] |= START * (rng.random() < 0.5)
                own[-1] |= END * (always_ends or rng.random() < 0.5)
                start += (-(-len(own) // net.period) + (rng.random() < 0.2)) * net.period
    for key, array in feed.items():
        if array.ndim == 3:
            feed[key] = np.where(flags[:, :, None] > 0, array, np.nan).astype(np.float32)
    return feed, flags


def export(net, folder, **options):
    tnn.export_onnx(net, folder / "model.onnx", **options)
    return Exported(folder / "model.onnx", net.batch_size)


def compare(config, folder, flags, streaming, chunk=6, **options):
    rng = np.random.default_rng(chunk)
    net = randomised(config, rng, batch_size=ROWS, chunk_size=chunk if streaming else STEPS, **options)
    exported = export(net, folder, flags=flags, streaming=streaming, outputs=net.outputs)
    data, marks = made_up(net, rng, flags)
    for start in range(0, STEPS, net.chunk_size):
        window = slice(start, start + net.chunk_size + net.lookahead)
        feed = {key: array[window] for key, array in data.items()}
        outputs = exported(feed | {"flags": marks[window], "emit": np.array(net.chunk_size)})
        assert_close(outputs, net.propagate(feed, marks[window]), floor=FLOOR)
    return exported


@MODES
@pytest.mark.parametrize(("cell", "chunk"), [("LSTM", 6), ("GRU", 12)])
def test_loops_windows_and_losses_at_three_rates(cell, chunk, flags, streaming, tmp_path):
    exported = compare(pyramid(cell), tmp_path, flags, streaming, chunk)
    assert set(exported.loops) == ({"Scan"} if flags else {"Scan", "RNN", cell})
    assert {entry.key: entry.value for entry in exported.model.metadata_props}["period"] == "6"


@MODES
def test_a_backward_loop_at_a_slow_rate(flags, streaming, tmp_path):
    config = chain(
        down=every("Subsample", 3), cell={"type": "LSTM", "dim": 2, "reverse": True}, up=every("Upsample", 3)
    )
    compare(config, tmp_path, flags, streaming, lookahead=3)


@MODES
def test_slow_indices_constants_and_sums_over_rows(flags, streaming, tmp_path):
    config = chain(
        down=every("Subsample", 2),
        embed={"type": "Embedding", "vocab": 4, "dim": 2},
        y={"type": "Mean", "axis": "batch"},
    )
    config["inputs"]["x"] = "index"
    config["layers"] |= {"c": {"type": "Parameter", "dim": 2}, "cell": {"type": "RNN", "dim": 2}}
    config["layers"]["up"] = every("Upsample", 3)
    config["connections"] += [("c", "cell"), ("cell", "up"), ("up", "<output>.free"), ("c", "<output>.c")]
    compare(config, tmp_path, flags, streaming)


@pytest.mark.parametrize("rate", [1, 2])
def test_a_label_from_a_step_with_no_label_flag_is_ignored_wherever_it_arrives(rate, tmp_path):
    config = chain(down=every("Subsample", rate), out={"type": "Affine", "dim": 4}, ce={"type": "SoftmaxCE"})
    config["inputs"]["label"], config["layers"]["late"] = "index", every("Subsample", rate)
    config["connections"] += [("<input>.label", "late", 1), ("late", "ce.label")]
    compare(config, tmp_path, flags=True, streaming=False)


def test_a_streaming_export_gives_what_a_stream_does(tmp_path):
    rng = np.random.default_rng(0)
    net = randomised(recogniser(), rng)
    exported, stream, x = (
        export(net, tmp_path, streaming=True),
        net.stream(outputs=["logits"]),
        rng.normal(size=(20, 1, 3)),
    )
    assert "labels" not in exported.inputs
    feeds = ({"x": x[start:][: 3 + net.lookahead].astype("float32"), "emit": np.array(3)} for start in range(0, 20, 3))
    expected = np.concatenate([stream.push({"x": x})["logits"], stream.flush()["logits"]])
    assert len(expected) == 7
    assert_close(np.concatenate([exported(feed)["logits"] for feed in feeds]), expected)


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize(("mode", "rate"), [("last", 3), ("mean", 2), ("max", 1), ("max", 3)])
def test_a_value_for_each_sequence_lies_at_its_last_step(mode, rate, flags, tmp_path):
    rng, config = np.random.default_rng(rate), classifier(mode, rate)
    config["layers"]["rows"] = {"type": "Mean", "axis": "batch"}
    config["layers"] |= {"best": {"type": "Argmax"}, "frame": {"type": "Argmax"}}
    for source, name in ("pool", "rows"), ("out", "best"), ("cell", "frame"):
        config["connections"] += [(source, name), (name, f"<output>.{name}")]
    net = randomised(config, rng, batch_size=ROWS, chunk_size=STEPS)
    exported = export(net, tmp_path, flags=flags, outputs=net.outputs)
    feed, marks = made_up(net, rng, flags, always_ends=True)
    first = {key: array[:1] for key, array in feed.items()}
    for given, marked in (feed, marks), (first, marks[:1] | END), (feed, 0 * marks):
        marked = marked.astype(np.int32)
        assert_close(exported(given | {"flags": marked}), net.propagate(given, marked if flags else None), floor=FLOOR)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_sequence_that_is_not_finite_spoils_no_other(mode, tmp_path):
    exported = export(tnn.Network(chain(pool=pool(mode)), backend="numpy"), tmp_path, flags=True)
    x = np.float32([np.inf, np.nan, -2, -2])[:, None, None].repeat(3, 2)
    assert exported({"x": x, "flags": np.int32([[LIVE], [LIVE | END]] * 2)})["y"][2:, 0, 0].tolist() == [0, -2]


@pytest.mark.parametrize("flags", [False, True])
@pytest.mark.parametrize("name", ["sequence_classifier", "speech_recogniser"])
def test_shipped_configs(name, flags, tmp_path):
    rng = np.random.default_rng(0)
    net = randomised(tnn.load_config(name, hidden=4), rng, batch_size=ROWS, chunk_size=STEPS)
    feed, marks = made_up(net, rng, flags, always_ends=True)
    expected = net.propagate(feed, marks if flags else None, outputs=["logits"])
    assert_close(export(net, tmp_path, flags=flags)(feed | {"flags": marks}), expected, floor=FLOOR)


def test_what_cannot_be_exported_is_left_out_or_refused_by_name(tmp_path):
    def outputs(config, **options):
        exported = export(tnn.Network(config, backend="numpy"), tmp_path, **options)
        return [name for name in exported.outputs if not name.startswith("next_state.")]

    for config, options, message in [
        (recogniser(), {"outputs": ["loss"]}, '"ctc" is a CTC loss'),
        (classifier("max"), {"streaming": True, "outputs": ["logits"]}, r'"logits" has one value.*=\[.frames.\]'),
        (chain(pool=pool("max")), {"streaming": True}, r'"y" has one value.*without streaming, to ONNX\.'),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            outputs(config, **options)
        assert not list(tmp_path.iterdir())
    assert outputs(recogniser()) == ["logits"]
    assert outputs(classifier("max")) == ["logits", "frames"]
    assert outputs(classifier("max"), streaming=True) == ["frames"]

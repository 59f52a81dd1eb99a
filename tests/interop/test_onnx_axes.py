"""Layers with axes, states and windows, exported and run in onnxruntime. TNN_TEST_GRAPHS widens the random ones."""

import os
import random

import numpy as np
import pytest
from compare import assert_close
from random_layers import registered
from reference.tensor_cases import Call, answers, is_well_conditioned, random_feed, random_network, random_params
from reference.tensor_cases import Run as ReferenceRun
from tables import one_layer
from test_onnx_export import FLOOR, MODES, STEPS, Exported, random_data, randomised

import tnn
from tnn._engine import model_of

CASES = int(os.environ.get("TNN_TEST_GRAPHS", 8))
BUILT_IN = [
    {"type": "Mamba", "state": 3, "conv": 3},
    {"type": "mLSTM", "dim": 6, "heads": 2},
    {"type": "DeltaNet", "dim": 6, "heads": 2},
    {"type": "DeltaNet", "dim": 6, "heads": 3, "gated": False, "reverse": True},
    {"type": "MinGRU", "dim": 5},
    {"type": "Conv", "dim": 4, "kernel": 3, "dilation": 2, "groups": 2, "ahead": 1},
    {"type": "Conv", "dim": 6, "kernel": 4, "groups": 6, "reverse": True},
    {"type": "Attention", "dim": 6, "heads": 2, "window": 4},
    *({"type": name} for name in ("RMSNorm", "SiLU", "GELU", "LogSoftmax")),
]


def spans(chunk, lookahead):
    return [slice(start, start + chunk + lookahead) for start in range(0, STEPS, chunk)]


def random_case(seed, flagged, streaming):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    while True:
        case = random_network(choices, has_memory=seed % 8 > 3)
        case.chunk = choices.choice([1, 2, 5]) if streaming else STEPS
        flags = np.ones((STEPS, case.rows), np.int32)
        if flagged:
            flags[:] = sum(bit * (rng.random(flags.shape) < share) for bit, share in {1: 0.9, 4: 0.08, 8: 0.08}.items())
        params, data = random_params(rng, ReferenceRun(case).shapes), random_feed(rng, case, flags)
        for span in spans(case.chunk, case.lookahead):
            feed = {key: array[span].astype(np.float32) for key, array in data.items()}
            case.calls.append(Call(params, feed, flags[span], train=False, seeds={}))
        case.expected = answers(case)
        if is_well_conditioned(case):
            return case


@pytest.mark.parametrize("seed", range(CASES))
def test_random_expressions(seed, tmp_path):
    flagged, streaming = seed % 2 == 1, seed % 4 > 1
    print(case := random_case(seed, flagged, streaming))
    net = tnn.Network(registered(case), case.rows, case.chunk, lookahead=case.lookahead, backend="numpy")
    for name, value in case.calls[0].params.items():
        net.params[name] = value
    tnn.export_onnx(net, tmp_path / "model.onnx", flags=flagged, streaming=streaming, outputs=net.outputs)
    exported = Exported(tmp_path / "model.onnx", case.rows)
    for call, expected in zip(case.calls, case.expected, strict=True):
        outputs = exported(call.feed | {"flags": call.flags, "emit": np.array(case.chunk)})
        assert_close(outputs, expected["outputs"], floor=FLOOR)


@MODES
@pytest.mark.parametrize("spec", BUILT_IN, ids=lambda spec: spec["type"])
def test_built_in_layers(spec, flags, streaming, tmp_path):
    rng, config, chunk = np.random.default_rng(0), one_layer(spec, width=6), 3 if streaming else STEPS
    options = {"batch_size": 3, "chunk_size": chunk, "dtype": "float64"}
    net = randomised(config, rng, **options)
    if streaming and model_of(net).needs_whole_sequences:
        net = randomised(config, rng, **options, lookahead=2)
    tnn.export_onnx(net, tmp_path / "model.onnx", flags=flags, streaming=streaming)
    exported = Exported(tmp_path / "model.onnx", 3)
    data, bits = random_data(net, rng, flags)
    for span in spans(chunk, net.lookahead):
        feed = {"x": data["x"][span]}
        outputs = exported(feed | {"flags": bits[span], "emit": np.array(chunk)})
        assert_close(outputs, net.propagate(feed, bits[span]), floor=FLOOR)


@pytest.mark.parametrize("kind", ["normal", "uniform"])
def test_noise_is_refused_by_name(kind, tmp_path):
    @tnn.layer("Shaken")
    def shaken(step, x):
        return x + step.noise("jitter", x.shape, kind)

    net = tnn.Network(one_layer({"type": "Shaken"}, width=3), backend="numpy")
    with pytest.raises(tnn.TNNError, match=r'"layer" draws noise, with step\.noise'):
        tnn.export_onnx(net, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())

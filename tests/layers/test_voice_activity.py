"""examples/voice_activity.py against the same model in PyTorch, with made-up weights and sound."""

import importlib
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from torch.nn import functional

SHAPES = {"stft_conv.weight": (258, 1, 256), "final_conv.weight": (1, 128, 1), "final_conv.bias": (1,)}
for number, shape in enumerate([(128, 129), (64, 128), (64, 64), (128, 64)], 1):
    SHAPES |= {f"conv{number}.weight": (*shape, 3), f"conv{number}.bias": shape[:1]}
for side in "ih", "hh":
    SHAPES |= {f"lstm_cell.weight_{side}": (512, 128), f"lstm_cell.bias_{side}": (512,)}


def in_pytorch(weights, samples):
    weights, cell, state = {name: torch.tensor(own) for name, own in weights.items()}, torch.nn.LSTMCell(128, 128), None
    cell.double().load_state_dict({name: weights[f"lstm_cell.{name}"] for name in cell.state_dict()})
    for frame in functional.pad(torch.tensor(samples), (64, -len(samples) % 512)).unfold(0, 576, 512):
        x = functional.conv1d(functional.pad(frame[None], (0, 64), "reflect"), weights["stft_conv.weight"], stride=128)
        x = torch.hypot(*x.chunk(2))
        for number, stride in enumerate([1, 2, 2, 1], 1):
            x = functional.conv1d(x, weights[f"conv{number}.weight"], weights[f"conv{number}.bias"], stride, 1).relu()
        state = cell(x.T, state)
        yield torch.sigmoid(state[0].relu() @ weights["final_conv.weight"].ravel() + weights["final_conv.bias"]).item()


def test_a_wav_file_streams_as_in_pytorch(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, rng = importlib.import_module("voice_activity"), np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.1, shape) for name, shape in SHAPES.items()}
    samples = rng.integers(-20_000, 20_000, 3000, np.int16)
    for rate in 8000, 16_000:
        with wave.open(str(tmp_path / f"{rate}.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
    stream = example.detector(weights, backend="native").stream()
    found = [stream.push({"samples": frame})["speech"].item() for frame in example.frames(tmp_path / "16000.wav")]
    assert_close(found, list(in_pytorch(weights, samples / 32768)), 1e-5)
    assert np.ptp(found) > 0.05
    with pytest.raises(SystemExit, match="is not 16 kHz mono"):
        next(example.frames(tmp_path / "8000.wav"))

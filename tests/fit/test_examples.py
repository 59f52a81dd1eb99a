"""The examples on whole sequences learn, from made-up files in the formats of their data sets."""

import importlib
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close
from compiled_c import GCC, STRICT

import tnn
import tnn.torch

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(tnn, "fit", partial(tnn.fit, backend="numpy", progress=False))
    monkeypatch.setattr(tnn, "load", partial(tnn.load, backend="numpy"))
    monkeypatch.setattr(tnn.torch, "fuse", partial(tnn.torch.fuse, backend="numpy"))
    return importlib.import_module


@pytest.fixture
def recordings(tmp_path):
    """Each digit is a burst in a column of its own."""
    rng = np.random.default_rng(0)
    digits, lengths = rng.integers(10, size=200), rng.integers(7, 11, 200)
    frames = np.concatenate([np.outer(np.hanning(n), np.eye(13)[d]) for d, n in zip(digits, lengths, strict=True)])
    np.savez(tmp_path / "digits.npz", X=frames + rng.normal(0, 0.01, frames.shape), y=digits, lengths=lengths)
    return tmp_path / "digits.npz"


@pytest.fixture
def dictionary(tmp_path):
    rng, sounds = np.random.default_rng(0), {"a": "AH0", "b": "B", "e": "EH1", "o": "OW2", "t": "T", "x": "K S"}
    words = ["".join(rng.permutation(list(sounds))[: rng.integers(2, 6)]) for _ in range(600)]
    lines = [f"{word} {' '.join(map(sounds.get, word))}" for word in words]
    (tmp_path / "cmudict.dict").write_text("\n".join([*lines, "ab(2) T T", "a.b. T", "tab T AH0 B # a comment"]))
    return tmp_path / "cmudict.dict"


def test_the_dictionary_is_read_without_stress_variants_or_comments(example, dictionary):
    training, held_out, phones = example("data_sets").pronunciations(dictionary)
    assert phones == 7 and len(held_out) == (len(training) + len(held_out)) // 10
    assert ([20, 1, 2], [7, 1, 2]) in training + held_out


def test_the_error_rate_counts_edits(example):
    assert example("data_sets").error_rate(["kitten", "", "ab"], ["sitting", "abc", ""]) == (3 + 3 + 2) / 10


@pytest.mark.parametrize("name", ["digits", "phones"])
def test_the_recogniser(example, name, recordings, dictionary, tmp_path):
    speech = example("speech")
    task = speech.digits(recordings) if name == "digits" else speech.phones(dictionary)
    recipe = task.recipe | {
        "epochs": None,
        "max_steps": 120,
        "warmup": 5,
        "lr": 0.03,
        "chunk_size": 1,
        "valid_every": 999,
    }
    variables = task.variables | {"hidden": 24, "layers": 1}
    task = speech.Task(variables, task.training[:600], task.held_out[:50], recipe, task.metadata)
    assert speech.label_error(speech.train(task, tmp_path / "run"), task.held_out) < 0.05
    if name == "digits":
        assert len(tnn.load(saved := tmp_path / "run/last.safetensors", backend="numpy").metadata["mean"]) == 13
        assert speech.streamed_error(saved, task.held_out) < 0.05


def test_the_classifier(example, recordings, tmp_path):
    assert example("classifier").train(recordings, tmp_path / "run", epochs=10) == 0


def test_the_forecaster(example, tmp_path):
    assert example("forecaster").train(tmp_path / "run", epochs=6) < 0.2


def test_the_attention_decoder_learns_the_same_when_it_is_fused(example, dictionary):
    decoder = example("attention_decoder")
    training, held_out, phones = decoder.pronunciations(dictionary)
    plain, fused = (decoder.phone_error(decoder.train(training, phones, fuse, 5), held_out) for fuse in (False, True))
    assert fused == plain < 0.2


def test_the_audio_effect_from_recordings_to_a_c_program(example, tmp_path, monkeypatch):
    monkeypatch.setattr(tnn, "fit", partial(tnn.fit, backend="native"))
    effect = example("audio_effect")
    assert effect.train(tmp_path, epochs=12, notes=8) < 0.1
    sources = Path(effect.__file__).with_suffix(".c"), "effect.c"
    subprocess.run([*GCC, *STRICT, "-I.", *sources, "-o", "effect"], cwd=tmp_path, check=True)
    subprocess.run(["./effect", "dry.wav", "found.wav"], cwd=tmp_path, check=True)
    dry, found = (effect.read(tmp_path / name)[1][:3000] for name in ("dry.wav", "found.wav"))
    assert_close(found, tnn.load(tmp_path / "last.safetensors").run([{"dry": dry}], outputs=["wet"])[0]["wet"])
    refused = subprocess.run(["./effect", "effect.h", "found.wav"], cwd=tmp_path, capture_output=True)
    assert refused.returncode == 2 and b"no WAV file" in refused.stderr

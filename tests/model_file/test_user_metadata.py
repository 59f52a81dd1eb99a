"""The JSON object that a user keeps with a network."""

import copy
import pickle

import numpy as np
import pytest
from tables import exact, shift

import tnn
from tnn import lm

LOOP = []
LOOP.append(LOOP)


def test_it_comes_back_from_files_and_copies(tmp_path):
    net, first, second = exact(shift(1)), tmp_path / "first", tmp_path / "second"
    net.metadata = {"labels": ("é", "\n"), "mean": np.array([0.5, 2])}
    net.metadata["more"] = {"rate": np.int64(8000), "none": None, "vocabulary": True}
    expected = {"labels": ["é", "\n"], "mean": [0.5, 2], "more": {"rate": 8000, "none": None, "vocabulary": True}}
    net.save(first)
    tnn.load(first).save(second)
    assert first.read_bytes() == second.read_bytes()
    for other in tnn.load(second), copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert other.metadata == expected
        other.metadata.clear()
    assert net.metadata == expected


def test_looking_at_it_changes_no_file(tmp_path):
    (net := exact(shift(1))).save(tmp_path / "first")
    assert net.metadata == {}
    net.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


@pytest.mark.parametrize(
    ("value", "message"),
    [({0: "a"}, r'metadata\["a"\] has the key 0'), ([1, {2}], r'metadata\["a"\]\[1\] is a set'), (LOOP, "itself")],
)
def test_what_would_not_come_back_is_refused(value, message, tmp_path):
    net = exact(shift(1))
    with pytest.raises(tnn.TNNError, match=message):
        net.metadata = {"a": value}
    with pytest.raises(tnn.TNNError, match="Give a dict"):
        net.metadata = ["a"]
    net.metadata["a"] = value
    with pytest.raises(tnn.TNNError, match=message):
        net.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_language_model_and_its_runs_keep_it(tmp_path):
    (text := tmp_path / "text").write_text("abc" * 30)
    vocabulary, options = lm.Vocabulary.from_file(text, "char"), {"backend": "numpy", "progress": False}
    net = tnn.Network(tnn.load_config("lstm_lm", vocab=len(vocabulary), hidden=4), backend="numpy")
    net.metadata = {"vocabulary": "mine"}
    lm.LanguageModel(net, vocabulary).save(tmp_path / "start.safetensors")
    for resume in False, True:
        lm.train(tmp_path / "start.safetensors", text, tmp_path / "run", epochs=1 + resume, resume=resume, **options)
    assert lm.load(tmp_path / "run/best.safetensors", backend="numpy").network.metadata == {"vocabulary": "mine"}

"""The texts that a run is given, when it starts and when it resumes."""

import json
from pathlib import Path

import pytest
from lm_tools import SMALL, SMALL_FLAGS, sentences, untrained

from tnn import TNNError, lm

NUMPY = ["--backend", "numpy"]
FLAGS = [*SMALL_FLAGS, "--max-steps", 2]


def train(out="run", text="train.txt", **options):
    lm.train("lstm_lm", text, out, **SMALL | {"max_steps": 2} | options)
    return Path(out, "last.safetensors").read_bytes()


@pytest.fixture
def parts():
    """train.txt and valid.txt, each cut in two at a line's end."""
    for name in ("train", "valid"):
        Path(name).mkdir()
        first, rest = Path(f"{name}.txt").read_bytes().split(b"\n", 1)
        Path(name, "a").write_bytes(first)
        Path(name, "b").write_bytes(rest)


@pytest.mark.parametrize(
    "words",
    [
        "lstm_lm --train train/a train/b --valid valid/a valid/b",
        "lstm_lm --train train/a --valid valid/a --train train/b --valid valid/b",
        "lstm_lm --train train --valid valid",
        "--train train/a train/b --valid valid --seed 0 lstm_lm",
    ],
)
def test_the_parts_of_a_text_train_what_the_whole_does(cli, parts, words):
    status, _, err = cli("train", *words.split(), "--out", "parts", *FLAGS)
    assert status == 0
    assert "from 2 files (train/a, train/b)" in err
    assert Path("parts/last.safetensors").read_bytes() == train(valid="valid.txt")


def test_the_parts_of_a_text_evaluate_as_the_whole_does(cli, parts, words):
    model = untrained(words)
    model.save("model.safetensors")
    whole = model.evaluate("valid.txt")
    assert model.evaluate(["valid/a", "valid/b"]) == whole != model.evaluate(["valid/b", "valid/a"])
    for files in (["valid"], ["valid/a", "valid/b"]):
        _, out, err = cli("eval", "model.safetensors", *files, "--json", *NUMPY)
        assert json.loads(out)["loss"] == whole.loss
        assert "2 files (valid/a, valid/b)" in err


@pytest.mark.parametrize("words", ["--train train.txt", "--train train.txt a --valid valid.txt b", "--train a b c"])
def test_a_config_that_is_missing_or_lost_among_files_is_asked_for(cli, words):
    status, _, err = cli("train", *words.split(), "--out", "run")
    assert status == 2
    assert "required: CONFIG" in err


def test_a_second_out_overrides_the_first_and_says_so(cli):
    status, _, err = cli("train", "lstm_lm", "--train", "train.txt", "--out", "a", "--out", "b", *FLAGS, *FLAGS)
    assert (status, Path("a").exists(), Path("b").exists(), err.count("warning")) == (0, False, True, 1)
    assert "--out was given more than once: b is used, and a is not" in err


def test_a_folder_that_takes_in_too_much_is_pointed_out(parts):
    with pytest.raises(TNNError, match="inside the --train folder"):
        train("train/run", "train")
    assert not Path("train/run").exists()
    with pytest.warns(UserWarning, match="trains on it too"):
        train(text="train", valid="train/b")
    with pytest.raises(TNNError, match="only once"):
        train("other", "-", valid="-")


def test_resuming_minds_the_order_of_the_files(parts):
    train(text=["train/a", "train/b"])
    with pytest.raises(TNNError, match=r"data has changed.*2 files \(train/b, train/a\), and their order counts"):
        train(text=["train/b", "train/a"], resume=True)
    assert train(text="train", resume=True, max_steps=4) == train("whole", max_steps=4)


@pytest.mark.parametrize(("saved_as", "read_as"), [("utf-8", "latin-1"), ("cp1252", "cp1252"), ("utf-16-be",) * 2])
def test_resuming_remembers_the_encoding(saved_as, read_as):
    for name in ("train.txt", "valid.txt"):
        Path(name).write_text(sentences(40), encoding=saved_as)
    train(valid="valid.txt", encoding=read_as)
    train(valid="valid.txt", resume=True, max_steps=3)
    resumed = train(valid="valid.txt", resume=True, max_steps=4)
    assert resumed == train("whole", valid="valid.txt", encoding=read_as, max_steps=4)


def test_a_text_converted_to_utf_8_is_still_the_same_text():
    Path("old.txt").write_text(sentences(40), encoding="cp1252")
    train(text="old.txt", encoding="cp1252")
    with pytest.raises(TNNError, match="read as cp1252: if it is not, give --encoding"):
        train(resume=True, max_steps=4)
    assert train(resume=True, max_steps=4, encoding="utf-8") == train("whole", max_steps=4, encoding="utf-8")


def test_resuming_with_another_encoding_names_the_right_one():
    train(encoding="latin-1")
    with pytest.raises(TNNError, match="records --encoding latin-1"):
        train(resume=True, encoding="utf-8")

"""Models of bytes keep every byte as it is."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from from_outside import main
from lm_tools import SMALL, SMALL_FLAGS, records, table, untrained

from tnn import TNNError, lm

NUMPY = ["--backend", "numpy"]
# All that reading it as text would change or refuse.
DATA = b"\xff\xfea\r\nb\rc\0\xef\xbb\xbf" + bytes(range(256)) + b"caf\xe9"


@pytest.fixture
def model():
    Path("data").write_bytes(DATA)
    model = untrained(lm.Vocabulary.from_file("train.txt", "byte"))
    model.save("model.safetensors")
    return model


def test_an_id_is_the_byte_itself(model):
    vocabulary = model.vocabulary
    assert (len(vocabulary), vocabulary.unknown, vocabulary.end) == (256, None, "\n")
    assert vocabulary._read("data", None).tobytes() == b"\n" + DATA
    assert vocabulary.encode(DATA).tolist() == list(DATA)
    assert vocabulary.encode("\ufeffé\r\n").tolist() == [0xEF, 0xBB, 0xBF, 0xC3, 0xA9, 13, 10]
    assert vocabulary.decode([0xC3, 0xA9, 13, 10, 0xE9]) == "é\r\n\ufffd"


def test_a_model_that_knows_nothing_takes_eight_bits_a_byte(cli, model):
    for name in ("out.weight", "out.bias"):
        model.network.params[name] = np.zeros_like(model.network.params[name])
    model.save("model.safetensors")
    result = json.loads(cli("eval", "model.safetensors", "data", "--json", *NUMPY)[1])
    expected = {"tokens": len(DATA), "unknown": 0, "loss": math.log(256), "perplexity": 256, "bits_per_byte": 8}
    assert result == pytest.approx(expected, rel=1e-6)


def test_a_run_reports_bits_per_byte_and_resumes(cli, model):
    command = ["train", "lstm_lm", "--train", "data", "--valid", "valid.txt", *SMALL_FLAGS]
    err = cli(*command, "--out", "run", "--unit", "byte", "--max-steps", 2)[2]
    assert f"{len(DATA)} tokens, 0 unknown" in err
    assert f"({records(Path('run'))[-1]['valid_loss'] / math.log(2):.4g} bits/byte)" in err
    cli(*command, "--out", "run", "--resume", "--max-steps", 4)
    cli(*command, "--out", "whole", "--unit", "byte", "--max-steps", 4)
    assert Path("run/last.safetensors").read_bytes() == Path("whole/last.safetensors").read_bytes()
    tuned = lm.train("run/best.safetensors", "train.txt", "tuned", max_steps=1, **SMALL | {"vars": None})
    assert tuned.vocabulary.unit == "byte"


def test_samples_and_scores_are_of_the_exact_bytes(model, capsysbinary):
    drawn = model.sample(b"caf\xe9", 80, seed=1)
    assert len(drawn) == 80
    assert model.sample("é", 80, seed=1) == model.sample("é".encode(), 80, seed=1).decode(errors="replace")
    main(["sample", "model.safetensors", "--prompt", os.fsdecode(b"caf\xe9"), "--length", "80", "--seed", "1", *NUMPY])
    assert capsysbinary.readouterr().out == b"caf\xe9" + drawn + b"\n"

    Path("nbest").write_bytes(b"\xe9-1 a\rb\xff\r\n")
    Path("alone").write_bytes(b"a\rb\xff\r\n")
    main(["score", "model.safetensors", "nbest", "--ids", *NUMPY])
    name, value = capsysbinary.readouterr().out.split()
    assert (name, float(value)) == (b"\xe9-1", pytest.approx(model.evaluate("alone").log_probability, rel=1e-6))


@pytest.mark.parametrize("option", [{"encoding": "utf-8"}, {"max_vocab": 100}, {"min_count": 2}])
def test_options_that_would_change_bytes_are_refused(option):
    with pytest.raises(TNNError, match="cannot apply"):
        lm.train("lstm_lm", "train.txt", "run", unit="byte", **SMALL, **option)
    with pytest.raises(TNNError, match="cannot apply"):
        lm.Vocabulary.from_file("train.txt", "byte", **option)


def test_choosing_bytes_drops_the_limits_that_a_table_set_for_words():
    config = table(256) | {"train": {"unit": "word", "max_vocab": 5, "min_count": 2}}
    model = lm.train(config, "train.txt", "run", unit="byte", max_steps=1, **SMALL | {"vars": None})
    assert len(model.vocabulary) == 256

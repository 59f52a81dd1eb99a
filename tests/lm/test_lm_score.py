"""`tnn score` on n-best lists."""

import json
from pathlib import Path

import numpy as np
import pytest
from lm_tools import sentences, table, untrained
from test_lm_model import AHEAD_THEN_BACK, log_softmax

from tnn import lm


@pytest.fixture(params=["word", "char"])
def model(request):
    model = untrained(lm.Vocabulary.from_file("train.txt", request.param))
    model.save("model.safetensors")
    return model


@pytest.fixture
def score(cli):
    def call(data, *flags):
        Path("nbest").write_bytes(data)
        status, out, err = cli("score", "model.safetensors", "nbest", "--backend", "numpy", *flags)
        assert status == 0, err
        return out, err

    return call


def totals(model, lines):
    return pytest.approx([score.log_probability for score in model.score(lines)], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"the red\rcat\nthe dog\n", ["the red cat", "the dog"]),
        (b"the cat\r\r\nthe dog\r\r\n", ["the cat", "the dog"]),
        (b"the cat\n\rthe dog\n\r", ["the cat", "the dog", ""]),
        (b"the cat\rthe dog\r", ["the cat the dog"]),
        ("a\vb\fc\x1cd\x85e\u2028f\n\n".encode(), ["a\vb\fc\x1cd\x85e\u2028f", ""]),
        ("the cat\n\ufeff".encode("utf-8-sig"), ["the cat", ""]),
        ("the cat\r\nthe dog".encode("utf-16"), ["the cat", "the dog"]),
        (b"", []),
    ],
)
def test_only_a_newline_ends_a_line(model, score, data, lines):
    assert list(map(float, score(data)[0].splitlines())) == totals(model, lines)


def test_a_carriage_return_within_a_line_is_pointed_out(model, score):
    assert "within line 2 and 1 more" in score(b"a\r\nthe\rcat\nthe\rdog\n")[1]
    assert score(b"the cat\r\nthe dog\r\n")[1] == ""
    assert model.score(["the\rcat"]) == model.score(["the cat"])


def test_ids_pass_through_and_are_not_scored(model, score):
    data = "\ufeffutt-1 the cat\r\n007\tthe red dog\n  naïve-3   the fox\nutt-4\r\n\n".encode()
    ids, lines = ["utt-1", "007", "naïve-3", "utt-4", ""], ["the cat", "the red dog", "the fox", "", ""]
    out, err = score(data, "--ids")
    rows = [line.split("\t") for line in out.splitlines()]
    assert ([name for name, _ in rows], [float(value) for _, value in rows], err) == (ids, totals(model, lines), "")
    assert [result["id"] for result in json.loads(score(data, "--ids", "--json")[0])] == ids


@pytest.mark.parametrize("middle", [(), AHEAD_THEN_BACK])
def test_each_token_has_the_log_probability_that_the_logits_give(words, middle):
    model, lines = untrained(words, table(len(words), *middle)), [*sentences(30).splitlines(), "", "the gnu"]
    for line, values in zip(lines, model.token_log_probabilities(lines), strict=True):
        ids = words.encode(f"\n{line}\n")
        assert values.tolist() == pytest.approx(
            log_softmax(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]], rel=1e-5
        )


def test_the_command_prints_each_tokens_log_probability(model, score):
    expected = model.token_log_probabilities(["the cat", ""])
    out = score(b"a the cat\nb\n", "--ids", "--per-token")[0]
    for line, name, values in zip(out.splitlines(), "ab", expected, strict=True):
        printed_name, total, by_token = line.split("\t")
        assert (printed_name, float(total)) == (name, pytest.approx(values.sum(), abs=1e-6))
        assert list(map(float, by_token.split(" "))) == pytest.approx(values, abs=1e-6)
    results = json.loads(score(b"the cat\n\n", "--per-token", "--json")[0])
    assert [result["token_log_probabilities"] for result in results] == [values.tolist() for values in expected]

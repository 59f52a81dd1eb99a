"""Evaluating, scoring and sampling, and the wirings that are refused."""

import collections
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from lm_tools import sentences, table, untrained

import tnn
from tnn import TNNError, lm

# Its offsets sum to 1 round the loop, so it sees no later token, although it needs look-ahead.
MIXED_LOOP = (
    {"cell": {"type": "RNN", "dim": 6}, "mid": {"type": "Tanh"}},
    [("embed", "cell"), ("cell", "mid", 2), ("mid", "cell.h_prev", -1), ("cell", "out")],
)
AHEAD_THEN_BACK = (
    {"a": {"type": "Tanh"}, "sum": {"type": "Add"}},
    [("embed", "a", -2), ("a", "sum[1]", 3), ("embed", "sum[2]"), ("sum", "out")],
)


def log_softmax(model, ids):
    """The next token's log-probabilities at each step, from a new network that takes the text in one chunk."""
    net = tnn.Network(model.network.config, 1, len(ids), backend="numpy", schedule="dfs", dtype="float64")
    for name in net.params:
        net.params[name] = model.network.params[name]
    logits = net.propagate({"tokens": np.array(ids)[:, None]}, outputs=["logits"])["logits"][:, 0]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def log_probability(model, text):
    tokens = model.vocabulary.tokens
    ids = [tokens.index(word) if word in tokens else 0 for word in ("\n" + text).replace("\n", " <eos> ").split()]
    return log_softmax(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]].sum()


@pytest.mark.parametrize("middle", [(), MIXED_LOOP, AHEAD_THEN_BACK])
def test_a_stream_is_scored_token_by_token_at_any_chunk_size(words, middle):
    model, text = untrained(words, table(len(words), *middle)), sentences(4) + "the zebra sees the gnu\n"
    Path("test.txt").write_text(text, encoding="utf-8")
    expected, tokens = log_probability(model, text), len(text.split()) + 5
    for chunk_size in (1, 7, None, 10**12):
        score = model.evaluate("test.txt", chunk_size=chunk_size, batch_size=3)
        assert (score.tokens, score.unknown) == (tokens, 2)
        assert score.log_probability == pytest.approx(expected, rel=1e-5)
        assert score.perplexity == pytest.approx(math.exp(-expected / tokens), rel=1e-4)
        assert score.bits_per_token == pytest.approx(math.log2(score.perplexity))


def test_lines_are_scored_alone_and_in_order_at_any_size(words):
    model = untrained(words, batching="sentences")
    lines = [*sentences(20).splitlines(), "", "the zebra"]
    expected = [log_probability(model, line + "\n") for line in lines]
    scores = model.score(lines)
    assert [score.log_probability for score in scores] == pytest.approx(expected, rel=1e-5)
    assert [(score.tokens, score.unknown) for score in scores[-2:]] == [(1, 0), (3, 1)]
    assert model.score([lines[0] + "\r\n"])[0].log_probability == pytest.approx(expected[0], rel=1e-5)
    assert model.score([]) == []
    Path("test.txt").write_text("\n".join(lines), encoding="utf-8")
    for rows, steps in ((1, 50), (3, 2), (40, None)):
        score = model.evaluate("test.txt", batch_size=rows, chunk_size=steps)
        assert score.log_probability == pytest.approx(sum(expected), rel=1e-5)


def test_the_network_is_given_back_as_it_was(words):
    model, untouched = untrained(words), untrained(words)
    feed = {"tokens": np.arange(12).reshape(4, 3) % 5, "targets": np.ones((4, 3), int)}
    for net in (model.network, untouched.network):
        net.propagate(feed, train=True)
    model.evaluate("valid.txt"), model.score(["the cat"]), model.sample(length=3)
    assert model.network.train_steps == untouched.network.train_steps
    assert np.array_equal(model.network.propagate(feed)["logits"], untouched.network.propagate(feed)["logits"])


def test_backpropagation_after_sampling_is_refused_even_at_the_samplers_own_size(words):
    model = untrained(words)
    model.network.resize(1, 1)
    model.network.propagate({"tokens": [[2]], "targets": [[3]]}, train=True)
    model.sample(length=1)
    with pytest.raises(TNNError, match="propagate first"):
        model.network.backpropagate({"loss": 1})


def test_a_huge_loss_is_reported_and_a_broken_model_is_refused(words):
    model = untrained(words)
    model.network.params["out.bias"] = 1e6 * np.eye(len(words))[0]
    score = model.evaluate("valid.txt")
    assert score.loss == pytest.approx(1e6, rel=1e-4)
    assert score.perplexity == sys.float_info.max
    model.network.params["out.bias"] = np.full(len(words), np.nan)
    for use in (lambda: model.evaluate("valid.txt"), model.sample):
        with pytest.raises(TNNError, match="not finite"):
            use()


@pytest.mark.parametrize(
    ("middle", "batching"), [((), "stream"), ((), "sentences"), (MIXED_LOOP, "stream"), (AHEAD_THEN_BACK, "stream")]
)
def test_greedy_sampling_follows_the_logits_of_the_whole_text(words, middle, batching):
    model, prompt = untrained(words, table(len(words), *middle), batching), "a dog\nthe red"
    ids = [1, *words.encode(prompt)]
    for _ in range(8):
        context = ids if batching == "stream" else ids[len(ids) - 1 - ids[::-1].index(1) :]
        ids.append(log_softmax(model, context + [0] * 3)[len(context) - 1].argmax())
    for options in ({"temperature": 0}, {"top_k": 1}, {"temperature": 1e-320}):
        assert words.encode(prompt + model.sample(prompt, 8, **options)).tolist() == ids[1:]


def test_temperature_top_k_and_seed():
    vocabulary = lm.Vocabulary(["<unk>", "\n", "a", "b", "c"], "char")
    model = untrained(vocabulary, table(5, {}, [("embed", "out")]))
    model.network.params["out.weight"] = np.zeros((5, 6))
    model.network.params["out.bias"] = np.log([50, 1, 16, 4, 2])
    counts = collections.Counter(model.sample("é", 600, temperature=2, top_k=2, seed=1))
    assert set(counts) == {"a", "b"}  # never the unknown token, though it is the likeliest
    assert counts["a"] == pytest.approx(400, abs=40)  # the odds are √16 to √4
    assert model.sample(length=50, seed=1) == model.sample(length=50, seed=1) != model.sample(length=50, seed=2)
    assert model.sample(length=80) != model.sample(length=80)
    for bad in ({"temperature": -1}, {"temperature": math.nan}, {"top_k": 0}, {"length": -1}, {"seed": -1}):
        with pytest.raises(TNNError, match=next(iter(bad))):
            model.sample(**bad)


def test_a_saved_model_keeps_its_vocabulary():
    vocabulary = lm.Vocabulary(["the", "</s>", "cat", "UNK"], "word", unknown="UNK", end="</s>")
    model = untrained(vocabulary, batching="sentences")
    model.save("a.safetensors")
    tnn.load("a.safetensors", backend="numpy").save("b.safetensors")
    loaded = lm.load("b.safetensors", backend="numpy", batch_size=2, chunk_size=9)
    assert loaded.evaluate("valid.txt") == model.evaluate("valid.txt")
    assert loaded.vocabulary.encode("the dog\n").tolist() == [0, 3, 1]
    tnn.Network(table(4), backend="numpy").save("bare.safetensors")
    with pytest.raises(TNNError, match="no vocabulary"):
        lm.load("bare.safetensors")


THROUGH = [("embed", "cell"), ("cell", "out")]
NESTED_NORM = {
    "type": "Graph",
    "inputs": {"x": 6},
    "layers": {"norm": {"type": "BatchNorm", "over": "chunk"}},
    "connections": [("<input>.x", "norm"), ("norm", "<output>.y")],
}


@pytest.mark.parametrize(
    ("cell", "connections", "message"),
    [
        (
            {"type": "Tanh"},
            [("embed", "cell", 1), ("cell", "out", -2)],
            r"later tokens, through\n  <input>.tokens -> embed.ids\n.*\(offset 1\)\n  cell.y -> out.x  \(offset -2\)",
        ),
        ({"type": "GRU", "dim": 6, "reverse": True}, THROUGH, r"cell.state -> cell.h_prev  \(offset -1\)"),
        ({"type": "Add"}, [("embed", "cell[1]"), ("embed", "cell[2]", -1), ("cell", "out")], r"cell\[2\]  \(offset -1"),
        (
            {"type": "Embedding", "vocab": 9, "dim": 6},
            [("<input>.targets", "cell"), ("cell", "out")],
            "see the targets",
        ),
        ({"type": "BatchNorm", "over": "chunk"}, THROUGH, "pools the later steps"),
        (NESTED_NORM, THROUGH, '"cell.norm" pools'),
        ({"type": "Mean", "axis": "batch"}, THROUGH, "reads the other rows"),
    ],
)
def test_a_leak_is_refused_with_its_path(words, cell, connections, message):
    with pytest.raises(TNNError, match=message):
        untrained(words, table(len(words), {"cell": cell}, connections))


def test_reading_a_later_step_gives_away_the_end_of_a_sentence(words):
    with pytest.raises(TNNError, match=r"where a sentence ends, through\n  mid.y -> cell.h_prev"):
        untrained(words, table(len(words), *MIXED_LOOP), "sentences")


@pytest.mark.parametrize(
    ("place", "connection", "message"),
    [
        (0, ("<input>.tokens", "ce.label"), "does not score each step's own target"),
        (0, ("<input>.targets", "ce.label", 1), "does not score each step's own target"),
        (0, ("<input>.targets", "ce.label", -1), "later tokens"),
        (3, ("ce.loss", "<output>.cost"), 'no output "loss"'),
        (4, ("embed", "<output>.logits"), "6 wide, but the vocabulary has 11"),
    ],
)
def test_wrong_ports_are_refused(words, place, connection, message):
    config = table(len(words))
    config["connections"][place] = connection
    with pytest.raises(TNNError, match=message):
        untrained(words, config)

"""With a beam wide enough, each decoder finds what exhaustive search finds."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch
from compare import assert_close
from from_outside import main
from tables import exact, randomise, table

import tnn
from tnn import decode, lm

LETTERS = lm.Vocabulary(["<unk>", "\n", "a", "b"], "char")
MIDDLES = {
    "plain": [("embed", "cell"), ("cell", "out")],
    "ahead, then back": [("embed", "cell", -2), ("cell", "out", 2)],
}


def predictor(middle="plain", vocab=4, **inputs):
    layers = {
        "embed": {"type": "Embedding", "vocab": vocab, "dim": 5},
        "cell": {"type": "LSTM", "dim": 5},
        "out": {"type": "Affine", "dim": vocab},
        "ce": {"type": "SoftmaxCE"},
    }
    wires = [("<input>.tokens", "embed"), *MIDDLES[middle], ("out", "<output>.logits"), ("out", "ce")]
    wires += [("<input>.targets", "ce.label"), ("ce", "<output>.loss")]
    return table({"tokens": "index", "targets": "index", **inputs}, layers, *wires)


def scrambled(config, seed=0):
    net = exact(config, 64, 8)
    randomise(net, np.random.default_rng(seed), 1.2)
    return net


def log_softmax(logits):
    return torch.log_softmax(torch.as_tensor(logits), -1).numpy()


def collapsed(path, blank):
    return tuple(label for label, _ in itertools.groupby(path) if label != blank)


def by_every_path(logits, blank):
    """The log-probability of each labelling."""
    frames, totals = log_softmax(logits), defaultdict(lambda: -np.inf)
    for path in itertools.product(range(frames.shape[1]), repeat=len(frames)):
        labels = collapsed(path, blank)
        totals[labels] = np.logaddexp(totals[labels], frames[range(len(frames)), path].sum())
    return totals


def by_every_sequence(net, prompt, length, end=None, penalty=0.0, **fixed):
    """Each continuation and its score, best first, from whole runs."""
    whole = list(itertools.product(range(net.outputs["logits"]), repeat=length))
    steps = len(prompt) + length
    feeds = [{"tokens": [*prompt, *tokens], **{k: [v] * steps for k, v in fixed.items()}} for tokens in whole]
    scores = {}
    for tokens, out in zip(whole, net.run(feeds, outputs=["logits"]), strict=True):
        tokens = tokens[: tokens.index(end) + 1] if end in tokens else tokens
        frames = log_softmax(out["logits"][len(prompt) - 1 :])
        scores[tokens] = frames[range(len(tokens)), tokens].sum() / len(tokens) ** penalty
    return sorted(((list(tokens), score) for tokens, score in scores.items()), key=lambda pair: -pair[1])


def assert_same_ranking(found, expected):
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    assert_close([score for _, score in found], [score for _, score in expected], 1e-12)


@pytest.mark.parametrize("blank", [0, 2])
def test_greedy_collapses_the_best_path(blank):
    for logits in np.random.default_rng(0).normal(size=(20, 9, 3)):
        assert decode.ctc_greedy(logits, blank=blank) == list(collapsed(logits.argmax(1), blank))


@pytest.mark.parametrize(("blank", "bonus"), [(0, 0.0), (1, 0.0), (2, 0.7), (0, -0.7)])
def test_a_wide_prefix_beam_is_exhaustive(blank, bonus):
    rng, unlike_greedy = np.random.default_rng(blank), 0
    for steps in [1, 2, 3, 4, 5, 6] * 3:
        logits = rng.normal(size=(steps, 3))
        logits[rng.integers(steps), rng.integers(3)] = -np.inf
        totals = by_every_path(logits, blank)
        best = list(max(totals, key=lambda labels: totals[labels] + bonus * len(labels)))
        assert decode.ctc_beam(logits, 10**6, blank=blank, bonus=bonus) == best
        unlike_greedy += best != decode.ctc_greedy(logits, blank=blank)
    assert unlike_greedy > 2


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_wide_prefix_beam_with_a_language_model_is_exhaustive(middle):
    model, rng, swayed = lm.LanguageModel(scrambled(predictor(middle)), LETTERS), np.random.default_rng(1), 0
    tokens = ["b", None, "a"]
    for logits in rng.normal(size=(12, 5, 3)):
        totals, weight, bonus = by_every_path(logits, 1), rng.uniform(0.2, 1.5), rng.uniform(0, 3)
        lines = model.score(["".join(tokens[label] for label in labels) for labels in totals])
        scores = {
            labels: total + weight * line.log_probability + bonus * len(labels)
            for (labels, total), line in zip(totals.items(), lines, strict=True)
        }
        found = decode.ctc_beam(logits, 100, model, blank=1, tokens=tokens, lm_weight=weight, bonus=bonus)
        assert found == list(max(scores, key=scores.get))
        swayed += found != decode.ctc_beam(logits, 100, model, blank=1, tokens=tokens, lm_weight=0, bonus=bonus)
    assert swayed > 5


def test_a_narrow_prefix_beam_reads_a_long_sequence():
    path = np.random.default_rng(0).integers(5, size=2000)
    assert decode.ctc_beam(8.0 * np.eye(5)[path], 3) == list(collapsed(path, 0))


def test_no_steps_give_no_labels():
    model = lm.LanguageModel(scrambled(predictor()), LETTERS)
    nothing = np.zeros((0, 3))
    assert (
        decode.ctc_greedy(nothing) == decode.ctc_beam(nothing) == decode.ctc_beam(nothing, 4, model, tokens="-ab") == []
    )


@pytest.mark.parametrize(("end", "penalty"), [(None, 1.0), (1, 0.0), (1, 1.0), (3, 0.6), (0, 2.0)])
def test_a_wide_beam_ranks_every_sequence(end, penalty):
    net = scrambled(predictor())
    found = decode.beam_search(net, [1, 2], 4, 10**6, end=end, length_penalty=penalty)
    assert_same_ranking(found, by_every_sequence(net, [1, 2], 4, end, penalty))


@pytest.mark.parametrize("penalty", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("beam", [1, 2, 3])
def test_a_narrow_beam_finds_what_one_that_never_stops_early_does(beam, penalty):
    net, live, finished = scrambled(predictor(), seed=beam), [[]], []
    for count in range(1, 9):
        longer = [[*tokens, token] for tokens in live for token in range(4)]
        runs = net.run([{"tokens": [1, *tokens[:-1]]} for tokens in longer], outputs=["logits"])
        totals = [
            log_softmax(out["logits"])[range(count), tokens].sum() for tokens, out in zip(longer, runs, strict=True)
        ]
        ranked = sorted(zip(totals, longer, strict=True), reverse=True)
        seen = ranked[:1] if beam == 1 else ranked
        finished += [(own, total / count**penalty) for total, own in seen if own[-1] == 2 or count == 8]
        live = [tokens for _, tokens in ranked if tokens[-1] != 2][: 0 if beam == 1 and finished else beam]
    found = decode.beam_search(net, [1], 8, beam, end=2, length_penalty=penalty)
    assert_same_ranking(found, sorted(finished, key=lambda pair: -pair[1])[:beam])


def markov_chain(odds):
    net = exact(
        table(
            {"tokens": "index"},
            {"table": {"type": "Embedding", "vocab": len(odds), "dim": len(odds)}},
            ("<input>.tokens", "table"),
            ("table", "<output>.logits"),
        ),
        64,
    )
    net.params["table.weight"] = np.log(np.array(odds) + 1e-9)
    return net


def test_a_hypothesis_that_ends_takes_no_live_ones_place():
    net = markov_chain([[1, 0, 0, 0], [0.34, 0, 0.36, 0.3], [0.25] * 4, [1, 0, 0, 0]])
    found = decode.beam_search(net, [1], 2, 2, end=0)
    assert found[0][0] == [3, 0]
    assert_same_ranking(found[:1], by_every_sequence(net, [1], 2, 0, 1.0)[:1])


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_beam_that_holds_just_the_live_hypotheses_finds_the_best_of_all(penalty):
    """After one token of four, three are live."""
    for seed in range(40):
        net = markov_chain(np.random.default_rng(seed).dirichlet(np.ones(4), 4))
        found = decode.beam_search(net, [1], 2, 3, end=0, length_penalty=penalty)
        assert_same_ranking(found[:1], by_every_sequence(net, [1], 2, 0, penalty)[:1])


def test_a_search_starts_from_a_state_and_takes_other_inputs():
    config = predictor(voice=2)
    config["layers"]["both"] = {"type": "Concat"}
    config["connections"][1:2] = [("embed", "both[1]"), ("<input>.voice", "both[2]"), ("both", "cell")]
    net, voice = scrambled(config), [0.5, -2.0]
    net.propagate({"tokens": [[3], [0]], "voice": [[voice]] * 2}, outputs=["logits"], rows=5)
    before = net.get_state()
    found = decode.beam_search(net, [2], 3, 64, length_penalty=0, feed={"voice": voice}, state=net.get_state(5))
    assert_close(net.get_state(), before, 0)
    assert_same_ranking(found, by_every_sequence(net, [3, 0, 2], 3, voice=voice))


def test_a_search_goes_through_a_slower_rate():
    config = predictor()
    config["layers"] |= {"sub": {"type": "Subsample", "every": 2}, "up": {"type": "Upsample", "every": 2}}
    config["layers"]["sum"] = {"type": "Add"}
    config["connections"][1:3] = [
        *itertools.pairwise(["embed", "sub", "cell", "up", "sum", "out"]),
        ("embed", "sum[2]"),
    ]
    net = scrambled(config)
    found = decode.beam_search(net, [1, 2, 0], 4, 256, length_penalty=0)
    assert_same_ranking(found, by_every_sequence(net, [1, 2, 0], 4))
    config["layers"]["slow"] = {"type": "Subsample", "every": 2}
    config["connections"].remove(("out", "<output>.logits"))
    config["connections"] += [("out", "slow"), ("slow", "<output>.logits")]
    with pytest.raises(tnn.TNNError, match='"logits" does not have a step for each token'):
        decode.beam_search(exact(config), [1], 2)
    with pytest.raises(tnn.TNNError, match=r'"sub" \(Subsample\) does not run once for each token'):
        lm.LanguageModel(exact(config), LETTERS)


def test_a_search_on_kernels():
    plain, net = scrambled(predictor()), tnn.Network(predictor(), backend="native")
    net.params.update(plain.params)
    found, expected = (decode.beam_search(each, [1], 6, 3, end=0) for each in (net, plain))
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]


@pytest.mark.parametrize(
    ("middle", "batching"), [("plain", "stream"), ("plain", "sentences"), ("ahead, then back", "stream")]
)
def test_sampling_with_a_wide_beam_gives_the_likeliest_text(middle, batching, tmp_path, capsys):
    net = scrambled(predictor(middle), seed=3)
    net.params["out.bias"] += [3, 0, 0, 0]  # The unknown token is likely, but no character.
    model = lm.LanguageModel(net, LETTERS, batching=batching)

    def log_probability(text):
        ids = [1, *LETTERS.encode("ab" + text)]
        cuts = [n for n, token in enumerate(ids) if n == 0 or (token == 1 and batching == "sentences")]
        lines = net.run([{"tokens": line} for line in np.split(ids, cuts[1:])], outputs=["logits"])
        return log_softmax(np.concatenate([line["logits"] for line in lines]))[range(2, 6), ids[3:]].sum()

    best = max(map("".join, itertools.product("\nab", repeat=4)), key=log_probability)
    assert model.sample("ab", 4, beam=27) == best
    assert model.sample("ab", 9, beam=1) == model.sample("ab", 9, temperature=0)
    assert model.sample("ab", 0, beam=2) == ""
    model.save(path := str(tmp_path / "model.safetensors"))
    assert main(["sample", path, "--prompt", "ab", "--length", "4", "--beam", "27", "--backend", "numpy"]) == 0
    assert capsys.readouterr().out == f"ab{best}\n"


FINE = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: decode.ctc_greedy(np.zeros((4, 1, 3))), r"shape \(4, 1, 3\). Give one sequence's"),
        (lambda model: decode.ctc_greedy([[0, np.nan]]), "not finite"),
        (lambda model: decode.ctc_beam([[0, np.inf]]), "not finite"),
        (lambda model: decode.ctc_beam([[-np.inf, -np.inf]]), "not finite"),
        (lambda model: decode.ctc_beam(FINE, blank=3), "blank is 3"),
        (lambda model: decode.ctc_beam(FINE, 0), "beam is 0"),
        (lambda model: decode.ctc_beam(FINE, bonus=np.nan), "bonus is"),
        (lambda model: decode.ctc_beam(FINE, 2, model), "its token for each of the 3 columns"),
        (lambda model: decode.ctc_beam(FINE, 2, model, tokens="-ac"), r'tokens\[2\] is "c"'),
        (lambda model: decode.ctc_beam(FINE, 2, model, tokens="-ab", lm_weight=-1), "lm_weight is -1"),
        (lambda model: decode.ctc_beam(FINE, 2, model.network, tokens="-ab"), "Give a tnn.lm.LanguageModel"),
        (lambda model: decode.ctc_beam(FINE, tokens="-ab"), "Give a tnn.lm.LanguageModel"),
        (lambda model: decode.beam_search(model, [1], 3), "give its .network"),
        (lambda model: tnn.batches(model, []), "give its .network"),
        (lambda model: decode.beam_search(model.network, [], 3), "The prompt is"),
        (lambda model: decode.beam_search(model.network, [1.5], 3), "The prompt is"),
        (lambda model: decode.beam_search(model.network, [4], 3), "whole numbers from 0 to 3"),
        (lambda model: decode.beam_search(model.network, [1], 0), "length is 0"),
        (lambda model: decode.beam_search(model.network, [1], 3, end=4), "end is 4"),
        (lambda model: decode.beam_search(model.network, [1], 3, output="logit"), "no output"),
        (lambda model: decode.beam_search(model.network, [1], 3, feed={"tokens": 1}), "inputs other than"),
        (lambda model: decode.beam_search(model.network, [1], 3, feed={"targets": [1, 2]}), r"shape \(2,\)"),
        (lambda model: decode.beam_search(model.network, [1], 3, state=model.network.get_state()), "Axis 1"),
        (lambda model: decode.beam_search(exact(predictor("ahead, then back")), [1], 3), "reads later steps"),
        (lambda model: model.sample(beam=0), "beam"),
        (lambda model: model.sample(beam=2, temperature=0.5), "no temperature or top-k"),
        (lambda model: model.sample(beam=2, top_k=2), "no temperature or top-k"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(tnn.TNNError, match=message):
        call(lm.LanguageModel(exact(predictor(), 2), LETTERS))

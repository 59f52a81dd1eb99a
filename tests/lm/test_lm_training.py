"""What training computes, what it writes and what it refuses."""

import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from compare import assert_close
from lm_tools import SMALL, records, sentences, table, weights

import tnn
from tnn import TNNError, lm
from tnn._training.progress import Progress

RUN = Path("run")
DICT = {**SMALL, "vars": None, "unit": "word"}


def test_ptb_small_trains_as_its_recipe_does_in_pytorch():
    Path("train.txt").write_text(sentences(70), encoding="utf-8")
    options = {"backend": "numpy", "progress": False}
    start = lm.train("ptb_small", "train.txt", RUN, max_steps=0, **options)
    model = lm.train("ptb_small", "train.txt", RUN, epochs=6, resume=True, **options)
    initial, vocab = dict(start.network.params), len(start.vocabulary)
    assert all(0.05 < np.abs(array).max() <= 0.1 for array in initial.values())

    embed, lstm, out = torch.nn.Embedding(vocab, 200), torch.nn.LSTM(200, 200, 2), torch.nn.Linear(200, vocab)
    theirs = {"embed.weight": embed.weight, "out.weight": out.weight, "out.bias": out.bias}
    for layer in (0, 1):
        for ours, name in (("weight_ih", "weight_ih"), ("weight_hh", "weight_hh"), ("bias", "bias_ih")):
            theirs[f"lstm{layer + 1}.{ours}"] = getattr(lstm, f"{name}_l{layer}")
        getattr(lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()
    for name, parameter in theirs.items():
        parameter.data.copy_(torch.from_numpy(initial[name]))
    ids = torch.from_numpy(start.vocabulary.encode("\n" + sentences(70))).long()
    edges = [row * (len(ids) - 1) // 20 for row in range(21)]
    assert (len(ids) - 1) % 20 and edges[1] > 20 and edges[1] % 20  # uneven rows, and a short last chunk
    rows = [ids[edges[row] : edges[row + 1] + 1] for row in range(20)]
    tokens = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows])
    targets = torch.nn.utils.rnn.pad_sequence([row[1:] for row in rows], padding_value=-100)
    norms, losses = [], []
    for rate in (1, 1, 1, 1, 0.5, 0.25):
        state, total = None, 0.0
        for x, y in zip(tokens.split(20), targets.split(20), strict=True):
            hidden, state = lstm(embed(x), state and tuple(part.detach() for part in state))
            loss = torch.nn.functional.cross_entropy(out(hidden).flatten(0, 1), y.flatten(), reduction="sum")
            (loss / 20).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(theirs.values(), 5))
            for parameter in theirs.values():
                parameter.data -= rate * parameter.grad
                parameter.grad = None
            total += loss.item()
        losses.append(total / (len(ids) - 1))
    assert min(norms) < 5 < max(norms)
    assert [record["train_loss"] for record in records(RUN)[1:]] == pytest.approx(losses, rel=1e-4)
    for name, parameter in theirs.items():
        assert_close(model.network.params[name], parameter.detach().numpy())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("lstm_lm", {"vars": {"hidden": 16, "layers": 1, "tied": True, "dropout": 0.1}}),
        ("gru_lm", {"batching": "sentences"}),
    ],
)
def test_a_run_learns_and_writes_its_files(config, options, plots):
    options = SMALL | options
    lm.train(config, "train.txt", RUN, valid="valid.txt", unit="word", epochs=6, lr=0.03, log_every=4, **options)
    lines = records(RUN)
    losses = [line["valid_loss"] for line in lines if "valid_loss" in line]
    assert len(losses) == 6 < len(lines)
    assert min(losses) < 1.5  # word frequencies alone give 2.2
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})
    assert all(line["tokens_per_second"] > 0 for line in lines)
    for name, loss in (("best", min(losses)), ("last", losses[-1])):
        model = lm.load(RUN / f"{name}.safetensors", backend="numpy")
        assert model.evaluate("valid.txt").loss == pytest.approx(loss, rel=1e-6)
    assert (RUN / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_the_run_goes_on_and_says_so(monkeypatch, capsys, plots):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lm.train("lstm_lm", "train.txt", RUN, max_steps=2, **SMALL | {"progress": True})
    assert "pip install matplotlib" in capsys.readouterr().err
    assert sorted(path.name for path in RUN.iterdir()) == ["best.safetensors", "last.safetensors", "metrics.jsonl"]


def test_validation_leaves_training_untouched():
    options = SMALL | {"vars": {"hidden": 8, "dropout": 0.3}, "max_steps": 9}
    plain = lm.train("lstm_lm", "train.txt", "plain", **options).network
    validated = lm.train("lstm_lm", "train.txt", RUN, valid="valid.txt", valid_every=4, **options).network
    assert [line["step"] for line in records(RUN)] == [4, 8, 9]
    assert all(np.array_equal(plain.params[name], validated.params[name]) for name in plain.params)


def test_plateau_halves_the_rate_and_goes_back_to_the_best_weights(words):
    Path("valid.txt").write_text("unseen words only\n")  # so that learning makes validation worse
    options = {"valid": "valid.txt", "decay": "plateau", "lr": 0.04, "epochs": 4}
    lm.train(table(len(words)), "train.txt", RUN, **DICT, **options)
    assert [line["lr"] for line in records(RUN)] == [0.04, 0.04, 0.02, 0.01]
    best, last = weights(RUN / "best.safetensors"), weights(RUN / "last.safetensors")
    assert all(np.array_equal(best[name], last[name]) for name in best)


def test_the_penalty_is_optimised_and_kept_out_of_the_loss(words):
    plain, penalised = table(len(words)), table(len(words))
    penalised["layers"] |= {"p": {"type": "Parameter", "dim": 2, "init": 3}, "square": {"type": "Square"}}
    # A penalty may look ahead. This one finds something at each step, since the feed reaches past the chunk.
    penalised["connections"] += [("p", "square", -1), ("square", "<output>.penalty")]
    for name, config in (("plain", plain), ("penalised", penalised)):
        lm.train(config, "train.txt", name, max_steps=3, log_every=1, optimizer="sgd", lr=0.25, clip_norm=0, **DICT)
    before, after = records(Path("plain")), records(Path("penalised"))
    assert [line["train_loss"] for line in after] == pytest.approx([line["train_loss"] for line in before], rel=1e-6)
    assert [line["penalty"] for line in after] == pytest.approx([2 * 3**2, 2 * 1.5**2, 2 * 0.75**2], rel=1e-5)


def test_the_time_left_ignores_the_step_that_compiles(capsys, monkeypatch):
    monkeypatch.setattr("tnn._training.progress._PLAIN_LINE_SECONDS", 0)
    progress = Progress(0, 12, "tokens", visible=True)
    progress.advance(1, frames=100, counted=100, loss=200, seconds=60)
    progress.advance(2, frames=100, counted=100, loss=200, seconds=1)
    assert capsys.readouterr().err == "step 2/12  loss 2.000  100 tokens/s  0:00:10 left\n"


def test_keywords_override_the_train_table_which_overrides_the_defaults(words):
    config = table(len(words)) | {"train": {"optimizer": "sgd", "lr": 0.5, "epochs": 1, "batch_size": 50}}

    def outcome(**options):
        lm.train(config, "train.txt", RUN, overwrite=True, **DICT, **options)
        return records(RUN)[-1]["step"], records(RUN)[-1]["lr"]

    steps = math.ceil((len(sentences(40).split()) + 40) / 35)
    assert outcome() == (steps, 0.5)
    assert outcome(lr=0.25, max_steps=steps + 2) == (steps + 2, 0.25)
    assert outcome(optimizer="adam", epochs=1, max_steps=99) == (steps, 0.002)


def test_a_trained_model_can_start_a_new_run():
    first = lm.train("lstm_lm", "train.txt", RUN, unit="word", max_steps=3, **SMALL)
    Path("other.txt").write_text("the zebra sees the cat\n" * 9)
    second = lm.train(RUN / "last.safetensors", "other.txt", "second", max_steps=0, **SMALL | {"vars": None})
    assert second.evaluate("other.txt") == first.evaluate("other.txt")
    with pytest.raises(TNNError, match="keeps its vocabulary"):
        lm.train(first, "other.txt", "third", unit="char")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": "empty.txt"}, "empty.txt is empty"),
        ({"valid": "empty.txt"}, "empty.txt is empty"),
        ({"train": "short.txt"}, "too short: it has 3 tokens"),
        ({"batching": "sentences", "batch_size": 41}, "40 lines for 41 rows"),
        ({"vars": {"hiden": 8}}, 'never reads the variable "hiden".*Did you mean "hidden"'),
        ({"vars": {"vocab": 8}}, "--max-vocab"),
        ({"vars": {"layers": 0}}, "layers must be"),
        ({"learning_rate": 1}, 'no training setting "learning_rate"'),
        ({"lr": math.nan}, "--lr"),
        ({"batch_size": 2.5}, "whole number of at least 1"),
        ({"epochs": True}, "whole number"),
        ({"momentum": 0.9}, "SGD only"),
        ({"decay_after": 3}, "--decay fixed"),
        ({"decay": "plateau"}, "Give --valid"),
        ({"resume": True}, "no last.safetensors"),
        ({"resume": True, "overwrite": True}, "one of them"),
        ({"out": "short.txt"}, "is a file"),
        ({"out": "short.txt/run"}, "Cannot write"),
        ({"config": table(5) | {"train": {"rl": 1}}, "vars": None}, 'no setting "rl"'),
        ({"config": table(5), "vars": None}, "5 wide, but the vocabulary has"),
    ],
)
def test_refusals_write_nothing(change, message):
    Path("empty.txt").touch()
    Path("short.txt").write_text("abc")
    with pytest.raises(TNNError, match=message):
        lm.train(**{"config": "lstm_lm", "train": "train.txt", "out": RUN} | SMALL | change)
    assert not RUN.exists()


def test_an_earlier_run_is_replaced_only_when_asked():
    lm.train("lstm_lm", "train.txt", RUN, valid="valid.txt", max_steps=3, **SMALL)
    before = {path: path.read_bytes() for path in RUN.iterdir()}
    with pytest.raises(TNNError, match=r"earlier run.*--resume.*--overwrite"):
        lm.train("lstm_lm", "train.txt", RUN, **SMALL)
    with pytest.raises(TNNError, match="Cannot read"):
        lm.train("lstm_lm", "missing.txt", RUN, overwrite=True, **SMALL)
    assert {path: path.read_bytes() for path in RUN.iterdir()} == before
    lm.train("lstm_lm", "train.txt", RUN, max_steps=1, overwrite=True, **SMALL)
    assert [line["step"] for line in records(RUN)] == [1]


@pytest.mark.parametrize(("value", "symptom"), [(-1, "the loss is nan"), (0, "the gradient's norm is (inf|nan)")])
def test_a_loss_or_gradient_that_is_not_finite_stops_the_run(value, symptom):
    Path("train.txt").write_text("a " * 25 + "rare " + "a " * 200)
    vocabulary = lm.Vocabulary.from_file("train.txt", "word")
    config = table(4, {"cell": {"type": "Sqrt"}})
    model = lm.LanguageModel(tnn.Network(config, backend="numpy"), vocabulary)
    model.network.params["embed.weight"] = np.repeat([[1], [1], [1], [value]], 6, axis=1)
    with pytest.raises(TNNError, match=f"at step 4: {symptom}. The last good checkpoint, of step 3,"):
        lm.train(model, "train.txt", RUN, checkpoint_seconds=0, **DICT)
    assert all(np.isfinite(array).all() for array in weights(RUN / "last.safetensors").values())


def test_an_update_that_overflows_is_never_saved(words):
    options = {"optimizer": "sgd", "lr": 1e18, "weight_decay": 1e18, "clip_norm": 0, "max_steps": 1}
    config = table(len(words))
    config["layers"]["embed"]["init"] = 1e4
    with pytest.raises(TNNError, match="at step 1: the updated weights are not finite"):
        lm.train(config, "train.txt", RUN, **options, **DICT)
    assert (weights(RUN / "last.safetensors")["embed.weight"] == 1e4).all()


def test_the_example_script_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_lm.py", "train.txt", "4"])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "train_lm.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:4]]
    assert losses[-1] < 0.7 * losses[0]

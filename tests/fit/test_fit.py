"""What `fit` computes and writes."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from compare import assert_close
from fit_tools import CONFIGS, GRU, QUIET, SMALL, MadeUp, fit, last, logged, network, records
from from_outside import description
from tables import exact, randomise, table

import tnn

SUBSAMPLE, MEAN = {"type": "Subsample", "every": 2}, {"type": "Pool", "mode": "mean"}
LSTM = {"type": "LSTM", "dim": 5}
F = torch.nn.functional


def torch_losses(kind, sequence, lstm, out):
    """One for each place where the loss counts."""
    x, y = torch.tensor(sequence["x"]), torch.tensor(sequence["y"])
    if kind == "tagger":
        return F.cross_entropy(out(lstm(x)[0])[y >= 0], y[y >= 0], reduction="none")
    if kind == "classifier":
        return F.cross_entropy(out(lstm(x)[0].mean(0)), y)[None]
    scores = out(lstm(x[::2])[0]).log_softmax(-1)
    return F.ctc_loss(scores, y, (len(scores),), (len(y),), reduction="sum")[None]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("tagger", network("SoftmaxCE", LSTM)),
        ("classifier", network("SoftmaxCE", LSTM, MEAN)),
        ("speech", network("CTC", SUBSAMPLE, LSTM)),
    ],
)
def test_it_trains_as_the_same_recipe_does_in_pytorch(kind, config):
    randomise(start := exact(config), np.random.default_rng(0))
    train, valid, cell = MadeUp(kind, 7), MadeUp(kind, 30, seed=1), "layer1" if kind == "speech" else "layer0"
    recipe = {"optimizer": "adamw", "lr": 0.05, "weight_decay": 0.3, "clip_norm": 0.5, "warmup": 3, "decay": "cosine"}
    # A chunk holds all of train, so the order is of no account.
    net = tnn.fit(start, train, "run", valid=valid, epochs=8, batch_size=2, chunk_size=70, **recipe, progress=False)

    lstm, out = torch.nn.LSTM(4, 5).double(), torch.nn.Linear(5, 4).double()
    lstm.bias_hh_l0.requires_grad_(False).zero_()
    theirs = {"out.weight": out.weight, "out.bias": out.bias, f"{cell}.bias": lstm.bias_ih_l0}
    theirs |= {f"{cell}.weight_ih": lstm.weight_ih_l0, f"{cell}.weight_hh": lstm.weight_hh_l0}
    for name, parameter in theirs.items():
        parameter.data.copy_(torch.from_numpy(start.params[name]))  # So fit must have left these alone.
    optimizer, schedules = torch.optim.AdamW(theirs.values(), 0.05, weight_decay=0.3), torch.optim.lr_scheduler
    phases = [schedules.LinearLR(optimizer, 1 / 3, total_iters=2), schedules.CosineAnnealingLR(optimizer, 5)]
    schedule, expected = schedules.SequentialLR(optimizer, phases, [3]), {"lr": [], "train_loss": [], "valid_loss": []}

    def mean_loss(data):
        return torch.cat([torch_losses(kind, data[number], lstm, out) for number in range(len(data))]).mean()

    for _ in range(8):
        optimizer.zero_grad()
        (loss := mean_loss(train)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5)
        optimizer.step()
        for key, value in zip(expected, (*schedule.get_last_lr(), loss.item(), mean_loss(valid).item()), strict=True):
            expected[key].append(value)
        schedule.step()
    assert_close({key: logged(key) for key in expected}, expected, 1e-8)
    assert_close(net.params, {name: parameter.detach().numpy() for name, parameter in theirs.items()}, 1e-8)


def error_rate(kind, net, data):
    sequences, wrong = [data[number] for number in range(len(data))], 0
    for sequence, outputs in zip(
        sequences, net.run([{"x": s["x"]} for s in sequences], outputs=["logits"]), strict=True
    ):
        best = outputs["logits"].argmax(-1)
        if kind == "speech":
            best = [label for label, _ in itertools.groupby(best) if label]
        wrong += not np.array_equal(best, sequence["y"])
    return wrong / len(sequences)


@pytest.mark.parametrize(("kind", "backend"), [("classifier", "numpy"), ("speech", "native")])
def test_it_learns_and_keeps_the_model_that_the_metric_likes_best(kind, backend):
    valid, options = MadeUp(kind, 30, seed=1), {"batch_size": 4, "chunk_size": 8, "lr": 0.03, "epochs": 5}
    options |= {"valid": valid, "metric": lambda net: error_rate(kind, net, valid), "valid_every": 3}
    net = tnn.fit(CONFIGS[kind], MadeUp(kind, 60), "run", backend=backend, progress=False, **options)
    errors = logged("metric")
    assert errors[0] > 0.2 and errors[-1] == error_rate(kind, net, valid) <= 0.05
    assert description("run/best.safetensors")["extras"]["step"] == logged("step")[np.argmin(errors)]
    assert np.argmin(errors) != np.argmin(logged("valid_loss"))
    assert_close(tnn.load("run/last.safetensors", backend="numpy").params, net.params, 0)


def test_a_run_shows_its_figures_and_draws_its_curves(capsys):
    fit("speech", epochs=2, metric=lambda net: np.float32(0.25), progress=True)
    shown = capsys.readouterr().err
    assert "Training data: 23 sequences" in shown and "up to 12 frames" in shown and "metric 0.25 " in shown
    keys = {"step", "epoch", "lr", "train_loss", "valid_loss", "metric", "grad_norm", "frames_per_second", "seconds"}
    assert [set(record) for record in records()] == [keys, keys]
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_that_a_metric_does_with_the_network_changes_the_run():
    def meddle(net):
        net.propagate({"x": np.ones((3, 3, 4)), "y": np.ones((3, 3))}, train=True)
        net.resize(1, 2)
        return 0

    fit("tagger", "meddled", metric=meddle, valid_every=2, max_steps=7)
    fit("tagger", "plain", metric=lambda net: 0, valid_every=2, max_steps=7)
    assert last("meddled") == last("plain")


def test_long_sequences_are_cut_and_carry_their_state():
    randomise(
        start := exact(network("SoftmaxCE", {"type": "Conv", "dim": 3, "kernel": 3, "ahead": 2}, GRU)),
        np.random.default_rng(0),
    )
    data = [MadeUp("tagger", 9)[number] for number in range(9)]
    net = tnn.fit(start, data, "run", valid=data, lr=0, epochs=2, batch_size=2, chunk_size=3, progress=False)
    assert net.chunk_size == 3 and logged("step")[0] >= sum(len(sequence["y"]) for sequence in data) / 6
    start.resize(1, 20)
    alone = sum(start.run([sequence])[0]["loss"].sum() for sequence in data)
    expected = alone / sum(np.count_nonzero(sequence["y"] >= 0) for sequence in data)
    assert_close(logged("train_loss") + logged("valid_loss"), [expected] * 4, 1e-10)


def offset_fitter(delay=0):
    """A parameter p, with the loss (p - y)² and the penalty p²."""
    layers = {"p": {"type": "Parameter", "dim": 1, "init": 1}, "mse": {"type": "MSE"}, "square": {"type": "Square"}}
    connections = ("p", "mse.x"), ("<input>.y", "mse.target", delay), ("mse", "<output>.loss")
    return table({"y": 1}, layers, *connections, ("p", "square"), ("square", "<output>.penalty"))


@pytest.mark.parametrize(("extend", "targets", "steps"), [(0, [2, 3], 4), (2, [2, 3, 4, 9], 6)])
def test_the_penalty_is_shared_among_the_places_that_count(extend, targets, steps):
    options = {"optimizer": "sgd", "lr": 0.1, "clip_norm": 0, "epochs": 1, "extend": extend}
    net = tnn.fit(offset_fitter(delay=2), [{"y": [[2], [3], [4], [9]]}], "run", **SMALL, **options)
    gradient = (sum(2 * (1 - target) for target in targets) + 2 * steps) / len(targets)
    assert_close(list(net.params.values()), [[1 - 0.1 * gradient]], 1e-6)
    assert logged("penalty") == [steps / len(targets)]


def test_a_chunk_where_no_loss_counts_changes_no_weight():
    data = [{"x": np.ones((20, 4)), "y": np.array([1] + [-1] * 19)}]
    first, third = (tnn.fit(CONFIGS["tagger"], data, str(n), max_steps=n, log_every=1, **SMALL) for n in (1, 3))
    assert_close(third.params, first.params, 0)
    assert logged("step", "3") == [1, 2, 3] and len(logged("train_loss", "3")) == 1


def test_warm_up_comes_on_top_of_a_fixed_schedule():
    options = {"lr": 1, "warmup": 4, "decay": "fixed", "decay_after": 2, "epochs": 5}
    tnn.fit(offset_fitter(), [{"y": [[2]]}], "run", **SMALL, **options)
    assert logged("lr") == [1 / 4, 2 / 4, 3 / 4 / 2, 1 / 4, 1 / 8]


def test_cosine_decay_ends_with_the_run_although_epochs_differ_in_length():
    fit("tagger", epochs=6, decay="cosine", lr=0.01, log_every=1, valid=None)
    ends = [record["step"] for record in records() if record["epoch"] % 1 == 0]
    assert len(set(np.diff(ends))) > 1
    assert logged("lr")[-1] == pytest.approx(0.01 * (1 - math.cos(math.pi / ends[-1])) / 2)


def test_settings_that_suit_one_optimiser_are_not_handed_to_another():
    config = offset_fitter() | {"train": {"lr": 0.5, "weight_decay": 0.125, "max_steps": 0}}
    for optimizer, expected in {"adam": (0.5, 0.125), "adamw": (0.5, 0.01), "sgd": (1, 0.125)}.items():
        tnn.fit(config, [{"y": [[2]]}], optimizer, optimizer=optimizer, **QUIET)
        saved = description(f"{optimizer}/last.safetensors")["optimizer"]
        assert (saved["type"].lower(), saved["lr"], saved["weight_decay"]) == (optimizer, *expected)


def test_metadata_reaches_every_model_and_the_next_run():
    labels = {"labels": ["-", "a", "b", "c"]}
    assert fit("speech", max_steps=1, metadata=labels).metadata == labels
    assert fit("speech", max_steps=2, resume=True).metadata == labels
    for name in "best", "last":
        assert tnn.load(f"run/{name}.safetensors", backend="numpy").metadata == labels
    tuned = tnn.fit("run/last.safetensors", MadeUp("speech", 3), "tuned", max_steps=0, metadata={"rate": 8}, **SMALL)
    assert_close(tuned.params, tnn.load("run/last.safetensors", backend="numpy").params, 0)
    tuned.save("model.safetensors")
    assert description("model.safetensors")["extras"] == {"user": labels | {"rate": 8}}


def test_a_lua_config_takes_vars_and_a_network_keeps_its_lookahead():
    data = [{"features": np.ones((30, 2)), "tags": np.zeros(30, int)}]
    whole = tnn.fit("bidirectional_tagger", data, "run", vars={"features": 2, "hidden": 3}, epochs=1, **SMALL)
    cut = tnn.fit(exact(whole.config, lookahead=2), data, "cut", epochs=1, **SMALL)
    assert (whole.chunk_size, logged("step"), cut.chunk_size, cut.lookahead, logged("step", "cut")) == (
        30,
        [1],
        8,
        2,
        [4],
    )

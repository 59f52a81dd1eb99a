"""A small call stays in one thread, and few rows run as a wavefront. Neither changes a result."""

import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from compare import assert_close
from reference import case_for, check_case, random_case
from seeds import seeds_for_kernels
from tables import exact, one_layer, random_feed, randomise, table

import tnn
from tnn._codegen import hazards, translation, wavefront
from tnn._runtimes.native import pool


def stack(*layers):
    names = [f"layer{n}" for n in range(len(layers))]
    return table({"x": 5}, dict(zip(names, layers, strict=True)), *pairwise(["<input>.x", *names, "<output>.y"]))


LSTM, BACK = {"type": "LSTM", "dim": 5}, {"type": "RNN", "dim": 5, "reverse": True}
STACKED = stack(LSTM, LSTM)
BIDIRECTIONAL = table(
    {"x": 5},
    {"on": LSTM, "back": BACK, "join": {"type": "Concat"}},
    *[("<input>.x", "on"), ("<input>.x", "back"), ("on.h", "join[1]"), ("back", "join[2]"), ("join", "<output>.y")],
)
# A loop with lags, reads ahead and behind between the loops, and a window.
OFFSETS = table(
    {"x": 5},
    {"sum": {"type": "Add"}, "a": {"type": "Affine", "dim": 5}, "b": {"type": "Tanh"}, "top": LSTM}
    | {"conv": {"type": "Conv", "dim": 5, "kernel": 3, "dilation": 2, "ahead": 1}},
    *[("<input>.x", "sum[1]"), ("sum", "a"), ("a", "b", -1), ("b", "sum[2]", 2), ("sum", "conv", -2)],
    *[("conv", "top", 3), ("top", "<output>.y")],
)


@pytest.fixture
def threads_used(monkeypatch):
    """By each list of launches that is made."""
    noted, real = [], pool.Job.__init__
    monkeypatch.setattr(pool.Job, "__init__", lambda *given: noted.append(given[-1].threads) or real(*given))
    return noted


SLOWER = stack({"type": "Subsample", "every": 2}, LSTM, {"type": "Upsample", "every": 2})


@pytest.mark.parametrize("config", [STACKED, OFFSETS, SLOWER, one_layer({"type": "Mamba"}, 32)])
def test_small_calls_are_right(config):
    net, plain, rng = tnn.Network(config, 2, 20, backend="native"), exact(config, 2, 20), np.random.default_rng(0)
    randomise(plain, rng)
    net.params.update(plain.params)
    for steps in 2, 20, 4, 4, 4:
        feed = random_feed(net, rng, steps, 2)
        assert_close(net.propagate(feed), plain.propagate(feed))


def test_a_chain_changes_no_bit_and_is_only_for_small_calls(threads_used):
    nets = [tnn.Network(STACKED, 64, 500, backend="native", threads=4, disable=own) for own in ([], ["chain"])]
    for rows, steps, chained in (1, 1, True), (64, 500, False), (3, 7, True):
        feed, options = random_feed(nets[0], np.random.default_rng(0), steps, rows), {"rows": range(rows)}
        assert_close(*(net.propagate(feed, **options) for net in nets), 0)
        assert threads_used[-2:] == [1 if chained else 4, 4]


@pytest.fixture
def waves(monkeypatch):
    """Every loop counts as long. Each wavefront is noted."""
    noted, real = [], translation.wavefront
    monkeypatch.setattr(wavefront, "_WORTH_DIVIDING", 0)
    monkeypatch.setattr(wavefront, "_EACH_BLOCK", 1e-3)
    monkeypatch.setattr(wavefront, "FLOAT_FROM_FURTHER", 0)
    monkeypatch.setattr(translation, "wavefront", lambda *given: noted.append(real(*given)) or noted[-1])
    return noted


@pytest.fixture
def in_any_order(monkeypatch, waves):
    """One launch at a time, in a random order that heeds nothing but the waits. Queues would hide a missing one."""
    choices, noting = random.Random(0), translation.wavefront

    def shuffled(*given):
        if not (launches := noting(*given)):
            return None
        done, waits = [], [{place - back for back in own.after} for place, own in enumerate(launches)]
        while ready := [n for n, own in enumerate(waits) if n not in done and own <= set(done)]:
            done.append(choices.choice([ready[-1], *ready]))
        return [launches[n]._replace(after=None) for n in done]

    monkeypatch.setattr(translation, "wavefront", shuffled)
    monkeypatch.setattr(wavefront, "_in_queues", lambda parts, count: parts)


def one_step(net, feed):
    outputs = net.propagate(feed, train=True)
    return outputs | net.backpropagate({"y": 1}, wrt_inputs=True) | dict(net.grads)


def on_many_cores(config, *sizes, **options):
    return tnn.Network(config, *sizes, **options, backend="native", threads=16, disable=["chain"])


@pytest.mark.parametrize("config", [STACKED, BIDIRECTIONAL, OFFSETS, stack(BACK, BACK)])
def test_any_order_that_a_wavefront_allows_is_right(config, in_any_order, waves):
    rng = np.random.default_rng(0)
    for _ in range(4):
        net, plain = on_many_cores(config, 2, 11), exact(config, 2, 11)
        feed = random_feed(net, rng, 11 + net.lookahead, 2)
        assert_close(one_step(net, feed), one_step(plain, feed))
    assert len(waves) == 8 and all(waves)


@seeds_for_kernels(10_000, quick=1, one_in=4)
def test_the_same_for_random_networks_on_kernels(seed, in_any_order):
    case = random_case(seed, steady=True)
    check_case(on_many_cores(case.config, **case.options), case, 1e-4)


def test_a_missing_wait_would_be_noticed(in_any_order, monkeypatch):
    collides = hazards.Access.collides_with
    monkeypatch.setattr(
        hazards.Access, "collides_with", lambda one, other: collides(one._replace(stop=one.stop - 2), other)
    )
    case = case_for(STACKED, 2, 11, steady=True)
    with pytest.raises(AssertionError, match=r"is off by|not finite"):
        check_case(on_many_cores(case.config, **case.options), case, 1e-4)


def unordered(wave):
    """The pairs of launches that may run at once."""
    behind = []
    for own, launch in enumerate(wave):
        behind.append({earlier for back in launch.after for earlier in (own - back, *behind[own - back])})
    return [
        (wave[one].call, wave[other].call)
        for one, other in combinations(range(len(wave)), 2)
        if one not in behind[other]
    ]


@pytest.mark.parametrize("config", [STACKED, BIDIRECTIONAL])
def test_loops_run_side_by_side_and_repeat_bit_for_bit(config, waves):
    net, feed = on_many_cores(config, 2, 11), {"x": np.random.default_rng(0).normal(size=(11, 2, 5))}
    assert_close(first := one_step(net, feed), one_step(exact(config, 2, 11), feed))
    for _ in range(20):
        net.reset()
        assert_close(one_step(net, feed), first, 0)
    for pairs in map(unordered, waves):
        assert any(all("round" in call.kernel.body for call in pair) for pair in pairs)
        assert not any(one.uses_temporaries and other.uses_temporaries for one, other in pairs)
    assert len(waves) == 2

"""Language models that draw noise outside training."""

import sys
from pathlib import Path

import pytest
from compare import assert_close
from lm_tools import records, run, table, untrained, weights
from own_types import forget_own_types  # noqa: F401

import tnn
from tnn import lm

PLUGIN = """import tnn
tnn.layer("Noisy")(lambda step, x: x + step.noise("a", x.width))
"""
OPTIONS = {"backend": "numpy", "progress": False, "batch_size": 4, "chunk_size": 7, "unit": "word", "valid_every": 3}


@pytest.fixture
def config(words):
    exec(PLUGIN)
    return table(len(words), {"cell": {"type": "Noisy"}})


def test_a_sample_has_fresh_noise_unless_it_has_a_seed(words, config):
    model, twin = untrained(words, config), untrained(words, config)
    greedy = [model.sample(length=30, temperature=0) for _ in range(3)]
    assert len(set(greedy)) == 3
    seeded = [twin.sample(length=30, temperature=0, seed=seed) for seed in (1, 2, 1)]
    assert seeded[0] == seeded[2] != seeded[1]
    assert [twin.sample(length=30, temperature=0) for _ in range(3)] == greedy


def test_a_sample_does_not_depend_on_the_look_ahead(words, config):
    models = (lm.LanguageModel(tnn.Network(config, backend="numpy", lookahead=steps), words) for steps in (0, 3))
    assert len({model.sample("the cat", 20, seed=1) for model in models}) == 1


def test_a_score_depends_on_neither_earlier_calls_nor_the_chunk_size(words, config):
    model = untrained(words, config)
    expected = model.evaluate("valid.txt").loss
    model.sample(length=3)
    model.network.first_row = 2
    assert model.evaluate("valid.txt", chunk_size=3).loss == pytest.approx(expected, rel=1e-6)


def test_a_resumed_run_is_exact_with_its_validations(config):
    options = OPTIONS | {"valid": "valid.txt", "decay": "plateau"}
    lm.train(config, "train.txt", "whole", max_steps=9, **options)
    lm.train(config, "train.txt", "parts", max_steps=4, **options)
    lm.train(config, "train.txt", "parts", max_steps=9, resume=True, **options)
    whole, parts = ({r["step"]: r["valid_loss"] for r in records(Path(name))} for name in ("whole", "parts"))
    assert list(whole) == [3, 6, 9] and whole.items() <= parts.items()
    assert_close(weights("parts/last.safetensors"), weights("whole/last.safetensors"), 0)
    assert lm.load("whole/last.safetensors", backend="numpy").evaluate("valid.txt").loss == pytest.approx(whole[9])


def test_ranks_draw_what_one_process_draws(config):
    options = OPTIONS | {"valid": "valid.txt", "max_steps": 4, "optimizer": "sgd"}
    lm.train(config, "train.txt", "one", **options)
    no_plots = "tnn._training.metrics.plot_curves = lambda records, path: None"
    job = f"{PLUGIN}from tnn import lm\n{no_plots}\nlm.train({config}, 'train.txt', 'two', **{options})"
    result = run(Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable, "-c", job)
    assert result.returncode == 0, result.stderr
    assert_close(weights("two/last.safetensors"), weights("one/last.safetensors"))
    assert records(Path("two"))[-1]["valid_loss"] == pytest.approx(records(Path("one"))[-1]["valid_loss"], rel=1e-5)

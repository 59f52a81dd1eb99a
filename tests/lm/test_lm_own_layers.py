"""A layer of one's own that reads other rows is a leak, as the built-in one is."""

import warnings

import pytest
from lm_tools import table
from own_types import forget_own_types  # noqa: F401

import tnn
from tnn import lm, ops

SETTINGS = {"unit": "word", "backend": "numpy", "progress": False, "batch_size": 2, "chunk_size": 3}


def config(words):
    return table(len(words), {"cell": {"type": "Mix"}})


def test_a_new_run_is_refused_and_a_saved_one_opens_with_a_warning(words, tmp_path):
    tnn.layer("Mix")(lambda step, x: x)
    lm.train(config(words), "train.txt", "old", max_steps=1, **SETTINGS)
    tnn.layer("Mix")(lambda step, x: x + ops.batch_mean(x))
    for start in config(words), "old/last.safetensors":
        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(tnn.ConfigError, match='"cell" reads the other rows'),
        ):
            lm.train(start, "train.txt", "new", max_steps=1, **SETTINGS)
    assert not (tmp_path / "new").exists()
    with pytest.warns(UserWarning, match='"cell" reads the other rows'):
        assert lm.load("old/last.safetensors", backend="numpy").evaluate("valid.txt").perplexity > 1
    with pytest.warns(UserWarning, match='"cell" reads the other rows'):
        assert (
            lm.train(config(words), "train.txt", "old", max_steps=2, resume=True, **SETTINGS).network.train_steps == 6
        )


@pytest.mark.filterwarnings("error")
def test_rows_may_meet_on_the_way_to_the_penalty_alone(words):
    tnn.layer("Mix", outputs=["y", "spread"])(lambda step, x: (x, ops.mean(ops.abs(x - ops.batch_mean(x)))))
    with_penalty = config(words)
    with_penalty["connections"].append(("cell.spread", "<output>.penalty"))
    assert lm.train(with_penalty, "train.txt", "run", max_steps=1, **SETTINGS).network.train_steps == 3

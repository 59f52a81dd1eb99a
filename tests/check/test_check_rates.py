"""`tnn.check` on networks with rates, pools and CTC."""

import re

import numpy as np
import pytest
from rate_tables import chain, classifier, every, pool, pyramid, recogniser
from tables import END, LIVE, exact
from test_check import AFFINE, check, failure

from tnn._made_up import made_up_feed
from tnn._primitives.arithmetic import Multiply, compute
from tnn._primitives.functions import Tanh
from tnn._primitives.rates import CtcLoss, Pooled, Unpooled
from tnn._runtimes.numpy.executable import NumpyExecutable


@pytest.mark.parametrize(
    ("config", "chunk"),
    [(pyramid("RNN"), 13), (classifier("last"), 3), (classifier("mean", 3), 7), (recogniser(blank=3), 14)],
)
def test_sound_networks_pass_every_check(config, chunk):
    report = check(config, chunk_size=chunk)
    assert report.ok and not report.warnings and str(report).count("\n  ok ") == 5, report


def test_kernels_are_compared_too():
    config = chain(down=every("Subsample", 2), ctc={"type": "CTC"})
    config["inputs"]["labels"] = "index"
    config["connections"].append(("<input>.labels", "ctc.labels"))
    report = check(config, backend="native")
    assert report.ok and "ok       kernels against NumPy" in str(report), report


@pytest.mark.parametrize("config", [pyramid("RNN"), classifier("max"), recogniser()])
def test_your_own_feed_may_stop_off_the_period_and_needs_no_flags(config):
    report = check(config, made_up_feed(exact(config, 2), 7, np.random.default_rng(0)))
    assert report.ok and not report.warnings, report


def test_made_up_labels_fit_every_sequence_and_leave_none_empty():
    net, lengths = exact(recogniser(blank=1), 40, 40), np.arange(1, 41)
    flags = np.where(np.arange(40)[:, None] < lengths, LIVE, 0) | (np.arange(1, 41)[:, None] == lengths) * END
    feed = made_up_feed(net, 40, np.random.default_rng(0), flags)
    losses = net.propagate(feed, flags)["loss"].sum(0)
    assert np.isfinite(losses).all() and losses.all()
    assert set(feed["labels"][0]) == {0, 2, 3} and (feed["labels"][:, -1] >= 0).sum() == 7


def test_equal_maxima_raise_no_alarm():
    report = check(chain(zeros={**AFFINE, "init": 0}, pool=pool("max"), top=AFFINE))
    assert report.ok and "skipped  chunked against whole: every output needs whole" in str(report), report


def slow(**layers):
    return chain(first=AFFINE, down=every("Subsample", 2), **layers)


@pytest.mark.parametrize(
    ("config", "primitive", "mode", "blamed"),
    [
        (slow(), Pooled, "first", ["down"]),
        (slow(up=every("Upsample", 2)), Unpooled, "sum", ["up"]),
        (slow(pool=pool("last")), Pooled, "last", ["pool"]),
        (slow(pool=pool("mean")), Pooled, "sum", ["pool"]),
        (slow(pool=pool("max")), Pooled, "max", ["pool"]),
        (slow(pool=pool("max"), after={"type": "Tanh"}), Tanh, None, ["after"]),
        (recogniser(), CtcLoss, None, ["ctc"]),
    ],
)
def test_a_derivative_that_is_slightly_wrong_is_traced_to_its_layer(config, primitive, mode, blamed, monkeypatch):
    def wrong(self, *arguments, rule=primitive.derivative):
        return compute(Multiply(), 1.001 if getattr(self, "mode", None) == mode else 1.0, rule(self, *arguments))

    monkeypatch.setattr(primitive, "derivative", wrong)
    found = failure(check(config, chunk_size=4), "gradients against finite differences")
    assert re.findall(r'layer "(\w+)"', found) == blamed


def test_lost_state_at_a_slow_rate_is_found(monkeypatch):
    def forgetful(self, commands, *rest, run=NumpyExecutable.prepare):
        return run(self, [c for c in commands if not (getattr(c, "saves", False) and c.rate > 1)], *rest)

    monkeypatch.setattr(NumpyExecutable, "prepare", forgetful)
    assert "in chunks of 2, the output frames" in failure(check(classifier("last")), "chunked against whole")


def test_only_the_layer_that_makes_a_nan_is_named():
    config = chain(first=AFFINE, root={"type": "Sqrt"}, down=every("Subsample", 2), pool=pool("mean"), top=AFFINE)
    assert re.findall(r'layer "(\w+)"', failure(check(config), "outputs and gradients are finite")) == ["root"]


def test_ranges_count_each_port_at_its_own_steps():
    x, flags = np.array([3.0, 9, 9, -4, np.nan]).reshape(5, 1, 1).repeat(3, 2), [[LIVE]] * 3 + [[LIVE | END], [0]]
    text = str(check(chain(down=every("Subsample", 3), pool=pool("mean")), {"x": x}, flags))
    assert re.search(r"down\.y +-4 +3 +3\.54\n +pool\.y +-0\.5 +-0\.5 +0\.5\n", text)


def test_the_gradients_reach_counts_the_steps_fed():
    config = slow(sum={"type": "Combiner", "weights": [1, 0.2]})
    config["connections"].append(("sum", "sum[2]", 1))
    assert "peak 8 steps back." in " ".join(str(check(config, {"x": np.ones((16, 1, 3))})).split())

"""Dropout in all its forms: which masks are drawn, and that gradients use the same ones."""

import numpy as np
import pytest
from compare import assert_close
from tables import exact, in_chunks, one_layer, random_feed, randomise, table

import tnn

DROPOUT = one_layer({"type": "Dropout", "rate": 0.25}, 37)
EVERY_MASK = table(
    {"ids": "index"},
    {
        "embed": {"type": "Embedding", "vocab": 5, "dim": 6, "word_dropout": 0.3},
        "locked": {"type": "Dropout", "rate": 0.3, "locked": True},
        "gru": {"type": "GRU", "dim": 17, "dropout": 0.3, "drop_connect": 0.3, "reset_after": False},
        "rnn": {"type": "RNN", "dim": 4, "drop_connect": 0.3},
        "looped": {"type": "Dropout", "rate": 0.3},
        "out": {"type": "Affine", "dim": 3, "drop_connect": 0.3, "transpose": True},
    },
    *[("<input>.ids", "embed"), ("embed", "locked"), ("locked", "gru", -1), ("gru", "rnn")],
    *[("rnn", "looped"), ("looped", "rnn.h_prev", 1), ("rnn", "out"), ("out", "<output>.y")],
)


def masks(net, steps=12, train=True):
    return in_chunks(net, {"x": np.ones((steps, net.batch_size, net.inputs["x"]))}, train=train)["y"]


def test_dropout_drops_its_share_and_scales_the_rest():
    mask = masks(exact(DROPOUT, 30), 40)
    assert_close(np.unique(mask), [0, 4 / 3], 1e-6)
    dropped = mask == 0
    assert abs(dropped.mean() - 0.25) < 0.01
    for axis in range(3):
        assert abs((dropped & np.roll(dropped, 1, axis)).mean() - 0.25**2) < 0.01


def test_a_mask_does_not_depend_on_the_chunk_size_or_on_how_rows_are_shared_out():
    whole = masks(exact(DROPOUT, 5, 12))
    for chunk_size in 1, 5:
        assert_close(masks(exact(DROPOUT, 5, chunk_size)), whole, 0)
    net = exact(DROPOUT, 2)
    net.first_row = 3
    assert_close(masks(net), whole[:, 3:], 0)
    chosen = exact(DROPOUT, 5, 12).propagate({"x": np.ones((12, 2, 37))}, train=True, rows=[4, 1])["y"]
    assert_close(chosen, whole[:, [4, 1]], 0)


def test_a_look_ahead_step_draws_the_mask_that_it_draws_when_emitted():
    early = table(DROPOUT["inputs"], DROPOUT["layers"], ("<input>.x", "layer"), ("layer", "<output>.y", -2))
    assert_close(masks(exact(early, 3, 4))[:-2], masks(exact(DROPOUT, 3))[2:], 0)


def test_a_mask_depends_on_the_seed_and_the_layers_name():
    renamed = table({"x": 37}, {"other": DROPOUT["layers"]["layer"]}, ("<input>.x", "other"), ("other", "<output>.y"))
    for net in exact(DROPOUT, seed=1), exact(renamed):
        assert (masks(net) != masks(exact(DROPOUT))).mean() > 0.3


def test_only_training_draws_masks_and_moves_the_counter():
    net = exact(DROPOUT)
    first = masks(net, 5)
    assert (masks(net, train=False) == 1).all()
    assert net.train_steps == 5
    assert_close(np.concatenate([first, masks(net, 7)]), masks(exact(DROPOUT)), 0)


def test_a_locked_mask_lasts_one_chunk():
    mask = masks(exact(one_layer({"type": "Dropout", "rate": 0.5, "locked": True}, 37), 2, 6))
    assert (mask[:6] == mask[0]).all() and (mask[6:] == mask[6]).all()
    assert (mask[0] != mask[6]).any() and (mask[0, 0] != mask[0, 1]).any()


def test_drop_connect_drops_single_weights_for_one_chunk():
    net = exact(one_layer({"type": "Affine", "dim": 30, "bias": False, "init": 1, "drop_connect": 0.5}, 20), 20, 3)
    feed = {"x": np.broadcast_to(np.eye(20), (6, 20, 20))}
    weights = in_chunks(net, feed, train=True)["y"]
    assert (weights[:3] == weights[0]).all() and (weights[3:] == weights[3]).all()
    assert np.unique(weights).tolist() == [0, 2] and 0.4 < (weights[0] != weights[3]).mean() < 0.6
    assert weights[0].std(0).all() and weights[0].std(1).all()
    assert (in_chunks(net, feed)["y"] == 1).all()


def test_word_dropout_drops_whole_words_for_one_chunk():
    spec = {"type": "Embedding", "vocab": 200, "dim": 3, "init": 1, "word_dropout": 0.5}
    net = exact(one_layer(spec, "index"), 2, 200)
    words = np.stack([np.arange(200), np.arange(200)[::-1]], 1)
    first, second = (net.propagate({"x": words}, train=True)["y"] for _ in range(2))
    assert (first == first[..., :1]).all() and (first[:, 0] == first[::-1, 1]).all()
    assert np.unique(first).tolist() == [0, 2] and 0.35 < (first != second).mean() < 0.65


def test_a_grus_dropout_leaves_its_carried_state_whole():
    config = one_layer({"type": "GRU", "dim": 30, "dropout": 0.5}, 2)
    config["connections"].append(("layer.state", "<output>.state"))
    feed = {"x": np.random.default_rng(0).normal(size=(8, 1, 2))}
    dropped, plain = exact(config).propagate(feed, train=True), exact(config).propagate(feed)
    assert_close(dropped["state"], plain["y"], 1e-12)
    assert_close(np.unique(dropped["y"] / plain["y"]).round(9)[[0, -1]], [0, 2], 0)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_a_cells_drop_connect_masks_only_the_recurrent_weight(kind):
    net = exact(one_layer({"type": kind, "dim": 10, "drop_connect": 0.5}, 3))
    net.propagate(random_feed(net, np.random.default_rng(0), 8, 1), train=True)
    net.backpropagate({"y": 1})
    assert 0.3 < (net.grads["layer.weight_hh"] == 0).mean() < 0.7
    assert net.grads["layer.weight_ih"].all()


@pytest.mark.parametrize("kernels", ["numpy", "native", "opencl-cpu", "opencl-gpu"], indirect=True)
def test_every_backend_and_schedule_draws_the_same_masks(kernels):
    rng = np.random.default_rng(0)
    net = tnn.Network(EVERY_MASK, 3, 5, seed=7, backend=kernels)
    plain = exact(EVERY_MASK, 3, 5, seed=7, schedule="dfs")
    net.first_row = plain.first_row = 2
    for _ in range(3):
        feed = random_feed(net, rng, 6, 3)
        assert_close(net.propagate(feed, train=True), plain.propagate(feed, train=True))
        net.backpropagate({"y": 1})
        plain.backpropagate({"y": 1})
        assert_close(net.grads, plain.grads)


@pytest.mark.parametrize("kernels", ["numpy", "native", "opencl-cpu", "opencl-gpu"], indirect=True)
def test_a_gradient_has_the_dropped_weights_of_a_product_that_was_not_computed(kernels):
    rng = np.random.default_rng(0)
    net, plain = tnn.Network(EVERY_MASK, 3, 5, backend=kernels), exact(EVERY_MASK, 3, 5, schedule="dfs")
    for _ in range(2):
        feed, seeds = random_feed(net, rng, 6, 3), {"y": rng.normal(size=(5, 3, 3))}
        net.propagate(feed, train=True, outputs=[])
        plain.propagate(feed, train=True)
        for each in net, plain:
            each.backpropagate(seeds)
        assert_close(net.grads, plain.grads)


def test_gradients_under_masks_match_finite_differences():
    rng = np.random.default_rng(0)
    randomise(net := exact(EVERY_MASK, 3, 5), rng)
    feed, seed = random_feed(net, rng, 6, 3), rng.normal(size=(5, 3, 3))

    def objective():
        net.reset()
        net.train_steps = 40
        return (net.propagate(feed, train=True)["y"] * seed).sum()

    objective()
    net.backpropagate({"y": seed})
    for name, gradient in dict(net.grads).items():
        value, direction, ends = net.params[name], rng.normal(size=gradient.shape), []
        for move in 1e-6, -1e-6:
            net.params[name] = value + move * direction
            ends.append(objective())
        net.params[name] = value
        assert_close((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-6, 1e-6, name=name)

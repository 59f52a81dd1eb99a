"""What propagate and backpropagate accept, and what they refuse."""

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import LIVE, column, exact, random_feed, table

import tnn

CONFIG = table(
    {"x": 3, "ids": "index", "label": "index"},
    {
        "embed": {"type": "Embedding", "vocab": 7, "dim": 3},
        "sum": {"type": "Add"},
        "rnn": {"type": "RNN", "dim": 5},
        "ce": {"type": "SoftmaxCE"},
    },
    *[("<input>.ids", "embed"), ("embed", "sum[1]"), ("<input>.x", "sum[2]"), ("sum", "rnn"), ("rnn", "ce.logits")],
    *[("<input>.label", "ce.label"), ("ce", "<output>.loss"), ("rnn", "<output>.logits")],
)
GOOD = {"x": np.ones((4, 2, 3), np.float32), "ids": np.ones((4, 2), np.int32), "label": np.ones((4, 2), np.int32)}


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_lists_wide_types_and_strided_arrays_are_accepted(backend):
    net = tnn.Network(CONFIG, 2, 4, backend=backend)
    feed = random_feed(net, np.random.default_rng(0), 4, 2)
    expected = net.propagate({key: array.astype(GOOD[key].dtype) for key, array in feed.items()})
    for convert in np.ndarray.tolist, np.asarray, np.asfortranarray, lambda array: array.repeat(2, 0)[::2]:
        net.reset()
        outputs = net.propagate({key: convert(array) for key, array in feed.items()}, [[LIVE] * 2] * 4)
        assert_close(outputs, expected, 0)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_results_and_feeds_belong_to_the_caller(backend):
    net = tnn.Network(CONFIG, 2, 4, backend=backend)
    feed = {key: array.copy() for key, array in GOOD.items()}
    outputs = net.propagate(feed, train=True)
    net.backpropagate({"loss": 1})
    kept, grads = {key: array.copy() for key, array in outputs.items()}, dict(net.grads)
    for array in feed.values():
        array[:] = 0
    net.backpropagate({"loss": 1})
    assert_close(net.grads, grads, 0)
    net.propagate(feed, train=True)
    assert_close(outputs, kept, 0)


def test_listed_ports_are_keyed_from_one():
    wires = ("<input>[1]", "less[1]"), ("<input>[2]", "less[2]"), ("less", "<output>[1]")
    net = exact(table([1, 1], {"less": {"type": "Subtract"}}, *wires))
    assert_close(net.propagate({1: column(5), 2: column(3)}), {1: column(2)}, 0)
    assert_close(net.backpropagate({1: 2}, wrt_inputs=True), {1: column(2), 2: column(-2)}, 0)


def test_logits_need_no_labels():
    feed = {"x": GOOD["x"], "ids": GOOD["ids"]}
    expected = exact(CONFIG, 2).propagate(GOOD)["logits"]
    assert_close(exact(CONFIG, 2).propagate(feed, outputs=["logits"]), {"logits": expected}, 0)


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ({"feed": {"x": GOOD["x"], "ids": GOOD["ids"]}}, "label"),
        ({"feed": GOOD | {"lable": GOOD["label"]}}, "lable"),
        ({"feed": GOOD["x"]}, "dict"),
        ({"feed": GOOD | {"x": np.ones((4, 2, 4))}}, '"x"'),
        ({"feed": GOOD | {"x": np.ones((4, 1, 3))}}, '"x"'),
        ({"feed": GOOD | {"x": np.ones((4, 3))}}, '"x"'),
        ({"feed": GOOD | {"x": [[[1, 2, 3], [1]]] * 4}}, '"x"'),
        ({"feed": GOOD | {"x": GOOD["x"] * 1j}}, '"x"'),
        ({"feed": GOOD | {"ids": np.ones((3, 2), int)}}, "ids"),
        ({"feed": GOOD | {"ids": np.full((4, 2), 7)}}, "ids"),
        ({"feed": GOOD | {"ids": np.full((4, 2), -2)}}, "ids"),
        ({"feed": GOOD | {"ids": np.full((4, 2), 2**32)}}, "ids"),
        ({"feed": GOOD | {"ids": np.full((4, 2), 0.5)}}, "ids"),
        ({"feed": GOOD | {"ids": np.full((4, 2), "a")}}, "ids"),
        ({"feed": GOOD | {"label": np.full((4, 2), 5)}}, "label"),
        ({"feed": {key: array[:0] for key, array in GOOD.items()}}, "steps"),
        ({"feed": {key: array.repeat(2, 0) for key, array in GOOD.items()}}, "steps"),
        ({"flags": np.full((3, 2), 3)}, "flags"),
        ({"flags": np.full((4, 2), 16)}, "flags"),
        ({"flags": np.full((4, 2), 1.5)}, "flags"),
        ({"outputs": ["los"]}, '"loss"'),
    ],
)
def test_a_bad_feed_is_refused_and_changes_nothing(arguments, culprit):
    net, untouched = exact(CONFIG, 2, 4), exact(CONFIG, 2, 4)
    for model in net, untouched:
        model.propagate(GOOD, train=True)
    with pytest.raises(tnn.TNNError, match=culprit):
        net.propagate(**{"feed": GOOD, "train": True} | arguments)
    assert net.train_steps == 4
    for model in net, untouched:
        model.backpropagate({"loss": 1})
    assert_close(net.grads, untouched.grads, 0)
    assert_close(net.propagate(GOOD), untouched.propagate(GOOD), 0)


def test_bad_backpropagation_is_refused():
    net = exact(CONFIG, 2, 4)
    with pytest.raises(tnn.TNNError, match="propagate"):
        net.backpropagate({"loss": 1})
    net.propagate(GOOD, train=True)
    for seeds, culprit in ({"los": 1}, '"loss"'), ({"logits": np.ones((4, 2, 4))}, "logits"), (1, "dict"):
        with pytest.raises(tnn.TNNError, match=culprit):
            net.backpropagate(seeds)


def test_backpropagation_after_run_is_refused_rather_than_run_on_the_wrong_chunk():
    net = exact(CONFIG, 2, 4)
    net.propagate(GOOD, train=True)
    net.run([{key: array[:, 0] for key, array in GOOD.items()}])
    with pytest.raises(tnn.TNNError, match="propagate"):
        net.backpropagate({"loss": 1})


@pytest.mark.parametrize("name", ["train_steps", "first_row"])
@pytest.mark.parametrize("value", [-1, 1.5])
def test_a_mask_counter_must_be_a_count(name, value):
    with pytest.raises(tnn.TNNError, match=name):
        setattr(exact(CONFIG, 2, 4), name, value)


def test_a_delayed_target_that_was_left_out_counts_no_loss_later():
    wires = (
        ("<input>.x", "mse.x"),
        ("<input>.t", "mse.target", 1),
        ("mse", "<output>.loss"),
        ("<input>.x", "<output>.y"),
    )
    config = {"inputs": {"x": 1, "t": 1}, "layers": {"mse": {"type": "MSE"}}, "connections": wires}
    net = tnn.Network(config, 1, 2, backend="numpy")
    net.propagate({"x": [[[1]], [[2]]]}, outputs=["y"])
    assert net.propagate({"x": [[[3]], [[4]]], "t": [[[6]], [[0]]]})["loss"].ravel().tolist() == [0, 4]


def with_running_loss(loss="SoftmaxCE", label="index", offset=0):
    layers = {"out": {"type": "Affine", "dim": 2}, "loss": {"type": loss}, "sum": {"type": "Add"}}
    wires = [("<input>.x", "out"), ("out", "<output>.logits"), ("out", "loss[1]"), ("<input>.label", "loss[2]", offset)]
    return table(
        {"x": 1, "label": label}, layers, *wires, ("loss", "sum[1]"), ("sum", "sum[2]", 1), ("sum", "<output>.total")
    )


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("loss", "label", "shape"), [("SoftmaxCE", "index", (2, 1)), ("MSE", 2, (2, 1, 2))])
def test_a_loop_after_the_loss_needs_no_labels_and_counts_none(loss, label, shape, offset):
    config, x = with_running_loss(loss, label, offset), np.ones((2, 1, 1))
    net, flagged, feed = exact(config), exact(config), {"x": x, "label": np.ones(shape)}
    for each in net, flagged:
        each.propagate(feed)
    with pytest.raises(tnn.TNNError, match='lacks the input "label"'):
        net.propagate({"x": x}, outputs=["total"])
    unlabelled = flagged.propagate(feed, np.full((2, 1), tnn.Flag.HAS_INPUT), outputs=["logits"])
    assert_close(net.propagate({"x": x}, outputs=["logits"]), unlabelled, 0)
    if not offset:  # Otherwise the first of those steps lacks the label that it would have scored.
        assert_close(net.propagate(feed), flagged.propagate(feed), 0)
    assert net.run([{"x": x[:, 0]}], outputs=["logits"])[0]["logits"].shape == (2, 2)


def test_a_labels_fallback_is_not_carried_and_so_may_be_left_out():
    wires = [("<input>.x", "mse.x"), ("<input>.t", "mse.target", 1, {"fallback": "<input>.first"})]
    wires += [("mse", "<output>.loss"), ("<input>.x", "<output>.y")]
    net = exact(table({"x": 1, "t": 1, "first": 1}, {"mse": {"type": "MSE"}}, *wires))
    net.propagate({"x": [[[1]]], "t": [[[5]]]}, outputs=["y"])
    assert net.propagate({"x": [[[2]]], "t": [[[0]]], "first": [[[0]]]})["loss"].item() == 9


def test_a_label_that_the_state_also_reads_as_a_number_must_be_fed():
    tnn.layer("IsSet", indices=["ids"])(lambda step, ids: ids > 0)
    config = with_running_loss()
    config["layers"]["set"] = {"type": "IsSet"}
    config["connections"] = [*config["connections"], ("<input>.label", "set"), ("set", "sum[3]")]
    with pytest.raises(tnn.TNNError, match='lacks the input "label"'):
        exact(config).propagate({"x": [[[1]]]}, outputs=["logits"])


def test_a_label_that_is_fed_is_not_dropped_for_want_of_another():
    config = with_running_loss()
    config["inputs"]["late"], config["layers"]["other"] = "index", {"type": "SoftmaxCE"}
    config["connections"] = [*config["connections"], ("out", "other[1]"), ("<input>.late", "other[2]", 1)]
    with pytest.raises(tnn.TNNError, match='lacks the input "label"'):
        exact(config).propagate({"x": [[[1]]], "late": [[0]]}, outputs=["logits"])


def test_what_only_other_state_needs_may_be_left_out_of_run_and_streams_but_not_of_propagate():
    layers = {"a": {"type": "Tanh"}, "b": {"type": "GRU", "dim": 2}}
    wires = ("<input>.x", "a"), ("<input>.z", "b"), ("a", "<output>.a"), ("b", "<output>.b")
    net = exact(table({"x": 1, "z": 1}, layers, *wires))
    assert_close(net.run([{"x": [[2]]}], outputs=["a"])[0], {"a": [[np.tanh(2)]]}, 1e-12)
    assert_close(net.stream(outputs=["a"]).push({"x": [[2]]}), {"a": [[np.tanh(2)]]}, 1e-12)
    with pytest.raises(tnn.TNNError, match='lacks the input "z"'):
        net.propagate({"x": [[[2]]]}, outputs=["a"])


@pytest.mark.parametrize("last", [1, 0], ids=["no padding", "padding"])
def test_a_label_with_no_flag_is_ignored_behind_a_delay_and_another_layer(last):
    layers = {"late": {"type": "Subsample", "every": 1}, "ce": {"type": "SoftmaxCE"}}
    wires = ("<input>.x", "ce.logits"), ("<input>.label", "late", 1), ("late", "ce.label"), ("ce", "<output>.loss")
    net = exact(table({"x": 2, "label": "index"}, layers, *wires), 1, 4)
    loss = net.propagate({"x": np.zeros((4, 1, 2)), "label": np.ones((4, 1), int)}, [[1], [3], [3], [last]])["loss"]
    assert_close(loss[1:3, 0, 0], [0, np.log(2)], 1e-12)

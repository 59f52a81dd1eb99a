"""CTC's loss and gradient against PyTorch's, and what it refuses."""

import numpy as np
import pytest
import torch
from compare import assert_close
from tables import END, LIVE, START, exact, table

import tnn

CLASSES = 6
WAYS = {
    "numpy": ({"backend": "numpy", "dtype": "float64"}, 1e-10),
    "dfs": ({"backend": "numpy", "dtype": "float64", "schedule": "dfs"}, 1e-10),
    "native": ({"backend": "native"}, 1e-4),
    "opencl-cpu": ({"backend": "opencl"}, 1e-4),
    "opencl-gpu": ({"backend": "opencl"}, 1e-4),
}


def config(every=1, **options):
    layers = {"slow": {"type": "Subsample", "every": every}, "ctc": {"type": "CTC", **options}}
    connections = ("<input>.x", "slow"), ("slow", "ctc.logits"), ("<input>.labels", "ctc.labels")
    return table({"x": CLASSES, "labels": "index"}, layers, *connections, ("ctc", "<output>.loss"))


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    monkeypatch.setenv("TNN_KERNELS", request.param.partition("opencl-")[2])
    return WAYS[request.param]


def pytorch(sequence, every, options):
    x = torch.tensor(sequence["x"], dtype=torch.float64, requires_grad=True)
    labels, scores = torch.tensor(sequence["labels"], dtype=torch.long), x[::every].log_softmax(1)
    loss = torch.nn.functional.ctc_loss(scores, labels, [len(scores)], [len(labels)], reduction="sum", **options)
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


def assert_like_pytorch(way, cases, rows, chunk, every=1, **options):
    """Each case is a number of steps, and labels. Every sequence's loss has its own seed."""
    rng, (choices, tolerance) = np.random.default_rng(0), way
    sequences = [{"x": 2 * rng.normal(size=(n, CLASSES)).astype("f"), "labels": labels} for n, labels in cases]
    by_first_number = {float(sequence["x"][0, 0]): sequence for sequence in sequences}
    net = tnn.Network(config(every, **options), rows, chunk, **choices)
    for feed, flags in tnn.batches(net, sequences):
        feed["x"][flags == 0] = np.nan
        seeds = rng.uniform(0.5, 2, (*flags.shape, 1))
        losses, gradient = np.zeros(seeds.shape), np.zeros(feed["x"].shape)
        for first, row in np.argwhere(flags & START):
            loss, own = pytorch(by_first_number.pop(float(feed["x"][first, row, 0])), every, options)
            last = first + len(own) - 1
            losses[last, row], gradient[first : last + 1, row] = loss, own * seeds[last, row]
        assert_close(net.propagate(feed, flags, train=True)["loss"], losses, tolerance)
        assert_close(net.backpropagate({"loss": seeds}, wrt_inputs=True)["x"], gradient, tolerance)
    assert not by_first_number


def test_repeats_empty_labels_and_the_tightest_fit_with_several_in_a_row(way):
    many = np.random.default_rng(1).integers(1, CLASSES, 33).tolist()
    cases = [(9, [1, 1, 2]), (4, []), (1, []), (1, [3]), (5, [2, 2, 2]), (3, [1, 2, 1]), (60, many), (40, many[:16])]
    assert_like_pytorch(way, [*cases, (30, many[:15]), (7, [5])], 2, 64)


def test_after_subsampling_with_another_blank_and_labels_that_do_not_fit(way):
    cases = [(7, [0, 1, 2]), (6, [0, 1, 2]), (10, [4, 4]), (2, [1, 2, 3, 4]), (4, [3, 3]), (20, [0, 0, 1])]
    assert_like_pytorch(way, cases, 2, 25, every=3, blank=5, zero_infinity=True)


def test_two_thousand_frames(way):
    labels = np.random.default_rng(2).integers(1, CLASSES, 300).tolist()
    if "schedule" not in way[0]:
        assert_like_pytorch(way, [(2000, labels), (257, labels[:100]), (128, [1])], 2, 2000)
    else:
        assert_like_pytorch(way, [(257, labels[:100])], 1, 257)


def test_a_class_that_is_ruled_out_and_a_nan(way):
    net = tnn.Network(config(), 2, 64, **way[0])
    x, labels = np.zeros((3, 2, CLASSES)), np.array([[1, 1], [-1, -1], [-1, -1]])
    x[:, :, 2:], x[1, 1, 0] = -np.inf, np.nan
    loss = net.propagate({"x": x, "labels": labels}, train=True)["loss"][-1, :, 0]
    gradient = net.backpropagate({"loss": 1.0}, wrt_inputs=True)["x"]
    assert_close(loss[0], -np.log(6 / 8), way[1])
    assert_close(gradient[:, 0, 1], 0.5 - np.array([3, 4, 3]) / 6, way[1])
    assert np.isnan(loss[1]) and np.isnan(gradient[:, 1]).any()


def test_a_sequence_with_no_label_flag_does_not_count():
    net, flags = exact(config(), 2), np.full((4, 2), int(LIVE))
    flags[-1] = LIVE | END, tnn.Flag.HAS_INPUT | END
    labels = np.where(np.arange(4)[:, None] < [1, 1], 2, -1)
    loss = net.propagate({"x": np.ones((4, 2, CLASSES)), "labels": labels}, flags, train=True)["loss"]
    gradient = net.backpropagate({"loss": 1.0}, wrt_inputs=True)["x"]
    assert_close(loss[-1, :, 0], [-np.log(10 / CLASSES**4), 0], 1e-12)
    assert gradient[:, 0].any() and not gradient[:, 1].any()


def test_only_the_last_steps_flag_says_whether_the_labels_count():
    net, flags = exact(config(), 2), np.full((4, 2), int(tnn.Flag.HAS_INPUT))
    flags[1, 1], flags[-1] = LIVE, (LIVE | END, tnn.Flag.HAS_INPUT | END)
    labels = np.array([[2, 99], [-1, 0], [-1, 99], [-1, 99]])
    loss = net.propagate({"x": np.ones((4, 2, CLASSES)), "labels": labels}, flags)["loss"]
    assert_close(loss[-1, :, 0], [-np.log(10 / CLASSES**4), 0], 1e-12)


def test_labels_that_are_passed_on_are_checked_too():
    passed = config()
    passed["layers"]["same"] = {"type": "Identity"}
    passed["connections"][2:3] = ("<input>.labels", "same"), ("same", "ctc.labels")
    with pytest.raises(tnn.TNNError, match="holds 0, the blank"):
        exact(passed).run([{"x": np.zeros((5, CLASSES)), "labels": [1, 0]}])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 0], "holds 0, the blank of layer 'ctc'"),
        ([1, CLASSES], "takes whole numbers from 0 to 5"),
        ([1, -1, 2], "a label after a -1"),
        ([1, 1, 2], "needs 4 frames .* gets 3.*zero_infinity"),
    ],
)
def test_bad_labels_are_refused_with_their_place(labels, message):
    net, message = exact(config(2), 2), message.replace("'", '"')
    good, bad = ({"x": np.zeros((5, CLASSES)), "labels": own} for own in ([1], labels))
    with pytest.raises(tnn.TNNError, match=rf'sequences\[1\]: "labels" .*{message}'):
        tnn.batches(net, [good, bad])
    fed = np.full((5, 2), -1)
    fed[: len(labels), 1] = labels
    with pytest.raises(tnn.TNNError, match=rf'"labels".* row 1.*{message}'):
        net.propagate({"x": np.zeros((5, 2, CLASSES)), "labels": fed})


def test_a_blank_outside_the_logits_is_refused():
    with pytest.raises(tnn.ConfigError, match="its blank is 6, but its logits have 6 columns"):
        exact(config(blank=6))


@pytest.mark.parametrize(
    ("offset", "picked", "expected"),
    [(0, [2, 3, 3, 1], [2, 3, 3, 1]), (-1, [0, 3, 4, 1], [3, 4, 1]), (0, [2, 3, 0, 1], None), (1, [2, 3, 4, 1], None)],
)
def test_labels_that_the_network_computes_or_shifts(way, offset, picked, expected):
    layers = {"pick": {"type": "Argmax"}, "ctc": {"type": "CTC"}}
    wires = ("<input>.z", "pick"), ("pick", "ctc.labels", offset), ("<input>.x", "ctc"), ("ctc", "<output>.loss")
    net = tnn.Network(table({"x": CLASSES, "z": CLASSES}, layers, *wires), 2, 8, **way[0])
    z = np.full((8, 2, CLASSES), -np.inf)  # It picks -1 there.
    z[:4] = np.eye(CLASSES)[picked, None]
    feed = {"x": np.random.default_rng(0).normal(size=z.shape), "z": z}
    flags = np.full((8, 2), int(LIVE))
    flags[0] |= START
    flags[-1] |= END
    flags[-1, 0] &= ~int(tnn.Flag.HAS_LABEL)  # What does not count is not checked.
    if expected is None:
        with pytest.raises(tnn.TNNError, match=r'sequence 0 of row 1, in the layer "ctc", a label is the blank'):
            net.propagate(feed, flags)
    else:
        loss, _ = pytorch({"x": feed["x"][:, 1], "labels": expected}, 1, {})
        assert_close(net.propagate(feed, flags)["loss"][-1, :, 0], [0, loss], way[1])

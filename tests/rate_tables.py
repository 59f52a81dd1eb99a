"""Networks with several rates, for the tests of the tools that read them."""

from itertools import pairwise

from tables import table


def chain(**layers):
    return table({"x": 3}, layers, *pairwise(["<input>.x", *layers, "<output>.y"]))


def every(kind, k):
    return {"type": kind, "every": k}


def pool(mode):
    return {"type": "Pool", "mode": mode}


def pyramid(cell="LSTM"):
    """Loops, windows, delays, reads ahead and a loss at the rates 1, 2 and 6."""
    layers = {
        "fast": {"type": "RNN", "dim": 3},
        "down": every("Subsample", 6),
        "conv": {"type": "Conv", "dim": 3, "kernel": 2},
        "first": {"type": "Parameter", "dim": 3},
        "cell": {"type": cell, "dim": 3},
        "up": every("Upsample", 3),
        "half": every("Subsample", 2),
        "sum": {"type": "Add"},
        "state": {"type": "Tanh"},
        "mse": {"type": "MSE"},
    }
    return table(
        {"x": 3},
        layers,
        *pairwise(["<input>.x", "fast", "down", "conv", "cell", "<output>.slow"]),
        ("cell", "up", -1),
        ("<input>.x", "half", 1),
        ("up", "sum[1]"),
        ("half", "sum[2]"),
        ("state", "sum[3]", 2, {"fallback": "first"}),
        *pairwise(["sum", "state", "<output>.y"]),
        ("state", "mse.x"),
        ("half", "mse.target", 1),
        ("mse", "<output>.error"),
        ("fast", "<output>.fast"),
    )


def classifier(mode, rate=2):
    layers = {
        "front": {"type": "Affine", "dim": 3},
        "down": every("Subsample", rate),
        "cell": {"type": "GRU", "dim": 3},
        "pool": pool(mode),
        "with": {"type": "Concat"},
        "out": {"type": "Affine", "dim": 4},
        "ce": {"type": "SoftmaxCE"},
    }
    return table(
        {"x": 3, "speaker": 2, "class": "index"},
        layers,
        *pairwise(["<input>.x", "front", "down", "cell", "pool", "with[1]"]),
        ("<input>.speaker", "with[2]"),
        *pairwise(["with", "out", "ce", "<output>.loss"]),
        ("<input>.class", "ce.label"),
        ("out", "<output>.logits"),
        ("cell", "<output>.frames"),
    )


def recogniser(**ctc):
    layers = {
        "conv": {"type": "Conv", "dim": 3, "kernel": 3, "ahead": 1},
        "down": every("Subsample", 3),
        "cell": {"type": "RNN", "dim": 3},
        "out": {"type": "Affine", "dim": 4},
        "ctc": {"type": "CTC", **ctc},
    }
    wires = pairwise(["<input>.x", *layers, "<output>.loss"])
    return table(
        {"x": 3, "labels": "index"}, layers, *wires, ("<input>.labels", "ctc.labels"), ("out", "<output>.logits")
    )

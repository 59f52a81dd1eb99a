"""Small networks and data sets for the tests of `fit`. As a script, it is one process of a run: fit_tools.py JSON"""

import itertools
import json
import os
import signal
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from tables import table

import tnn
from tnn._training import metrics

QUIET = {"backend": "numpy", "progress": False}
SMALL = QUIET | {"batch_size": 3, "chunk_size": 8}


def network(loss, *middle, classes=4):
    """x -> middle -> Affine -> loss."""
    layers = {f"layer{number}": layer for number, layer in enumerate(middle)}
    layers["out"] = {"type": "Affine", "dim": classes}
    path = ["<input>.x", *layers, "loss.logits"]
    ends = ("loss", "<output>.loss"), ("out", "<output>.logits")
    labels = "<input>.y", "loss.labels" if loss == "CTC" else "loss.label"
    layers["loss"] = {"type": loss}
    return table({"x": 4, "y": "index"}, layers, *pairwise(path), labels, *ends)


GRU, DROPOUT = {"type": "GRU", "dim": 12}, {"type": "Dropout", "rate": 0.1}
CONFIGS = {
    "tagger": network("SoftmaxCE", {"type": "Conv", "dim": 6, "kernel": 2, "ahead": 1}, GRU, DROPOUT),
    "classifier": network("SoftmaxCE", GRU, DROPOUT, {"type": "Pool", "mode": "mean"}),
    "speech": network("CTC", {"type": "Subsample", "every": 2}, GRU | {"reverse": True}, DROPOUT),
}


class MadeUp:
    """Sequences that are made when they are asked for. x shows its symbol, in noise."""

    def __init__(self, kind, count, seed=0):
        self.kind, self.count, self.seed = kind, count, seed

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        rng = np.random.default_rng([self.seed, number])
        if self.kind == "tagger":
            shown = rng.integers(4, size=rng.integers(1, 20))
            y = np.append(-1, shown[:-1])
        elif self.kind == "classifier":
            y = int(rng.integers(4))
            shown = np.full(rng.integers(1, 12), y)
        else:
            y = rng.integers(1, 4, size=rng.integers(1, 4))
            shown = np.concatenate([[label, label, 0, 0] for label in y])[: -1 if number % 2 else None]
        return {"x": 2 * np.eye(4)[shown] + rng.normal(0, 0.2, (len(shown), 4)), "y": y}


def fit(kind, out="run", count=23, **options):
    return tnn.fit(CONFIGS[kind], MadeUp(kind, count), out, **SMALL | {"valid": MadeUp(kind, 5, seed=1)} | options)


def records(out="run"):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def logged(key, out="run"):
    return [record[key] for record in records(out) if key in record]


def last(out="run"):
    return Path(out, "last.safetensors").read_bytes()


def die_in_step(number):
    step = tnn.Optimizer.step

    def fatal_step(optimizer):
        step(optimizer)
        if optimizer.steps == number:
            os.kill(os.getpid(), signal.SIGKILL)

    tnn.Optimizer.step = fatal_step


def fail_on_rank_1(reading):
    read, readings = MadeUp.__getitem__, itertools.count(1)

    def failing_read(data, number):
        return {}["gone"] if next(readings) == reading and os.environ["PMI_RANK"] == "1" else read(data, number)

    MadeUp.__getitem__ = failing_read


if __name__ == "__main__":
    metrics.plot_curves = lambda records, path: None
    for options in json.loads(sys.argv[1]):
        if "die_in_step" in options:
            die_in_step(options.pop("die_in_step"))
        if "data_fails" in options:
            fail_on_rank_1(options.pop("data_fails"))
        fit(**options)

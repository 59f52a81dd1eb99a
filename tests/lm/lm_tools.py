"""Small texts, configs and commands for the language-model tests."""

import json
import os
import random
import subprocess
import sys
import time

import tnn
from tnn import _model_file, lm

SMALL = {"backend": "numpy", "progress": False, "batch_size": 5, "chunk_size": 7, "vars": {"hidden": 8}}
SMALL_FLAGS = ["--backend", "numpy", "--batch-size", "5", "--chunk-size", "7", "--set", "hidden=8"]
TNN = [sys.executable, "-m", "tnn"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def sentences(count, seed=0):
    """Lines of uneven length, from a grammar that a small model can learn."""
    rng = random.Random(seed)

    def noun():
        return ["the", *rng.sample(["big", "red", "naïve"], rng.randrange(3)), rng.choice(["cat", "dog", "fox"])]

    return "".join(" ".join([*noun(), rng.choice(["sees", "bites"]), *noun()]) + "\n" for _ in range(count))


def table(vocab, layers=None, connections=None):
    """A language model whose middle, from "embed" to "out", can be replaced."""
    return {
        "inputs": {"tokens": "index", "targets": "index"},
        "layers": {
            "embed": {"type": "Embedding", "vocab": vocab, "dim": 6},
            "out": {"type": "Affine", "dim": vocab},
            "ce": {"type": "SoftmaxCE"},
            **({"cell": {"type": "LSTM", "dim": 6}} if layers is None else layers),
        },
        "connections": [
            ("<input>.targets", "ce.label"),
            ("<input>.tokens", "embed.ids"),
            ("out.y", "ce.logits"),
            ("ce.loss", "<output>.loss"),
            ("out.y", "<output>.logits"),
            *([("embed", "cell"), ("cell", "out")] if connections is None else connections),
        ],
    }


def untrained(vocabulary, config=None, batching="stream"):
    net = tnn.Network(config or table(len(vocabulary)), 3, 4, backend="numpy")
    for name in net.params:
        net.params[name] = 3 * net.params[name]  # so that context matters
    return lm.LanguageModel(net, vocabulary, batching=batching)


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_step(folder):
    return _model_file.read(folder / "last.safetensors").extras.metadata["run"]["position"]["step"]


def at_step(monkeypatch, number, action):
    """Call `action` in the middle of this step of a run."""
    step = tnn.Adam.step

    def acting_step(optimizer):
        if optimizer.steps == number - 1:
            action()
        step(optimizer)

    monkeypatch.setattr(tnn.Adam, "step", acting_step)


def weights(path):
    return dict(tnn.load(path, backend="numpy").params)


def run(*command, **options):
    command = list(map(str, command))
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **{"env": ONE_THREAD} | options)


def start(*command):
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=ONE_THREAD)


def wait_for_step(folder, step, process):
    """Wait until the run in `process` has logged this step."""
    deadline, metrics = time.monotonic() + 120, folder / "metrics.jsonl"
    while True:
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        if whole_lines and json.loads(whole_lines[-1])["step"] >= step:
            return
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)

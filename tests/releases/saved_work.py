"""Work that is begun by a release and taken up later: `python saved_work.py start|go_on BACKEND SOURCE`.

It uses only what release 1.0 made public.
"""

import json
import sys
from pathlib import Path

import numpy as np

import tnn
from tnn import lm

# Every kind of carried state: loops, delayed numbers, indices and labels, and a nested graph before a loss.
INNER = {
    "type": "Graph",
    "inputs": {"x": 6},
    "layers": {"out": {"type": "Affine", "dim": 5}},
    "connections": [("<input>.x", "out"), ("out", "<output>.y", -1)],
}
CONFIG = {
    "inputs": {"x": 3, "ids": "index", "label": "index"},
    "layers": {
        "embed": {"type": "Embedding", "vocab": 5, "dim": 3, "word_dropout": 0.2},
        "join": {"type": "Concat"},
        "lstm": {"type": "LSTM", "dim": 7, "drop_connect": 0.2},
        "gru": {"type": "GRU", "dim": 6, "dropout": 0.3},
        "norm": {"type": "BatchNorm", "eps": 0.1},
        "inner": INNER,
        "ce": {"type": "SoftmaxCE"},
    },
    "connections": [
        *[("<input>.ids", "embed", 2), ("embed", "join[1]"), ("<input>.x", "join[2]", 3), ("join", "lstm")],
        *[("lstm", "gru"), ("gru", "norm"), ("norm", "inner"), ("inner", "ce.logits", 2)],
        *[("<input>.label", "ce.label", 1), ("ce", "<output>.loss"), ("inner", "<output>.logits")],
    ],
}
SETTINGS = {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.01, "clip_norm": 2.0}
TEXT = "".join(f"the {n % 7} cat sees {n % 5} red {'dog' if n % 3 else 'fox'}\n" for n in range(60))


def train(net, optimizer, seed):
    rng, shape = np.random.default_rng(seed), (net.chunk_size + net.lookahead, net.batch_size)
    feed = {"x": rng.normal(size=(*shape, 3)), "ids": rng.integers(5, size=shape), "label": rng.integers(5, size=shape)}
    outputs = net.propagate(feed, rng.choice([3] * 12 + [7, 1], shape), train=True)
    net.backpropagate({"loss": 0.25})
    optimizer.step()
    return outputs


def train_run(backend, steps, **options):
    return lm.train(
        "lstm_lm", "train.txt", "run", valid="valid.txt", max_steps=steps, backend=backend, progress=False, **options
    )


def start(backend):
    net = tnn.Network(CONFIG, 4, 5, seed=3, backend=backend)
    optimizer = tnn.Adam(net, 0.02, **SETTINGS)
    for seed in range(2):
        train(net, optimizer, seed)
    net.save("model.safetensors", optimizer)
    Path("train.txt").write_text(TEXT)
    Path("valid.txt").write_text(TEXT[:200])
    settings = {"optimizer": "sgd", "momentum": 0.5, "lr": 0.5, "decay": "plateau", "valid_every": 4, "unit": "word"}
    train_run(backend, 7, batch_size=4, chunk_size=9, vars={"hidden": 8, "dropout": 0.2}, **settings)


def go_on(backend):
    net = tnn.load("model.safetensors", backend=backend)
    optimizer = tnn.Adam(net, **SETTINGS)
    optimizer.load("model.safetensors")
    groups = {f"step {seed}": train(net, optimizer, seed) for seed in (2, 3)}
    groups |= {"params": net.params, "statistics": net.statistics, "state": net.get_state()}
    groups["run"] = train_run(backend, 16, resume=True).network.params
    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    groups["metrics"] = {
        key: [r[key] for r in records if key in r] for key in ("step", "lr", "train_loss", "valid_loss")
    }
    groups["best"] = {"loss": lm.load("run/best.safetensors", backend=backend).evaluate("valid.txt").loss}
    np.savez("results.npz", **{f"{group} {key}": arrays[key] for group, arrays in groups.items() for key in arrays})


if __name__ == "__main__":
    action, backend, source = sys.argv[1:]
    assert Path(tnn.__file__).parents[1] == Path(source), f"{tnn.__file__} is not the TNN that was asked for"
    {"start": start, "go_on": go_on}[action](backend)

"""Work that is begun by a release and taken up later: `python saved_work.py start|go_on BACKEND SOURCE RELEASE`.

It uses only what that release made public.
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


# Shipped configs whose tables or layers have changed since, and a table of one's own with such a layer.
SHIPPED = ["slstm", "deltanet_lm", "mlstm_lm", "mamba_lm"]
POOLED = {
    "inputs": {"x": 3, "label": "index"},
    "layers": {
        "cell": {"type": "DeltaNet", "dim": 8, "heads": 2},
        "pool": {"type": "Pool", "mode": "mean"},
        "ce": {"type": "SoftmaxCE"},
    },
    "connections": [
        *[("<input>.x", "cell"), ("cell", "pool"), ("pool", "ce.logits")],
        *[("<input>.label", "ce.label"), ("ce", "<output>.loss")],
    ],
}
ACCENTS = ["caf\xe9 au lait", "cafe\u0301 au lait"]


def runs_since_1_1(backend, steps, resume):
    options = {"max_steps": steps, "resume": resume, "backend": backend, "progress": False, "batch_size": 3}
    options |= {"optimizer": "sgd", "lr": 0.3, "chunk_size": 6}
    rng = np.random.default_rng(0)
    data = [{"x": rng.normal(size=(3 + n % 9, 3)), "label": n % 8} for n in range(20)]
    groups = {"fit": tnn.fit(POOLED, data, "pooled", metadata={"a": 1}, **options).params}
    for name in SHIPPED:
        model = lm.train(name, "accents.txt", f"{name} run", vars={"hidden": 8, "layers": 1}, **options)
        groups[name] = {"scores": [score.log_probability for score in model.score(ACCENTS)], **model.network.params}
    return groups


def save_modules(backend):
    import torch

    from tnn.torch import Module, fuse

    torch.manual_seed(0)
    modules = {
        "cell": fuse(torch.nn.GRUCell(3, 4), reverse=True, backend=backend),
        "stack": fuse(torch.nn.LSTM(3, 4, 2, bidirectional=True), backend=backend),
        "network": Module(POOLED, backend=backend),
    }
    torch.save(torch.nn.ModuleDict(modules), "modules.pt")


def saved_modules():
    import torch

    modules, x = torch.load("modules.pt", weights_only=False), torch.linspace(-2, 2, 54).reshape(9, 2, 3)
    outputs = {name: modules[name](x)[0] for name in ("cell", "stack")}
    outputs["network"] = modules["network"]({"x": x, "label": torch.ones(9, 2, dtype=int)})[0]["loss"]
    sum(y.square().sum() for y in outputs.values()).backward()
    outputs |= {name: own.grad for name, own in modules.named_parameters()}
    return {name: y.detach().numpy() for name, y in outputs.items()}


def start(backend, release):
    net = tnn.Network(CONFIG, 4, 5, seed=3, backend=backend)
    optimizer = tnn.Adam(net, 0.02, **SETTINGS)
    for seed in range(2):
        train(net, optimizer, seed)
    net.save("model.safetensors", optimizer)
    Path("train.txt").write_text(TEXT)
    Path("valid.txt").write_text(TEXT[:200])
    settings = {"optimizer": "sgd", "momentum": 0.5, "lr": 0.5, "decay": "plateau", "valid_every": 4, "unit": "word"}
    train_run(backend, 7, batch_size=4, chunk_size=9, vars={"hidden": 8, "dropout": 0.2}, **settings)
    if release != "1.0":
        Path("accents.txt").write_text("\n".join(ACCENTS * 9), encoding="utf-8")
        runs_since_1_1(backend, 3, resume=False)
        save_modules(backend)


def go_on(backend, release):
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
    for steps in (5, 7) if release != "1.0" else ():  # The second time, the checkpoint is in today's format.
        groups |= runs_since_1_1(backend, steps, resume=True)
    if release != "1.0":
        groups["torch.save"] = saved_modules()
    np.savez("results.npz", **{f"{group} {key}": arrays[key] for group, arrays in groups.items() for key in arrays})


if __name__ == "__main__":
    action, backend, source, release = sys.argv[1:]
    assert Path(tnn.__file__).parents[1] == Path(source), f"{tnn.__file__} is not the TNN that was asked for"
    {"start": start, "go_on": go_on}[action](backend, release)

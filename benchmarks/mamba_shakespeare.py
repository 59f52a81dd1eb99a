"""`mamba_lm` beside `mambapy`'s model: the same weights, the same batches and the same recipe.

    python -m benchmarks.mamba_shakespeare tiny_shakespeare.txt

`mambapy` trains with no carried state, so each batch starts afresh in both. The last tenth of the text is held out.
"""

import argparse
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tnn

HIDDEN, LAYERS, ROWS, STEPS, RATE, CLIP_NORM, HELD_OUT_BATCHES = 128, 2, 16, 64, 0.003, 1.0, 40
THEIR_NAMES = {"conv_weight": "conv1d.weight", "conv_bias": "conv1d.bias", "dt_bias": "dt_proj.bias"}
THEIR_NAMES |= {"a_log": "A_log", "d": "D"}


def network(vocab, backend):
    return tnn.Network(
        tnn.load_config("mamba_lm", vocab=vocab, hidden=HIDDEN, layers=LAYERS), ROWS, STEPS, backend=backend
    )


def with_tnn(vocab):
    net = network(vocab, "auto")
    optimizer = tnn.Adam(net, RATE, clip_norm=CLIP_NORM)

    def mean_loss(ids, train):
        net.reset()
        loss = net.propagate({"tokens": ids[:-1], "targets": ids[1:]}, train=train, outputs=["loss"])["loss"]
        if train:
            net.backpropagate({"loss": 1 / loss.size})
            optimizer.step()
        return float(loss.mean())

    return mean_loss


def with_mambapy(vocab):
    import torch
    from mambapy.mamba import Mamba, MambaConfig
    from torch import nn

    torch.set_flush_denormal(True)
    parts = {"embed": nn.Embedding(vocab, HIDDEN), "blocks": Mamba(MambaConfig(HIDDEN, LAYERS))}
    model = nn.Sequential()
    for name, part in (parts | {"norm": nn.RMSNorm(HIDDEN, 1e-5), "out": nn.Linear(HIDDEN, vocab)}).items():
        model.add_module(name, part)

    def their_name(name):
        if not name.startswith("block"):
            return name
        block, layer, own = name.split(".")
        inside = f"mixer.{THEIR_NAMES.get(own, f'{own}.weight')}" if layer == "mamba" else "norm.weight"
        return f"blocks.layers.{int(block.removeprefix('block')) - 1}.{inside}"

    model.load_state_dict({their_name(name): torch.tensor(x) for name, x in network(vocab, "numpy").params.items()})
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)

    def mean_loss(ids, train):
        ids = torch.from_numpy(ids.T)
        with torch.set_grad_enabled(train):
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        if train:
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()
        return loss.item()

    return mean_loss


def bits_and_seconds(engine, text, steps):
    """Bits per character at the first and the last step, and on held-out text."""
    characters, ids = np.unique(list(text), return_inverse=True)
    random, cut = np.random.default_rng(0), len(ids) * 9 // 10

    def batches(part, count):
        return part[random.integers(len(part) - STEPS, size=(count, 1, ROWS)) + np.arange(STEPS + 1)[:, None]]

    started, mean_loss = time.perf_counter(), engine(len(characters))
    losses = [mean_loss(batch, True) for batch in batches(ids[:cut], steps)]
    seconds = time.perf_counter() - started
    held_out = np.mean([mean_loss(batch, False) for batch in batches(ids[cut:], HELD_OUT_BATCHES)])
    return [nats / math.log(2) for nats in (losses[0], losses[-1], held_out)], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")
    print("| Engine | Bits: first step | Last step | Held out | Training time |\n|---|---|---|---|---|")
    for name, engine in (("TNN", with_tnn), ("mambapy", with_mambapy)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            bits, seconds = process.submit(bits_and_seconds, engine, text, args.steps).result()
        print(f"| {name} | {' | '.join(f'{each:.4f}' for each in bits)} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()

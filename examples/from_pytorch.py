"""Train a word model in PyTorch, load it into TNN, see that it scores the same, and train on.

Needs PyTorch. The text is Python's own documentation, which comes with the interpreter.
"""

import argparse
import math
import re
from collections import Counter
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import tnn
from tnn.interop import config_from_torch, from_torch

VOCAB, WIDTH, ROWS, STEPS, RATE = 500, 64, 20, 20, 0.01


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(VOCAB, WIDTH)
        self.rnn = nn.LSTM(WIDTH, WIDTH)
        self.decoder = nn.Linear(WIDTH, VOCAB)

    def forward(self, feed, state):
        hidden, state = self.rnn(self.encoder(torch.tensor(feed["tokens"])), state)
        loss = nn.functional.cross_entropy(self.decoder(hidden).flatten(0, 1), torch.tensor(feed["targets"]).flatten())
        return loss, tuple(part.detach() for part in state)


def read_chunks():
    """The text as chunks of (STEPS, ROWS), each row going on in the next chunk. Rare words share the index 0."""
    words = re.findall(r"\w+|[.,:]", " ".join(topics[name] for name in sorted(topics)).lower())
    index = {word: n + 1 for n, (word, _) in enumerate(Counter(words).most_common(VOCAB - 1))}
    ids = np.array([index.get(word, 0) for word in words])
    rows = ids[: len(ids) // ROWS * ROWS].reshape(ROWS, -1).T
    starts = range(0, len(rows) - STEPS, STEPS)
    return [{"tokens": rows[t : t + STEPS], "targets": rows[t + 1 : t + STEPS + 1]} for t in starts]


def run_in_torch(model, chunks, optimizer=None):
    """The perplexity over the chunks, training on them if there is an optimiser."""
    state, total = None, 0.0
    for feed in chunks:
        loss, state = model(feed, state)
        total += loss.item()
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return math.exp(total / len(chunks))


def run_in_tnn(net, chunks, optimizer=None):
    """The same in TNN."""
    net.reset()
    total = 0.0
    for feed in chunks:
        total += net.propagate(feed, train=optimizer is not None)["loss"].mean()
        if optimizer:
            net.backpropagate({"loss": 1 / (STEPS * ROWS)})
            optimizer.step()
    return math.exp(total / len(chunks))


def convert(model, backend):
    config = {
        "inputs": {"tokens": "index", "targets": "index"},
        "layers": {
            "embed": {"type": "Embedding", "vocab": VOCAB, "dim": WIDTH},
            "lstm": {"type": "Graph", **config_from_torch(model, "rnn")},
            "out": {"type": "Affine", "dim": VOCAB},
            "ce": {"type": "SoftmaxCE"},
        },
        "connections": [
            ("<input>.tokens", "embed"),
            ("embed", "lstm"),
            ("lstm", "out"),
            ("out", "ce.logits"),
            ("<input>.targets", "ce.label"),
            ("ce", "<output>.loss"),
        ],
    }
    net = tnn.Network(config, batch_size=ROWS, chunk_size=STEPS, backend=backend)
    from_torch(net, model, {"encoder": "embed", "rnn": "lstm", "decoder": "out"})
    return net


def main(backend="auto", steps=150):
    chunks = read_chunks()
    train, valid = chunks[:-10][:steps], chunks[-10:]

    torch.manual_seed(0)
    model = WordModel()
    run_in_torch(model, train, torch.optim.Adam(model.parameters(), RATE))
    in_torch = run_in_torch(model, valid)
    print(f"PyTorch, after training: validation perplexity {in_torch:.3f}")

    net = convert(model, backend)
    loaded = run_in_tnn(net, valid)
    print(f"TNN, the same weights:   validation perplexity {loaded:.3f}")

    run_in_tnn(net, train, tnn.Adam(net, RATE))
    trained = run_in_tnn(net, valid)
    print(f"TNN, trained on:         validation perplexity {trained:.3f}")
    return in_torch, loaded, trained


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["auto", "native", "opencl", "numpy"], default="auto")
    main(parser.parse_args().backend)

"""RWKV-7's time mixing (Peng et al. 2025), as a layer of your own.

Run this file to train it to recall the value that was paired with a key. To use the type "RWKV7" in a config:

    tnn train my_lm.lua --plugin examples/rwkv7.py --train book.txt --out runs/rwkv
"""

import numpy as np

import tnn
from tnn import ops

KEYS, VALUES = 4, 8


@tnn.layer("RWKV7", same_width=True)
def time_mixing(step, x, *, heads: int = 4, rank: int = 32):
    """A first block's form: later blocks also mix the first one's v into their own."""
    dim, size = x.width, x.width // heads
    mixed = x + step.parameter("mix", (6, dim), 0.5) * (step.delay(x, 1) - x)

    def low_rank(place, name, between):
        return step.linear(between(step.linear(mixed[place], f"{name}_down", rank)), f"{name}_up", dim)

    r, k, v = (step.linear(mixed[place], name, dim).reshape(heads, 1, size) for place, name in enumerate("rkv"))
    fade = ops.sigmoid(low_rank(3, "decay", ops.tanh) + step.vector("decay", dim, np.linspace(-6, -1, dim)))
    rate = ops.sigmoid(low_rank(4, "rate", lambda low: low) + step.vector("rate", dim)).reshape(k.shape)
    erased = k * step.parameter("erase", k.shape, 0.85)
    erased /= ops.sqrt(ops.sum(erased**2, axis=-1, keepdims=True) + 1e-12)
    k *= 1 + (rate - 1) * step.parameter("replace", k.shape, 1.0)
    old = step.state("memory", (heads, size, size))  # A row for each column of the key.
    keep = ops.exp(-np.exp(-0.5) * fade).reshape(heads, size, 1)
    memory = keep * old - (rate * erased).reshape(keep.shape) * (erased @ old) + k.reshape(keep.shape) * v
    step.update("memory", memory)
    y = ops.normalize(r @ memory, 64e-5) * step.parameter("gain", v.shape, 1.0) + step.parameter("bias", v.shape, 0.0)
    y += ops.sum(r * k * step.parameter("bonus", k.shape, 0.0), axis=-1, keepdims=True) * v
    return step.linear(y.reshape(dim) * low_rank(5, "gate", ops.sigmoid), "out", dim)


CONFIG = {
    "inputs": {"tokens": "index", "targets": "index"},
    "layers": {
        "embed": {"type": "Embedding", "vocab": KEYS + VALUES, "dim": 32},
        "norm": {"type": "LayerNorm"},
        "mix": {"type": "RWKV7", "heads": 2, "rank": 8},
        "out": {"type": "Affine", "dim": KEYS + VALUES},
        "ce": {"type": "SoftmaxCE"},
    },
    "connections": [
        ("<input>.tokens", "embed"),
        ("embed", "norm"),
        ("norm", "mix"),
        ("mix", "out"),
        ("out", "ce.logits"),
        ("<input>.targets", "ce.label"),
        ("ce", "<output>.loss"),
        ("out", "<output>.logits"),
    ],
}


def quiz(rng):
    """Each key followed by a value, and then the keys again, in another order, with those values as targets."""
    shown, asked, values = rng.permutation(KEYS), rng.permutation(KEYS), KEYS + rng.integers(VALUES, size=KEYS)
    pairs = np.stack([shown, values[shown]], axis=1).ravel()
    return {"tokens": np.concatenate([pairs, asked]), "targets": np.concatenate([np.full(2 * KEYS, -1), values[asked]])}


def train(backend="auto", steps=60):
    rng = np.random.default_rng(0)
    net = tnn.Network(CONFIG, batch_size=16, chunk_size=3 * KEYS, backend=backend)
    optimizer = tnn.Adam(net, lr=0.01, clip_norm=1.0)
    for feed, flags in tnn.batches(net, [quiz(rng) for _ in range(16 * steps)]):
        net.propagate(feed, flags, train=True, outputs=["loss"])
        net.backpropagate({"loss": 1 / flags.size})
        optimizer.step()
    return net


def share_recalled(net):
    rng = np.random.default_rng(1)
    quizzes = [quiz(rng) for _ in range(100)]
    answers = [result["logits"][-KEYS:].argmax(-1) for result in net.run(quizzes, outputs=["logits"])]
    return np.mean(np.equal(answers, [asked["targets"][-KEYS:] for asked in quizzes]))


if __name__ == "__main__":
    print(f"recalled {share_recalled(train()):.0%} of the values; a guess gets {1 / VALUES:.0%}")

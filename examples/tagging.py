"""Train a bidirectional tagger on ragged sequences of float vectors.

Each step is a noisy picture of a symbol, and its tag is the symbol that comes two steps later.
Only the backward direction can know that.
"""

import numpy as np

import tnn

SYMBOLS = 4
NO_SYMBOL = SYMBOLS  # the tag of a sequence's last two steps


def make_sequences(count, rng):
    sequences = []
    for length in rng.integers(3, 25, count):
        symbols = rng.integers(SYMBOLS, size=length)
        features = np.eye(SYMBOLS)[symbols] + rng.normal(0, 0.1, (length, SYMBOLS))
        sequences.append({"features": features, "tags": np.append(symbols[2:], [NO_SYMBOL, NO_SYMBOL])})
    return sequences


def accuracy(net, sequences):
    outputs = net.run(sequences, outputs=["logits"])
    right = [out["logits"].argmax(1) == sequence["tags"] for out, sequence in zip(outputs, sequences, strict=True)]
    return np.concatenate(right).mean()


def train(config, backend="auto", epochs=6):
    rng = np.random.default_rng(0)
    training, held_out = make_sequences(400, rng), make_sequences(100, rng)
    net = tnn.Network(config, batch_size=8, chunk_size=32, backend=backend)
    optimizer = tnn.Adam(net, lr=0.02, clip_norm=5.0)
    for epoch in range(1, epochs + 1):
        for feed, flags in tnn.batches(net, training, shuffle=True, seed=epoch):
            net.propagate(feed, flags, train=True, outputs=["loss"])
            net.backpropagate({"loss": 1 / flags.size})
            optimizer.step()
        print(f"epoch {epoch}: held-out accuracy {accuracy(net, held_out):.1%}")
    return accuracy(net, held_out)


def tagger():
    return tnn.load_config("bidirectional_tagger", features=SYMBOLS, classes=SYMBOLS + 1, hidden=24)


if __name__ == "__main__":
    train(tagger())

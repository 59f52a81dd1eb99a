"""Recover a clean wave from a noisy one, then run the model on a live stream.

The network sees two steps ahead, so the stream's outputs trail its inputs by two steps.
"""

import numpy as np

import tnn

NOISE = 0.3
CONFIG = {
    "inputs": {"noisy": 1, "clean": 1},
    "layers": {
        "window": {"type": "Concat"},
        "gru": {"type": "GRU", "dim": 16},
        "out": {"type": "Affine", "dim": 1},
        "error": {"type": "MSE"},
    },
    "connections": [
        ("<input>.noisy", "window[1]", 0),
        ("<input>.noisy", "window[2]", -1),
        ("<input>.noisy", "window[3]", -2),
        ("window.y", "gru.x"),
        ("gru.h", "out.x"),
        ("out.y", "error.x"),
        ("<input>.clean", "error.target"),
        ("out.y", "<output>.estimate"),
        ("error.loss", "<output>.loss"),
    ],
}


def make_wave(length, rng):
    clean = np.sin(rng.uniform(0, 2 * np.pi) + rng.uniform(0.15, 0.4) * np.arange(length))[:, None]
    return {"clean": clean, "noisy": clean + rng.normal(0, NOISE, clean.shape)}


def train(backend="auto", epochs=4):
    rng = np.random.default_rng(0)
    waves = [make_wave(length, rng) for length in rng.integers(20, 100, 150)]
    net = tnn.Network(CONFIG, batch_size=8, chunk_size=20, backend=backend)
    optimizer = tnn.Adam(net, lr=0.02)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for feed, flags in tnn.batches(net, waves, shuffle=True, seed=epoch):
            total += net.propagate(feed, flags, train=True, outputs=["loss"])["loss"].sum()
            net.backpropagate({"loss": 1 / flags.size})
            optimizer.step()
        print(f"epoch {epoch}: mean squared error {total / sum(len(wave['clean']) for wave in waves):.4f}")
        optimizer.lr /= 2
    return net


def streamed_error(net):
    wave = make_wave(300, np.random.default_rng(1))
    net.resize(batch_size=1)
    stream = net.stream(outputs=["estimate"])
    pieces = [stream.push({"noisy": piece}) for piece in np.split(wave["noisy"], 60)]
    estimate = np.concatenate([piece["estimate"] for piece in [*pieces, stream.flush()]])
    return np.mean((estimate - wave["clean"]) ** 2)


if __name__ == "__main__":
    print(f"streamed: mean squared error {streamed_error(train()):.4f}, against {NOISE**2:.4f} for the noisy wave")

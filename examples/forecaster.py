"""Forecast made-up waves. After the first steps the network is told nothing, and runs on its own predictions."""

import numpy as np

import tnn

SEEN, AHEAD = 24, 16


def waves(count, rng):
    sequences = []
    for pace, phase in rng.uniform([0.2, 0], [0.6, 2 * np.pi], (count, 2)):
        wave, known = np.sin(pace * np.arange(SEEN + AHEAD + 1) + phase)[:, None], np.arange(SEEN + AHEAD) < SEEN
        sequences.append({"value": wave[:-1] * known[:, None], "known": known[:, None], "target": wave[1:]})
    return sequences


def forecast_error(net, sequences):
    """The mean square, over the steps that it was not told. Always guessing 0 gives 0.5."""
    outputs = net.run(sequences, outputs=["prediction"])
    return np.mean(
        [(out["prediction"] - own["target"])[SEEN:] ** 2 for out, own in zip(outputs, sequences, strict=True)]
    )


def train(folder="runs/forecaster", epochs=30, **options):
    rng = np.random.default_rng(0)
    training, held_out = waves(640, rng), waves(100, rng)
    recipe = {"epochs": epochs, "optimizer": "adamw", "lr": 0.01, "decay": "cosine", "clip_norm": 1.0}
    config = tnn.load_config("forecaster", hidden=32)
    net = tnn.fit(config, training, folder, batch_size=32, chunk_size=SEEN + AHEAD, **recipe, **options)
    return forecast_error(net, held_out)


if __name__ == "__main__":
    print(f"held-out error {train():.4f}")

"""Learn an audio effect from a dry and a processed recording, and write it as C for audio_effect.c.

With no recordings, it makes a pair: plucked notes, and the same through a distortion and a filter.
"""

import argparse
import sys
import wave
from itertools import accumulate
from pathlib import Path

import numpy as np

import tnn

RATE, PIECE = 44_100, 4096
CONFIG = {
    "inputs": {"dry": 1, "target": 1},
    "layers": {"cell": {"type": "LSTM", "dim": 16}, "out": {"type": "Affine", "dim": 1}, "error": {"type": "MSE"}},
    "connections": [
        *[("<input>.dry", "cell"), ("cell", "out"), ("out", "<output>.wet")],
        *[("out", "error.x"), ("<input>.target", "error.target"), ("error", "<output>.loss")],
    ],
}


def plucked(notes, rng):
    time, partials = np.arange(RATE // 4)[:, None] / RATE, np.arange(1, 9)
    envelope = np.exp(-6 * time * partials**0.5) / partials
    pitches, gains = 82 * 2 ** (rng.integers(36, size=notes) / 12), rng.uniform(0.03, 0.5, notes)
    tones = [(envelope * np.sin(2 * np.pi * pitch * partials * time)).sum(1) for pitch in pitches]
    return (gains[:, None] * tones).ravel()


def overdriven(dry):
    clipped = 0.6 * (np.tanh(8 * dry + 0.3) - np.tanh(0.3))
    return np.array(list(accumulate(clipped, lambda last, now: last + 0.25 * (now - last))))


def write(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32768).round().astype("<i2").tobytes())


def read(path):
    """Its rate, and the samples of its first channel."""
    try:
        with wave.open(str(path)) as file:
            if file.getsampwidth() != 2:
                raise wave.Error("it is not of 16 bits")
            frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")[:: file.getnchannels()]
            return file.getframerate(), frames[:, None] / np.float32(32768)
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"Cannot read {path}: {error}. To convert it: sox IN -b 16 -t wavpcm OUT.wav")


def train(folder="runs/effect", recordings=(), epochs=30, notes=120):
    """It returns the held-out error's energy, as a share of the signal's."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    if not recordings:
        recordings, dry = (folder / "dry.wav", folder / "wet.wav"), plucked(notes, np.random.default_rng(0))
        write(recordings[0], dry)
        write(recordings[1], overdriven(dry))
    (rate, dry), (wet_rate, wet) = map(read, recordings)
    if (rate, len(dry)) != (wet_rate, len(wet)):
        sys.exit("The two recordings must have one rate and one length, and be aligned to the sample.")
    end = len(dry) * 9 // 10
    pieces = [{"dry": dry[:end][n : n + PIECE], "target": wet[:end][n : n + PIECE]} for n in range(0, end, PIECE)]
    recipe = {"epochs": epochs, "optimizer": "adamw", "lr": 0.02, "decay": "cosine", "clip_norm": 1.0}
    net = tnn.fit(CONFIG, pieces, folder, batch_size=16, chunk_size=256, metadata={"rate": rate}, **recipe)
    tnn.export_c(net, folder / "effect")
    (found,) = net.run([{"dry": dry[end:]}], outputs=["wet"])
    return np.sum((found["wet"] - wet[end:]) ** 2) / np.sum(wet[end:] ** 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [DRY.wav WET.wav]")
    parser.add_argument("recordings", nargs="*")
    if len(recordings := parser.parse_args().recordings) not in (0, 2):
        parser.error("give both recordings, or none")
    print(f"held-out error-to-signal ratio {train(recordings=recordings):.1e}")

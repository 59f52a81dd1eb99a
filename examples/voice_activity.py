"""Find the speech in a WAV file, frame by frame, with the weights of Silero VAD (Silero Team, MIT licence).

pip install --no-deps silero-vad
python examples/voice_activity.py recording.wav [silero_vad_16k.safetensors]
"""

import argparse
import sys
import wave
from itertools import groupby, pairwise

import numpy as np
from data_sets import packaged_file
from safetensors.numpy import load_file

import tnn
from tnn import ops

RATE, FRAME, CONTEXT = 16_000, 512, 64  # samples


def windows(length, size, hop):
    return np.arange(0, length - size + 1, hop)[:, None] + np.arange(size)


@tnn.layer("FrameSpectrum")
def frame_spectrum(step, x):
    """Four short-time spectra, of the frame with the last one's end before it and its own mirrored after it."""
    samples = ops.concat(step.delay(x[-CONTEXT:], 1), x)
    mirrored = np.pad(np.arange(samples.width), (0, CONTEXT), "reflect")
    pieces = ops.take(samples, mirrored[windows(len(mirrored), 256, 128)].ravel()).reshape(4, 256)
    real, imaginary = ops.split(step.linear(pieces, "weight", 258), 2)
    return ops.sqrt(real * real + imaginary * imaginary)


@tnn.layer("FrameConv")
def frame_conv(step, x, *, channels: int, stride: int):
    """A convolution of three taps along a frame's own positions, with zeros round them, and a ReLU."""
    edge = step.constant(0, channels)
    padded = ops.concat(edge, x, edge)
    places = windows(padded.width, 3 * channels, stride * channels)
    taps = ops.take(padded, places.ravel()).reshape(*places.shape)
    return ops.relu(step.linear(taps, "weight", step.dim) + step.vector("bias", step.dim))


LAYERS = {
    "stft_conv": {"type": "FrameSpectrum"},
    "conv1": {"type": "FrameConv", "channels": 129, "dim": 128, "stride": 1},
    "conv2": {"type": "FrameConv", "channels": 128, "dim": 64, "stride": 2},
    "conv3": {"type": "FrameConv", "channels": 64, "dim": 64, "stride": 2},
    "conv4": {"type": "FrameConv", "channels": 64, "dim": 128, "stride": 1},
    "lstm_cell": {"type": "LSTM", "dim": 128},
    "relu": {"type": "ReLU"},
    "final_conv": {"type": "Affine", "dim": 1},
    "sigmoid": {"type": "Sigmoid"},
}
CONFIG = {
    "inputs": {"samples": FRAME},
    "layers": LAYERS,
    "connections": list(pairwise(["<input>.samples", *LAYERS, "<output>.speech"])),
}


def detector(weights, **options):
    """From arrays under the names that Silero's file has."""
    net = tnn.Network(CONFIG, batch_size=1, chunk_size=1, **options)
    weights = weights | {"lstm_cell.bias": weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]}
    for name in net.params:
        array = weights[name]  # PyTorch's convolutions have the taps last.
        net.params[name] = array.swapaxes(1, 2).reshape(len(array), -1) if array.ndim == 3 else array
    return net


def silero_weights(path=None):
    return load_file(packaged_file(path, "silero_vad", "data/silero_vad_16k.safetensors"))


def frames(path):
    """Each is (1, FRAME), and the last is filled up with silence."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            sys.exit(f"{path} is not 16 kHz mono of 16 bits. Convert it: sox IN.wav -r 16000 -c 1 -b 16 OUT.wav")
        while data := file.readframes(FRAME):
            yield np.frombuffer(data.ljust(2 * FRAME, b"\0"), "<i2")[None] / np.float32(32768)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav")
    parser.add_argument("weights", nargs="?")
    args = parser.parse_args()
    stream, start = detector(silero_weights(args.weights)).stream(), 0.0
    chances = (stream.push({"samples": frame})["speech"].item() for frame in frames(args.wav))
    for is_speech, run in groupby(chance > 0.5 for chance in chances):
        stop = start + len(list(run)) * FRAME / RATE
        if is_speech:
            print(f"speech from {start:.2f} to {stop:.2f} s")
        start = stop

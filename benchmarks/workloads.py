"""The models that are timed: an embedding, two recurrent layers and a full softmax, with the same weights everywhere.

The cells, where a = x·weight_ihᵀ + bias and U = weight_hh:

    lstm, gru   as PyTorch defines them (the LSTM with one bias)
    peephole    an LSTM whose gates i and f also see c(t-1), and whose gate o sees c(t)
    minimal     f = sigmoid(a₁ + U₁h), n = tanh(a₂ + U₂(f*h)), h ← h + f*(n - h): two dependent products in a step
    delays      h(t) = tanh(a + U₁h(t-1) + U₂h(t-4))
"""

from typing import NamedTuple

import numpy as np

LAYERS = 2
LEARNING_RATE = 0.1
CLIP_NORM = 5.0
FAR_DELAY = 4
# How many times the width each cell's weight_ih and weight_hh are tall.
BLOCKS = {"lstm": (4, 4), "gru": (3, 3), "peephole": (4, 4), "minimal": (2, 2), "delays": (1, 2)}


class Workload(NamedTuple):
    cell: str
    vocab: int
    width: int
    rows: int
    steps: int


TRAINING = {
    "word": Workload("lstm", 10_000, 200, 20, 20),
    "medium": Workload("lstm", 10_000, 650, 20, 35),
    "char": Workload("lstm", 65, 128, 50, 50),
    "gru": Workload("gru", 65, 128, 50, 50),
    "wired": Workload("peephole", 65, 128, 50, 50),
    "single": Workload("lstm", 65, 128, 1, 200),
}
# Sizes that are multiples of nothing, or powers of two, and other wirings: a cliff would show here.
SWEEP = {
    "tiny": Workload("lstm", 53, 37, 5, 41),
    "odd": Workload("lstm", 97, 129, 13, 47),
    "tall": Workload("lstm", 71, 83, 101, 23),
    "few": Workload("lstm", 1009, 211, 3, 61),
    "power": Workload("lstm", 256, 256, 32, 32),
    "odd-gru": Workload("gru", 331, 173, 29, 31),
    "minimal": Workload("minimal", 65, 128, 50, 50),
    "delays": Workload("delays", 65, 128, 50, 50),
}


class Inference(NamedTuple):
    """The two recurrent layers alone, on float inputs."""

    cell: str
    width: int
    rows: int
    steps: int
    call: str = "propagate"  # Or "push" on a stream, "server" for one row, "varied", or a kind of small weights.

    @property
    def vocab(self) -> int:
        return 0


SERVER_ROWS = 256
INFERENCE = {
    "1x1": Inference("lstm", 128, 1, 1),
    "server": Inference("lstm", 128, 1, 1, "server"),
    "push": Inference("lstm", 128, 1, 1, "push"),
    "varied": Inference("lstm", 128, 1, 1, "varied"),
    "1x200": Inference("lstm", 128, 1, 200),
    "50x50": Inference("lstm", 128, 50, 50),
    "gru1x1": Inference("gru", 64, 1, 1),
    "wired1x1": Inference("peephole", 128, 1, 1),
    "gru1x200": Inference("gru", 256, 1, 200),
}
LARGE = {"large": Inference("lstm", 2048, 1, 1), "large16": Inference("lstm", 2048, 16, 1)}  # 268 MB of weights.


def initial_weights(work: Workload) -> tuple[dict[str, np.ndarray], list[dict[str, np.ndarray]]]:
    """The weights outside the recurrent layers, and those of each layer."""
    random = np.random.default_rng(0)
    width, (inward, recurrent) = work.width, BLOCKS[work.cell]

    def draw(scale, *shape):
        return (2 * random.random(shape, np.float32) - 1) * np.float32(scale)

    outer = {"embed.weight": draw(1, work.vocab, width), "out.weight": draw(0.1, work.vocab, width)}
    outer["out.bias"] = draw(0.1, work.vocab)
    shapes = {"weight_ih": (inward * width, width), "weight_hh": (recurrent * width, width), "bias": (inward * width,)}
    shapes |= {"gru": {"bias_hh": (3 * width,)}, "peephole": {"peepholes": (3, width)}}.get(work.cell, {})
    return outer, [{name: draw(width**-0.5, *shape) for name, shape in shapes.items()} for _ in range(LAYERS)]


def token_batches(work: Workload) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs of tokens and targets, each (steps, rows): too many to learn by heart while being timed."""
    tokens = np.random.default_rng(1).integers(work.vocab, size=(64, work.steps + 1, work.rows))
    return [(chunk[:-1], chunk[1:]) for chunk in tokens]


def float_input(work: Workload) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((work.steps, work.rows, work.width), np.float32)


class Looped(NamedTuple):
    cell: str  # A class in torch_cells.py or applied_cells.py.
    width: int
    rows: int
    steps: int
    form: str = "fused"  # Or "eager", or "compiled", which has its step under torch.compile.


CELLS = {
    "gru64": Looped("GRU", 64, 16, 100),
    "gru128": Looped("GRU", 128, 50, 100),
    "lstm64": Looped("LSTM", 64, 50, 100),
    "lstm128": Looped("LSTM", 128, 16, 100),
    "lstm128x50": Looped("LSTM", 128, 50, 100),
    "normalised": Looped("NormalisedLSTM", 128, 32, 100),
    "mgu": Looped("MinimalGatedUnit", 96, 32, 100),
    "fast_weights": Looped("FastWeights", 64, 32, 100),
    "memory": Looped("MemoryGRU", 96, 32, 100),
    "mamba": Looped("Mamba", 128, 16, 128),
    "gla": Looped("GatedLinearAttention", 256, 8, 256),
    "delta": Looped("GatedDeltaRule", 256, 8, 256),
}
APPLIED_CELLS = {
    "spiking": Looped("Spiking", 256, 32, 200),
    "light_gru": Looped("LightGRU", 256, 16, 200),
    "kalman": Looped("Kalman", 8, 32, 200),
    "neural_computer": Looped("NeuralComputer", 64, 16, 50),
    "world_model": Looped("WorldModel", 200, 16, 50),
    "viterbi": Looped("Viterbi", 32, 32, 100),
    "greedy": Looped("GreedyDecoder", 128, 32, 50),
    "speech_decoder": Looped("SpeechDecoder", 1024, 16, 50),
    "conv_lstm16": Looped("ConvLSTM", 16, 8, 20),
    "conv_lstm64": Looped("ConvLSTM", 64, 4, 10),
    "ten_steps": Looped("GRU", 32, 8, 10),
}


class Published(NamedTuple):
    model: str  # A function in published_models.py.
    rows: int = 32
    steps: int = 200
    form: str = "fused"  # Or "plain", or "compiled".


_MODELS = "cfc", "cfc_with_spans", "ltc", "ltc_with_spans", "mamba", "rwkv", "predictor", "light_gru", "crf", "spiking"
MODELS = {name: Published(name) for name in _MODELS}
MODELS |= {"translator": Published("translator", steps=40), "transformer": Published("transformer", 8, 128)}

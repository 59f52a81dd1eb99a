"""Run under Oclgrind: trains a network that uses every kernel, and compares it with NumPy."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from compare import assert_close
from tables import LIVE, START, random_feed, table

import tnn
from tnn._backends.opencl import families, generator, launches
from tnn._engine import model_of

LAYERS = {
    "embed": {"type": "Embedding", "vocab": 11, "dim": 6, "word_dropout": 0.2},
    "cell": {"type": "LSTM", "dim": 9, "peephole": True, "drop_connect": 0.2},
    "drop": {"type": "Dropout", "rate": 0.2},
    "back": {"type": "GRU", "dim": 6, "reverse": True},
    "turn": {"type": "Transpose", "shape": [2, 3]},
    "batch": {"type": "BatchNorm"},
    "left": {"type": "Affine", "dim": 5},
    "right": {"type": "Affine", "dim": 5, "transpose": True},
    "other": {"type": "Affine", "dim": 5},
    "sum": {"type": "Add"},
    "norm": {"type": "LayerNorm"},
    "out": {"type": "Affine", "dim": 11},
    "ce": {"type": "SoftmaxCE"},
}
CHAIN = ["<input>.tokens", "embed", "cell", "drop", "back", "turn", "batch", "left", "sum", "norm", "out", "ce"]
CONFIG = table(
    {"tokens": "index", "targets": "index"},
    LAYERS,
    *zip(CHAIN, [*CHAIN[1:], "<output>.loss"], strict=True),
    ("batch", "right", -1),
    ("batch", "other"),
    ("right", "sum[2]"),
    ("other", "sum[3]"),
    ("norm", "sum[4]", 2),
    ("<input>.targets", "ce.label", 1),
)


def main(mode):
    families._WORTH_A_CORE = 1  # Races between teams need several teams, however small the network.
    if mode == "race":
        read = launches._read
        launches._read = lambda name: read(name).replace("barrier(CLK_LOCAL_MEM_FENCE);", "", 1)
    if mode == "overlap":
        block = generator.block
        generator.block = lambda opening, lines: block(opening.replace("int b = top;", "int b = 0;"), lines)
    disable = ["loop_kernels"] if mode == "stepped" else []
    net = tnn.Network(CONFIG, 5, 3, lookahead=1, backend="opencl", disable=disable)
    plain = tnn.Network(CONFIG, 5, 3, lookahead=1, backend="numpy")
    assert "Oclgrind" in net.device, net.device
    model_of(net).backend.cores = 2
    rng = np.random.default_rng(0)
    optimizers = [tnn.Adam(each, eps=1e-2, clip_norm=1.0) for each in (net, plain)]
    for steps in 4, 2:
        feed, flags = random_feed(net, rng, steps, 5, vocab=11), rng.choice([LIVE] * 8 + [LIVE | START, 0], (steps, 5))
        assert_close(net.propagate(feed, flags, train=True), plain.propagate(feed, flags, train=True))
        for each, optimizer in zip((net, plain), optimizers, strict=True):
            each.backpropagate({"loss": 1.0})
            optimizer.step()
        assert_close(net.grads, plain.grads, floor=0.1)
    assert_close(net.params, plain.params, floor=0.1)
    print("agrees, with", model_of(net).backend.tiles[0].lanes, "lanes")


main(sys.argv[1])

"""The blocks with a matrix for their state that are timed, with the same weights everywhere.

A step is forward and backward from an empty state, with the gradients of all weights and of the input.

    mamba   the built-in `Mamba`, which is `mambapy`'s block
    gla     gated linear attention: S = sigmoid(gate) * S + outer(k, v); y = q @ S; then an output projection
    delta   the built-in gated `DeltaNet`, then an output projection
"""

from typing import NamedTuple

import numpy as np

HEADS, STATE, CONV = 4, 16, 4


class Block(NamedTuple):
    kind: str
    width: int
    rows: int
    steps: int
    form: str = "loop"  # For PyTorch: "loop", "compiled", or "derived", which is the best form worked out by hand.

    @property
    def rank(self):
        return -(-self.width // 16)


BLOCKS = {"mamba": Block("mamba", 128, 16, 128), "gla": Block("gla", 256, 8, 256), "delta": Block("delta", 256, 8, 256)}
LONG = Block("mamba", 768, 8, 1024)


def initial_weights(work: Block) -> dict[str, np.ndarray]:
    random, width, inner = np.random.default_rng(0), work.width, 2 * work.width

    def draw(*shape):
        return random.uniform(-1, 1, shape) / np.sqrt(shape[-1])

    if work.kind == "mamba":
        weights = {"in_proj": draw(2 * inner, width), "conv_weight": draw(inner, 1, CONV), "conv_bias": draw(inner)}
        weights |= {"x_proj": draw(work.rank + 2 * STATE, inner), "dt_proj": draw(inner, work.rank)}
        weights |= {"dt_bias": random.uniform(-6, -2, inner), "d": np.ones(inner), "out_proj": draw(width, inner)}
        weights["a_log"] = np.log(np.tile(np.arange(1, STATE + 1), (inner, 1)))
    else:
        weights = {name: draw(width, width) for name in ("weight_q", "weight_k", "weight_v", "out_proj")}
        weights["weight_dt"] = draw(HEADS, width)
    if work.kind == "delta":
        weights |= {"weight_beta": draw(HEADS, width), "a_log": np.zeros(HEADS), "dt_bias": np.full(HEADS, -3)}
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def input_and_seed(work: Block) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((2, work.steps, work.rows, work.width), np.float32)


def checked_weight(work: Block) -> str:
    """One whose gradient passes through the state."""
    return "x_proj" if work.kind == "mamba" else "weight_dt"


def fingerprint(work: Block, y, dx, gradient) -> np.ndarray:
    """A little of each result, at like sizes."""
    return np.concatenate([y[-1, 0], dx[0, 0], np.asarray(gradient)[-1] / np.sqrt(work.rows * work.steps)])

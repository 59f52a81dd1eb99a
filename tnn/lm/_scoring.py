"""The log-probability of a text, with every token scored once."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tnn._engine import BaseNetwork, beside
from tnn.lm._batching import PackedText, even_bounds, line_bounds

SENTENCE_ROWS = 16
# One row is slow in short chunks, so chunks are as long as these two caps allow.
_MAX_TOKENS = 1024
_MAX_LOGITS = 1 << 23


@dataclass(frozen=True)
class Score:
    """How probable a model finds a text."""

    tokens: int
    unknown: int
    """How many of the tokens were scored as the unknown token."""
    log_probability: float
    """The natural logarithm of the whole text's probability."""

    @property
    def loss(self) -> float:
        """Nats per token."""
        return -self.log_probability / self.tokens

    @property
    def bits_per_token(self) -> float:
        return self.loss / math.log(2)

    @property
    def perplexity(self) -> float:
        """exp(loss), or the largest float where that is larger."""
        return perplexity(self.loss)


def perplexity(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return sys.float_info.max


def evaluation_rows(text: np.ndarray, batching: str, batch_size: int = SENTENCE_ROWS) -> PackedText:
    """A stream is one row, since cutting it would take context away. Only independent lines are batched."""
    return (
        PackedText(text, even_bounds(text, 1), 1)
        if batching == "stream"
        else PackedText(text, line_bounds(text), batch_size)
    )


def log_probabilities(
    net: BaseNetwork, text: PackedText, chunk_size: int | None = None, before_chunk: Callable[[], None] = lambda: None
) -> np.ndarray:
    """The log-probability of each piece, summed in float64."""
    totals = np.zeros(text.pieces)
    for pieces, _, losses in _losses(net, text, chunk_size, before_chunk):
        np.subtract.at(totals, pieces, losses)
    return totals


def log_probabilities_by_token(net: BaseNetwork, text: PackedText) -> np.ndarray:
    """The log-probability of each token, in the order of the text."""
    values = np.zeros(text.tokens)
    for _, places, losses in _losses(net, text, None, lambda: None):
        values[places] -= losses
    return values


def _losses(
    net: BaseNetwork, text: PackedText, chunk_size: int | None, before_chunk: Callable[[], None]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each chunk, its tokens' pieces, places in the text, and losses."""
    if chunk_size is None:
        steps = max(1, min(_MAX_TOKENS, _MAX_LOGITS // int(net.outputs["logits"])) // text.rows)
    else:
        steps = min(chunk_size, text.length)
    # Always the same noise, so a score is the weights' alone, and a run does not depend on when it was validated.
    net = beside(net, text.rows, steps, noise_counter=0)
    net.first_row = 0
    for start in range(0, text.length, steps):
        before_chunk()
        chunk = text.chunk(start, steps + net.lookahead)
        losses = net.propagate(chunk.feed, chunk.flags, outputs=["loss"])["loss"][..., 0]
        real = chunk.pieces[:steps] >= 0
        yield chunk.pieces[:steps][real], chunk.places[:steps][real], losses[real].astype(np.float64)

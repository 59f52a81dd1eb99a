"""Generating text, one token at a time."""

import numpy as np

from tnn._engine import BaseNetwork, beside, model_of
from tnn._errors import TNNError
from tnn._search import Predictor
from tnn.lm._vocabulary import Vocabulary


def predictor_for(net: BaseNetwork, vocabulary: Vocabulary, batching: str, rows: int, noise_counter: int) -> Predictor:
    sizes = model_of(net).sizes(rows, 1)
    restart_at = vocabulary._end_id if batching == "sentences" else None
    return Predictor(beside(net, sizes.rows, sizes.chunk, noise_counter), restart_at)


def draw(
    logits: np.ndarray, temperature: float, top_k: int | None, banned: int | None, rng: np.random.Generator
) -> int:
    """A token from softmax(logits / temperature), among the `top_k` likeliest. Temperature 0 takes the likeliest."""
    logits = logits.astype(np.float64)
    if banned is not None:
        logits[banned] = -np.inf
    if not np.isfinite(logits.max()):
        raise TNNError("The model's logits are not finite, so it has diverged. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    candidates = np.arange(len(logits)) if top_k is None else np.argsort(-logits, kind="stable")[:top_k]
    with np.errstate(over="ignore"):
        weights = np.exp((logits[candidates] - logits.max()) / temperature)
    return int(rng.choice(candidates, p=weights / weights.sum()))

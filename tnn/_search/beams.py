"""Beam search, with one hypothesis in each of a network's rows."""

from collections.abc import Sequence

import numpy as np

from tnn._errors import TNNError
from tnn._search.predictor import Predictor


def best_sequences(
    predictor: Predictor,
    prompt: Sequence[int],
    length: int,
    *,
    end: int | None = None,
    length_penalty: float = 0.0,
    banned: int | None = None,
) -> list[tuple[list[int], float]]:
    """Continuations and their scores, best first. The beam is as wide as the network has rows."""
    beam = predictor.net.batch_size
    finished: list[tuple[list[int], float]] = []
    live: list[list[int]] = [[]]
    totals, unread = np.zeros(1), {0: prompt}
    for count in range(1, length + 1):
        candidates = totals[:, None] + log_probabilities(predictor.logits_after(unread), "The network's logits")
        if banned is not None:
            candidates[:, banned] = -np.inf
        # One that ends takes no live one's place. At most `beam` candidates end, so twice as many are enough.
        ranked = list(zip(*(axis.tolist() for axis in highest(candidates, 2 * beam)), strict=True))
        going_on = [(parent, token) for parent, token in ranked if token != end][:beam]
        if count == length or (beam == 1 and ranked[0][1] == end):  # A beam of one is greedy.
            ended, going_on = ranked[:beam], []
        else:
            ended = [(parent, end) for parent in range(len(live)) if end is not None and beam > 1]
        for parent, token in ended:
            if (total := float(candidates[parent, token])) > -np.inf:
                finished.append(([*live[parent], token], total * count**-length_penalty))
        finished = sorted(finished, key=lambda found: -found[1])[:beam]
        if not going_on:
            break
        parents, tokens = zip(*going_on, strict=True)
        totals = candidates[parents, tokens]
        # A total can only fall, so no hypothesis can do better than keep its own up to the full length.
        if len(finished) == beam and totals[0] * length**-length_penalty <= finished[-1][1]:
            break
        live = [[*live[parent], token] for parent, token in going_on]
        unread = {row: [token] for row, token in enumerate(tokens)}
        predictor.branch(parents)
    return finished


def highest(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of at most `count` scores above -inf, best first. On a tie, the earlier comes first."""
    flat = scores.ravel()
    least = np.partition(flat, -count)[-count] if count < len(flat) else -np.inf
    places = np.flatnonzero((flat >= least) & (flat > -np.inf))
    if not places.size:
        raise TNNError("No hypothesis can go on: the model rules out every token that may follow. Widen the beam.")
    return np.divmod(places[np.argsort(-flat[places], kind="stable")[:count]], scores.shape[1])


def log_probabilities(logits: np.ndarray, what: str) -> np.ndarray:
    """The log-softmax of each line, in float64. A logit of -inf rules its column out."""
    logits = logits.astype(np.float64)
    largest = logits.max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        raise TNNError(
            f"{what} are not finite: they hold NaN, +inf, or a step of nothing but -inf. "
            "If the model has diverged, use an earlier checkpoint."
        )
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

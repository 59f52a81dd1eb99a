"""Generating text, one token at a time."""

from collections.abc import Iterable

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import TNNError
from tnn._flags import Flag


class Predictor:
    """Feeds tokens to a network of one row and one step, and gives the logits of the token that follows."""

    def __init__(self, net: BaseNetwork, restart_at: int | None) -> None:
        self._net = net
        self._restart_at = restart_at
        # A network with look-ahead cannot step past a token for good until the next ones are known.
        self._waiting: list[int] = []

    def logits_after(self, tokens: Iterable[int]) -> np.ndarray:
        for token in tokens:
            self._waiting.append(token)
            if len(self._waiting) > self._net.lookahead:
                logits = self._step(self._waiting)
                del self._waiting[0]
        if self._waiting:
            state, counter = self._net.get_state(), self._net.noise_counter
            for first in range(len(self._waiting)):
                logits = self._step(self._waiting[first:])
            self._net.set_state(state)
            self._net.noise_counter = counter
        return logits

    def _step(self, known: list[int]) -> np.ndarray:
        # The wiring was checked, so the logits do not depend on the tokens that are not known yet.
        tokens = np.full((self._net.lookahead + 1, 1), -1)
        tokens[: len(known), 0] = known
        flags = int(Flag.HAS_INPUT) + int(Flag.SEQ_START) * (tokens == self._restart_at)
        feed = {"tokens": tokens, "targets": np.full_like(tokens, -1)}
        return self._net.propagate(feed, flags, outputs=["logits"])["logits"][0, 0]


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

"""The labels of one sequence, from the logits of a network that was trained with CTC."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tnn._engine import checks
from tnn._errors import TNNError, quoted, suggest
from tnn._primitives.types import LARGEST_SIZE
from tnn._search import highest, log_probabilities
from tnn.lm import LanguageModel
from tnn.lm._sampling import predictor_for

_LARGEST_WEIGHT = 1e30  # Sums of scores stay finite.


def ctc_greedy(logits: ArrayLike, *, blank: int = 0) -> list[int]:
    """Each step's likeliest column, with repeats merged and blanks dropped. `logits` is (steps, columns)."""
    path = _frames(logits, blank).argmax(axis=1)
    return path[(path != blank) & (np.diff(path, prepend=blank) != 0)].tolist()


def ctc_beam(
    logits: ArrayLike,
    beam: int = 8,
    lm: LanguageModel | None = None,
    *,
    blank: int = 0,
    tokens: Sequence[str | None] | None = None,
    lm_weight: float = 0.5,
    bonus: float = 0.0,
) -> list[int]:
    """The labels with the best score, by prefix beam search.

    The score is their log-probability over all alignments, + lm_weight * that by `lm`, + bonus * their number.

    Args:
        logits: (steps, columns), or their log-softmax.
        beam: How many prefixes to keep at each step.
        lm: It scores the labels as one line, from its start token to its end token. Each label is one token.
        blank: The blank's column.
        tokens: With `lm`, its token for each column. The blank's is not read.
        lm_weight: 0 or more.
        bonus: Offsets the language model's liking for short lines. It may be negative.
    """
    frames = _frames(logits, blank)
    beam, columns = checks.whole_number("beam", beam, 1, LARGEST_SIZE), frames.shape[1]
    lm_weight = checks.number("lm_weight", lm_weight, below=_LARGEST_WEIGHT)
    bonus = checks.number("bonus", bonus, -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    ids = None if lm is None and tokens is None else _token_ids(lm, tokens, columns, blank)
    beam = min(beam, columns ** min(len(frames), beam.bit_length()))  # There are no more prefixes than paths.
    prior = _LanguagePrior(lm, ids, lm_weight, beam) if lm and ids and lm_weight else None

    # For each prefix: the log-probabilities of its paths that end in a blank and in a label, and the rest of its score.
    prefixes: list[tuple[int, ...]] = [()]
    in_blank, in_label, extras = np.zeros(1), np.full(1, -np.inf), np.zeros(1)
    for frame in frames:
        # Column c is the prefix with the label c added, and the blank's column the prefix as it is.
        to_blank, to_label = _next_paths(prefixes, in_blank, in_label, frame, blank)
        added = np.full(to_label.shape, bonus) + (prior.of_next[:, :-1] if prior else 0.0)
        added[:, blank] = 0.0
        added += extras[:, None]
        chosen = highest(np.logaddexp(to_blank, to_label) + added, beam)
        in_blank, in_label, extras = to_blank[chosen], to_label[chosen], added[chosen]
        parents, labels = (axis.tolist() for axis in chosen)
        prefixes = [prefixes[row] + (label,) * (label != blank) for row, label in zip(parents, labels, strict=True)]
        if prior:
            prior.follow(parents, {row: label for row, label in enumerate(labels) if label != blank})
    scores = np.logaddexp(in_blank, in_label) + extras + (prior.of_next[:, -1] if prior else 0.0)
    return list(prefixes[scores.argmax()])


def _next_paths(
    prefixes: list[tuple[int, ...]], in_blank: np.ndarray, in_label: np.ndarray, frame: np.ndarray, blank: int
) -> tuple[np.ndarray, np.ndarray]:
    """A frame later, the log-probabilities of each candidate's paths that end in a blank, and of its others."""
    rows, last = np.arange(len(prefixes)), np.array([prefix[-1] if prefix else blank for prefix in prefixes])
    either = np.logaddexp(in_blank, in_label)
    to_label = either[:, None] + frame
    to_blank = np.full(to_label.shape, -np.inf)
    to_blank[:, blank] = to_label[:, blank]
    to_label[rows, last] = in_blank + frame[last]  # A label counts twice only with a blank between.
    to_label[:, blank] = in_label + frame[last]
    row_of = {prefix: row for row, prefix in enumerate(prefixes)}
    for prefix, row in row_of.items():
        if prefix and (parent := row_of.get(prefix[:-1])) is not None:  # Then two candidates are the same prefix.
            to_label[row, blank] = np.logaddexp(to_label[row, blank], to_label[parent, prefix[-1]])
            to_label[parent, prefix[-1]] = -np.inf
    return to_blank, to_label


class _LanguagePrior:
    """A language model with a row for each prefix. `of_next` has its weighted score of each label, then of the end."""

    def __init__(self, lm: LanguageModel, ids: list[int], weight: float, beam: int) -> None:
        self._predictor = predictor_for(lm.network, lm.vocabulary, lm.batching, beam, noise_counter=0)
        self._ids, self._weight = [*ids, lm.vocabulary._end_id], weight
        self.of_next = self._scores_after({0: self._ids[-1:]})

    def follow(self, parents: list[int], labels: dict[int, int]) -> None:
        """Each row takes over its parent's prefix, and some add a label."""
        self._predictor.branch(parents)
        self.of_next = self.of_next[parents]
        if labels:
            self.of_next[list(labels)] = self._scores_after({row: [self._ids[label]] for row, label in labels.items()})

    def _scores_after(self, tokens: dict[int, list[int]]) -> np.ndarray:
        logits = self._predictor.logits_after(tokens)
        return self._weight * log_probabilities(logits, "The language model's logits")[:, self._ids]


def _frames(logits: ArrayLike, blank: int) -> np.ndarray:
    array = checks.numbers("logits", logits)
    if array.ndim != 2 or not array.shape[1]:
        raise TNNError(f"logits has shape {array.shape}. Give one sequence's (steps, columns), as net.run returns it.")
    checks.whole_number("blank", blank, 0, array.shape[1] - 1)
    return log_probabilities(array, "The logits")


def _token_ids(lm: Any, tokens: Any, columns: int, blank: int) -> list[int]:
    if not isinstance(lm, LanguageModel):
        raise TNNError(
            f"lm is {quoted(lm)}. Give a tnn.lm.LanguageModel, as lm.load returns it, or leave tokens out too."
        )
    if not isinstance(tokens, Sequence | np.ndarray) or len(tokens) != columns:
        raise TNNError(
            f"tokens is {quoted(tokens)}. With lm, give its token for each of the {columns} columns, and anything "
            'for the blank, as in tokens=[None, "a", "b"].'
        )
    known = lm.vocabulary._ids
    for column, token in enumerate(tokens):
        if column != blank and not (isinstance(token, str) and token in known):
            raise TNNError(
                f"tokens[{column}] is {quoted(token)}, which the language model does not know. Give one of its tokens, "
                f"such as the unknown one. {suggest(token, lm.vocabulary.tokens[:1000])}"
            )
    return [0 if column == blank else known[token] for column, token in enumerate(tokens)]

"""Made-up data, for looking at a network that has none yet."""

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._flags import Flag
from tnn._graph.wiring import Layer
from tnn._primitives.types import LARGEST_SIZE, Key

VOCAB = 50  # For a language model that has seen no text.


def made_up_feed(
    net: BaseNetwork, steps: int, random: np.random.Generator, flags: np.ndarray | None = None
) -> dict[Key, np.ndarray]:
    """Standard normal numbers, and indices that every layer which reads them accepts.

    CTC's labels suit the sequences that `flags` marks, or one in each row.
    """
    feed: dict[Key, np.ndarray] = {}
    for key, width in net.inputs.items():
        if isinstance(width, int):
            feed[key] = random.standard_normal((steps, net.batch_size, width), np.float32)
        else:
            limit = model_of(net).needs.limits[key].labelled.size
            feed[key] = random.integers(1 if limit == LARGEST_SIZE else limit, size=(steps, net.batch_size))
            if readers := model_of(net).needs.ctc_layers.get(key):
                marks = np.full(feed[key].shape, int(Flag.HAS_INPUT)) if flags is None else flags
                feed[key] = _ctc_labels(readers, limit, marks, random)
    return feed


def whole_sequences(flags: np.ndarray, chunk: int) -> np.ndarray:
    """The flags with SEQ_END wherever a sequence stops, and on the last step of the chunk."""
    present = flags & Flag.HAS_INPUT != 0
    goes_on = np.zeros_like(present)
    goes_on[:-1] = present[1:] & (flags[1:] & Flag.SEQ_START == 0)
    goes_on[chunk - 1 : chunk] = False
    return np.where(present & ~goes_on, flags | int(Flag.SEQ_END), flags)


def _ctc_labels(readers: list[Layer], limit: int, flags: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One for every two frames, which fits even if all are equal."""
    labels, rate = np.full(flags.shape, -1), max(layer.rate for layer in readers)
    classes = np.setdiff1d(np.arange(limit), [layer.options["blank"] for layer in readers])
    for row, marks in enumerate(whole_sequences(flags, len(flags)).T if classes.size else ()):
        first = 0
        for last in map(int, np.flatnonzero(marks & Flag.SEQ_END)):
            first += int((marks[first:] & Flag.HAS_INPUT).argmax())
            count = (last - first) // rate // 2 + 1
            labels[first : first + count, row], first = random.choice(classes, count), last + 1
    return labels

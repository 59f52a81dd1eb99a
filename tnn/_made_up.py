"""Made-up data, for looking at a network that has none yet."""

import numpy as np

from tnn._engine import BaseNetwork, model_of
from tnn._primitives.types import LARGEST_SIZE, Key

VOCAB = 50  # For a language model that has seen no text.


def made_up_feed(net: BaseNetwork, steps: int, random: np.random.Generator) -> dict[Key, np.ndarray]:
    """Standard normal numbers, and indices that every layer which reads them accepts."""
    feed: dict[Key, np.ndarray] = {}
    for key, width in net.inputs.items():
        if isinstance(width, int):
            feed[key] = random.standard_normal((steps, net.batch_size, width), np.float32)
        else:
            limit = model_of(net).needs.limits[key].labelled.size
            feed[key] = random.integers(1 if limit == LARGEST_SIZE else limit, size=(steps, net.batch_size))
    return feed

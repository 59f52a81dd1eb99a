"""What sampling and the decoders share: a network that reads tokens one by one, and the search over its rows."""

from tnn._search.beams import best_sequences, highest, log_probabilities
from tnn._search.predictor import Predictor

__all__ = ["Predictor", "best_sequences", "highest", "log_probabilities"]

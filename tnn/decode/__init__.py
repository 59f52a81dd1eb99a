"""From a network's scores to sequences of labels. The search runs on the host."""

from tnn.decode._beam_search import beam_search
from tnn.decode._ctc import ctc_beam, ctc_greedy

__all__ = ["beam_search", "ctc_beam", "ctc_greedy"]

"""A network with its vocabulary."""

from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np

from tnn import _model_file
from tnn._engine import model_of, noise, take_noise
from tnn._errors import TNNError, printable, quoted
from tnn._load import build
from tnn._model_file import Extras
from tnn._model_file.atomic import PathLike
from tnn._model_file.reading import damaged
from tnn._model_file.user_metadata import USER_KEY
from tnn._network import Network
from tnn._search import best_sequences
from tnn._training.settings import Rule
from tnn.lm._batching import PackedText
from tnn.lm._corpus import Corpus, Paths
from tnn.lm._leaks import check_language_model
from tnn.lm._sampling import draw, predictor_for
from tnn.lm._scoring import SENTENCE_ROWS, Score, evaluation_rows, log_probabilities, log_probabilities_by_token
from tnn.lm._settings import checked
from tnn.lm._vocabulary import Vocabulary


class LanguageModel:
    """A network with inputs `tokens` and `targets` and outputs `logits` and `loss`, and the vocabulary it uses.

    `batching` says how it reads: "stream" carries state from line to line, and "sentences" starts each line afresh.
    The methods leave the network's size, carried state and `train_steps` as they found them, so they can be called
    between training steps. From here on, `network.save` and `tnn.export_onnx` keep the vocabulary too.
    """

    def __init__(self, network: Network, vocabulary: Vocabulary, *, batching: str = "stream") -> None:
        if not isinstance(network, Network) or not isinstance(vocabulary, Vocabulary):
            raise TNNError("LanguageModel takes a tnn.Network and a tnn.lm.Vocabulary. To open a file, use lm.load.")
        self.network = network
        self.vocabulary = vocabulary
        self.batching: str = checked("batching", batching)
        check_language_model(network, len(vocabulary), batching, "This network")
        # A run's position is left out: these weights may be trained on, and would no longer match it.
        model_of(network).extras = Extras(self._metadata() | {USER_KEY: network.metadata})

    def evaluate(
        self,
        path: Paths | Corpus,
        *,
        batching: str | None = None,
        batch_size: int = SENTENCE_ROWS,
        chunk_size: int | None = None,
        encoding: str | None = None,
    ) -> Score:
        """Score every token of a text once: a file, a folder or a list of them, as `train` takes it.

        The sizes change only speed and memory; a stream is always one row.
        """
        batching = self.batching if batching is None else checked("batching", batching)
        batch_size = checked("batch_size", batch_size)
        chunk_size = None if chunk_size is None else checked("chunk_size", chunk_size)
        if batching != self.batching:
            check_language_model(self.network, len(self.vocabulary), batching, "This network")
        text = self.vocabulary._read(path, encoding)
        totals = _finite(log_probabilities(self.network, evaluation_rows(text, batching, batch_size), chunk_size))
        return self._score(text[1:], totals.sum())

    def score(self, lines: Iterable[str | bytes]) -> list[Score]:
        """Score each line on its own, from the start token to its end token, in the order given."""
        return [score for score, _ in self._score_lines(lines)]

    def token_log_probabilities(self, lines: Iterable[str | bytes]) -> list[np.ndarray]:
        """For each line, the log-probability of each token and then of its end token. They sum to its `score`."""
        return [values for _, values in self._score_lines(lines)]

    @overload
    def sample(
        self,
        prompt: str = ...,
        length: int = ...,
        *,
        temperature: float = ...,
        top_k: int | None = ...,
        seed: int | None = ...,
        beam: int | None = ...,
    ) -> str: ...

    @overload
    def sample(
        self,
        prompt: bytes,
        length: int = ...,
        *,
        temperature: float = ...,
        top_k: int | None = ...,
        seed: int | None = ...,
        beam: int | None = ...,
    ) -> bytes: ...

    def sample(
        self,
        prompt: str | bytes = "",
        length: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        beam: int | None = None,
    ) -> str | bytes:
        """The `length` tokens that follow `prompt`, as text to append to it. Without a seed, each call differs.

        With `beam` nothing is drawn: they are the likeliest tokens that a beam search of that width finds.
        A byte model answers a prompt of bytes with the exact bytes that it drew.
        """
        length = Rule("", int).check("length", length)
        temperature = Rule("", float).check("temperature", temperature)
        top_k = None if top_k is None else Rule("", int, least=1).check("top_k", top_k)
        seed = None if seed is None else checked("seed", seed)
        beam = None if beam is None else Rule("", int, least=1).check("beam", beam)
        if beam and (temperature != 1 or top_k):
            raise TNNError(
                "A beam search draws nothing, so it takes no temperature or top-k. Leave those or the beam out."
            )
        rng = np.random.default_rng(seed)
        vocabulary = self.vocabulary
        # The unknown token may stand for a word in a sample, but it is not a character.
        banned = vocabulary._unknown_id if vocabulary.unit == "char" else None
        unread, drawn = [vocabulary._end_id, *vocabulary.encode(prompt).tolist()], list[int]()
        counter = take_noise(self.network) if seed is None else noise.counter_for(seed)
        predictor = predictor_for(self.network, vocabulary, self.batching, beam or 1, counter)
        if beam and length:
            drawn = best_sequences(predictor, unread, length, banned=banned)[0][0]
        while len(drawn) < length:
            unread = [draw(predictor.logits_after({0: unread})[0], temperature, top_k, banned, rng)]
            drawn += unread
        if not isinstance(prompt, str):
            return bytes(drawn)
        text = vocabulary.decode(drawn)
        joins_words = vocabulary.unit == "word" and prompt[-1:].strip() and text[:1].strip()
        return " " + text if joins_words else text

    def save(self, path: PathLike) -> None:
        """Write a model file that `lm.load` and the commands open."""
        _model_file.save(self.network, path, extras=Extras(self._metadata()))

    def _metadata(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary._to_json(), "batching": self.batching}

    def _score(self, ids: np.ndarray, log_probability: float) -> Score:
        return Score(len(ids), int(np.count_nonzero(ids == self.vocabulary._unknown_id)), float(log_probability))

    def _score_lines(self, lines: Iterable[str | bytes]) -> Iterator[tuple[Score, np.ndarray]]:
        """Each line's score, and its tokens' log-probabilities."""
        if isinstance(lines, str | bytes) or not isinstance(lines, Iterable):
            raise TNNError(f"Scoring takes a list of lines, not {quoted(lines)}. For one line, write score([line]).")
        encoded = [self.vocabulary._encode_line(line) for line in lines]
        if not encoded:
            return
        text = np.concatenate([[self.vocabulary._end_id], *encoded])
        bounds = np.cumsum([0, *map(len, encoded)])
        by_token = _finite(log_probabilities_by_token(self.network, PackedText(text, bounds, SENTENCE_ROWS)))
        for ids, values in zip(encoded, np.split(by_token, bounds[1:-1]), strict=True):
            yield self._score(ids, values.cumsum()[-1]), values  # added in order, as `evaluate` adds them


def _finite(log_probabilities: np.ndarray) -> np.ndarray:
    if not np.isfinite(log_probabilities).all():
        raise TNNError("The model's loss on this text is not finite, so it has diverged. Use an earlier checkpoint.")
    return log_probabilities


def load(path: PathLike, **options: Any) -> LanguageModel:
    """Open a model that `train` or `LanguageModel.save` wrote. `options` are those of `tnn.load`."""
    file = _model_file.read(path)
    vocabulary, batching = read_vocabulary(file.extras, path)
    return LanguageModel(build(file, path, **options), vocabulary, batching=batching)


def read_vocabulary(extras: Extras, path: object) -> tuple[Vocabulary, str]:
    """The vocabulary and the batching that a model file holds."""
    metadata = extras.metadata
    if "vocabulary" not in metadata:
        raise TNNError(
            f"{printable(path)} holds a network but no vocabulary, so it cannot read text. "
            "Use a file from `tnn train`, or save it with tnn.lm.LanguageModel(network, vocabulary).save(path)."
        )
    try:
        saved = {"form": None} | metadata["vocabulary"]  # One that names no form read text as it came.
        return Vocabulary(**saved), checked("batching", metadata.get("batching", "stream"))
    except (TypeError, TNNError) as error:
        raise damaged(path, f"its vocabulary cannot be read ({printable(error)})") from error

"""A language model and its texts, as the training loop sees them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tnn._engine import model_of
from tnn._mpi import Job
from tnn._training.position import Run
from tnn._training.task import Chunk, Figures, Propagated, Task
from tnn.lm._batching import training_rows
from tnn.lm._model import LanguageModel
from tnn.lm._scoring import evaluation_rows, log_probabilities, perplexity
from tnn.lm._settings import UNIT_NAMES, TextSettings


class TextTask(Task):
    """An offset counts time steps. `origins` are the files that each text came from, where there were several."""

    frames_are = "tokens"

    def __init__(
        self,
        model: LanguageModel,
        run: Run[TextSettings],
        job: Job,
        texts: tuple[np.ndarray, np.ndarray | None],
        origins: list[str],
    ) -> None:
        super().__init__(model.network, run)
        self.model, self.stride = model, run.settings.chunk_size
        self._settings, self._origins = run.settings, origins
        self._text, self._valid_text = texts
        self._own_rows = job.rows(run.settings.batch_size)

    def lay_out(self, epoch: int) -> int:
        settings = self._settings
        self._rows = training_rows(self._text, settings.batching, settings.batch_size, settings.seed, epoch)
        return self._rows.length

    def read(self, offset: int) -> Chunk:
        chunk = self._rows.chunk(offset, self._settings.chunk_size + self.net.lookahead, self._own_rows)
        return chunk.feed, chunk.flags

    def propagate(self, chunk: Chunk) -> Propagated:
        (feed, flags), settings, steps = chunk, self._settings, self._settings.chunk_size
        outputs = self.net.propagate(feed, flags, train=True, outputs=self.objective)
        # The global sizes, so that a token weighs the same on any rank, and in a short last chunk.
        weight = 1 / (settings.batch_size * (steps if settings.average == "tokens" else 1))
        tokens = int(np.count_nonzero(flags[:steps]))
        return Propagated(self.net, outputs, weight, tokens, tokens)

    def validate(self, before_chunk: Callable[[], None]) -> Figures:
        if self._valid_text is None:
            return {}
        rows = evaluation_rows(self._valid_text, self._settings.batching)
        loss = float(-log_probabilities(self.net, rows, before_chunk=before_chunk).sum() / (len(self._valid_text) - 1))
        return {"valid_loss": loss, "valid_perplexity": perplexity(loss)}

    def introduce(self) -> Iterator[str]:
        vocabulary, texts = self.model.vocabulary, (self._text, self._valid_text)
        for name, text, origin in zip(("Training", "Validation"), texts, self._origins, strict=False):
            if text is not None:
                unknown = np.count_nonzero(text == vocabulary._unknown_id)
                yield f"{name} text: {len(text) - 1:,} tokens, {unknown:,} unknown{origin and f', from {origin}'}"
        parameters = model_of(self.net).wiring.parameter_count
        yield f"Model: {parameters:,} parameters, a vocabulary of {len(vocabulary):,} {UNIT_NAMES[vocabulary.unit]}s"

    def describe_step(self) -> str:
        return f"{self._settings.batch_size} x {self._settings.chunk_size} tokens"

    def describe_figures(self, figures: Figures) -> list[str]:
        if not figures:
            return []
        unit = self.model.vocabulary.unit
        bits = "" if unit == "word" else f" ({figures['valid_loss'] / math.log(2):.4g} bits/{unit})"
        return [f"validation perplexity {figures['valid_perplexity']:.5g}{bits}"]

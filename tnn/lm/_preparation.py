"""A run's texts, its vocabulary and its model, read and checked."""

from typing import Any

import numpy as np

from tnn._errors import TNNError, printable
from tnn._training.start import Start
from tnn._training.wording import flag
from tnn.lm._batching import line_bounds
from tnn.lm._corpus import Corpus, Paths
from tnn.lm._leaks import check_language_model
from tnn.lm._model import LanguageModel, read_vocabulary
from tnn.lm._run_texts import check_apart, digest
from tnn.lm._settings import TextSettings
from tnn.lm._task import TextTask
from tnn.lm._vocabulary import Vocabulary, read_tokens

# The train table says how to build the vocabulary, so the config is first run before that size is known.
_STAND_IN_VOCAB = 10_000
_VOCABULARY_SETTINGS = ("unit", "max_vocab", "min_count")


def prepare(start: Start[TextSettings], train: Paths, valid: Paths | None, encoding: str | None) -> TextTask:
    corpora = {"train": Corpus(train)} | ({} if valid is None else {"valid": Corpus(valid)})
    check_apart(corpora, start.folder.path, warn=start.job.rank == 0)
    if "vocab" in start.vars:
        raise TNNError("vars.vocab is the size of the vocabulary, and cannot be set. To cap it, use --max-vocab.")
    if encoding is None and start.earlier:
        encoding = start.earlier.encoding
    vocabulary, text, fixed = _read_training_text(start, corpora["train"], encoding)
    table = start.table({"vocab": len(vocabulary)})
    settings = start.settings(table, fixed)
    start.check_given(settings, valid=valid)
    valid_text = None if valid is None else vocabulary._read(corpora["valid"], encoding)

    def change(name: str) -> str:
        origin, started = corpora[name].origin(), start.earlier and start.earlier.encoding
        said = f"{corpora[name]} is not the --{name} text that this run was started on."
        said += f" It was read from {origin}, and their order counts." * bool(origin)
        if vocabulary.unit != "byte":
            said += f" It was read as {printable(encoding or 'utf-8')}: if it is not, give --encoding."
        return said + f" The checkpoint records --encoding {printable(started)}." * (started not in (None, encoding))

    run = start.run(settings, {"train": digest(text), "valid": digest(valid_text)}, change)
    run.encoding = encoding
    _check_length(corpora["train"], settings, text)
    net = start.network(table, settings)
    if not start.earlier:
        origin = getattr(table, "origin", "The config")
        check_language_model(net, len(vocabulary), settings.batching, origin, new_run=True)
    model = LanguageModel(net, vocabulary, batching=settings.batching)
    return TextTask(model, run, start.job, (text, valid_text), [corpus.origin() for corpus in corpora.values()])


def _read_training_text(
    start: Start[TextSettings], corpus: Corpus, encoding: str | None
) -> tuple[Vocabulary, np.ndarray, dict[str, Any]]:
    """The vocabulary, the text's ids, and the settings that those fix."""
    if start.extras is None:
        settings = start.settings(start.table({"vocab": _STAND_IN_VOCAB}), {})
        tokens = read_tokens(corpus, settings.unit, encoding)
        vocabulary = Vocabulary._from_tokens(tokens, corpus, settings.unit, settings.max_vocab, settings.min_count)
        fixed = {name: value for name in _VOCABULARY_SETTINGS if (value := getattr(settings, name)) is not None}
        return vocabulary, vocabulary._number(tokens, corpus), fixed
    vocabulary, batching = read_vocabulary(start.extras, start.folder.last if start.earlier else "The trained model")
    for name in () if start.earlier else _VOCABULARY_SETTINGS:
        if start.given.get(name, vocabulary.unit) != vocabulary.unit:
            raise TNNError(f"A trained model keeps its vocabulary, so {flag(name)} cannot apply. Drop it.")
    return vocabulary, vocabulary._read(corpus, encoding), {"unit": vocabulary.unit, "batching": batching}


def _check_length(corpus: Corpus, settings: TextSettings, text: np.ndarray) -> None:
    rows, remedy = settings.batch_size, "Give more text, or a smaller --batch-size."
    if len(text) - 1 < 2 * rows:
        raise TNNError(
            f"{corpus} is too short: it has {len(text) - 1} tokens, and {rows} rows need at least {2 * rows}. {remedy}"
        )
    if settings.batching == "sentences" and (lines := len(line_bounds(text)) - 1) < rows:
        raise TNNError(f"{corpus} is too short: it has {lines} lines for {rows} rows. {remedy}")

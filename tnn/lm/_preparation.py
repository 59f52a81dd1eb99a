"""All that is read and checked before a run writes anything."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn import _model_file
from tnn._errors import TNNError, quoted
from tnn._load import build
from tnn._model_file.atomic import PathLike
from tnn._mpi import Job
from tnn._network import Network
from tnn._training.checkpoints import get_weights, set_weights
from tnn._training.networks import check_same_network, is_model_file, network_options, table_of
from tnn._training.position import Run, read_run
from tnn._training.run_folder import RunFolder
from tnn._training.wording import flag
from tnn.lm._batching import line_bounds
from tnn.lm._leaks import check_language_model
from tnn.lm._model import LanguageModel, load, read_vocabulary
from tnn.lm._run_texts import RunTexts, digests
from tnn.lm._settings import TextSettings, for_new_run
from tnn.lm._task import TextTask
from tnn.lm._text import read_blocks
from tnn.lm._tokens import tokenize
from tnn.lm._vocabulary import ENDS, Vocabulary

# The train table says how to build the vocabulary, so the config is first run before that size is known.
_STAND_IN_VOCAB = 10_000
_VOCABULARY_SETTINGS = ("unit", "max_vocab", "min_count")


@dataclass
class Arguments:
    """The arguments of `train`."""

    config: PathLike | Mapping[str, Any] | LanguageModel
    texts: RunTexts
    vars: dict[str, Any]
    encoding: str | None
    settings: dict[str, Any]
    backend: str
    device: str | int | None


def prepare_new(arguments: Arguments, job: Job) -> TextTask:
    start, texts = _starting_model(arguments), arguments.texts
    if start is None:
        settings = for_new_run(_table(arguments, arguments.vars, _STAND_IN_VOCAB), arguments.settings)
        tokens = tokenize(
            read_blocks(texts.train, settings.unit, arguments.encoding), settings.unit, ENDS[settings.unit]
        )
        vocabulary = Vocabulary._from_tokens(tokens, texts.train, settings.unit, settings.max_vocab, settings.min_count)
        text = vocabulary._number(tokens, texts.train)
        del tokens
        table = _table(arguments, arguments.vars, len(vocabulary))
        kept = {name: value for name in _VOCABULARY_SETTINGS if (value := getattr(settings, name)) is not None}
    else:
        vocabulary, table = start.vocabulary, start.network.config
        text = vocabulary._read(texts.train, arguments.encoding)
        kept = {"unit": vocabulary.unit, "batching": start.batching}
    settings = for_new_run(table, kept | arguments.settings)
    valid_text = texts.read_valid(vocabulary, arguments.encoding)
    _check_texts(arguments, settings, text, valid_text)
    net = Network(table, seed=settings.seed, **network_options(settings, job, arguments.backend, arguments.device))
    check_language_model(net, len(vocabulary), settings.batching, getattr(table, "origin", "The config"), new_run=True)
    if start is not None:
        set_weights(net, get_weights(start.network))
        net.metadata = start.network.metadata
    run = Run(settings, arguments.vars, digests(text, valid_text), encoding=arguments.encoding)
    model = LanguageModel(net, vocabulary, batching=settings.batching)
    return TextTask(model, run, job, (text, valid_text), texts.origins())


def prepare_resumed(arguments: Arguments, folder: RunFolder, job: Job) -> TextTask:
    file = _model_file.read(folder.last)
    run = read_run(file, folder.last, TextSettings)
    vocabulary, batching = read_vocabulary(file, folder.last)
    run.settings = run.settings.for_resumed_run(run.position.step, file.config, arguments.settings)
    if not _is_model(arguments.config):  # The run has moved on from a model's weights, and holds its network.
        check_same_network(_table(arguments, run.vars | arguments.vars, len(vocabulary)), run, file)
    texts = arguments.texts.read_again(run, vocabulary, arguments.encoding, folder.last)
    net = build(file, folder.last, **network_options(run.settings, job, arguments.backend, arguments.device))
    model = LanguageModel(net, vocabulary, batching=batching)
    return TextTask(model, run, job, texts, arguments.texts.origins(), file)


def _is_model(config: object) -> bool:
    return is_model_file(config) or isinstance(config, LanguageModel)


def _starting_model(arguments: Arguments) -> LanguageModel | None:
    """The trained model that was given in place of a config, if one was."""
    if not _is_model(arguments.config):
        return None
    if arguments.vars:
        raise TNNError("A trained model's network is fixed, so --set would change nothing. Drop it.")
    config: Any = arguments.config
    start = config if isinstance(config, LanguageModel) else load(config, backend="numpy", batch_size=1, chunk_size=1)
    for name in _VOCABULARY_SETTINGS:
        if name in arguments.settings and arguments.settings[name] != start.vocabulary.unit:
            raise TNNError(f"A trained model keeps its vocabulary, so {flag(name)} cannot apply. Drop it.")
    return start


def _table(arguments: Arguments, vars: Mapping[str, Any], vocab: int) -> Mapping[str, Any]:
    if "vocab" in vars:
        raise TNNError("vars.vocab is the size of the vocabulary, and cannot be set. To cap it, use --max-vocab.")
    if not isinstance(arguments.config, str | os.PathLike | Mapping):
        raise TNNError(
            f"config must be a path, a shipped name, a dict or a LanguageModel, not {quoted(arguments.config)}."
        )
    return table_of(arguments.config, vars, {"vocab": vocab})


def _check_texts(arguments: Arguments, settings: TextSettings, text: np.ndarray, valid_text: np.ndarray | None) -> None:
    rows = settings.batch_size
    remedy = "Give more text, or a smaller --batch-size."
    if len(text) - 1 < 2 * rows:
        raise TNNError(
            f"{arguments.texts.train} is too short: it has {len(text) - 1} tokens, and {rows} rows "
            f"need at least {2 * rows}. {remedy}"
        )
    if settings.batching == "sentences" and (lines := len(line_bounds(text)) - 1) < rows:
        raise TNNError(f"{arguments.texts.train} is too short: it has {lines} lines for {rows} rows. {remedy}")
    if valid_text is None and settings.decay == "plateau":
        raise TNNError("The plateau schedule follows the validation loss. Add --valid FILE, or use --decay none.")

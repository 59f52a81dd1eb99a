"""All that is read and checked before a run writes anything."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn import _model_file
from tnn._config.plain import plain_table
from tnn._config.vars import load_with_vars
from tnn._errors import TNNError, printable, quoted
from tnn._load import build
from tnn._model_file import ModelFile
from tnn._model_file.atomic import PathLike
from tnn._mpi import Job
from tnn._network import Network
from tnn.lm._batching import line_bounds
from tnn.lm._checkpoints import get_weights, set_weights
from tnn.lm._leaks import check_language_model
from tnn.lm._model import LanguageModel, load, read_vocabulary
from tnn.lm._position import Run, read_run
from tnn.lm._run_folder import RunFolder
from tnn.lm._run_texts import RunTexts, digests
from tnn.lm._settings import Settings, flag, for_new_run, for_resumed_run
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


@dataclass
class Prepared:
    model: LanguageModel
    run: Run
    text: np.ndarray
    valid_text: np.ndarray | None
    origins: tuple[str, str]
    """The files that each text came from, where there were several."""
    checkpoint: ModelFile | None = None


def prepare_new(arguments: Arguments, job: Job) -> Prepared:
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
    net = Network(table, seed=settings.seed, **_network_options(arguments, settings, job))
    check_language_model(net, len(vocabulary), settings.batching, getattr(table, "origin", "The config"), new_run=True)
    if start is not None:
        set_weights(net, get_weights(start.network))
    net.first_row = job.rows(settings.batch_size).start
    run = Run(settings, arguments.vars, digests(text, valid_text), encoding=arguments.encoding)
    return Prepared(LanguageModel(net, vocabulary, batching=settings.batching), run, text, valid_text, texts.origins())


def prepare_resumed(arguments: Arguments, folder: RunFolder, job: Job) -> Prepared:
    file = _model_file.read(folder.last)
    run = read_run(file, folder.last)
    vocabulary, batching = read_vocabulary(file, folder.last)
    run.settings = for_resumed_run(run.settings, run.position.step, file.config, arguments.settings)
    _check_same_network(arguments, run, file, len(vocabulary))
    text, valid_text = arguments.texts.read_again(run, vocabulary, arguments.encoding, folder.last)
    net = build(file, folder.last, **_network_options(arguments, run.settings, job))
    net.first_row = job.rows(run.settings.batch_size).start
    return Prepared(
        LanguageModel(net, vocabulary, batching=batching), run, text, valid_text, arguments.texts.origins(), file
    )


def _is_model(config: object) -> bool:
    is_file = isinstance(config, str | os.PathLike) and os.fsdecode(config).endswith(".safetensors")
    return is_file or isinstance(config, LanguageModel)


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
    if isinstance(arguments.config, str | os.PathLike):
        return load_with_vars(arguments.config, vars, {"vocab": vocab})
    if not isinstance(arguments.config, Mapping):
        raise TNNError(
            f"config must be a path, a shipped name, a dict or a LanguageModel, not {quoted(arguments.config)}."
        )
    if vars:
        raise TNNError("A dict reads no vars. Drop them, or pass the path of a .lua file.")
    return arguments.config


def _check_same_network(arguments: Arguments, run: Run, file: ModelFile, vocab: int) -> None:
    if _is_model(arguments.config):
        return  # The run has moved on from those weights, and its checkpoint holds the network.
    table = _table(arguments, run.vars | arguments.vars, vocab)
    asked = json.loads(json.dumps(plain_table(table)[0]))
    for part in ("inputs", "layers", "connections"):
        if asked.get(part) != file.config.get(part):
            sets = "".join(f" --set {name}={value}" for name, value in run.vars.items())
            raise TNNError(
                f"The config's {part} differ from those that this run was started with. Resume with the config "
                f"as it was{printable(sets and ' and' + sets)}, or choose another --out."
            )


def _check_texts(arguments: Arguments, settings: Settings, text: np.ndarray, valid_text: np.ndarray | None) -> None:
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


def _network_options(arguments: Arguments, settings: Settings, job: Job) -> dict[str, Any]:
    rows = job.rows(settings.batch_size)
    chosen = arguments.device is not None or arguments.backend == "numpy"
    return {
        "batch_size": rows.stop - rows.start,
        "chunk_size": settings.chunk_size,
        "backend": arguments.backend,
        "device": arguments.device if chosen else job.device(),
    }

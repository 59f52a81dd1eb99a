"""`lm.train`: one call from a config and a text file to a trained model."""

from collections.abc import Mapping
from typing import Any

from tnn._model_file.atomic import PathLike
from tnn._training.launch import launch
from tnn._training.start import Arguments
from tnn.lm._corpus import Paths
from tnn.lm._model import LanguageModel
from tnn.lm._preparation import prepare
from tnn.lm._settings import TextSettings


def train(
    config: PathLike | Mapping[str, Any] | LanguageModel,
    train: Paths,
    out: PathLike,
    *,
    valid: Paths | None = None,
    vars: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    encoding: str | None = None,
    backend: str = "auto",
    device: str | int | None = None,
    progress: bool = True,
    **settings: Any,
) -> LanguageModel:
    """Train on the text `train`, write the run to the folder `out`, and return the model with its last weights.

    `train` and `valid` are each a file, a folder (its files, by name) or a list of those, read in that order.
    `config` is a .lua file, a shipped name or a dict; or a trained model, or its file, to start from its weights.
    `settings` (`unit`, `epochs`, `lr`, ... as `tnn train --help` lists them) override the config's `train` table.
    Ctrl-C writes a checkpoint and raises KeyboardInterrupt; SIGTERM and a hang-up write one and raise SystemExit.
    Under mpiexec, every rank makes this same call.

        model = lm.train("lstm_lm", "train.txt", "runs/words", valid="valid.txt", unit="word", vars={"hidden": 256})
    """
    if isinstance(config, LanguageModel):  # Its network may since have been given another model's vocabulary.
        config = LanguageModel(config.network, config.vocabulary, batching=config.batching)
    given = config.network if isinstance(config, LanguageModel) else config
    arguments = Arguments(given, out, vars, settings, resume, overwrite, backend, device, progress)
    return launch(arguments, TextSettings, lambda start: prepare(start, train, valid, encoding)).model

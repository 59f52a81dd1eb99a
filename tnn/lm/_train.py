"""`lm.train`: one call from a config and a text file to a trained model."""

from collections.abc import Mapping
from typing import Any

from tnn._model_file.atomic import PathLike
from tnn._mpi import Job
from tnn._training.launch import launch
from tnn._training.networks import plain_vars
from tnn._training.run_folder import RunFolder
from tnn.lm._corpus import Paths
from tnn.lm._model import LanguageModel
from tnn.lm._preparation import Arguments, prepare_new, prepare_resumed
from tnn.lm._run_texts import RunTexts
from tnn.lm._settings import TextSettings
from tnn.lm._task import TextTask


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

    def prepare(folder: RunFolder, job: Job) -> TextTask:
        with job.failing_together():
            plain, given, texts = plain_vars(vars), TextSettings.check_given(settings), RunTexts(train, valid)
            texts.check_apart(folder.path, warn=job.rank == 0)
            arguments = Arguments(config, texts, plain, encoding, given, backend, device)
            return prepare_resumed(arguments, folder, job) if resume else prepare_new(arguments, job)

    return launch(prepare, out, TextSettings.spell, resume=resume, overwrite=overwrite, progress=progress).model

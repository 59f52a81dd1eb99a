"""`lm.train`: one call from a config and a text file to a trained model."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._model_file.atomic import PathLike
from tnn._mpi import join_job
from tnn.lm._corpus import Paths
from tnn.lm._model import LanguageModel
from tnn.lm._preparation import Arguments, prepare_new, prepare_resumed
from tnn.lm._run_folder import RunFolder
from tnn.lm._run_texts import RunTexts
from tnn.lm._settings import check_given
from tnn.lm._signals import deferred_signals, exception_for
from tnn.lm._trainer import Trainer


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
    with join_job() as job, ExitStack() as claim:
        with job.failing_together():
            vars, settings = _plain(vars), check_given(settings)
            folder = RunFolder(out)
            if job.rank == 0:  # for all ranks, since it alone writes
                claim.enter_context(folder.claimed(resume=resume, overwrite=overwrite))
        with job.failing_together():
            texts = RunTexts(train, valid)
            texts.check_apart(folder.path, warn=job.rank == 0)
            arguments = Arguments(config, texts, vars, encoding, settings, backend, device)
            prepared = prepare_resumed(arguments, folder, job) if resume else prepare_new(arguments, job)
        runs = job.gather((prepared.run, prepared.model.network.config))
        with job.failing_together():
            if any(run != runs[0] for run in runs):
                raise TNNError("The ranks read different texts, configs or settings. Give them all the same files.")
        with deferred_signals() as stop:
            trainer = Trainer(prepared, folder, job, stop, progress)
            prepared.checkpoint = None  # It holds a second copy of every weight.
            signal = trainer.run() or stop.signal
    if signal:
        raise exception_for(signal)
    return prepared.model


def _plain(vars: Mapping[str, Any] | None) -> dict[str, Any]:
    """The variables as a checkpoint will hold them."""

    def convert(value: Any) -> object:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fsdecode(value)

    try:
        return json.loads(json.dumps(dict(vars or {}), default=convert, sort_keys=True))
    except (TypeError, ValueError):
        raise TNNError(f"vars must map names to numbers, strings, booleans or lists, not {quoted(vars)}.") from None

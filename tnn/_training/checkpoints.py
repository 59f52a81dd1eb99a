"""Writing a run to its folder and reading it back. Every rank takes part, and rank 0 alone writes."""

import copy
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tnn import _model_file
from tnn._engine import BaseNetwork, model_of
from tnn._model_file import Extras, ModelFile
from tnn._model_file.contents import Arrays
from tnn._mpi import Job
from tnn._optimizers import Optimizer
from tnn._training.position import Run
from tnn._training.run_folder import RunFolder
from tnn._training.task import Figures

# What a run adds to the extras of its files. A network that goes on from one leaves them behind.
_OF_A_RUN = ("run", "step", "valid_loss", "metric")


def get_weights(net: BaseNetwork) -> Arrays:
    """A copy of the parameters and the running statistics."""
    return {
        f"{group}/{name}": array for group in ("params", "statistics") for name, array in getattr(net, group).items()
    }


def set_weights(net: BaseNetwork, weights: Arrays) -> None:
    for key, array in weights.items():
        group, _, name = key.partition("/")
        getattr(net, group)[name] = array


def lasting_extras(extras: Extras) -> Extras:
    """A copy of what stays true of a network when it is trained on, such as its vocabulary."""
    return Extras(copy.deepcopy({key: value for key, value in extras.metadata.items() if key not in _OF_A_RUN}))


def _score(figures: Mapping[str, Any]) -> float | None:
    score = figures.get("metric", figures.get("valid_loss"))
    return score if isinstance(score, float) else None


class Checkpoints:
    def __init__(self, folder: RunFolder, net: BaseNetwork, optimizer: Optimizer, run: Run, job: Job) -> None:
        self.folder = folder
        self._net, self._optimizer, self._run, self._job = net, optimizer, run, job
        self.plateau_weights: Arrays = {}
        """Where the plateau schedule goes back to. The checkpoint holds them, so that it depends on no other file."""
        self.saved_step = run.position.step
        self._saved_at = time.monotonic()
        self._best_score = math.inf

    def start(self) -> None:
        """Begin a new run. Saving at once shows that the folder can be written, and leaves something to resume."""
        self.save_last()
        self._job.on_first(self.folder.clear_earlier_run)

    def resume(self, file: ModelFile) -> None:
        """Take up the run that `file` holds, with this rank's rows of its carried state."""
        net, rows = self._net, self._job.rows(file.batch_size)
        with self._job.failing_together():
            assert file.optimizer is not None
            self._optimizer._restore(*file.optimizer)
            net.set_state({name: array[:, rows] for name, array in file.state.items()})
        self.plateau_weights = {key.removeprefix("plateau/"): array for key, array in file.extras.arrays.items()}
        if self._run.position.has_validated():  # Until then, the best model may be that of a run which this replaced.
            self._best_score = self._job.on_first(self._read_best_score)

    def is_due(self) -> bool:
        return self._job.rank == 0 and time.monotonic() - self._saved_at >= self._run.settings.checkpoint_seconds

    def save_last(self) -> None:
        arrays = {f"plateau/{key}": array for key, array in self.plateau_weights.items()}
        self._save(self.folder.last, self._optimizer, {"run": self._run.to_json()}, arrays)
        self.saved_step, self._saved_at = self._run.position.step, time.monotonic()

    def offer_best(self, figures: Figures) -> None:
        """Keep these weights if they are the best yet. With nothing to judge by, the latest count as the best."""
        score = _score(figures)
        if score is None or score < self._best_score:
            kept = {key: value for key, value in figures.items() if key in _OF_A_RUN}
            self._save(self.folder.best, None, {"step": self._run.position.step, "valid_loss": None} | kept, {})
            self._best_score = math.inf if score is None else score

    def _save(self, path: Path, optimizer: Optimizer | None, metadata: dict[str, Any], arrays: Arrays) -> None:
        net = self._net
        shares = self._job.gather(net.get_state())
        state = {name: np.concatenate([share[name] for share in shares], axis=1) for name in shares[0]}
        extras = Extras(model_of(net).extras.metadata | metadata, arrays)
        rows = self._run.settings.batch_size
        self._job.on_first(self.folder.confirm_claim)
        self._job.on_first(lambda: _model_file.save(net, path, optimizer, extras, state=state, batch_size=rows))

    def _read_best_score(self) -> float:
        # From the file itself, which may be newer than the checkpoint.
        score = _score(_model_file.read(self.folder.best).extras.metadata) if self.folder.best.exists() else None
        return math.inf if score is None else score

"""`tnn.fit`: one call from a config and a data set of sequences to a trained network."""

from collections.abc import Mapping
from typing import Any

from tnn._fit.data_set import Sequences
from tnn._fit.preparation import prepare
from tnn._fit.settings import FitSettings
from tnn._fit.task import Metric
from tnn._model_file.atomic import PathLike
from tnn._network import Network
from tnn._training.launch import launch
from tnn._training.start import Arguments


def fit(
    config: PathLike | Mapping[str, Any] | Network,
    train: Sequences,
    out: PathLike,
    *,
    valid: Sequences | None = None,
    metric: Metric | None = None,
    metadata: Mapping[str, Any] | None = None,
    vars: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    backend: str | None = None,
    device: str | int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Network:
    """Train on the sequences `train`, write the run to the folder `out`, and return the last weights' network.

    `train` and `valid` are anything with a length and an index that gives dicts of arrays. They are read as needed.
    `config` is a .lua file, a shipped name or a dict; or a network, or its file, to start from a copy of its weights.
    The objective is the sum of the outputs `loss` and `penalty`, over the number of places where `loss` counts.
    `metric(net)` is logged at each validation and chooses the best model: lower is better.
    `metadata` is added to the `net.metadata` of every model saved. `settings` override the config's `train` table.
    Ctrl-C writes a checkpoint and raises KeyboardInterrupt. Under mpiexec, every rank makes this same call.

        net = tnn.fit(config, train, "runs/digits", valid=valid, epochs=20, optimizer="adamw", decay="cosine")
    """
    arguments = Arguments(config, out, vars, settings, resume, overwrite, backend, device, progress)
    return launch(arguments, FitSettings, lambda start: prepare(start, train, valid, metric, metadata, progress)).net

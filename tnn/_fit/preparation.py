"""All that is read and checked before a run of `fit` writes anything."""

import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tnn import _model_file
from tnn._engine import model_of
from tnn._errors import TNNError, printable, quoted, suggest
from tnn._fit.data_set import DataSet, Sequences, count_of
from tnn._fit.settings import FitSettings
from tnn._fit.task import Metric, SequenceTask
from tnn._load import build, load
from tnn._log import Log
from tnn._model_file.atomic import PathLike
from tnn._model_file.user_metadata import plain_metadata
from tnn._mpi import Job
from tnn._network import Network
from tnn._runtimes.selection import FLOAT32_ONLY
from tnn._sequences.packing import refuse_extending
from tnn._training.checkpoints import get_weights, lasting_extras, set_weights
from tnn._training.networks import check_same_network, is_model_file, network_options, table_of
from tnn._training.position import Run, read_run
from tnn._training.run_folder import RunFolder


@dataclass
class Arguments:
    """The arguments of `fit`."""

    config: PathLike | Mapping[str, Any] | Network
    train: Sequences
    valid: Sequences | None
    metric: Metric | None
    metadata: Mapping[str, Any] | None
    vars: dict[str, Any]
    settings: dict[str, Any]
    backend: str | None
    device: str | int | None
    progress: bool

    def __post_init__(self) -> None:
        if not isinstance(self.config, str | os.PathLike | Mapping | Network):
            raise TNNError(
                f"config must be a path, a shipped name, a dict or a tnn.Network, not {quoted(self.config)}."
            )
        if self.vars and (isinstance(self.config, Network) or is_model_file(self.config)):
            raise TNNError("A network that has been made is fixed, so vars would change nothing. Drop them.")
        if not (self.metric is None or callable(self.metric)):
            raise TNNError(
                f"metric is {quoted(self.metric)}. Give a function that takes the network and returns a number."
            )


def prepare_new(arguments: Arguments, job: Job) -> SequenceTask:
    config: Any = arguments.config
    if is_model_file(config):
        config = load(config, backend="numpy", batch_size=1, chunk_size=1)
    start = config if isinstance(config, Network) else None
    table = table_of(config, arguments.vars, {}) if start is None else start.config
    settings = FitSettings.for_new_run(FitSettings.in_config(table), arguments.settings)
    if arguments.valid is None and settings.decay == "plateau":
        raise TNNError('The plateau schedule follows the validation loss. Give valid, or use decay="none".')
    options = _options(arguments, settings, job, "float32" if start is None else start.dtype.name)
    lookahead = None if start is None else model_of(start).options.lookahead
    net = Network(table, seed=settings.seed, lookahead=lookahead, **options)
    if start is not None:
        set_weights(net, get_weights(start))
        model_of(net).extras = lasting_extras(model_of(start).extras)
    _add_metadata(arguments, net)
    train, valid = _read(arguments, net, settings, job)
    run = Run(settings, arguments.vars, _digests(train, valid, arguments.metric))
    return SequenceTask(net, run, job, train, valid, arguments.metric)


def prepare_resumed(arguments: Arguments, folder: RunFolder, job: Job) -> SequenceTask:
    file = _model_file.read(folder.last)
    run, config = read_run(file, folder.last, FitSettings), arguments.config
    run.settings = run.settings.for_resumed_run(run.position.step, file.config, arguments.settings)
    if isinstance(config, Network):
        check_same_network(config.config, run, file)
    elif not is_model_file(config):  # The run has moved on from a file's weights, and holds its network.
        check_same_network(table_of(config, run.vars | arguments.vars, {}), run, file)
    for name, given in ("valid", arguments.valid), ("metric", arguments.metric):
        if (given is None) != (run.digests.get(name) is None):
            started = "with" if given is None else "without"
            raise TNNError(f"This run was started {started} {name}, and must be resumed {started} it.")
    net = build(file, folder.last, **_options(arguments, run.settings, job, file.dtype))
    model_of(net).extras = lasting_extras(file.extras)
    _add_metadata(arguments, net)
    train, valid = _read(arguments, net, run.settings, job)
    earlier, run.digests = run.digests, _digests(train, valid, arguments.metric)
    for data in filter(None, (train, valid)):
        if data.lengths_digest != earlier.get(data.name):
            raise TNNError(
                f"The data has changed: {data.name} has other sequences than this run was started on, or another "
                f"order. Resume with those, or start a new run on these with {printable(folder.last)} as its config."
            )
    if job.rank == 0:
        _warn_of_other_values(run.digests, earlier, "than before this run was stopped")
    return SequenceTask(net, run, job, train, valid, arguments.metric, file)


def agree_on_values(run: Run[FitSettings], job: Job) -> None:
    """Data that is augmented at random reads differently on each rank, which is no reason to refuse it."""
    first, *others = job.gather(run.digests)
    for digests in others if job.rank == 0 else ():
        _warn_of_other_values(digests, first, "on one rank than on another")
    run.digests |= {key: digest for key, digest in first.items() if key.endswith(" values")}


def _warn_of_other_values(digests: Mapping[str, Any], others: Mapping[str, Any], when: str) -> None:
    for name in "train", "valid":
        if digests.get(name) == others.get(name) and digests.get(f"{name} values") != others.get(f"{name} values"):
            warnings.warn(
                f"The sequences of {name} have the same lengths but other values {when}. "
                "Unless they are augmented at random, this is the wrong data.",
                stacklevel=1,
            )


def _options(arguments: Arguments, settings: FitSettings, job: Job, dtype: str) -> dict[str, Any]:
    """A network that was given in place of a config says where to run, unless the arguments do."""
    backend, device = arguments.backend, arguments.device
    if backend is None and device is None and isinstance(arguments.config, Network):
        backend, device = arguments.config.backend, model_of(arguments.config).options.device
    if backend is None:
        backend = "numpy" if dtype == "float64" else "auto"
    options = network_options(settings, job, backend, device)
    if backend in ("auto", "native") and isinstance(arguments.config, Network):
        options["threads"] = model_of(arguments.config).options.threads
    return options | {"dtype": "float32" if backend in FLOAT32_ONLY else dtype}


def _add_metadata(arguments: Arguments, net: Network) -> None:
    if arguments.metadata is not None:
        net.metadata |= plain_metadata(arguments.metadata)


def _read(arguments: Arguments, net: Network, settings: FitSettings, job: Job) -> tuple[DataSet, DataSet | None]:
    model = model_of(net)
    if "loss" not in net.outputs:
        raise TNNError(f'fit lowers the output "loss", which this network lacks. {suggest("loss", net.outputs)}')
    refuse_extending(model.per_sequence, settings.extend)
    needed = model.needs.of_outputs(tuple(key for key in ("loss", "penalty") if key in net.outputs))
    needed = [*needed, *model.needs.of_later_chunks(True, needed)]
    if not needed:
        raise TNNError('The output "loss" depends on no input, so there is nothing to fit. Connect it to the data.')
    count = count_of("train", arguments.train) + (0 if arguments.valid is None else count_of("valid", arguments.valid))
    if arguments.progress and job.rank == 0:
        Log(sys.stderr).write(f"Checking {count:,} sequences\n")
    train = DataSet("train", arguments.train, net, needed)
    return train, None if arguments.valid is None else DataSet("valid", arguments.valid, net, needed)


def _digests(train: DataSet, valid: DataSet | None, metric: Metric | None) -> dict[str, str | None]:
    digests: dict[str, str | None] = {"metric": None if metric is None else "given"}
    for data in filter(None, (train, valid)):
        digests |= {data.name: data.lengths_digest, f"{data.name} values": data.values_digest}
    return digests

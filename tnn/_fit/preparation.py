"""A run's network and its data sets, read and checked."""

import sys
from collections.abc import Mapping
from typing import Any

from tnn._engine import model_of
from tnn._errors import TNNError, quoted, suggest
from tnn._fit.data_set import DataSet, Sequences, count_of
from tnn._fit.settings import FitSettings
from tnn._fit.task import Metric, SequenceTask, warn_of_other_values
from tnn._log import Log
from tnn._model_file.user_metadata import plain_metadata
from tnn._network import Network
from tnn._primitives.types import Key
from tnn._sequences.packing import refuse_extending
from tnn._training.start import Start


def prepare(
    start: Start[FitSettings],
    train: Sequences,
    valid: Sequences | None,
    metric: Metric | None,
    metadata: Mapping[str, Any] | None,
    progress: bool,
) -> SequenceTask:
    if not (metric is None or callable(metric)):
        raise TNNError(f"metric is {quoted(metric)}. Give a function that takes the network and returns a number.")
    table, is_first = start.table({}), start.job.rank == 0
    settings = start.settings(table, {})
    start.check_given(settings, valid=valid, metric=metric)
    net = start.network(table, settings)
    if metadata is not None:
        net.metadata |= plain_metadata(metadata)
    needed, sources = _needed_inputs(net, settings), {"train": train} | ({} if valid is None else {"valid": valid})
    count = sum(count_of(name, source) for name, source in sources.items())
    Log(sys.stderr if progress and is_first else None).write(f"Checking {count:,} sequences\n")
    sets = {name: DataSet(name, source, net, needed) for name, source in sources.items()}
    digests: dict[str, str | None] = {"metric": None if metric is None else "given"}
    for name, data in sets.items():
        digests |= {name: data.lengths_digest, f"{name} values": data.values_digest}
    run = start.run(settings, digests, "{} has other sequences than this run was started on, or another order.".format)
    if start.earlier and is_first:
        warn_of_other_values(digests, start.earlier.digests, "than before this run was stopped")
    return SequenceTask(net, run, start.job, sets["train"], sets.get("valid"), metric)


def _needed_inputs(net: Network, settings: FitSettings) -> list[Key]:
    model = model_of(net)
    if "loss" not in net.outputs:
        raise TNNError(f'fit lowers the output "loss", which this network lacks. {suggest("loss", net.outputs)}')
    refuse_extending(model.per_sequence, settings.extend)
    needed = model.needs.of_outputs(tuple(key for key in ("loss", "penalty") if key in net.outputs))
    needed = [*needed, *model.needs.of_later_chunks(True, needed)]
    if not needed:
        raise TNNError('The output "loss" depends on no input, so there is nothing to fit. Connect it to the data.')
    return needed

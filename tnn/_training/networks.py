"""Making a run's network, and knowing it again when the run is resumed."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tnn._config.plain import plain_table
from tnn._config.vars import load_with_vars
from tnn._errors import TNNError, printable, quoted
from tnn._model_file import ModelFile
from tnn._model_file.atomic import PathLike
from tnn._mpi import Job
from tnn._training.position import Run
from tnn._training.settings import Settings


def plain_vars(vars: Mapping[str, Any] | None) -> dict[str, Any]:
    """The variables as a checkpoint will hold them."""

    def convert(value: Any) -> object:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fsdecode(value)

    try:
        return json.loads(json.dumps(dict(vars or {}), default=convert, sort_keys=True))
    except (TypeError, ValueError):
        raise TNNError(f"vars must map names to numbers, strings, booleans or lists, not {quoted(vars)}.") from None


def is_model_file(config: object) -> bool:
    return isinstance(config, str | os.PathLike) and os.fsdecode(config).endswith(".safetensors")


def table_of(
    config: PathLike | Mapping[str, Any], vars: Mapping[str, Any], offered: Mapping[str, Any]
) -> Mapping[str, Any]:
    if not isinstance(config, Mapping):
        return load_with_vars(config, vars, offered)
    if vars:
        raise TNNError("A dict reads no vars. Drop them, or pass the path of a .lua file.")
    return config


def network_options(settings: Settings, job: Job, backend: str, device: str | int | None) -> dict[str, Any]:
    """For this rank's share of the rows."""
    rows = job.rows(settings.batch_size)
    return {
        "batch_size": rows.stop - rows.start,
        "chunk_size": settings.chunk_size,
        "backend": backend,
        "device": device if device is not None or backend not in ("auto", "opencl") else job.device(),
    }


def check_same_network(table: Mapping[str, Any], run: Run, checkpoint: ModelFile) -> None:
    asked, spell = json.loads(json.dumps(plain_table(table)[0])), run.settings.spell
    for part in ("inputs", "layers", "connections"):
        if asked.get(part) != checkpoint.config.get(part):
            sets = f" and {printable(run.settings.spell_vars(run.vars))}" if run.vars else ""
            raise TNNError(
                f"The config's {part} differ from those that this run was started with. Resume with the config "
                f"as it was{sets}, or choose another {spell('out')}."
            )

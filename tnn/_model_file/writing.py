"""Save a network as a model file."""

import json
import os
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import safetensors.numpy

from tnn._config.migration import VERSION
from tnn._engine import BaseNetwork, model_of
from tnn._errors import TNNError, printable, quoted
from tnn._model_file.atomic import write_atomically
from tnn._model_file.contents import CHECKSUM_KEY, DESCRIPTION_KEY, Arrays, Extras, checksum
from tnn._model_file.user_metadata import USER_KEY, plain_metadata


class Snapshotting(Protocol):
    """The part of an optimiser that a file keeps."""

    def _snapshot(self) -> tuple[dict[str, Any], Arrays]: ...


def save(
    net: BaseNetwork,
    path: str | os.PathLike[str],
    optimizer: Snapshotting | None = None,
    extras: Extras | None = None,
    *,
    state: Arrays | None = None,
    batch_size: int | None = None,
) -> None:
    """Write `net` to `path`, whole or not at all.

    `state` and `batch_size` stand in for the network's own, for a rank that saves the rows of all ranks.
    """
    model_of(net).require_whole_weights("be saved")
    if optimizer is not None and not hasattr(optimizer, "_snapshot"):
        raise TNNError(f"optimizer must be a tnn.SGD, a tnn.Adam, a tnn.AdamW or None, not {quoted(optimizer)}.")
    extras = extras or Extras()
    metadata = {key: value for key, value in extras.metadata.items() if key != USER_KEY}
    if of_user := model_of(net).extras.metadata.get(USER_KEY):
        metadata[USER_KEY] = plain_metadata(of_user)
    settings, slots = (None, {}) if optimizer is None else optimizer._snapshot()
    description = {
        "version": VERSION,
        "config": net.config,
        "built_in_types": model_of(net).wiring.built_in_types,
        "seed": net.seed,
        "batch_size": net.batch_size if batch_size is None else batch_size,
        "chunk_size": net.chunk_size,
        "lookahead": model_of(net).options.lookahead,
        "dtype": np.dtype(net.dtype).name,
        "train_steps": net.train_steps,
        "noise_counter": net.noise_counter,
        "optimizer": settings,
        "extras": metadata,
    }
    groups = {
        "params": net.params,
        "statistics": net.statistics,
        "state": net.get_state() if state is None else state,
        "optimizer": slots,
        "extras": extras.arrays,
    }
    tensors = {
        f"{group}/{name}": np.asarray(array, order="C")
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    try:
        data = encode(description, tensors)
    except (TypeError, ValueError, safetensors.SafetensorError) as error:
        raise TNNError(
            f"Cannot save {printable(path)}: {printable(error)}. A model file holds only JSON data and numeric arrays."
        ) from error
    write_atomically(path, data)


def encode(description: Mapping[str, Any], tensors: Arrays) -> bytes:
    """The bytes of a model file."""
    text = json.dumps(description, separators=(",", ":"), default=_plain_number)
    return safetensors.numpy.save({**tensors, CHECKSUM_KEY: checksum(text, tensors)}, {DESCRIPTION_KEY: text})


def _plain_number(value: object) -> object:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"{quoted(value)} is not JSON data")

"""What a model file holds, and the names it is stored under. docs/model-file.md is the specification."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._engine import Extras

Arrays = dict[str, np.ndarray]

# One metadata key only: safetensors writes several in random order, and equal models should be equal files.
DESCRIPTION_KEY = "tnn"
CHECKSUM_KEY = "checksum"
GROUPS = ("params", "statistics", "state", "optimizer", "extras")


@dataclass
class ModelFile:
    """A model file, read into memory."""

    config: dict[str, Any]
    seed: int
    batch_size: int
    chunk_size: int
    lookahead: int | None
    dtype: str
    train_steps: int
    noise_counter: int
    built_in_types: list[str]
    params: Arrays
    statistics: Arrays
    state: Arrays
    optimizer: tuple[dict[str, Any], Arrays] | None
    extras: Extras


def checksum(description: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """The SHA-256 of the description and of every tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(description.encode() + b"\0")
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name}\0{tensor.dtype.name}\0{','.join(map(str, tensor.shape))}\0".encode())
        digest.update(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)

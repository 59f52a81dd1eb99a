"""Read a model file, and say what is wrong with one that is not whole."""

import json
import os
import stat
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from safetensors import SafetensorError, safe_open

from tnn._config.migration import VERSION
from tnn._errors import TNNError, printable, quoted
from tnn._model_file.atomic import as_path
from tnn._model_file.contents import (
    CHECKSUM_KEY,
    DESCRIPTION_KEY,
    GROUPS,
    Arrays,
    Extras,
    ModelFile,
    checksum,
)
from tnn._model_file.migration import migrated
from tnn._model_file.user_metadata import USER_KEY

# How a file of ours goes on after the header's length. It tells a cut-off model from a foreign file.
_OPENING = b'{"__metadata__":{"' + DESCRIPTION_KEY.encode() + b'":'
_NUMPY_TYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "F32", "F64"}


def _is_whole(value: object, least: int) -> TypeGuard[int]:
    return type(value) is int and value >= least


_FIELD_CHECKS = {
    "config": lambda value: isinstance(value, dict),
    "seed": lambda value: type(value) is int,
    "batch_size": lambda value: _is_whole(value, 1),
    "chunk_size": lambda value: _is_whole(value, 1),
    "lookahead": lambda value: value is None or _is_whole(value, 0),
    "dtype": lambda value: value in ("float32", "float64"),
    "train_steps": lambda value: _is_whole(value, 0) and value < 2**63,
    "noise_counter": lambda value: _is_whole(value, 0) and value < 2**63,
    "built_in_types": lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
    "optimizer": lambda value: value is None or isinstance(value, dict),
    "extras": lambda value: isinstance(value, dict) and isinstance(value.get(USER_KEY, {}), dict),
}


def damaged(path: object, cause: str) -> TNNError:
    """The refusal of a file that was a model once."""
    return TNNError(f"{printable(path)} is damaged: {cause}. Copy it again, or use an earlier checkpoint.")


def is_model_path(config: object) -> bool:
    """Whether what is given in place of a config names a saved model."""
    return isinstance(config, str | os.PathLike) and os.fsdecode(config).endswith(".safetensors")


def read(path: str | os.PathLike[str]) -> ModelFile:
    """The contents of a model file, checked against its checksum. No code from the file is run."""
    file = as_path(path)
    try:
        description, tensors = _read_verified(file)
    except OSError as error:
        raise TNNError(
            f"Cannot read the model {printable(file)}: {printable(error.strerror or error)}. Check the path."
        ) from error
    description = migrated(description)
    for name, is_valid in _FIELD_CHECKS.items():
        if name not in description or not is_valid(description[name]):
            raise damaged(file, f"its {name} is missing or wrong ({quoted(description.get(name))})")
    groups = _grouped(file, tensors)
    for name, array in groups["state"].items():
        if array.shape[1:2] != (description["batch_size"],):
            raise damaged(file, f"the carried state {quoted(name)} does not have {description['batch_size']} rows")
    settings = description["optimizer"]
    return ModelFile(
        config=description["config"],
        seed=description["seed"],
        batch_size=description["batch_size"],
        chunk_size=description["chunk_size"],
        lookahead=description["lookahead"],
        dtype=description["dtype"],
        train_steps=description["train_steps"],
        noise_counter=description["noise_counter"],
        built_in_types=description["built_in_types"],
        params=groups["params"],
        statistics=groups["statistics"],
        state=groups["state"],
        optimizer=None if settings is None else (settings, groups["optimizer"]),
        extras=Extras(description["extras"], groups["extras"]),
    )


def _read_verified(path: Path) -> tuple[dict[str, Any], Arrays]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise TNNError(f"{printable(path)} is a folder or a device. Name a model file, such as DIR/best.safetensors.")
    with open(path, "rb") as raw:
        start = raw.read(8 + len(_OPENING))
    try:
        with safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(DESCRIPTION_KEY)
            names = file.keys()
            if text is None:
                raise TNNError(
                    f"{printable(path)} is a safetensors file, but not a TNN model: it describes no network. "
                    "For PyTorch's weights, use tnn.interop.from_torch."
                )
            # The version comes first, since a later one may store and sum its tensors differently.
            description = _parse_description(path, text)
            if any(file.get_slice(name).get_dtype() not in _NUMPY_TYPES for name in names):
                raise damaged(path, "a tensor has a type that TNN never writes")
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, ValueError) as error:
        raise _unreadable(path, start, error) from error
    stored = tensors.pop(CHECKSUM_KEY, None)
    if stored is None or not np.array_equal(stored, checksum(text, tensors)):
        raise damaged(path, "its contents do not match its checksum")
    return description, tensors


def _unreadable(path: Path, start: bytes, error: Exception) -> TNNError:
    if not start:
        return damaged(path, "it is empty")
    if start[8:] == _OPENING:
        return damaged(path, f"it is cut off or its header was changed ({printable(error)[:200]})")
    if start.startswith((b"PK\3\4", b"\x80\2")):
        remedy = "It looks like a zip archive or a pickle; for PyTorch's weights, use tnn.interop.from_torch."
    else:
        remedy = "Give a .safetensors file written by net.save or tnn train."
    return TNNError(f"{printable(path)} is not a TNN model file, or its start is damaged. {remedy}")


def _parse_description(path: Path, text: str) -> dict[str, Any]:
    try:
        description = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its description is not JSON") from error
    version = description.get("version") if isinstance(description, dict) else None
    if not _is_whole(version, 1):
        raise damaged(path, "it has no format version")
    if version > VERSION:
        raise TNNError(
            f"{printable(path)} has format version {quoted(version)}, which is newer than this TNN reads "
            f"(up to version {VERSION}). Upgrade TNN."
        )
    return description


def _grouped(path: Path, tensors: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = {group: {} for group in GROUPS}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        if group not in groups:
            raise damaged(path, f"it holds an unknown tensor, {quoted(key)}")
        groups[group][name] = tensor
    return groups

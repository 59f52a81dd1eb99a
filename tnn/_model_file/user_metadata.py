"""The JSON object that a user keeps with a network, such as a label set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tnn._errors import TNNError, quoted

USER_KEY = "user"  # Among the extras.
_DEEPEST = 100


def plain_metadata(metadata: object) -> dict[str, Any]:
    """A copy, as it will come back from a file."""
    if not isinstance(metadata, Mapping):
        raise TNNError(f'metadata is {quoted(metadata)}. Give a dict, such as {{"labels": ["yes", "no"]}}.')
    return _plain(metadata, ())


def _plain(value: Any, path: tuple[object, ...]) -> Any:
    if len(path) > _DEEPEST:
        raise TNNError(f"metadata nests more than {_DEEPEST} deep. Does it contain itself?")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, number)) for number, item in enumerate(value)]
    where = "metadata" + "".join(f"[{quoted(key)}]" for key in path)
    if not isinstance(value, Mapping):
        raise TNNError(f"{where} is a {type(value).__name__}. Give numbers, strings, booleans, None, lists and dicts.")
    for key in value:
        if not isinstance(key, str):
            raise TNNError(f"{where} has the key {quoted(key)}, but JSON's keys are strings. Use those, or a list.")
    return {key: _plain(item, (*path, key)) for key, item in value.items()}

"""The tensors in a safetensors file."""

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from tnn._errors import TNNError, printable, quoted, require
from tnn._model_file.atomic import as_path
from tnn.interop._torch_reader.names import is_weight_name

_FLOAT_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_FLOAT8_TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


@dataclass
class StoredTensor:
    """Decoded only when NumPy asks, so that a tensor which is not needed cannot stand in the way."""

    name: str
    dtype: str
    shape: list[int]
    data: bytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._decode().reshape(self.shape), dtype)

    def _decode(self) -> np.ndarray:
        if self.dtype in _FLOAT_TYPES:
            return np.frombuffer(self.data, _FLOAT_TYPES[self.dtype])
        if self.dtype == "BF16":  # NumPy lacks this type. It is the upper half of a float32.
            return (np.frombuffer(self.data, "<u2").astype(np.uint32) << 16).view(np.float32)
        if self.dtype in _FLOAT8_TYPES:
            types = require("ml_dtypes", "onnx", "Reading 8-bit floats")
            return np.frombuffer(self.data, getattr(types, _FLOAT8_TYPES[self.dtype]))
        raise TNNError(
            f"The tensor {quoted(self.name)} is of type {self.dtype}, and only floats of 8 to 64 bits convert. "
            "Turn quantised weights into floats first."
        )


def read_safetensors(source: str | os.PathLike[str] | bytes) -> dict[str, StoredTensor]:
    """`source` is a path, or the contents that `safetensors.torch.save` returns."""
    label = "The bytes object" if isinstance(source, bytes) else printable(source)
    try:
        contents = source if isinstance(source, bytes) else as_path(source).read_bytes()
        tensors = {name: StoredTensor(name, **tensor) for name, tensor in safetensors.deserialize(contents)}
    except OSError as error:
        raise TNNError(f"Cannot read {label}: {error.strerror}. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise TNNError(
            f"{label} is not a whole safetensors file ({printable(error)[:200]}). TNN opens no pickles: "
            "for a .pt file, pass torch.load(path, weights_only=True) instead, or torch.jit.load(path) for TorchScript."
        ) from error
    # save_model keeps one name of a shared tensor, and notes the others in the metadata.
    aliases = {
        dropped: tensors[kept]
        for dropped, kept in _metadata(contents).items()
        if kept in tensors and is_weight_name(dropped.rpartition(".")[2])
    }
    return dict(sorted((aliases | tensors).items()))


def _metadata(contents: bytes) -> dict[str, str]:
    """The library has checked the header, but gives the metadata only of a file that it opens itself."""
    return json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")]).get("__metadata__") or {}

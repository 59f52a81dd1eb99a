"""Chooses the backend."""

import os
import warnings
from functools import cache

import numpy as np

from tnn._backends.interface import Backend
from tnn._backends.numpy import NumpyBackend
from tnn._errors import DeviceError, TNNError

BACKENDS = ("auto", "opencl", "numpy")


def open_backend(name: str, device: str | int | None, dtype: np.dtype) -> Backend:
    if dtype != np.float32 and name == "opencl":
        raise TNNError(f'The OpenCL kernels work in float32. For {dtype}, use backend="numpy".')
    if name == "numpy" or dtype != np.float32:
        if device is not None:
            raise TNNError("device= chooses an OpenCL device, but this network runs on NumPy. Leave it out.")
        return NumpyBackend(dtype)
    # Imported late: pyopencl takes a while to load, and NumPy users do not need it.
    from tnn._backends.opencl.devices import choose_device, guard_fork
    from tnn._backends.opencl.shared_memory import backend_for

    guard_fork()
    try:
        chosen = choose_device(device)
    except DeviceError as error:
        if name == "opencl" or device is not None or os.environ.get("TNN_DEVICE", "").strip():
            raise
        _warn_once(f"TNN is running on NumPy, which is many times slower. {error}")
        return NumpyBackend(dtype)
    return backend_for(chosen)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)

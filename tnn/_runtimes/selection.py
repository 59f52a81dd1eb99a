"""The table of runtimes, and the choice among them. Each is imported only when it is opened."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._runtimes.interface import Runtime
from tnn._runtimes.numpy import NumpyRuntime


class Asked(NamedTuple):
    device: str | int | None
    threads: int | None
    dtype: np.dtype


def _native(asked: Asked) -> Runtime:
    from tnn._runtimes.native.runtime import NativeRuntime

    if asked.device not in (None, "") and not _is_cpu(asked.device):
        raise TNNError(f'device={quoted(asked.device)} is for OpenCL, but backend="native" runs on the CPU. Drop one.')
    return NativeRuntime(asked.threads)


def _opencl(asked: Asked) -> Runtime:
    from tnn._runtimes.opencl.devices import choose_device

    device = choose_device(asked.device)  # It imports pyopencl with the settings that TNN needs.
    from tnn._runtimes.opencl.runtime import OpenCLRuntime

    return OpenCLRuntime(device)


def _numpy(asked: Asked) -> Runtime:
    if asked.device is not None:
        raise TNNError("device= chooses a device for kernels, but this network runs on NumPy. Leave it out.")
    return NumpyRuntime(asked.dtype)


RUNTIMES: dict[str, Callable[[Asked], Runtime]] = {"native": _native, "opencl": _opencl, "numpy": _numpy}
BACKENDS = ("auto", *RUNTIMES)
FLOAT32_ONLY = tuple(name for name in RUNTIMES if name != "numpy")


def open_runtime(
    backend: str, device: str | int | None, threads: int | None = None, dtype: np.dtype | None = None
) -> Runtime:
    dtype = np.dtype(dtype or np.float32)
    if dtype != np.float32 and backend in FLOAT32_ONLY:
        raise TNNError(f'The kernels work in float32. For {dtype}, use backend="numpy".')
    if threads is not None and backend not in ("auto", "native"):
        raise TNNError(f"threads= is for the native runtime, but the backend is {quoted(backend)}. Leave it out.")
    if backend == "auto":
        backend = automatic(device) if dtype == np.float32 else "numpy"
    return RUNTIMES[backend](Asked(device, threads, dtype))


def automatic(device: str | int | None) -> str:
    """The runtime for a selector: OpenCL on a GPU or on a device that is named, and otherwise native."""
    from tnn._runtimes.opencl import devices

    wanted = devices.wanted_by(device)[0]
    return "native" if _is_cpu(wanted) or not (wanted or devices.has_gpu()) else "opencl"


def _is_cpu(selector: object) -> bool:
    return str(selector).strip().lower() == "cpu"

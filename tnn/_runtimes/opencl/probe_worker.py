"""The child process that tries one driver. It writes a line of JSON at each step, since any step may be its last.

Its one argument is an `Errand`, as JSON.
"""

import ctypes
import json
import os
import signal
import sys
from typing import NamedTuple

import numpy as np
import pyopencl as cl

_KINDS = {cl.device_type.CPU: "CPU", cl.device_type.GPU: "GPU"}  # Oclgrind claims to be both
_TURNS = 70_000  # One driver ends every loop after 65,535.


class Errand(NamedTuple):
    report: str  # The file to write to.
    seconds: int  # That a step may take.
    skip: int  # devices
    library: str | None
    pyopencl_home: str | None
    source: str  # A file.
    options: str


def visible_devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if "PLATFORM_NOT_FOUND" not in str(error):
            raise
        return []
    devices = []
    for platform in platforms:
        try:
            devices += platform.get_devices()
        except cl.Error as error:
            if error.code != cl.status_code.DEVICE_NOT_FOUND:
                raise
    return devices


def describe(device: cl.Device) -> str:
    """A device's name, kind and driver."""
    platform = device.platform.name.strip().replace("Portable Computing Language", "PoCL")
    return f"{device.name.strip()} ({kind_of(device)}, {platform} {device.driver_version.strip()})"


def kind_of(device: cl.Device) -> str:
    return next((name for bit, name in _KINDS.items() if device.type & bit), "accelerator")


def merit(device: cl.Device) -> list[int]:
    """Larger is better: a GPU, first one with memory of its own; for a CPU, PoCL, which the kernels are tuned on."""
    if kind_of(device) == "GPU":
        return [2, not device.host_unified_memory, device.global_mem_size >> 30]
    return [kind_of(device) == "CPU", "Portable Computing" in device.platform.name, 0]


def run_kernel(device: cl.Device, errand: Errand) -> None:
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    with open(errand.source) as file:
        kernel = cl.Kernel(cl.Program(context, file.read()).build(errand.options), "probe")
    x = np.array([0.1, 1e-7, 1e-4, np.nan, np.inf, -np.inf, *np.linspace(-20, 20, 58)], np.float32)
    y, numbers = np.zeros(321, np.float32), np.arange(-32, 32, dtype=np.int64) * (7 << 33)
    expected = {
        "elementary functions": np.concatenate([np.exp(x), np.tanh(x), np.log1p(np.abs(x)), np.maximum(x, 0)]),
        "local memory after a barrier": x[::-1],
        "a long loop with a compensated sum": x[:1] * _TURNS,
        "64-bit integers": numbers // 7 * _TURNS,
    }
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in (x, y, numbers)]
    threads = min(64, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))
    kernel(queue, (threads,), (threads,), *buffers, np.int32(_TURNS))
    cl.enqueue_copy(queue, y, buffers[1])
    cl.enqueue_copy(queue, numbers, buffers[2])
    results: list[np.ndarray] = [y[:256], y[256:320], y[320:], numbers]
    for (what, right), found in zip(expected.items(), results, strict=True):
        if not np.allclose(found, right, rtol=0 if found is numbers else 1e-5, atol=0, equal_nan=True):
            sys.exit(f"it gives wrong results for {what}")


def main(errand: Errand) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def report(fact: object) -> None:
        with open(errand.report, "a") as file:
            print(json.dumps(fact), file=file)
        if sys.platform != "win32":
            signal.alarm(errand.seconds)  # ends a hung process, even one whose parent has gone

    if errand.pyopencl_home:  # importing pyopencl overwrote it
        os.environ["PYOPENCL_HOME"] = errand.pyopencl_home
    report("started")
    devices = visible_devices()
    if errand.library and not devices:
        try:
            ctypes.CDLL(errand.library)  # OpenCL's loader keeps its reason to itself.
        except OSError as error:
            sys.exit(f"its library does not load: {error}")
    report([(describe(device), kind_of(device), merit(device)) for device in devices])
    for device in devices[errand.skip :]:
        run_kernel(device, errand)
        report("works")
    os._exit(0)


if __name__ == "__main__":
    main(Errand(*json.loads(sys.argv[1])))

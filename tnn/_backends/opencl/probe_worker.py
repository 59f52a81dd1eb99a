"""The child process that tries one driver. It writes a line of JSON at each step, since any step may be its last.

Arguments: the file to report to, the seconds that a step may take, how many devices to skip, and PYOPENCL_HOME.
"""

import json
import os
import signal
import sys

import numpy as np
import pyopencl as cl

_KINDS = {cl.device_type.CPU: "CPU", cl.device_type.GPU: "GPU"}  # Oclgrind claims to be both
_SOURCE = "__kernel void probe(__global float *x) { size_t i = get_global_id(0); x[i] = 3.0f * x[i] + exp(-x[i]); }"


def visible_devices() -> list[cl.Device]:
    devices = []
    for platform in cl.get_platforms():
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


def run_kernel(device: cl.Device) -> None:
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    x = np.linspace(0, 1, 16, dtype=np.float32)
    expected = 3 * x + np.exp(-x)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    cl.Kernel(cl.Program(context, _SOURCE).build("-cl-std=CL1.2"), "probe")(queue, x.shape, (1,), buffer)
    cl.enqueue_copy(queue, x, buffer)
    if not np.allclose(x, expected, rtol=1e-4):
        raise ArithmeticError("a test kernel gave wrong results")


def main(report_path: str, seconds: int, skip: int, pyopencl_home: str) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def report(fact: object) -> None:
        with open(report_path, "a") as file:
            print(json.dumps(fact), file=file)
        if sys.platform != "win32":
            signal.alarm(seconds)  # ends a hung process, even one whose parent has gone

    if pyopencl_home:  # importing pyopencl overwrote it
        os.environ["PYOPENCL_HOME"] = pyopencl_home
    report("started")
    devices = visible_devices()
    report([(describe(device), kind_of(device), merit(device)) for device in devices])
    for device in devices[skip:]:
        run_kernel(device)
        report("works")
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

"""Building OpenCL programs, and keeping their binaries in the cache folder for later processes."""

import contextlib
import os
import threading
import warnings

import pyopencl as cl

from tnn._errors import DeviceError, printable
from tnn._runtimes.cache import read_entry, trim, write_entry
from tnn._runtimes.opencl import options
from tnn._runtimes.opencl.devices import guard_fork
from tnn._runtimes.opencl.drivers import environment, host_settings_kept
from tnn._runtimes.opencl.probe_worker import describe

_lock = threading.Lock()


def compile_source(context: cl.Context, source: str, keeps_subnormals: bool = False) -> cl.Program:
    """`source` built for the context's one device, from the cache if it was built before."""
    guard_fork()
    device = context.devices[0]
    flags = options.build_options(keeps_subnormals)
    settings = describe(device), device.platform.version, device.version, flags
    key = repr((*settings, options.compiler_settings())) + source
    try:
        if is_pocl(device):  # It has a cache of its own, and compiles everything a second time for a binary.
            return _build(cl.Program(context, source), flags)
        if stored := read_entry("kernels", key):
            with contextlib.suppress(cl.Error):  # A driver may disown a binary after an update.
                return _build(cl.Program(context, context.devices, [stored["binary"]]), flags)
        program = _build(cl.Program(context, source), flags)
    except (cl.Error, OSError) as error:
        raise DeviceError(
            f"{printable(describe(device))} could not build a kernel. Check that the temporary folder has room, "
            f'or choose another device from `tnn devices`, or backend="native". The driver said:\n{error}'
        ) from error
    write_entry("kernels", key, {"binary": program.binaries[0]})
    trim("kernels")
    return program


def is_pocl(device: cl.Device) -> bool:
    return "Portable Computing" in device.platform.name


def _build(program: cl.Program, flags: str) -> cl.Program:
    """pyopencl would add the user's options, unsafe ones too, and warn of all that a driver says of a success."""
    with (
        _lock,
        warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
        environment({options.USERS: None} if options.USERS in os.environ else {}),
        host_settings_kept(),
    ):
        return program.build(flags)

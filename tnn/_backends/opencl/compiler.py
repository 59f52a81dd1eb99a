"""Building OpenCL programs, and keeping them in the cache folder for later processes.

For most drivers the cache holds the program's binary. PoCL makes machine code only at a kernel's first launch, for that
work-group size, and asking it for a binary compiles everything a second time. So for PoCL the cache holds the files
that it wrote while this process ran, and a later process puts them back before it builds.
"""

import atexit
import contextlib
import os
import threading
from pathlib import Path

import pyopencl as cl

from tnn._backends.opencl.cache import read_entry, trim, write_entry
from tnn._backends.opencl.devices import describe, guard_fork
from tnn._backends.opencl.drivers import pocl_folder
from tnn._backends.opencl.options import build_options, compiler_settings
from tnn._errors import DeviceError, printable

_lock = threading.Lock()
_pocl_programs: dict[str, tuple[set[Path], set[str]]] = {}  # by key: PoCL's folders for it, and the files in the cache
_owner = os.getpid()


def compile_source(context: cl.Context, source: str) -> cl.Program:
    """`source` built for the context's one device, from the cache if it was built before."""
    global _owner
    guard_fork()
    device, options = context.devices[0], build_options()
    key = repr((describe(device), device.platform.version, device.version, options, compiler_settings())) + source
    try:
        with _lock:
            _owner = os.getpid()
            if "PoCL" in device.platform.version or "pocl" in device.platform.version:
                return _build_on_pocl(context, source, options, key)
            return _build_from_binary(context, source, options, key)
    except (cl.Error, OSError) as error:
        raise DeviceError(
            f"{printable(describe(device))} could not build a kernel. Check that the temporary folder has room, "
            f'or choose another device from `tnn devices`, or backend="numpy". The driver said:\n{error}'
        ) from error


def _build(program: cl._cl._Program, options: str) -> cl.Program:
    """pyopencl's own `build` adds options from the environment, and warns of all that a driver says of a success."""
    try:
        program._build(options=options.encode(), devices=None)
    except cl.Error as error:
        raise cl.RuntimeError("\n".join([str(error), *(log for _, log in program._get_build_logs())])) from error
    return cl.Program(program)


def _build_from_binary(context: cl.Context, source: str, options: str, key: str) -> cl.Program:
    if stored := read_entry("kernels", key):
        with contextlib.suppress(cl.Error):  # a driver may disown a binary after an update
            return _build(cl._cl._Program(context, context.devices, [stored["binary"]]), options)
    program = _build(cl._cl._Program(context, source), options)
    write_entry("kernels", key, {"binary": program.binaries[0]})
    trim("kernels")
    return program


def _build_on_pocl(context: cl.Context, source: str, options: str, key: str) -> cl.Program:
    if key in _pocl_programs:
        return _build(cl._cl._Program(context, source), options)
    root = pocl_folder()
    before = set(root.glob("*/*"))
    stored = read_entry("kernels", key)
    for name, data in stored.items():
        if ".." not in name and not os.path.isabs(name) and not (root / name).exists():
            draft = root / f"draft{os.getpid()}"  # a full disk must not leave PoCL half a file
            draft.write_bytes(data)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            draft.rename(root / name)
    program = _build(cl._cl._Program(context, source), options)
    _pocl_programs[key] = set(root.glob("*/*")) - before, set(stored)
    return program


@atexit.register
def keep_built_kernels() -> None:
    """Put what PoCL has compiled so far into the cache."""
    if os.getpid() != _owner:
        return
    with _lock, contextlib.suppress(OSError):
        wrote = False
        for key, (folders, kept) in _pocl_programs.items():
            files = {
                file.relative_to(folder.parents[1]).as_posix(): file
                for folder in folders
                for file in [*folder.glob("program.bc"), *folder.glob("*/*/*.so")]
            }
            if files.keys() - kept:
                wrote |= write_entry("kernels", key, {name: file.read_bytes() for name, file in files.items()})
                kept.update(files)
        if wrote:
            trim("kernels")

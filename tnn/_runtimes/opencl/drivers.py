"""Finding the installed OpenCL drivers, and starting OpenCL with only some of them.

The loader opens every driver it knows of at the first call, so one that crashes takes the others with it. It also knows
of too few. TNN therefore makes its own list, and shows the loader a folder that names only the drivers it wants.
"""

import contextlib
import ctypes
import importlib.util
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path

SYSTEM = "the system's OpenCL"
"""Stands for all drivers at once, where they cannot be told apart: on macOS and Windows, and under Oclgrind."""

VENDOR_FOLDERS = (f"{sys.prefix}/etc/OpenCL/vendors", "/etc/OpenCL/vendors", "/run/opengl-driver/etc/OpenCL/vendors")
# Containers are often given NVIDIA's library without the nvidia.icd that announces it.
NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/local/nvidia/lib64")
_SIGACTION_BYTES = 512  # More than the struct takes on any system.


def find_drivers() -> list[str]:
    """The drivers' libraries. Those that the user installed come before the PoCL wheel's, which is old."""
    if sys.platform != "linux" or "oclgrind" in os.environ.get("LD_PRELOAD", ""):
        return [SYSTEM]
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
    if chosen := os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH"):
        libraries += _announced(chosen)
    else:
        libraries += [library for folder in VENDOR_FOLDERS if os.path.isdir(folder) for library in _announced(folder)]
        if not any("libnvidia-opencl" in library for library in libraries):
            folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *LIBRARY_FOLDERS]
            libraries += list(filter(os.path.exists, (os.path.join(folder, NVIDIA_LIBRARY) for folder in folders)))[:1]
    return list(dict.fromkeys(filter(None, libraries + wheel_drivers()))) or [SYSTEM]


def wheel_drivers() -> list[str]:
    if not ((pyopencl := importlib.util.find_spec("pyopencl")) and pyopencl.origin):
        return []
    bundled = os.path.join(os.path.dirname(pyopencl.origin), ".libs")
    return _announced(bundled) if os.path.isdir(bundled) else []


def _announced(place: str) -> list[str]:
    """The libraries that a folder of .icd files, one such file or a library's own path stands for."""
    if os.path.isdir(place):
        files = sorted(Path(place).glob("*.icd"))
    elif place.endswith(".icd"):
        files = [Path(place) if os.path.exists(place) else Path("/etc/OpenCL/vendors", place)]
    else:
        return [place]
    libraries = []
    for file in files:
        with contextlib.suppress(OSError, ValueError, IndexError):  # the loader skips unreadable files too
            library = file.read_text().strip().splitlines()[0]
            libraries.append(str((file.parent / library).resolve()) if (file.parent / library).is_file() else library)
    return libraries


@contextlib.contextmanager
def loader_settings(libraries: Sequence[str]) -> Iterator[dict[str, str | None]]:
    """The environment under which OpenCL starts with just these drivers. None means unset."""
    if SYSTEM in libraries:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="tnn-opencl-") as vendors:
        for number, library in enumerate(libraries):
            Path(vendors, f"{number:03}.icd").write_text(f"{library}\n")
        # The wheel's loader adds the drivers in PYOPENCL_HOME/.libs, and older ones crash if that is unset.
        Path(vendors, ".libs").mkdir()
        yield {"OCL_ICD_VENDORS": vendors, "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": vendors}


@contextlib.contextmanager
def environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    """For what takes its settings no other way. The variables are as they were afterwards."""
    earlier = {name: os.environ.get(name) for name in settings}
    _set_environment(settings)
    try:
        yield
    finally:
        _set_environment(earlier)


@contextlib.contextmanager
def host_settings_kept() -> Iterator[None]:
    """A driver and its compiler set signal handlers and variables, where Python's `signal` and `os` do not see them."""
    if sys.platform == "win32":
        yield
        return
    library = ctypes.CDLL(None)
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in signal.valid_signals()}
    actions = {number: action for number, action in actions.items() if library.sigaction(number, None, action) == 0}
    before = _variables_in(library)
    try:
        yield
    finally:
        for number, action in actions.items():
            library.sigaction(number, action, None)
        for name, _ in _variables_in(library).items() - before.items():
            os.putenv(name, before[name]) if name in before else os.unsetenv(name)


def _variables_in(library: ctypes.CDLL) -> dict[bytes, bytes]:
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(library, "environ")
    return dict(entry.partition(b"=")[::2] for entry in takewhile(bool, map(entries.__getitem__, count())))


def _set_environment(settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

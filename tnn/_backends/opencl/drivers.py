"""Finding the installed OpenCL drivers, and starting OpenCL with only some of them.

The loader opens every driver it knows of at the first call, so one that crashes takes the others with it. It also knows
of too few. TNN therefore makes its own list, and shows the loader a folder that names only the drivers it wants.
"""

import contextlib
import functools
import glob
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tnn._backends.opencl.cache import cache_folder
from tnn._errors import DeviceError

SYSTEM = "the system's OpenCL"
"""Stands for all drivers at once, where they cannot be told apart: on macOS and Windows, and under Oclgrind."""

VENDOR_FOLDERS = (f"{sys.prefix}/etc/OpenCL/vendors", "/etc/OpenCL/vendors", "/run/opengl-driver/etc/OpenCL/vendors")
# Containers are often given NVIDIA's library without the nvidia.icd that announces it.
NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/local/nvidia/lib64")
_SCRATCH_PREFIX = "tnn-opencl-"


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


def loader_settings(libraries: Sequence[str], pocl_cache: Path) -> dict[str, str | None]:
    """The environment under which OpenCL starts with just these drivers. None means unset."""
    settings: dict[str, str | None] = {"POCL_CACHE_DIR": str(pocl_cache), "POCL_KERNEL_CACHE": "1"}
    if SYSTEM not in libraries:
        vendors = tempfile.mkdtemp(dir=scratch_folder())
        for number, library in enumerate(libraries):
            Path(vendors, f"{number:03}.icd").write_text(f"{library}\n")
        # The wheel's loader adds the drivers in PYOPENCL_HOME/.libs, and older ones crash if that is unset.
        Path(vendors, ".libs").mkdir()
        settings |= {"OCL_ICD_VENDORS": vendors, "OCL_ICD_FILENAMES": None, "PYOPENCL_HOME": vendors}
    return settings


@contextlib.contextmanager
def loading_only(libraries: Sequence[str], more_settings: dict[str, str]) -> Iterator[None]:
    """Inside this, the process's first OpenCL calls load just these drivers. pyopencl must be imported already."""
    settings = loader_settings(libraries, pocl_folder()) | more_settings
    earlier = {name: os.environ.get(name) for name in settings}
    _set_environment(settings)
    try:
        yield
    finally:
        _set_environment(earlier)


def _set_environment(settings: dict[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def pocl_folder() -> Path:
    """Where PoCL compiles. It aborts on a cache that is damaged or unwritable, so each process gives it a new one."""
    folder = scratch_folder() / "pocl"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def scratch_folder() -> Path:
    """A folder of this process's own, from which programs may be run."""
    for find_parent in (tempfile.gettempdir, cache_folder):
        with contextlib.suppress(OSError):
            if (parent := find_parent()) is None:
                continue
            os.makedirs(parent, exist_ok=True)
            if sys.platform == "linux" and os.statvfs(parent).f_flag & os.ST_NOEXEC:
                continue
            folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent)).absolute()
            _claim_and_sweep(folder)
            return folder
    raise DeviceError("OpenCL needs a writable folder that is not mounted noexec. Point TMPDIR at one.")


def _claim_and_sweep(folder: Path) -> None:
    """Lock `folder` for this process's life, and remove those of processes that have ended.

    A process cannot remove its own: a driver's thread may still be compiling there as it exits.
    """
    if sys.platform == "win32":
        return
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    for other in glob.glob(f"{glob.escape(str(folder.parent))}/{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            status = os.lstat(other)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 10:  # a newer one may not be locked yet
                handle = os.open(other, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)

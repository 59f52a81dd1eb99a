"""Replace a file so that a crash, a kill or a full disk leaves the old file or the new one, never a mixture."""

import glob
import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tnn._errors import TNNError, printable, quoted

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_SUFFIX = ".partial"


def as_path(path: object) -> Path:
    """A user's file name as a Path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)) or not name:
        raise TNNError(f"{quoted(path)} is not a file name. Give a string or a pathlib.Path.")
    return Path(name)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Put `data` at `path` and on the disk. A symbolic link is followed, and permissions are kept."""
    target = Path(os.path.realpath(as_path(path)))
    # Shortened, so that the temporary name is legal wherever the target's is.
    prefix = f".{target.name[:50]}."
    try:
        if target.exists() and not target.is_file():
            raise TNNError(f"Cannot write {printable(path)}: it is a folder or a device. Give the name of a file.")
        if not target.parent.is_dir():
            raise TNNError(f"Cannot write {printable(path)}: its folder does not exist. Create the folder first.")
        _remove_abandoned(target.parent, prefix)
        while not _write_beside(target, target.with_name(prefix + secrets.token_hex(8) + _SUFFIX), data):
            pass
    except OSError as error:
        raise TNNError(
            f"Cannot write {printable(path)}: {error.strerror or error}. Any earlier file of that name is intact. "
            "Check the free space and the folder's permissions, or choose another place."
        ) from error
    _sync_folder(target.parent)


def _write_beside(target: Path, temporary: Path, data: bytes) -> bool:
    """False if another writer swept `temporary` away in the instant before it was locked."""
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # Some network file systems have no locks; nothing is swept there.
                lock_file(file, wait=True)
            if not temporary.exists():
                return False
            with suppress(OSError):  # There may be no earlier file, or no permissions on this file system.
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file. Elsewhere, hold the lock to the end.
                file.close()
            os.replace(temporary, target)
    finally:
        with suppress(OSError):
            temporary.unlink()
    return True


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete the temporary files of killed writers. A living writer holds a lock on its own."""
    for temporary in folder.glob(glob.escape(prefix) + "[0-9a-f]" * 16 + _SUFFIX):
        with suppress(OSError), open(temporary, "r+b") as file:
            lock_file(file, wait=False)
            if sys.platform == "win32":  # It refuses to delete a file that anyone has open, which is the lock.
                file.close()
            temporary.unlink()


def lock_file(file: BinaryIO, *, wait: bool) -> None:
    """Lock it until it is closed. Without `wait`, raise BlockingIOError if another has locked it."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _sync_folder(folder: Path) -> None:
    """Make the new name survive a power cut, where the system lets a folder be synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

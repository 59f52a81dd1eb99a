"""Replace a file so that a crash, a kill or a full disk leaves the old file or the new one, never a mixture."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tnn._errors import TNNError, printable, quoted
from tnn._model_file.locks import locked

PathLike = str | os.PathLike[str]

_SUFFIX = ".partial"


def as_path(path: object) -> Path:
    """A user's file name as a Path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)) or not name:
        raise TNNError(f"{quoted(path)} is not a file name. Give a string or a pathlib.Path.")
    return Path(name)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Put `data` at `path` and on the disk. A symbolic link is followed, and permissions are kept."""
    write_together({path: data})


def write_together(files: Mapping[Any, bytes], makes_folder: bool = False) -> None:
    """The same for several, of which none is replaced until all are written."""
    with ExitStack() as stack:
        for path, data in files.items():
            stack.enter_context(_replacing(path, data, makes_folder))


@contextmanager
def _replacing(path: PathLike, data: bytes, makes_folder: bool) -> Iterator[None]:
    target = Path(os.path.realpath(as_path(path)))
    # Shortened, so that the temporary name is legal wherever the target's is.
    prefix = f".{target.name[:50]}." if len(target.name) <= 50 else f".{target.name[:40]}{target.name[-10:]}."
    try:
        if target.exists() and not target.is_file():
            raise TNNError(f"Cannot write {printable(path)}: it is a folder or a device. Give the name of a file.")
        if makes_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        if not target.parent.is_dir():
            raise TNNError(f"Cannot write {printable(path)}: its folder does not exist. Create the folder first.")
        with locked(target.with_name(prefix + "lock"), wait=True) as is_alone:
            for abandoned in target.parent.glob(glob.escape(prefix) + "[0-9a-f]" * 16 + _SUFFIX) if is_alone else ():
                with suppress(OSError):
                    abandoned.unlink()
            yield from _write_beside(target, target.with_name(prefix + secrets.token_hex(8) + _SUFFIX), data)
    except OSError as error:
        raise TNNError(
            f"Cannot write {printable(path)}: {error.strerror or error}. Any earlier file of that name is intact. "
            "Check the free space and the folder's permissions, or choose another place."
        ) from error
    _sync_folder(target.parent)


def _write_beside(target: Path, temporary: Path, data: bytes) -> Iterator[None]:
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):  # There may be no earlier file, or no permissions on this file system.
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Make the new name survive a power cut, where the system lets a folder be synced."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

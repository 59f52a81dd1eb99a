"""One run to a folder. The system holds the lock for the process, so it ends with the process, however that dies."""

import os
import platform
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tnn._errors import TNNError, printable
from tnn._model_file.atomic import lock_file
from tnn._training.wording import Spelling, flag

_ATTEMPTS = 20


class FolderLock:
    """Makes the folder if need be. On release, it leaves behind nothing that it made and the run did not use."""

    def __init__(self, folder: Path, spell: Spelling = flag) -> None:
        self._shown, self._remedy = printable(folder), f"Choose another {spell('out')}"
        # A file, since NFS does not pass a lock on a folder to other hosts.
        self._path = folder.absolute() / ".lock"
        self._file: BinaryIO | None = None
        self._made_folders: list[Path] = []

    def hold(self) -> None:
        """Take the lock, or take it again if its file has been deleted. Refuse if another run has it."""
        attempts = 0
        # A run that is leaving may delete the file, or the folder, at any point in here.
        while not self._is_held():
            attempts += 1
            try:
                self._take()
            except OSError as error:
                if not isinstance(error, FileNotFoundError) or attempts >= _ATTEMPTS:
                    raise TNNError(f"Cannot write in {self._shown}: {error.strerror}. {self._remedy}.") from error

    def release(self) -> None:
        if self._is_held():
            with suppress(OSError):
                self._path.unlink()  # before closing, or it might be the next run's lock that is deleted
        self._close()
        for folder in self._made_folders:
            with suppress(OSError):
                folder.rmdir()

    def _take(self) -> None:
        self._close()
        self._made_folders += [folder for folder in self._path.parents if not folder.exists()]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._file = self._open()
        try:
            lock_file(file, wait=False)
        except BlockingIOError:
            owner = printable(file.read(200).decode(errors="replace"))
            self._close()
            raise TNNError(
                f"{self._shown} is in use by another run{owner and f' ({owner})'}. "
                f"{self._remedy}, or stop that run first."
            ) from None
        except OSError as error:
            warnings.warn(
                f"{self._shown} cannot be locked ({error.strerror}), so take care that no other run is given it.",
                stacklevel=1,
            )
        with suppress(OSError):  # This only adds to the refusal above.
            file.truncate(0)
            file.write(f"process {os.getpid()} on {platform.node()}".encode())

    def _open(self) -> BinaryIO:
        try:
            return os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        except PermissionError:
            if not self._path.exists():
                raise
            return open(self._path, "rb", buffering=0)  # another user's, in a shared folder

    def _is_held(self) -> bool:
        try:
            return self._file is not None and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except OSError:
            return False

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

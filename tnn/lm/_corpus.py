"""The files that make up one text, and the order they are read in."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import BinaryIO

from tnn._errors import TNNError, printable, quoted
from tnn._model_file.atomic import PathLike, as_path
from tnn.lm._unpacking import Source, is_hidden, reading, unpack

Paths = PathLike | Iterable[PathLike]

STANDARD_INPUT = "-"


class Corpus:
    """Files and folders in the order given. A folder stands for all files beneath it, in the order of their names."""

    def __init__(self, paths: Paths) -> None:
        self._given = _listed(paths)
        self.folders = [Path(path) for path in self._given if path != STANDARD_INPUT and os.path.isdir(path)]
        self.files: list[Path | str] = []
        for path in self._given:
            self.files += [path] if isinstance(path, str) else _files_of(path)
        if self.files.count(STANDARD_INPUT) > 1:
            raise TNNError("Standard input can be read only once. Give - once.")
        self._names_read: list[str] = []

    def __str__(self) -> str:
        return _abridged([printable(path) for path in self._given], " + ")

    def sources(self) -> Iterator[Source]:
        """Each plain file, unpacked. Read it before asking for the next."""
        self._names_read = []
        for path in self.files:
            name = "standard input" if path == STANDARD_INPUT else printable(path)
            with reading(name), _open(path) as file, closing(unpack(name, file)) as sources:
                for source in sources:
                    self._names_read.append(source.name)
                    yield source

    def origin(self) -> str:
        """For people to check: the files that were read, where there were several."""
        names = self._names_read
        return f"{len(names):,} files ({_abridged(names, ', ')})" if len(names) > 1 else ""


def as_corpus(paths: Paths | Corpus) -> Corpus:
    return paths if isinstance(paths, Corpus) else Corpus(paths)


def _listed(paths: Paths) -> list[Path | str]:
    if isinstance(paths, Set | Mapping):
        raise TNNError(f"The order of the files matters, so give a list, not a {type(paths).__name__}. Try sorted().")
    if hasattr(paths, "read"):
        raise TNNError(f"{quoted(paths)} is not a file name. Give the file's path, not the open file.")
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: list[object] = [paths] if is_one else list(paths)  # type: ignore[arg-type]
    if not given:
        raise TNNError("The list of files is empty. Give at least one file or folder.")
    return [STANDARD_INPUT if isinstance(path, str) and path == STANDARD_INPUT else as_path(path) for path in given]


def _files_of(path: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    with reading(printable(path)):
        if not stat.S_ISDIR(path.stat().st_mode):  # So a missing file is refused before the others are read.
            return [path]
        files = []
        for folder, folders, names in os.walk(path, onerror=fail, followlinks=True):
            folders[:] = [name for name in folders if not is_hidden(name)]
            for file in (Path(folder, name) for name in names if not is_hidden(name)):
                if not file.is_file():
                    raise TNNError(
                        f"{printable(file)} is a pipe, a device, or a link that leads nowhere or in a circle. "
                        "Move it out of the folder, or name the files."
                    )
                files.append(file)
    if not files:
        raise TNNError(f"The folder {printable(path)} holds no files, or only hidden ones. Give one with text in it.")
    return sorted(files, key=lambda file: file.parts)


def _open(path: Path | str) -> AbstractContextManager[BinaryIO]:
    if path != STANDARD_INPUT:
        return open(path, "rb")
    stream = getattr(sys.stdin, "buffer", None)
    if stream is None or stream.closed:
        raise TNNError("Standard input is closed. Pipe the text in, or give a file's path in place of -.")
    return nullcontext(stream)


def _abridged(names: list[str], separator: str) -> str:
    return separator.join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])

"""Taking files out of compressions and archives, or refusing those as what they are."""

import gzip
import io
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import filetype

from tnn._errors import TNNError, printable

_COMPRESSIONS, _ARCHIVES = ("gz", "bz2", "xz", "lzma"), ("tar", "zip")
_UNREAD = {"zst": "Zstandard", "lz4": "LZ4", "7z": "7-Zip", "rar": "RAR", "Z": "compress", "lzo": "lzop", "lz": "lzip"}
NOT_TEXT = {"pdf": "a PDF document", "doc": "an office document", "sqlite": "a database", "png": "a picture"}
NOT_TEXT |= {"jpg": "a picture", "parquet": "a Parquet table", "pickle": "a Python pickle"}
_KINDS = [kind for name in (*_ARCHIVES, *_COMPRESSIONS, *_UNREAD, *NOT_TEXT) if (kind := filetype.get_type(ext=name))]
_UNKNOWN_TO_FILETYPE = {"lzma": rb"(?s)]\0\0.{8}(\0\0|\xff\xff)", "parquet": b"PAR1\x15", "pickle": b"\x80[\4\5]\x95"}

_MAX_DEPTH = 8  # An archive can be made to hold itself.
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_OFFICE_MEMBERS = ("[Content_Types].xml", "META-INF/manifest.xml", "META-INF/container.xml")


class Source(NamedTuple):
    name: str
    file: io.BufferedReader
    kind: str | None  # The usual extension of its format, which is told from its first bytes.


def unpack(name: str, stream: Any, depth: int = 0) -> Generator[Source, None, None]:
    """The plain files within a file, or else the file itself. Read each before asking for the next."""
    file = io.BufferedReader(stream)  # Its first look fills the buffer, even from a pipe.
    try:
        with reading(name):
            head = file.peek()
            known = (kind for kind, start in _UNKNOWN_TO_FILETYPE.items() if re.match(start, head))
            kind = found.extension if (found := filetype.match(head, _KINDS)) else next(known, None)
            if kind in _UNREAD:
                raise TNNError(
                    f"{name} is packed with {_UNREAD[kind]}, which TNN does not read. Unpack it first, or pipe it in."
                )
            if kind not in (*_COMPRESSIONS, *_ARCHIVES):
                yield Source(name, file, kind)
            elif depth == _MAX_DEPTH:
                raise TNNError(f"{name} is packed more than {_MAX_DEPTH} times over. Unpack it first.")
            elif kind in _COMPRESSIONS:
                with gzip.open(file) if kind == "gz" else io.BufferedReader(_Streams(file, kind)) as content:
                    yield from unpack(name, content, depth + 1)
            else:
                with _seekable(file, is_packed=depth > 0) as whole:
                    for member, content in (_zip_members if kind == "zip" else _tar_members)(name, whole):
                        yield from unpack(f"{name}:{printable(member)}", content, depth + 1)
    finally:
        file.detach()  # Standard input stays open.


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a failure to read into a refusal that names the file."""
    try:
        yield
    except (TNNError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has exceptions of its own, and damage can raise nearly any.
        if isinstance(error, OSError) and error.strerror:
            remedy = "Check the path, and that TMPDIR has room if it is an archive"
            raise TNNError(f"Cannot read {name}: {error.strerror}. {remedy}.") from error
        if isinstance(error, RuntimeError | ImportError):  # A password, or a method that this Python lacks.
            raise TNNError(f"Cannot unpack {name}: {printable(error)}. Unpack it first.") from error
        raise TNNError(f"{name} is cut off or damaged ({printable(error)}). Copy it again.") from error


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is the system's, and no part of a corpus."""
    return name in _CLUTTER or (name.startswith(".") and name != "..")


class _Streams(io.RawIOBase):
    """Parallel compressors write many streams to a file. `bz2.open` and `lzma.open` end quietly at a damaged one."""

    def __init__(self, file: IO[bytes], kind: str) -> None:
        # Imported only now, since Python is often built without them.
        self._new = import_module("bz2").BZ2Decompressor if kind == "bz2" else import_module("lzma").LZMADecompressor
        self._packed, self._stream = iter(lambda: file.read(1 << 16), b""), self._new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                unpadded = (more.lstrip(b"\0") for part in ([self._stream.unused_data], self._packed) for more in part)
                if not (data := next(filter(None, unpadded), b"")):
                    return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (data := next(self._packed, b"")):
                raise EOFError("it ends in the middle of a stream")
            if plain := self._stream.decompress(data, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)


def _zip_members(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    with zipfile.ZipFile(file) as archive:
        members = [member.filename for member in archive.infolist() if not member.is_dir()]
        if any(member in members for member in _OFFICE_MEMBERS):
            raise TNNError(f"{name} is an office document or an e-book, not text. Save it as plain text.")
        yield from _in_order(name, members, archive.open)


def _tar_members(name: str, file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = {str(PurePosixPath(member.name)): member for member in archive if not member.isdir()}
        # tarfile takes a missing or damaged header for the end, and would drop the files after it.
        file.seek(archive.offset)
        if {any(block) for block in iter(lambda: file.read(tarfile.RECORDSIZE), b"")} != {False}:
            raise EOFError(f"it does not end where its list of files does, at byte {archive.offset}")
        yield from _in_order(name, members, lambda member: archive.extractfile(members[member]) or io.BytesIO())


def _in_order(name: str, members: Iterable[str], open_member: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    """An archive's files, chosen and ordered as they would be in the folder that it unpacks to."""
    parts = {member: PurePosixPath(member).parts for member in members}
    if not (visible := [member for member in parts if not any(map(is_hidden, parts[member]))]):
        raise TNNError(f"{name} is an archive with no files, or only hidden ones. Give one with text.")
    return ((member, open_member(member)) for member in sorted(visible, key=parts.__getitem__))


@contextmanager
def _seekable(file: IO[bytes], is_packed: bool) -> Iterator[IO[bytes]]:
    """Members are not read in their stored order, and each step back in compressed data would start it again."""
    with ExitStack() as stack:
        if is_packed or not file.seekable():
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        yield file

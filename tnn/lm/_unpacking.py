"""Taking files out of compressions and archives, or refusing those as what they are."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from tnn._errors import TNNError, printable
from tnn.lm._decompression import COMPRESSIONS, decompressed
from tnn.lm._signatures import packing_of
from tnn.lm._source import Source, damaged, reading

_UNPACKERS = {
    "Zstandard": "zstd -d",
    "LZ4": "lz4 -d",
    "compress (.Z)": "gzip -d",
    "lzip": "lzip -d",
    "lzop": "lzop -d",
    "7-Zip": "7z x",
    "RAR": "unrar x",
}
_MAX_DEPTH = 8  # An archive can be made to hold itself.
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_OFFICE_MEMBERS = ("[Content_Types].xml", "META-INF/manifest.xml", "META-INF/container.xml")
_ENCRYPTED = 1  # a bit of a zip member's flags


def unpack(source: Source, depth: int = 0) -> Iterator[Source]:
    """The plain files within a file, or else the file itself. Read each before asking for the next."""
    packing = packing_of(source.head)
    if packing is None:
        yield source
        return
    if depth == _MAX_DEPTH:
        raise TNNError(f"{source.name} is packed more than {_MAX_DEPTH} times over. Unpack it first.")
    if packing in COMPRESSIONS:
        contents: Iterable[Source] = [decompressed(source, packing)]
    elif packing in ("zip", "tar"):
        contents = _zip_members(source) if packing == "zip" else _tar_members(source)
    else:
        command = f" ({_UNPACKERS[packing]})" if packing in _UNPACKERS else ""
        raise TNNError(
            f"{source.name} is packed with {packing}, a compression or archive format that TNN does not read. "
            f"Unpack it first{command}, or pack the text with gzip, bzip2, xz, zip or tar."
        )
    for content in contents:
        yield from unpack(content, depth + 1)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is the system's, and no part of a corpus."""
    return name in _CLUTTER or (name.startswith(".") and name != "..")


def _zip_members(source: Source) -> Iterator[Source]:
    with _seekable(source) as file, reading(source.name, "zip"), zipfile.ZipFile(file) as archive:
        members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
        if any(name in members for name in _OFFICE_MEMBERS):
            raise TNNError(f"{source.name} is an office document or an e-book, not text. Save it as plain text.")
        if any(member.flag_bits & _ENCRYPTED for member in members.values()):
            raise TNNError(f"{source.name} is a zip archive with a password. Unpack it first.")
        try:
            yield from _members(source, "zip", members, archive.open)
        except NotImplementedError as error:
            raise TNNError(
                f"{source.name} is a zip archive that TNN cannot unpack ({error}). Unpack it first."
            ) from error


def _tar_members(source: Source) -> Iterator[Source]:
    def open_member(name: str) -> IO[bytes]:
        try:
            content = archive.extractfile(members[name])
        except (KeyError, RecursionError):
            content = None
        if content is None:
            raise TNNError(f"{source.name}:{printable(name)} is a device, or a link to no file. Unpack the archive.")
        return content

    with _seekable(source) as file, reading(source.name, "tar"), tarfile.open(fileobj=file, mode="r:") as archive:
        members = {str(PurePosixPath(member.name)): member for member in archive if not member.isdir()}
        # tarfile takes a missing or damaged header for the end, and would drop the files after it.
        file.seek(archive.offset)
        padding = iter(lambda: file.read(tarfile.RECORDSIZE), b"")
        if {any(block) for block in padding} != {False}:
            raise damaged(source.name, "tar", f"it does not end where its list of files does, at byte {archive.offset}")
        yield from _members(source, "tar", members, open_member)


def _members(
    archive: Source, packing: str, names: Iterable[str], open_member: Callable[[str], IO[bytes]]
) -> Iterator[Source]:
    """An archive's files, chosen and ordered as they would be in the folder that it unpacks to."""
    parts = {name: PurePosixPath(name).parts for name in names}
    visible = [name for name in parts if not any(map(is_hidden, parts[name]))]
    if not visible:
        raise TNNError(f"{archive.name} is an archive with no files, or only hidden ones. Give one with text.")
    for name in sorted(visible, key=parts.__getitem__):
        with open_member(name) as file:
            yield Source(f"{archive.name}:{printable(name)}", file, packing)


@contextmanager
def _seekable(source: Source) -> Iterator[Any]:
    """Members are not read in their stored order, and each step back in compressed data would start it again."""
    if source.packing is None and source.file.seekable() and source.file.tell() == len(source.head):
        source.file.seek(0)
        yield source.file
        return
    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            yield copy
    except OSError as error:
        raise TNNError(
            f"Cannot unpack {source.name} into a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room, or unpack it first."
        ) from error

"""The compressions that Python's own library reads."""

import gzip
import importlib
import io
from collections.abc import Callable
from typing import Any

from tnn._errors import TNNError
from tnn.lm._source import Source

# Imported when needed, since Python is often built without them.
_DECOMPRESSORS = {
    "bzip2": ("bz2", "BZ2Decompressor"),
    "xz": ("lzma", "LZMADecompressor"),
    "lzma": ("lzma", "LZMADecompressor"),
}
COMPRESSIONS = ("gzip", *_DECOMPRESSORS)
_READ_BYTES = 1 << 16


def decompressed(source: Source, compression: str) -> Source:
    if compression == "gzip":
        return Source(source.name, gzip.GzipFile(fileobj=source, mode="rb"), compression)
    module, name = _DECOMPRESSORS[compression]
    try:
        make_decompressor = getattr(importlib.import_module(module), name)
    except ImportError:
        raise TNNError(
            f"{source.name} is packed with {compression}, and this Python was built without {module}. Unpack it first."
        ) from None
    return Source(source.name, io.BufferedReader(_JoinedStreams(source, make_decompressor)), compression)


class _JoinedStreams(io.RawIOBase):
    """Parallel compressors write many streams to a file. `bz2.open` and `lzma.open` end quietly at a damaged one."""

    def __init__(self, source: Source, make_decompressor: Callable[[], Any]) -> None:
        self._source, self._make_decompressor = source, make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                if not (data := self._start_of_next_stream()):
                    return 0
                self._decompressor = self._make_decompressor()
            elif self._decompressor.needs_input and not (data := self._source.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if plain := self._decompressor.decompress(data, len(buffer)):
                buffer[: len(plain)] = plain
                return len(plain)

    def _start_of_next_stream(self) -> bytes:
        data = self._decompressor.unused_data.lstrip(b"\0")  # Zeros may pad a stream.
        while not data and (more := self._source.read(_READ_BYTES)):
            data = more.lstrip(b"\0")
        return data

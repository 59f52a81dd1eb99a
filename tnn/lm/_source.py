"""A stream of bytes that knows its name, and whose start can be looked at even in a pipe."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tnn._errors import TNNError, printable
from tnn.lm._signatures import HEAD_BYTES


class Source(io.BufferedIOBase):
    """`packing` is the compression or archive that `file` takes its bytes out of, if any."""

    def __init__(self, name: str, file: IO[bytes] | io.BufferedIOBase, packing: str | None = None) -> None:
        self.name, self.file, self.packing = name, file, packing
        self._unread = b""
        self.head = self._unread = self.read(HEAD_BYTES)

    def read(self, size: int | None = -1, /) -> bytes:
        assert size is not None and size >= 0, "a corpus is never held whole"
        taken, self._unread = self._unread[:size], self._unread[size:]
        with reading(self.name, self.packing):
            return taken + self.file.read(size - len(taken))


@contextmanager
def reading(name: str, packing: str | None = None) -> Iterator[None]:
    """Turn a failure to read into a refusal that names the file."""
    try:
        yield
    except (TNNError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has exceptions of its own, and damage can raise nearly any.
        if packing is not None:
            raise damaged(name, packing, error) from error
        if not isinstance(error, OSError):
            raise
        raise TNNError(f"Cannot read {name}: {error.strerror or error}. Give the path of a text file.") from error


def damaged(name: str, packing: str, cause: object) -> TNNError:
    article = "an" if packing in ("xz", "lzma") else "a"
    return TNNError(
        f"{name} is {article} {packing} file that is cut off or damaged ({printable(cause)}). Copy it again."
    )

"""Reading text as editors and archives leave it: any encoding, any line ends, gzipped or not."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from tnn._errors import TNNError, printable, quoted
from tnn._model_file.atomic import as_path

PathLike = str | os.PathLike[str]

BLOCK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {  # UTF-32's come first, since one starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def read_blocks(path: PathLike, encoding: str | None = None) -> Iterator[str]:
    """The text of a file (or of standard input, for "-") in one pass, a block at a time, with \\n line ends."""
    shown = printable(as_path(path))
    _check_encoding(encoding)
    if path == "-" and sys.stdin is None:
        raise TNNError("Standard input is closed. Pipe the text in, or give a file's path in place of -.")
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = stack.enter_context(gzip.open(file))
            yield from _decode(file.read, encoding, shown)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TNNError(f"{shown} is a gzip file that is cut off or damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise TNNError(f"Cannot read {shown}: {error.strerror or error}. Give the path of a text file.") from error


def read_lines(path: PathLike, encoding: str | None = None) -> list[str]:
    """The lines of a file, without their ends."""
    lines = "".join(read_blocks(path, encoding)).split("\n")
    return lines if lines[-1] else lines[:-1]


def clean(text: str) -> str:
    """A string as `read_blocks` would give it."""
    if not isinstance(text, str):
        raise TNNError(f"Text must be a string, not {quoted(text)}.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def _check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise TNNError(
            f"--encoding {quoted(encoding)} is not a text encoding. Try utf-8, cp1252, latin-1 or utf-16-le."
        ) from None


def _decode(read: Callable[[int], bytes], given: str | None, shown: str) -> Iterator[str]:
    raw = read(BLOCK_BYTES)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    encoding = marked or given or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    bytes_read, line = 0, 1
    while True:
        bytes_read += len(raw)
        try:
            text = line_ends.decode(decoder.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            # The error's bytes end where this block ends, but may start with some held over from the last.
            offset = bytes_read - len(error.object) + error.start
            line += line_ends.decode(error.object[: error.start].decode(encoding, "replace"), final=True).count("\n")
            remedy = (
                f"Its byte-order mark says {encoding}, which overrides --encoding: mend the file there."
                if marked
                else "Name the file's encoding with --encoding, such as --encoding cp1252."
            )
            raise TNNError(
                f"{shown}: byte 0x{error.object[error.start]:02x} at offset {offset} (line {line}) "
                f"is not {printable(encoding)}. {remedy}"
            ) from None
        except UnicodeError as error:
            raise TNNError(f"{shown}: {error}. Give the byte order too, as in --encoding utf-16-le.") from None
        if given is None and (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise TNNError(
                f"{shown}: line {line} holds a NUL character, so this may be UTF-16 with no byte-order mark, or not "
                "text. Name its encoding with --encoding, such as utf-16-le (or utf-8, to keep the NULs)."
            )
        line += text.count("\n")
        # Joining files leaves byte-order marks in the middle too.
        yield text.replace("\ufeff", "")
        if not raw:
            return
        raw = read(BLOCK_BYTES)

"""Reading text as editors leave it: any encoding, and any line ends."""

import codecs
import io
from collections.abc import Iterable, Iterator

from tnn._errors import TNNError, printable, quoted
from tnn.lm._corpus import Corpus
from tnn.lm._signatures import binary_format_of
from tnn.lm._source import Source

BLOCK_BYTES = 1 << 20
_BYTE_ORDER_MARKS = {  # UTF-32's come first, since one starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def read_blocks(corpus: Corpus, unit: str, encoding: str | None) -> Iterator[str]:
    """The text in one pass, a block at a time, with \\n line ends. Bytes are left as they are, one to a character."""
    files = _read_files(corpus, unit, encoding, translate=True)
    if unit == "byte":
        return _in_full_blocks(block for file in files for block in file)
    # Joining files leaves byte-order marks in the middle too.
    return _in_full_blocks(_on_separate_lines((block.replace("\ufeff", "") for block in file) for file in files))


def read_lines(corpus: Corpus, unit: str, encoding: str | None) -> list[str]:
    """The lines that `paste` sees: only \\n ends one. Carriage returns are left in."""
    lines = "".join(_on_separate_lines(_read_files(corpus, unit, encoding, translate=False))).split("\n")
    lines = lines if lines[-1] else lines[:-1]
    return [line.replace("\ufeff", "") for line in lines]


def clean(text: object) -> str:
    """A string as `read_blocks` would give it."""
    if not isinstance(text, str):
        raise TNNError(f"Text must be a string, not {quoted(text)}.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def _read_files(corpus: Corpus, unit: str, encoding: str | None, *, translate: bool) -> Iterator[Iterator[str]]:
    _check_encoding(unit, encoding)
    for source in corpus.sources():
        yield _bytes_as_characters(source) if unit == "byte" else _decode(source, encoding, translate)


def _on_separate_lines(files: Iterable[Iterable[str]]) -> Iterator[str]:
    """The blocks of these files, so that a last line with no newline does not run into the next file's first."""
    line_is_open = False
    for file in files:
        separator = "\n" if line_is_open else ""
        for block in filter(None, file):
            yield separator + block
            separator, line_is_open = "", not block.endswith("\n")


def _in_full_blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Each block costs work in proportion to the vocabulary, so small files share one."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if 2 * size >= BLOCK_BYTES:
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


def _bytes_as_characters(source: Source) -> Iterator[str]:
    while block := source.read(BLOCK_BYTES):
        yield block.decode("latin-1")


def _check_encoding(unit: str, encoding: str | None) -> None:
    if unit == "byte" and encoding is not None:
        raise TNNError("A byte model takes every byte as it is, so --encoding cannot apply. Drop it.")
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise TNNError(
            f"--encoding {quoted(encoding)} is not a text encoding. Try utf-8, cp1252, latin-1 or utf-16-le."
        ) from None


def _decode(source: Source, given: str | None, translate: bool) -> Iterator[str]:
    shown, raw = source.name, source.read(BLOCK_BYTES)
    if kind := binary_format_of(source.head):
        raise TNNError(f"{shown} is {kind}, not text. Leave it out, or save the text in it as a plain file.")
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    encoding = marked or given or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=translate)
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
        yield text
        if not raw:
            return
        raw = source.read(BLOCK_BYTES)

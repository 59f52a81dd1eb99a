"""Reading text as editors leave it: any encoding, and any line ends."""

import io
import re
from collections.abc import Iterable, Iterator

from tnn._encodings import marked_encoding
from tnn._errors import TNNError, printable, quoted
from tnn.lm._corpus import Corpus
from tnn.lm._unpacking import NOT_TEXT, Source, reading

BLOCK_BYTES = 1 << 20
_UNDECODED = "\udc80-\udcff"  # What "surrogateescape" makes of a byte.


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
    with reading(source.name):
        while block := source.file.read(BLOCK_BYTES):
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
    name, file, kind = source
    if kind in NOT_TEXT:
        raise TNNError(f"{name} is {NOT_TEXT[kind]}, not text. Leave it out, or save the text in it as a plain file.")
    marked = marked_encoding(file.peek())
    encoding, line = marked or given or "utf-8", 1
    remedy = "If it is text, name its encoding with --encoding, such as cp1252 or utf-16-le (or utf-8, to keep NULs)."
    remedy = "Its byte-order mark says that it is, and overrides --encoding: mend the file." if marked else remedy
    # UTF-16 with no mark may pass for UTF-8, but for its NULs.
    wrong = re.compile(f"[{_UNDECODED}]" if given else f"[\0{_UNDECODED}]")
    stream = io.TextIOWrapper(file, encoding, "surrogateescape", None if translate else "")
    with reading(name):
        try:
            while text := stream.read(BLOCK_BYTES):
                if found := wrong.search(text):
                    line += text.count("\n", 0, found.start())
                    raise UnicodeError(f"line {line} has the byte 0x{ord(found[0]) & 0xFF:02x}")
                line += text.count("\n")
                yield text
        except UnicodeError as error:
            raise TNNError(f"{name} is not {printable(encoding)} text: {error}. {remedy}") from None
        finally:
            stream.detach()

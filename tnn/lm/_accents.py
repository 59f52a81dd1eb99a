"""A letter with an accent may be saved as one code point or as several. A model reads both alike."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

Form = Literal["NFC", "NFD"] | None

_MOST_MARKS = 32  # That one letter can have, by Unicode's rule for streams.
_JOINING_JAMO = re.compile("[\u1161-\u11c2]")  # To Korean syllables what accents are to letters.


def in_form(blocks: Iterable[str], form: Form) -> Iterator[str]:
    """The end of each block is held back, since the next may begin with its accents."""
    if form is None:
        yield from blocks
        return
    held = ""
    for block in blocks:
        text = unicodedata.normalize(form, held + block)
        held = text[-_MOST_MARKS:]
        yield text[:-_MOST_MARKS]
    yield held


def form_of(tokens: Sequence[str]) -> Form:
    """The one that they are spelled in. None if they are in both, since the model then tells the two apart."""
    text = " ".join(tokens)
    has_parts = _JOINING_JAMO.search(text) or any(map(unicodedata.combining, set(text)))
    if has_parts and unicodedata.is_normalized("NFD", text):
        return "NFD"
    return "NFC" if unicodedata.is_normalized("NFC", text) else None

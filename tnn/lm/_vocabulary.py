"""The tokens that a model knows, and their numbers."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from tnn._errors import TNNError, quoted, suggest
from tnn.lm._accents import Form, form_of, in_form
from tnn.lm._corpus import Corpus, Paths, as_corpus
from tnn.lm._settings import check_vocabulary_limits, checked
from tnn.lm._text import clean, read_blocks
from tnn.lm._tokens import Tokens, split_words, tokenize

UNKNOWN = "<unk>"
ENDS = {"char": "\n", "word": "<eos>", "byte": "\n"}
_BYTES = tuple(map(chr, range(256)))


class Vocabulary:
    """Tokens in a fixed order: a token's id is its place in `tokens`.

    `unknown` stands for every token that is not listed. `end` closes each line and is the start token as well;
    it is "\\n" for characters, and "<eos>" by default for words. Both must be among `tokens`.
    For bytes, `tokens` is chr(0) to chr(255), so that an id is a byte's value; `end` is "\\n" and `unknown` is None.
    `form` is the Unicode form that text is put in, "NFC" or "NFD", or None to leave it. By default it is the tokens'.

        vocabulary = Vocabulary(["<unk>", "<eos>", "the", "cat"], "word")
        vocabulary.encode("the dog\\n")  # array([2, 0, 1])
    """

    def __init__(
        self,
        tokens: Iterable[str],
        unit: str,
        *,
        unknown: str = UNKNOWN,
        end: str | None = None,
        form: str | None = "auto",
    ) -> None:
        self.unit: str = checked("unit", unit)
        self.tokens = tuple(tokens)
        self.unknown: str | None = None if unit == "byte" else unknown
        self.end = ENDS[unit] if end is None else end
        if unit == "byte" and (self.tokens != _BYTES or self.end != "\n" or unknown not in (UNKNOWN, None)):
            raise TNNError(
                'A byte vocabulary is chr(0) to chr(255) in order, with "\\n" as its end and no unknown token. '
                'For tokens of your own, use the unit "char" or "word".'
            )
        self._ids: dict[str, int] = {}
        for token in self.tokens:
            if not isinstance(token, str) or not (token == unknown or self._can_occur(token)):
                kind = "one character" if unit == "char" else "a string with no white space"
                raise TNNError(f"{quoted(token)} cannot be a token: with unit {quoted(unit)}, each is {kind}.")
            if token in self._ids:
                raise TNNError(f"The vocabulary lists {quoted(token)} twice. List each token once.")
            self._ids[token] = len(self._ids)
        for role, token in (("unknown", unknown), ("end", self.end)):
            if token not in self.tokens and unit != "byte":
                raise TNNError(
                    f"The vocabulary lacks its {role} token, {quoted(token)}. Add it, or name another with {role}=. "
                    + suggest(token, self.tokens[:1000])
                )
        if self.end == unknown or (unit == "char" and self.end != "\n"):
            raise TNNError('The end token must differ from the unknown one, and for characters it is always "\\n".')
        if form not in ("auto", "NFC", "NFD", None):
            raise TNNError(f'form is {quoted(form)}. Give "NFC", "NFD" or None, or leave it out.')
        self.form: Form = None if unit == "byte" else form_of(self.tokens) if form == "auto" else cast(Form, form)

    @classmethod
    def from_file(
        cls,
        path: Paths,
        unit: str = "char",
        *,
        max_vocab: int | None = None,
        min_count: int = 1,
        encoding: str | None = None,
    ) -> "Vocabulary":
        """The vocabulary that `train` builds: the unknown and end tokens, then the rest from the most frequent down."""
        max_vocab = None if max_vocab is None else checked("max_vocab", max_vocab)
        min_count = checked("min_count", min_count)
        check_vocabulary_limits(checked("unit", unit), max_vocab, min_count)
        corpus = Corpus(path)
        return cls._from_tokens(read_tokens(corpus, unit, encoding), corpus, unit, max_vocab, min_count)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str | bytes) -> np.ndarray:
        """The ids of a string. Each newline gives the end token; nothing is added before or after.

        A byte vocabulary takes bytes too, and reads a string as UTF-8.
        """
        if self.unit == "byte":
            return np.frombuffer(_as_bytes(text), np.uint8).astype(np.int32)
        text = "".join(in_form([clean(text)], self.form))
        return self._look_up(text if self.unit == "char" else split_words(text, self.end))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these ids. Words are joined by spaces, and the end token gives a newline.

        Bytes are read as UTF-8, with U+FFFD for any that are not. The ids themselves are the exact bytes.
        """
        pieces = []
        for number in ids:
            if not isinstance(number, int | np.integer) or not 0 <= number < len(self):
                raise TNNError(f"{quoted(number)} is not an id of this vocabulary. Ids run from 0 to {len(self) - 1}.")
            pieces.append("\n" if self.tokens[number] == self.end else self.tokens[number])
        if self.unit == "byte":
            return "".join(pieces).encode("latin-1").decode(errors="replace")
        if self.unit == "char":
            return "".join(pieces)
        return " ".join(pieces).replace(" \n", "\n").replace("\n ", "\n")

    @classmethod
    def _from_tokens(
        cls, tokens: Tokens, corpus: Corpus, unit: str, max_vocab: int | None, min_count: int
    ) -> "Vocabulary":
        if unit == "byte":
            return cls(_BYTES, unit)
        counts, special = tokens.counts(), (UNKNOWN, ENDS[unit])
        # The second sort is stable, so equally frequent tokens stay in alphabetical order.
        kept = sorted(token for token, count in counts.items() if count >= min_count and token not in special)
        kept.sort(key=counts.__getitem__, reverse=True)
        if not kept and any(token not in special for token in counts):
            raise TNNError(f"No token occurs {min_count} times in {corpus}. Lower --min-count.")
        if not kept:
            raise TNNError(f"{corpus} is empty, or holds only blank lines. Give a file with text in it.")
        return cls([*special, *kept][:max_vocab], unit, form="NFC")

    @property
    def _unknown_id(self) -> int:
        """-1, which no token has, where there is no unknown token."""
        return -1 if self.unknown is None else self._ids[self.unknown]

    @property
    def _end_id(self) -> int:
        return self._ids[self.end]

    def _can_occur(self, token: str) -> bool:
        return token.split() == [token] if self.unit == "word" else len(token) == 1

    def _encode_line(self, line: str | bytes) -> np.ndarray:
        """The ids of one line, and one end token. In text, a carriage return within the line is a space."""
        if self.unit == "byte":
            return self.encode(_as_bytes(line).removesuffix(b"\n") + b"\n")
        if isinstance(line, str):
            line = "\n".join(part.strip("\r").replace("\r", " ") for part in line.split("\n"))
        return self.encode(clean(line).removesuffix("\n") + "\n")

    def _look_up(self, tokens: Sequence[str]) -> np.ndarray:
        ids, unknown = self._ids, self._unknown_id
        return np.array([ids.get(token, unknown) for token in tokens], np.int32)

    def _read(self, paths: Paths | Corpus, encoding: str | None) -> np.ndarray:
        """The start token, then the ids of a text."""
        corpus = as_corpus(paths)
        return self._number(read_tokens(corpus, self.unit, encoding, self.end, self.form), corpus)

    def _number(self, tokens: Tokens, corpus: Corpus) -> np.ndarray:
        """The start token, then the ids of `tokens`, in the narrowest type that holds them."""
        if not len(tokens):
            raise TNNError(f"{corpus} is empty. Give a file with text in it.")
        table = self._look_up(tokens.distinct).astype(np.min_scalar_type(len(self) - 1))
        return np.concatenate([np.array([self._end_id], table.dtype), *(table[block] for block in tokens.blocks)])

    def _to_json(self) -> dict[str, Any]:
        tokens = list(self.tokens)
        return {"unit": self.unit, "tokens": tokens, "unknown": self.unknown, "end": self.end, "form": self.form}


def read_tokens(corpus: Corpus, unit: str, encoding: str | None, end: str | None = None, form: Form = "NFC") -> Tokens:
    blocks = in_form(read_blocks(corpus, unit, encoding), None if unit == "byte" else form)
    return tokenize(blocks, unit, ENDS[unit] if end is None else end)


def _as_bytes(text: object) -> bytes:
    if isinstance(text, bytes | bytearray):
        return bytes(text)
    if isinstance(text, str):
        with suppress(UnicodeEncodeError):
            return text.encode(errors="surrogateescape")
    raise TNNError(f"Text for a byte model must be bytes, or a string that UTF-8 can hold, not {quoted(text)}.")

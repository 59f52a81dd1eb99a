"""Cutting text into characters or words, without ever holding it whole."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass
class Tokens:
    """A text as numbers into its own list of distinct tokens, before any vocabulary is applied."""

    distinct: list[str]
    blocks: list[np.ndarray]

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def counts(self) -> dict[str, int]:
        totals = np.zeros(len(self.distinct), np.int64)
        for block in self.blocks:
            totals += np.bincount(block, minlength=len(totals))
        return dict(zip(self.distinct, totals.tolist(), strict=True))


def tokenize(blocks: Iterable[str], unit: str, end: str) -> Tokens:
    """Characters or bytes, or words with `end` after every line, whether or not the last one has its newline."""
    numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    numbered = _number_words(blocks, numbers, end) if unit == "word" else _number_characters(blocks, numbers)
    narrowed = [block.astype(np.min_scalar_type(max(len(numbers) - 1, 0))) for block in numbered]
    return Tokens(list(numbers), narrowed)


def split_words(text: str, end: str) -> list[str]:
    return text.replace("\n", f" {end} ").split()


def _number_characters(blocks: Iterable[str], numbers: defaultdict[str, int]) -> Iterator[np.ndarray]:
    for block in blocks:
        codes = np.frombuffer(block.encode("utf-32-le", "surrogatepass"), "<u4")
        table = np.bincount(codes)
        present = np.flatnonzero(table)
        table[present] = [numbers[chr(code)] for code in present]
        yield table[codes]


def _number_words(blocks: Iterable[str], numbers: defaultdict[str, int], end: str) -> Iterator[np.ndarray]:
    cut_word: list[str] = []  # in pieces, joined once: a word may span any number of blocks
    line_has_words = False
    for block in filter(None, blocks):
        tail = "" if block[-1].isspace() else block.rsplit(maxsplit=1)[-1]
        words = []
        if whole_words := block[: len(block) - len(tail)]:
            words, cut_word = split_words("".join([*cut_word, whole_words]), end), []
        cut_word.append(tail)
        _, newline, last_line = block.rpartition("\n")
        line_has_words = bool(last_line.strip()) or (line_has_words and not newline)
        yield np.fromiter(map(numbers.__getitem__, words), np.int64, len(words))
    if line_has_words:
        yield np.array([numbers[word] for word in (*"".join(cut_word).split(), end)])

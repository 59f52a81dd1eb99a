"""Reading text, the vocabulary, and the layout of rows."""

import codecs
import gzip
from pathlib import Path

import numpy as np
import pytest

from tnn import Flag, TNNError, lm
from tnn.lm import _text, _tokens
from tnn.lm._batching import training_rows

CLEAN = "the naïve cat\n\nsaw 𝄞 the dog\n"
WORDS = ["the", "naïve", "cat", "<eos>", "<eos>", "saw", "𝄞", "the", "dog", "<eos>"]
SAVED_AS = {
    "utf-8": CLEAN.encode(),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of utf-16 with crlf": gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-16")),
    "two marked files joined": CLEAN[:14].encode("utf-8-sig") + CLEAN[14:].encode("utf-8-sig"),
}
TYPED_AS = [
    CLEAN.replace(" ", "\t"),
    CLEAN.replace(" ", "   "),
    CLEAN.replace("\n", " \n "),
    CLEAN[:-1],
    CLEAN[:-1] + " ",
]


@pytest.fixture(params=[4, 5, 7, 1 << 20])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_BYTES", request.param)


def read(data, unit, encoding=None):
    Path("text").write_bytes(data)
    vocabulary = lm.Vocabulary.from_file("text", unit, encoding=encoding)
    return [vocabulary.tokens[number] for number in vocabulary._read("text", encoding)]


def test_however_a_file_is_saved_it_gives_the_same_tokens(any_block_size):
    for form, data in SAVED_AS.items():
        assert read(data, "char") == ["\n", *CLEAN], form
        assert read(data, "word") == ["<eos>", *WORDS], form
    for text in TYPED_AS:
        assert read(text.encode(), "word") == ["<eos>", *WORDS], text


def test_bytes_that_do_not_decode_are_refused_with_their_position(any_block_size):
    data = "ab\r\nü\ncaf".encode() + b"\xe9 x\n"
    with pytest.raises(TNNError, match=r"line 3 has the byte 0xe9.*--encoding"):
        read(data, "char")
    with pytest.raises(TNNError, match=r"line 1 has the byte 0xc3"):
        read(b"hello\xc3", "word")
    assert read(b"caf\xe9\n", "word", "latin-1") == ["<eos>", "café", "<eos>"]


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"", None, "is empty"),
        (b" \n\t\n", None, "only blank lines"),
        ("plain text\n".encode("utf-16-le"), None, "0x00.*--encoding"),
        ("plain text\n".encode("utf-16-le"), "utf-16", "utf-16-le"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], None, "is cut off"),
        (b"text", "klingon", "not a text encoding"),
        (b"text", "base64", "not a text encoding"),
    ],
)
def test_bad_files_are_refused(data, encoding, message):
    with pytest.raises(TNNError, match=message):
        read(data, "word", encoding)


@pytest.mark.parametrize("path", ["missing.txt", "train.txt/below"])
def test_a_path_that_is_no_file_is_refused(path):
    with pytest.raises(TNNError, match="Cannot read"):
        lm.Vocabulary.from_file(path)


def test_vocabulary_order_cap_and_minimum_count():
    Path("text").write_text("d b c <unk> b\nc a e e e\n")
    assert lm.Vocabulary.from_file("text", "word").tokens == ("<unk>", "<eos>", "e", "b", "c", "a", "d")
    assert lm.Vocabulary.from_file("text", "word", min_count=2).tokens == ("<unk>", "<eos>", "e", "b", "c")
    capped = lm.Vocabulary.from_file("text", "word", max_vocab=4)
    assert capped.encode("b  c <unk>\r\ne").tolist() == [3, 0, 0, 1, 2]
    assert capped.decode([3, 0, 1, 1, 2, 2]) == "b <unk>\n\ne e"
    with pytest.raises(TNNError, match="--min-count"):
        lm.Vocabulary.from_file("text", "word", min_count=4)


def test_more_tokens_than_two_bytes_can_number(monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_BYTES", 1000)
    words = [f"w{number}" for number in range(70_000)]
    assert read(" ".join(words).encode(), "word") == ["<eos>", *words, "<eos>"]


@pytest.mark.parametrize(
    ("tokens", "unit", "message"),
    [
        (["<unk>", "<eos>", "a", "a"], "word", "twice"),
        (["<eos>", "a"], "word", "lacks its unknown token"),
        (["<unk>", "a"], "char", "lacks its end token"),
        (["<unk>", "<eos>", "a b"], "word", "no white space"),
        (["<unk>", "\n", "ab"], "char", "one character"),
        (["<unk>", "\n"], "byte", '"char" or "word"'),
    ],
)
def test_bad_vocabularies_are_refused(tokens, unit, message):
    with pytest.raises(TNNError, match=message):
        lm.Vocabulary(tokens, unit)


def pieces_of(rows, steps):
    """The (input, target) pairs of each sequence, as a network would see them."""
    chunks = [rows.chunk(start, steps) for start in range(0, rows.length, steps)]
    flags = np.concatenate([chunk.flags for chunk in chunks]).T
    tokens, targets = (np.concatenate([chunk.feed[key] for chunk in chunks]).T for key in ("tokens", "targets"))
    pieces = []
    for place in zip(*np.nonzero(flags), strict=True):
        if flags[place] & Flag.SEQ_START:
            pieces.append([])
        pieces[-1].append((tokens[place], targets[place]))
    return pieces


@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (4, 5), (7, 100)])
def test_a_stream_keeps_its_order_and_its_tail(rows, steps):
    pieces = pieces_of(training_rows(np.arange(104), "stream", rows, 0, 0), steps)
    assert len(pieces) == rows
    assert max(map(len, pieces)) - min(map(len, pieces)) <= 1
    assert [pair for piece in pieces for pair in piece] == [(number, number + 1) for number in range(103)]


def test_sentences_stay_whole_and_are_shuffled_by_seed_and_epoch():
    lines = [[*range(10 * line + 1, 10 * line + 1 + line % 7), 0] for line in range(20)]
    text = np.concatenate([[0], *lines])
    expected = sorted(list(zip([0, *line], line, strict=False)) for line in lines)
    orders = [pieces_of(training_rows(text, "sentences", 3, *when), 4) for when in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert all(sorted(order) == expected for order in orders)
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]


def test_a_very_long_word_is_split_once(monkeypatch):
    sizes, split_words = [], _tokens.split_words
    monkeypatch.setattr(_text, "BLOCK_BYTES", 16)
    monkeypatch.setattr(_tokens, "split_words", lambda text, end: sizes.append(len(text)) or split_words(text, end))
    word = "abcdefg" * 1000
    Path("text").write_text(f"a {word} b\n{word}")
    assert lm.Vocabulary.from_file("text", "word").tokens == ("<unk>", "<eos>", word, "a", "b")
    assert len(word) < sum(sizes) <= Path("text").stat().st_size

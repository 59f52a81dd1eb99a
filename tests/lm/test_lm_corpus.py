"""Several files, folders, compressions and archives as one text."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from lm_tools import sentences

from tnn import TNNError, lm
from tnn.lm._corpus import Corpus
from tnn.lm._text import read_blocks

TEXT = sentences(60)
DATA = TEXT.encode()
# Stored out of order, and with what file managers leave behind.
TREE = {
    "b.txt": "two, naïve\r\n".encode("utf-16"),
    "a/z.txt.gz": gzip.compress(b"one, with no newline"),
    "a.txt": b"",
    "B.txt": b"zero\n",
    "c/10.txt": b"three\n\n",
    "c/9.txt": b"four",
    ".DS_Store": b"\0\0\0\1Bud1",
    ".git/HEAD": b"hidden\n",
    "__MACOSX/b.txt": b"\0\5\x16\7",
    "c/Thumbs.db": b"\0",
}
TREE_TEXT = "zero\none, with no newline\ntwo, naïve\nthree\n\nfour"


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        archive.mkdir("empty")
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, format=tarfile.PAX_FORMAT):
    """A string for a file's content makes it a link."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=format) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo("./" + name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def write(files, folder="."):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def read(paths, unit="char", encoding=None):
    return "".join(read_blocks(Corpus(paths), unit, encoding))


class Trickle(io.RawIOBase):
    """A pipe that gives one byte at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


PACKED = {
    "gzip": gzip.compress(DATA),
    "joined gzip": gzip.compress(DATA[:99]) + gzip.compress(DATA[99:]),
    "bzip2": bz2.compress(DATA),
    "joined bzip2": bz2.compress(DATA[:99]) + bz2.compress(DATA[99:]),
    "xz": lzma.compress(DATA),
    "joined and padded xz": lzma.compress(DATA[:99]) + bytes(8) + lzma.compress(DATA[99:]) + bytes(4),
    "lzma": lzma.compress(DATA, lzma.FORMAT_ALONE),
    "zip": zipped({"text": DATA}),
    "stored zip": zipped({"text": DATA}, zipfile.ZIP_STORED),
    "tar": tarred({"text": DATA}),
    "GNU tar": tarred({"long" * 40: DATA}, tarfile.GNU_FORMAT),
    "tar.gz": gzip.compress(tarred({"text": DATA})),
    "tar.xz in a zip": zipped({"inner": lzma.compress(tarred({"text": DATA}))}),
}


@pytest.mark.parametrize("form", PACKED)
def test_packed_text_is_told_by_its_content(form, monkeypatch):
    write({"text.txt": PACKED[form]})
    assert read("text.txt") == TEXT
    assert read("text.txt", encoding="latin-1") == read("text.txt", "byte") == DATA.decode("latin-1")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Trickle(PACKED[form]))))
    assert read("-") == TEXT


@pytest.mark.parametrize("form", [form for form in PACKED if not form.startswith("joined")])
def test_an_archive_that_is_cut_off_is_refused(form):
    whole = PACKED[form].rstrip(b"\0") if form.endswith("tar") else PACKED[form]
    for size in (len(whole) * 2 // 3, len(whole) - 1):
        write({"cut": whole[:size]})
        with pytest.raises(TNNError, match="cut off or damaged"):
            read("cut", encoding="latin-1")


@pytest.mark.parametrize("form", ["joined gzip", "joined bzip2", "joined and padded xz", "zip", "tar.gz"])
def test_no_changed_byte_gives_another_text(form):
    rng, refused = random.Random(0), 0
    for _ in range(60):
        data = bytearray(PACKED[form])
        data[rng.randrange(10, len(data))] ^= 1 << rng.randrange(8)
        write({"changed": data})
        try:
            assert read("changed", encoding="latin-1") == DATA.decode("latin-1")
        except TNNError:
            refused += 1
    assert refused > 30


def test_a_tar_that_loses_its_later_files_is_refused():
    whole = tarred({"a": b"one\n", "b": b"two\n"})
    for data in (whole[:1024], whole[:1100], whole[:1024] + b"?" + whole[1025:]):
        write({"cut": data})
        with pytest.raises(TNNError, match="is cut off or damaged"):
            read("cut")


def nested(depth):
    return gzip.compress(nested(depth - 1)) if depth else DATA


def with_zip_field(offset, value):
    """A zip whose last member has another value in its directory entry."""
    data = bytearray(zipped({"text": DATA}))
    data[data.rindex(b"PK\1\2") + offset] = value
    return data


REFUSED = {
    "with Zstandard": b"\x28\xb5\x2f\xfd\x04\x58" + DATA,
    "with LZ4": b"\x04\x22\x4d\x18\x64\x40" + DATA,
    "with 7-Zip": b"7z\xbc\xaf\x27\x1c\0\4" + DATA,
    "with RAR": b"Rar!\x1a\7\1\0" + DATA,
    "with compress": b"\x1f\x9d\x90" + DATA,
    "office document": zipped({"[Content_Types].xml": b"<Types/>", "word/document.xml": DATA}),
    "password required": with_zip_field(8, 1),
    "Cannot unpack.*method": with_zip_field(10, 9),
    "only hidden ones": zipped({".hidden": DATA}),
    "missing.* not found": tarred({"a": "missing"}),
    "more than 8 times": nested(9),
    "PDF document, not text": b"%PDF-1.7\n" + DATA,
    "Parquet table": b"PAR1\x15\4" + DATA,
    "pickle": pickle.dumps(TEXT),
    "text:inner is a picture": zipped({"inner": b"\x89PNG\r\n\x1a\n" + DATA}),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_what_cannot_be_read_is_refused_as_what_it_is(message, encoding):
    write({"text": REFUSED[message]})
    with pytest.raises(TNNError, match=message) as refusal:
        read("text", encoding=encoding)
    assert "--encoding" not in str(refusal.value)


@pytest.mark.parametrize("start", ["BZ is", "PK is", "x^2 + y", "PAR1 is", "Rar!", "] ", "070701", "MZ", "BM"])
def test_text_that_starts_like_an_archive_is_text(start):
    for encoding in ("utf-8", "utf-32-le"):
        write({"text.zip": (start + TEXT).encode(encoding)})
        assert read("text.zip", encoding=encoding) == start + TEXT


def test_a_python_without_a_decompressor_says_so(monkeypatch):
    write({"text": PACKED["xz"]})
    monkeypatch.setitem(sys.modules, "lzma", None)
    with pytest.raises(TNNError, match=r"Cannot unpack text: .*lzma"):
        read("text")


def test_a_folder_and_its_archives_are_read_in_the_same_order():
    write(TREE, "folder")
    write({"zip": zipped(TREE), "tar": tarred(TREE), "tbz": bz2.compress(tarred(TREE))})
    assert [read(path) for path in ("folder", "zip", "tar", "tbz")] == [TREE_TEXT] * 4


def test_links_are_followed():
    write({"folder/a": b"one\n", "other/b": b"two\n", "tar": tarred({"a": b"one\n", "b": "a"})})
    Path("folder/link").symlink_to("../other")
    assert (read("folder"), read("tar")) == ("one\ntwo\n", "one\none\n")


def test_files_are_read_in_the_order_given():
    write({"a": b"one", "b": b"two\r", "folder/c": b"three", ".d": b"four"})
    assert read(["b", Path("folder"), "a", ".d", "a"]) == "two\nthree\none\nfour\none"
    assert read(iter(["b", "a", "folder"]), "byte") == "two\ronethree"
    assert lm.Vocabulary.from_file(("a", "b", "b"), "word").tokens[2:] == ("two", "one")


def test_small_files_share_a_block():
    write({f"{number:03}": b"word\n" for number in range(200)}, "folder")
    assert list(read_blocks(Corpus("folder"), "word", None)) == ["word\n" * 200]


def test_a_fault_names_the_file_within_the_archive():
    write({"folder/all.zip": zipped({"a": b"fine\n", "b": b"ok\ncaf\xe9\n"})})
    with pytest.raises(TNNError, match=r"folder/all.zip:b is not utf-8 text: line 2 has the byte 0xe9"):
        read("folder")


def test_lists_and_folders_that_name_no_one_text_are_refused():
    write({"hidden/.a": DATA, "loop/a": DATA, "broken/a": DATA, "pipes/a": DATA})
    Path("loop/b").symlink_to(".")
    Path("broken/b").symlink_to("missing")
    os.mkfifo("pipes/b")
    for paths, message in [
        ([], "list of files is empty"),
        ({"train.txt", "valid.txt"}, "not a set"),
        (["train.txt", 3], "3 is not a file name"),
        (io.StringIO("train.txt"), "not the open file"),
        (["train.txt", "missing.txt"], "Cannot read missing.txt"),
        (["-", "-"], "only once"),
        ("hidden", "holds no files"),
        ("loop", "in a circle"),
        ("broken", "broken/b is .* a link that leads nowhere"),
        ("pipes", "a pipe"),
    ]:
        with pytest.raises(TNNError, match=message):
            Corpus(paths)

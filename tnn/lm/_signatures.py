"""Telling what a file is from its first bytes, whatever its name."""

import re
import tarfile
import zlib

HEAD_BYTES = tarfile.BLOCKSIZE

# Each is long enough, or odd enough, that no text starts with it.
_PACKED = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lzma": rb"\]\x00\x00([^\x00]\x00|\x00[\x01\x02\x04])(\xff{8}|.{5}\x00\x00\x00)",
    "zip": rb"(PK\x07\x08)?PK(\x03\x04|\x05\x06)",
    "Zstandard": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "LZ4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "compress (.Z)": rb"\x1f\x9d",
    "lzip": rb"LZIP\x01",
    "lzop": rb"\x89LZO\x00",
    "Snappy": rb"\xff\x06\x00\x00sNaPpY",
    "7-Zip": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "Cabinet": rb"MSCF\x00{4}",
    "cpio": rb"07070[127][0-9A-Fa-f]{70}[^\x00\n]+\x00",
}
_NOT_TEXT = {
    "a PDF document": rb"%PDF-\d\.\d",
    "an office document": rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    "a Parquet table": rb"PAR1\x15",
    "an Arrow table": rb"ARROW1\x00\x00|\xff{4}..\x00\x00\x10\x00\x00\x00",
    "an SQLite database": rb"SQLite format 3\x00",
    "an HDF5 file": rb"\x89HDF\r\n\x1a\n",
    "a NumPy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05][\x95\x8a(\]}cX]",
    "a safetensors file": rb'.{4}\x00{4}\{"',
    "a picture": rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff[\xdb\xe0-\xef]",
}


def packing_of(head: bytes) -> str | None:
    """The compression or the kind of archive that a file with this start is in."""
    # Tar comes first, since it starts with a file's name, which could be anything.
    return "tar" if _is_tar(head) else "zlib" if _is_zlib(head) else _match(_PACKED, head)


def binary_format_of(head: bytes) -> str | None:
    """What a file with this start is, if it is one that people mistake for text."""
    return _match(_NOT_TEXT, head)


def _match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")  # It verifies the header's checksum.
    except tarfile.HeaderError:
        return False
    return b"\0" in head


def _is_zlib(head: bytes) -> bool:
    """Its two-byte mark could begin a text, so what follows must decompress too."""
    inflater = zlib.decompressobj()
    try:
        inflater.decompress(head)
    except zlib.error:
        return False
    return inflater.eof or (len(head) == HEAD_BYTES and head[:2] in (b"x\x01", b"x\x9c", b"x\xda"))

"""The cache folder. An entry is read whole and checked, or not at all, so no state of the folder can do harm."""

import contextlib
import hashlib
import io
import os
import tempfile
import zipfile
from pathlib import Path

MAX_BYTES = 512 << 20  # for each section; the entries used longest ago go first


def cache_folder() -> Path | None:
    """TNN_CACHE_DIR, or else `tnn` in the user's cache folder. It may not exist yet, and may be read-only."""
    if chosen := os.environ.get("TNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "tnn" if base.is_absolute() else None


def read_entry(section: str, key: str) -> dict[str, bytes]:
    """The named parts stored under `key`. A missing or damaged entry has none."""
    path = _path(section, key)
    if path is None:
        return {}
    try:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
            if archive.comment != _seal(path, parts):
                return {}
    except Exception:  # zipfile raises many kinds of error on damaged bytes, and each means a miss
        return {}
    with contextlib.suppress(OSError):
        os.utime(path)
    return parts


def write_entry(section: str, key: str, parts: dict[str, bytes]) -> bool:
    """Store `parts` under `key` in one atomic step. False if the folder cannot be written."""
    path = _path(section, key)
    if path is None:
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            with zipfile.ZipFile(draft, "w") as archive:
                archive.comment = _seal(path, parts)
                for name, data in parts.items():
                    archive.writestr(name, data)
            draft.replace(path)
    except OSError:
        return False
    return True


def trim(section: str) -> None:
    """Bring a section back under MAX_BYTES."""
    if (folder := cache_folder()) is None:
        return
    with contextlib.suppress(OSError):  # another process may be trimming too
        entries = [(path.stat(), path) for path in (folder / section).glob("*.zip")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink()


def _path(section: str, key: str) -> Path | None:
    folder = cache_folder()
    return folder and folder / section / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}.zip"


def _seal(path: Path, parts: dict[str, bytes]) -> bytes:
    """Zip checks each part's bytes; this checks that the parts are all there, and belong to this key."""
    return hashlib.sha256(repr((path.name, sorted(parts))).encode()).hexdigest().encode()

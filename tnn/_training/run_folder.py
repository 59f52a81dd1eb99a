"""The files of a run."""

import errno
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tnn._errors import TNNError, printable
from tnn._model_file.atomic import PathLike, as_path, write_atomically
from tnn._training.folder_lock import FolderLock
from tnn._training.wording import Spelling, flag

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: PathLike, spell: Spelling = flag) -> None:
        self.path = as_path(path)
        self.last = self.path / "last.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "curves.png"
        self._lock = FolderLock(self.path, spell)
        self._out, self._resume, self._overwrite = spell("out"), spell("resume", True), spell("overwrite", True)
        self._has_warned = False

    @contextmanager
    def claimed(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Own the folder during this block. Refuse one that is in use, or does not hold what the caller expects."""
        if resume and overwrite:
            raise TNNError(f"{self._resume} goes on with a run and {self._overwrite} replaces it. Give one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise TNNError(f"{printable(self.path)} is a file. Give a folder as {self._out}.")
        try:
            if self.path.exists() or not resume:
                self._lock.hold()
            self._check_contents(resume=resume, overwrite=overwrite)
            yield
        finally:
            self._lock.release()

    def confirm_claim(self) -> None:
        """Call this before writing: the folder may have been deleted, and even given to another run."""
        self._lock.hold()

    def clear_earlier_run(self) -> None:
        """Delete an earlier run's logs. Its best model stays until the new run has one to put in its place."""
        # Saving follows a link, which would replace a model that is kept elsewhere.
        keeps_best = self.best.is_file() and not self.best.is_symlink()
        try:
            for file in (self.metrics, self.curves, *([] if keeps_best else [self.best])):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise TNNError(
                f"Cannot replace {printable(error.filename)}: {error.strerror}. Move it, or choose another {self._out}."
            ) from error

    def rewind(self, last_step: int) -> list[Record]:
        """Drop the metrics written after this step, since those steps will be taken again. Return the rest."""
        kept = []
        try:
            kept = [record for record in self.records() if record["step"] <= last_step]
            write_atomically(self.metrics, "".join(map(_line, kept)).encode())
        except (OSError, TNNError) as error:
            self._warn_about_metrics(error)
        return kept

    def append(self, record: Record) -> None:
        self.confirm_claim()
        try:
            with open(self.metrics, "a", encoding="utf-8") as file:
                file.write(_line(record))
        except OSError as error:
            # Where there is no room for a line there is none for a checkpoint, so further steps would be wasted.
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and not self.metrics.is_symlink():
                raise TNNError(
                    f"Cannot write {printable(self.metrics)}: {error.strerror}. "
                    f"Free some space, then use {self._resume}."
                ) from error
            self._warn_about_metrics(error)

    def records(self) -> list[Record]:
        """The lines of metrics, less any that a kill, a full disk or an editor has left without a step."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            with suppress(ValueError, RecursionError):
                record = json.loads(line)
                if isinstance(record, dict) and type(record.get("step")) is int:
                    records.append(record)
        return records

    def _check_contents(self, *, resume: bool, overwrite: bool) -> None:
        shown = printable(self.path)
        if resume and not self.last.exists():
            raise TNNError(
                f"{shown} holds no {self.last.name} to resume. Check {self._out}, or drop {self._resume} to start."
            )
        if not (resume or overwrite) and any(
            file.exists() for file in (self.last, self.best, self.metrics, self.curves)
        ):
            raise TNNError(
                f"{shown} holds an earlier run. Add {self._resume} to go on with it or {self._overwrite} to replace "
                f"it, or choose another {self._out}."
            )

    def _warn_about_metrics(self, error: Exception) -> None:
        if not self._has_warned:
            warnings.warn(f"Training goes on, but {printable(self.metrics)} is not kept up. {error}", stacklevel=1)
        self._has_warned = True


def series(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    """The steps at which `key` is a finite number, and those numbers. A damaged file may hold anything."""
    having = [record for record in records if _is_finite(record.get(key)) and _is_finite(record["step"])]
    return [record["step"] for record in having], [record[key] for record in having]


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300  # math.isfinite fails on a huge whole number


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"

"""The files of a run."""

import errno
import json
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tnn._errors import TNNError, printable
from tnn._model_file.atomic import PathLike, as_path, write_atomically
from tnn._model_file.locks import locked
from tnn._training.wording import Spelling

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: PathLike, spell: Spelling) -> None:
        self.path = as_path(path)
        self.last = self.path / "last.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "curves.png"
        self._lock = self.path.absolute() / ".lock"  # A file, since NFS does not pass on a folder's lock.
        self._claims, self._claimed_file = ExitStack(), 0
        self._out, self._resume, self._overwrite = spell("out"), spell("resume", True), spell("overwrite", True)
        self._has_warned = False

    @contextmanager
    def claimed(self, *, resume: bool, overwrite: bool) -> Iterator[None]:
        """Own the folder during this block. Refuse one that is in use, or does not hold what the caller expects."""
        if resume and overwrite:
            raise TNNError(f"{self._resume} goes on with a run and {self._overwrite} replaces it. Give one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise TNNError(f"{printable(self.path)} is a file. Give a folder as {self._out}.")
        with self._claims:
            for folder in reversed([folder for folder in self._lock.parents if not folder.exists()]):
                self._claims.callback(_remove_if_empty, folder)
            self.confirm_claim()
            self._check_contents(resume=resume, overwrite=overwrite)
            yield

    def confirm_claim(self) -> None:
        """Call this before writing: the folder may have been deleted, and even given to another run."""
        shown, remedy = printable(self.path), f"Choose another {self._out}"
        try:
            if self._lock.exists() and self._lock.stat().st_ino == self._claimed_file:
                return
            self._lock.parent.mkdir(parents=True, exist_ok=True)
            if not self._claims.enter_context(locked(self._lock, wait=False)):
                warnings.warn(f"{shown} cannot be locked, so take care that no other run is given it.", stacklevel=1)
            self._claimed_file = self._lock.stat().st_ino
        except TimeoutError:
            owner = ""
            with suppress(OSError):
                owner = f" ({printable(self._lock.read_text(errors='replace')[:200])})"
            raise TNNError(f"{shown} is in use by another run{owner}. {remedy}, or stop that run first.") from None
        except OSError as error:
            raise TNNError(f"Cannot write in {shown}: {error.strerror}. {remedy}.") from error
        with suppress(OSError):  # This only adds to the refusal above.
            self._lock.write_text(f"process {os.getpid()} on {platform.node()}")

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


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def series(records: list[Record], key: str) -> tuple[list[int], list[float]]:
    """The steps at which `key` is a finite number, and those numbers. A damaged file may hold anything."""
    having = [record for record in records if _is_finite(record.get(key)) and _is_finite(record["step"])]
    return [record["step"] for record in having], [record[key] for record in having]


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300  # math.isfinite fails on a huge whole number


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"

"""The files of a run."""

import json
from contextlib import suppress
from typing import Any

from tnn._errors import TNNError, printable
from tnn._model_file.atomic import as_path, write_atomically
from tnn.lm._position import Position
from tnn.lm._text import PathLike

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.last = self.path / "last.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "curves.png"

    def check(self, *, resume: bool, overwrite: bool) -> None:
        """Refuse a folder that does not hold what the caller expects."""
        shown = printable(self.path)
        if resume and overwrite:
            raise TNNError("--resume goes on with a run and --overwrite replaces it. Give one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise TNNError(f"{shown} is a file. Give a folder as --out.")
        if resume and not self.last.exists():
            raise TNNError(f"{shown} holds no {self.last.name} to resume. Check --out, or drop --resume to start.")
        if not (resume or overwrite) and any(
            file.exists() for file in (self.last, self.best, self.metrics, self.curves)
        ):
            raise TNNError(
                f"{shown} holds an earlier run. Add --resume to go on with it or --overwrite to replace it, "
                "or choose another --out."
            )

    def start(self) -> None:
        """Make the folder, and clear what the first checkpoint does not replace."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for file in (self.best, self.metrics, self.curves):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise TNNError(
                f"Cannot write in {printable(self.path)}: {error.strerror}. Choose another --out."
            ) from error

    def rewind(self, position: Position) -> list[Record]:
        """Drop the metrics written after the checkpoint, since those steps will be taken again. Return the rest."""
        last_step = position.step - position.validation_due
        kept = [record for record in self.records() if record["step"] <= last_step]
        write_atomically(self.metrics, "".join(map(_line, kept)).encode())
        return kept

    def append(self, record: Record) -> None:
        try:
            with open(self.metrics, "a", encoding="utf-8") as file:
                file.write(_line(record))
        except OSError as error:
            raise TNNError(
                f"Cannot write {printable(self.metrics)}: {error.strerror}. Free some space, then use --resume."
            ) from error

    def records(self) -> list[Record]:
        """The lines of metrics, less any that a kill or a full disk cut short."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                record = json.loads(line)
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    records.append(record)
        return records


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"

"""What became of each loop that a model's calls have met."""

import warnings
from typing import NamedTuple

from tnn._errors import TNNError, printable
from tnn.torch._refusals import Location


class LoopRecord(NamedTuple):
    file: str
    line: int
    fused: bool
    reason: str  # Why not. It is empty for one that is fused.

    def __str__(self) -> str:
        outcome = "fused" if self.fused else f"in Python, as {self.reason}"
        return f"{printable(self.file)}, line {self.line}: {outcome}"


class LoopRecords(tuple[LoopRecord, ...]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No loop has been met. The report fills as the model is called."


class Report:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.records: dict[Location, LoopRecord] = {}
        self.fusions = 0  # How often any loop has run in kernels.
        self._warned: set[Location] = set()

    def note(self, location: Location, reason: str | None, is_a_loss: bool = False, unless_known: bool = False) -> None:
        """With no reason, it is fused. A loss is a loop over time that stays in Python."""
        self.fusions += reason is None
        if not (unless_known and location in self.records):
            self.records[location] = LoopRecord(location.file, location.line, not reason, reason or "")
        if is_a_loss and (self.strict or location not in self._warned):
            self._warned.add(location)
            message = f"tnn.torch.fuse_loops cannot fuse the loop at {location}\nIt stays in Python, as {reason}"
            if self.strict:
                raise TNNError(message.replace("It stays", "With strict=False it would stay"))
            warnings.warn(message, stacklevel=2)

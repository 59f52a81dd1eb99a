"""The settings of `tnn.fit`."""

from dataclasses import dataclass

from tnn._primitives.types import LARGEST_SIZE
from tnn._training.settings import Settings, number


@dataclass(frozen=True)
class FitSettings(Settings):
    made_by = "tnn.fit"

    extend: int = number(
        0, "unlabelled steps added to each sequence, for labels that are delayed", int, most=LARGEST_SIZE
    )

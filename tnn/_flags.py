"""What a step of a row is."""

from enum import IntFlag


class Flag(IntFlag):
    """Bits of the `flags` array, one int for each step and row. A step without `HAS_INPUT` is padding."""

    HAS_INPUT = 1
    HAS_LABEL = 2
    SEQ_START = 4
    SEQ_END = 8

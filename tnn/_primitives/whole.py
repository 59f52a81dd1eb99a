"""Whole numbers, in stores that hold only floats.

Floats are exact up to 2 ** 24, so a value that is known to stay that small is one node, with the ordinary arithmetic.
Any other is three nodes, its *limbs*: it is low + middle * 2 ** 22 + high * 2 ** 44. Whatever only moves elements
moves each limb, and one primitive does all the arithmetic, in int64. So no store, plan or file knows a second type.
"""

from enum import IntEnum, auto
from typing import Any

from tnn._primitives.arithmetic import Pointwise
from tnn._primitives.node import NoDerivative

SMALL = 2**24
LIMBS, LIMB_BITS = 3, 22
ROUNDED = LIMBS  # In place of a limb's number: the nearest float.


class Operation(IntEnum):
    """As in NumPy's int64. Kernels know them as EXACT_ADD and so on."""

    KEEP = 0  # Of a float, that is its whole part.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    POWER = auto()
    MAXIMUM = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    EQUAL = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()


class Exact(Pointwise, NoDerivative):
    """From the limbs of two numbers, one limb of the result."""

    operation: Operation
    limb: int

    is_dear = True


def limbs_of(numbers: Any) -> tuple[Any, Any, Any]:
    """Of a Python int, or of an array or a tensor of int64."""
    mask = (1 << LIMB_BITS) - 1
    return numbers & mask, numbers >> LIMB_BITS & mask, numbers >> 2 * LIMB_BITS


def joined(low: Any, middle: Any, high: Any) -> Any:
    return low + (middle << LIMB_BITS) + (high << 2 * LIMB_BITS)

"""The type of what a node holds at one step of one row."""

from numbers import Integral
from typing import Literal, NamedTuple

from tnn._errors import ConfigError, quoted

LARGEST_SIZE = 10_000_000  # Indices are held as floats, which is exact below 2 ** 24.

Key = str | int  # The name or number of a port.
Shape = tuple[int, ...]
INDEX: Literal["index"] = "index"
Width = int | Literal["index"]  # A port's type, as a config spells it.
PER_SEQUENCE = -1  # The rate of what has one value for each sequence.


class Type(NamedTuple):
    """A node is flat. Only the `Value` round it has axes."""

    width: int
    bound: int | None = None  # An index is -1 or a whole number below this. None for real numbers.
    rate: int | None = 1  # Steps fed for each of its own. None if it is *loop-invariant*: the same at every site.
    expanded: bool = False  # It follows from far fewer numbers, as a broadcast or an outer product does.

    @property
    def is_index(self) -> bool:
        return self.bound is not None


def port_type(width: Width) -> Type:
    """A fed index is checked against its readers' sizes as it is fed, so its own bound is the widest."""
    return Type(1, LARGEST_SIZE) if width == INDEX else Type(width)


def columns(width: Width) -> int:
    return 1 if width == INDEX else width


def size(what: str, number: object) -> int:
    """A width or a count from a layer's definition, which may be a NumPy integer."""
    if not isinstance(number, Integral):
        raise ConfigError(f"{what} is {quoted(number)}. Give a whole number: use // to divide.")
    return int(number)

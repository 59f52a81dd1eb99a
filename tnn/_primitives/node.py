"""A primitive is one kind of operation. A node is a primitive applied to other nodes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import lru_cache
from typing import ClassVar, NamedTuple, dataclass_transform

from tnn._errors import ConfigError
from tnn._primitives.types import LARGEST_SIZE, Type


class Axis(Flag):
    NONE = 0
    COLUMNS = auto()
    ROWS = auto()
    TIME = auto()


class Work(Enum):
    """What the planner makes of a primitive. A fusion is one pass along a row."""

    POINTWISE = auto()  # A fusion computes it in registers.
    REDUCTION = auto()  # A fusion takes in the whole of its argument. Later fusions load the result.
    ROUTINE = auto()  # A function in kernels/routines.cl writes a row's whole result. Later fusions load that.
    VIEW = auto()  # It is in memory already.
    SHIFT = auto()  # It is a view of another step. It gets a store only for a reader that cannot take an offset.
    PIECES = auto()  # Each argument is written straight into its part of one store.
    COLUMN_SUMS = auto()  # A fusion adds its argument up over all steps and, unless it is a `StepTotal`, all rows.
    STAGE = auto()  # A stage of its own reads and writes whole stores.


class Read(Enum):
    """How a primitive reads one of its arguments."""

    INLINE = auto()  # Column by column, in its reader's registers. One column stands for all.
    GATHERED = auto()  # From its store, at any column.
    FOR_GRADIENT = auto()  # Not at all: only the derivative knows it.


class Piece(NamedTuple):
    """A gradient for some of an argument's columns, from `start` on."""

    start: int
    gradient: Node


PRIMITIVES: list[type[Primitive]] = []
SAME_STEP = range(1)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Primitive:  # Not an ABC, whose isinstance is slow enough to show in planning.
    """Each subclass is a frozen dataclass. One that leaves out a rule is refused as it is defined.

    `listed=False` is for base classes, and for stand-ins that no runtime will meet.
    """

    crosses: ClassVar[Axis]  # The axes along which a result depends on other places than its own.
    work: ClassVar[Work] = Work.POINTWISE
    reads: ClassVar[tuple[Read, ...]] = (Read.INLINE,)  # For each argument. The last holds for any more.
    is_dear: ClassVar[bool] = False  # A scan keeps it, rather than work it out twice.
    is_lasting: ClassVar[bool] = False  # It stands for a store, such as a port's or an embedding's.
    lies_in_memory: ClassVar[bool] = False  # A reader can gather from it as it is, with no store of its own.
    takes_shifted: ClassVar[bool] = False  # It can read another step of a store where that lies.

    def __init_subclass__(cls, listed: bool = True) -> None:
        if "work" in vars(cls):
            cls.reads = (Read.GATHERED if cls.work in (Work.VIEW, Work.STAGE, Work.ROUTINE) else Read.INLINE,)
        if cls.__annotations__:  # One with no fields of its own can do with its base's methods.
            dataclass(frozen=True, repr=False)(cls)
        if listed:
            lacking = [name for name in dir(cls) if getattr(getattr(cls, name), "__isabstractmethod__", False)]
            if lacking or not hasattr(cls, "crosses"):
                raise TypeError(f"The primitive {cls.__name__} does not define {', '.join(lacking) or 'crosses'}.")
            PRIMITIVES.append(cls)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def columns(self, *args: Type) -> int:
        """The result's width, or a ConfigError if the arguments do not suit."""

    @abstractmethod
    def derivative(self, gradient: Node, y: Node, position: int) -> Node | Piece:
        """From the gradient of the result `y`, that of one argument. For none, inherit `NoDerivative`."""

    def differentiable(self, y: Node) -> range:
        """The positions of the arguments that get a gradient."""
        return range(len(y.args))

    def bound(self, *args: Type) -> int | None:
        """Arithmetic on an index gives a real number."""
        return None

    def rate(self, *args: Type) -> int | None:
        rate = None
        for arg in args:
            if rate and arg.rate and arg.rate != rate:
                raise ConfigError(f"{self.name} got values of the rates {rate} and {arg.rate}. Give them one rate.")
            rate = rate or arg.rate
        return rate

    def is_expanded(self, *args: Type) -> bool:
        return False

    @property
    def offsets(self) -> range:
        """How many steps back it reads."""
        return SAME_STEP

    @property
    def crosses_chunks(self) -> bool:
        """Whether such a read may find the steps that an earlier chunk left."""
        return True

    def sliced(self, y: Node, start: int, width: int) -> Node | None:
        """Some of the result's columns, if they can be had without the whole."""
        return None

    @property
    def is_subnormal(self) -> bool:
        """Whether it is a constant that only a subnormal float can hold."""
        return False

    @property
    def always_finite(self) -> bool:
        return False


class NoDerivative(Primitive, listed=False):
    """It passes no gradient to its arguments, on purpose."""

    def differentiable(self, y: Node) -> range:
        return range(0)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        raise AssertionError(f"{self.name} has no derivative")


def require_forms(runtime: str, table: Collection[type], needs: Callable[[type[Primitive]], bool]) -> None:
    """Each runtime calls this as it is imported, so that a gap in its table never waits for a user to find it."""
    if lacking := [primitive.__name__ for primitive in PRIMITIVES if needs(primitive) and primitive not in table]:
        raise NotImplementedError(f"{runtime} has no form of {', '.join(lacking)}. Add it to the table.")


def _type_of(primitive: Primitive, *args: Type) -> Type:
    return Type(primitive.columns(*args), primitive.bound(*args), primitive.rate(*args), primitive.is_expanded(*args))


_known_type_of = lru_cache(maxsize=1024)(_type_of)


def _read_as(way: Read, primitive: Primitive, args: tuple[Node, ...]) -> tuple[Node, ...]:
    if len(reads := primitive.reads) == 1:
        return args if reads[0] is way else ()
    return tuple(argument for position, argument in enumerate(args) if reads[min(position, len(reads) - 1)] is way)


class Node:
    """One vector of its type for each step and row. Nodes are equal only if they are the same object."""

    __slots__ = ("args", "builder", "gathered", "inline", "number", "owner", "primitive", "type", "width")

    def __init__(self, builder: Builder, primitive: Primitive, args: tuple[Node, ...], rate: int) -> None:
        self.builder = builder
        self.primitive = primitive
        self.args = args
        self.inline, self.gathered = _read_as(Read.INLINE, primitive, args), _read_as(Read.GATHERED, primitive, args)
        # A leaf may name a node, and the cache would then keep its whole graph alive.
        self.type: Type = _known_type_of(primitive, *[arg.type for arg in args]) if args else _type_of(primitive)
        if rate != 1 and self.type.rate:
            self.type = self.type._replace(rate=rate)
        self.width: int = self.type.width
        self.owner = builder.owner  # The layer whose definition first made it.
        self.number = len(builder.nodes)  # Arguments always have lower numbers.

    def __repr__(self) -> str:
        return f"{self.owner}:{self.primitive.name}{self.number}"


class Check(NamedTuple):
    """What a call raises about once it has ended, if `failed` is not 0 at some site."""

    failed: Node  # It has one column.
    problem: str
    guarded: Node | None  # A call that does not compute this leaves the check out.


class Builder:
    """Makes nodes, and makes each only once. Without `share`, layers never reuse each other's."""

    def __init__(self, *, share: bool = True, push_slices: bool = False) -> None:
        self.share = share
        self.push_slices = push_slices
        self.owner = ""
        self.rate = 1  # Of a new node that has steps, but no argument to take them from.
        self.nodes: list[Node] = []
        self.checks: list[Check] = []
        self._known: dict[Hashable, Node] = {}

    def stand_at(self, node: Node) -> None:
        """What is made next belongs with this node."""
        self.owner, self.rate = node.owner, node.type.rate or 1

    def make(self, primitive: Primitive, *args: Node) -> Node:
        rate = 1 if self.rate == 1 or any(arg.type.rate for arg in args) else self.rate
        key = (primitive, args, self.share or self.owner, rate)
        node = self._known.get(key)
        if node is None:
            for arg in args:
                if arg.builder is not self:
                    raise ConfigError("it uses a value from an earlier run of a definition. Keep none between runs.")
            node = Node(self, primitive, args, rate)
            if not 1 <= node.width <= LARGEST_SIZE:
                raise ConfigError(f"a width of {node.width:,} is outside 1 to {LARGEST_SIZE:,}. Change the sizes.")
            self._known[key] = node
            self.nodes.append(node)
        return node

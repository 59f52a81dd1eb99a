"""Primitives that read parameters, indices and random masks, and those that give parameters their gradients."""

import hashlib
import math
from abc import abstractmethod
from typing import NamedTuple

from tnn._errors import ConfigError
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Work
from tnn._primitives.types import LARGEST_SIZE, Shape, Type


class Parameter(NamedTuple):
    name: str
    shape: Shape
    learned: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def hash_name(name: object) -> int:
    """31 bits that stand for a seed or a mask's name."""
    return int.from_bytes(hashlib.sha256(str(name).encode(errors="surrogatepass")).digest()[:4]) >> 1


class Mask(NamedTuple):
    name: str
    probability: float  # That an element is dropped.
    locked: bool = False

    @property
    def threshold(self) -> int:
        """An element is kept when its 24 random bits reach this."""
        return round(self.probability * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability)


class Band(NamedTuple):
    """A run of a parameter, usually all of it, seen as rows of some width, perhaps after drop-connect."""

    parameter: Parameter
    start: int
    rows: int
    width: int
    mask: Mask | None = None


class Parts(NamedTuple):
    """A product's x is (groups, repeats, depth). Each group has its own equal share of the rows of W."""

    groups: int = 1
    repeats: int = 1

    @property
    def number(self) -> int:
        return self.groups * self.repeats


class Matrix(NamedTuple):
    """Bands stacked into W. A product is x @ W.T, or x @ W when transposed. One in parts has a single band."""

    bands: tuple[Band, ...]
    transposed: bool = False
    parts: Parts = Parts()

    @property
    def width(self) -> int:
        if self.transposed:
            return self.bands[0].width * self.parts.number
        return sum(band.rows for band in self.bands) * self.parts.repeats


class ReadsParameters(Primitive, listed=False):
    @property
    @abstractmethod
    def parameters(self) -> list[Parameter]: ...

    @abstractmethod
    def parameter_gradient(self) -> Primitive:
        """What to apply to the result's gradient and the arguments, for the parameters' gradient."""


class Vector(ReadsParameters, NoDerivative):
    """Part of a parameter, the same at every step."""

    parameter: Parameter
    start: int
    width: int

    crosses, lies_in_memory = Axis.NONE, True

    @property
    def parameters(self) -> list[Parameter]:
        return [self.parameter]

    def columns(self, *args: Type) -> int:
        return self.width

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Vector(self.parameter, self.start + start, width))

    def parameter_gradient(self) -> Primitive:
        return VectorGradient(self.parameter, self.start)


class MatMul(ReadsParameters):
    matrix: Matrix

    crosses, work, takes_shifted = Axis.COLUMNS, Work.STAGE, True

    @property
    def parameters(self) -> list[Parameter]:
        return [band.parameter for band in self.matrix.bands]

    @property
    def parts(self) -> Parts:
        return self.matrix.parts

    def columns(self, *args: Type) -> int:
        return self.matrix.width

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return y.builder.make(MatMul(self.matrix._replace(transposed=not self.matrix.transposed)), gradient)

    def parameter_gradient(self) -> Primitive:
        return MatrixGradient(self.matrix)


class Times(Primitive):
    """The same product, where W is the second argument: a loop-invariant node, with `width` columns to a row."""

    width: int
    transposed: bool
    parts: Parts

    crosses, work, takes_shifted = Axis.COLUMNS, Work.STAGE, True

    def columns(self, *args: Type) -> int:
        return self.width * self.parts.number if self.transposed else args[1].width // self.width * self.parts.repeats

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        x, weights = y.args
        if position:
            return y.builder.make(TimesGradient(self, weights.width), gradient, x)
        return y.builder.make(Times(self.width, not self.transposed, self.parts), gradient, weights)


class TimesGradient(NoDerivative):
    """That of its W, from the result's gradient and x."""

    product: Times
    width: int

    crosses, work, takes_shifted = Axis.COLUMNS | Axis.ROWS | Axis.TIME, Work.STAGE, True

    def columns(self, *args: Type) -> int:
        return self.width

    def rate(self, *args: Type) -> None:
        return None


class Lookup(NoDerivative, listed=False):
    """It takes an index, which must be below `limit`, and gives zeros for -1."""

    crosses = Axis.NONE

    @property
    @abstractmethod
    def limit(self) -> int: ...

    def require_within(self, bound: int) -> None:
        if bound > self.limit:
            raise ConfigError(
                f"it looks up the argmax of {bound:,} columns among only {self.limit:,}. "
                "Raise that size, or choose among fewer."
            )

    def _require_index(self, ids: Type) -> None:
        if ids.bound is None:
            raise ConfigError("it looks up something that is not an index port. List the port in `indices`.")
        if ids.bound < LARGEST_SIZE:  # Else it may be a port's, which the wiring knows more about.
            self.require_within(ids.bound)


class Gather(Lookup, ReadsParameters):
    """The parameter's row of that number."""

    parameter: Parameter

    is_lasting = True

    @property
    def limit(self) -> int:
        return self.parameter.shape[0]

    @property
    def parameters(self) -> list[Parameter]:
        return [self.parameter]

    def columns(self, *args: Type) -> int:
        self._require_index(args[0])
        return self.parameter.shape[1]

    def parameter_gradient(self) -> Primitive:
        return EmbeddingGradient(self.parameter)


class OneHot(Lookup):
    """1 in the column of that number."""

    width: int

    @property
    def limit(self) -> int:
        return self.width

    def columns(self, *args: Type) -> int:
        self._require_index(args[0])
        return self.width


class DrawMask(NoDerivative):
    """0 or the mask's gain, at random. Given an index, it draws by that and not by the row."""

    mask: Mask
    width: int

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return self.width

    def rate(self, *args: Type) -> int:
        return super().rate(*args) or 1

    @property
    def always_finite(self) -> bool:
        return True


class Noise(NoDerivative):
    """Random numbers, keyed as a mask is: standard normal, or uniform between 0 and 1."""

    key: str
    width: int
    normal: bool

    crosses = Axis.NONE

    def columns(self, *args: Type) -> int:
        return self.width

    def rate(self, *args: Type) -> int:
        return 1

    @property
    def always_finite(self) -> bool:
        return True


class WritesParameter(NoDerivative, listed=False):
    """Nothing reads it: its result goes to memory that is shaped like a parameter."""

    crosses, work = Axis.ROWS | Axis.TIME, Work.STAGE

    def columns(self, *args: Type) -> int:
        return args[0].width


class VectorGradient(WritesParameter):
    """Adds a gradient: over all steps and rows, or once if it is loop-invariant."""

    parameter: Parameter
    start: int

    work = Work.COLUMN_SUMS


class MatrixGradient(WritesParameter):
    """Adds the outer products of a gradient and x, leaving out the rows whose gradient is all 0."""

    matrix: Matrix

    takes_shifted = True


class EmbeddingGradient(WritesParameter):
    """Adds each row of a gradient to the row that its index names."""

    parameter: Parameter


class NewStatistic(WritesParameter):
    """After a training chunk, a running statistic takes its argument, which all steps and rows share."""

    parameter: Parameter

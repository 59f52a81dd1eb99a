"""Primitives that read parameters, indices and random masks, and those that give parameters their gradients."""

import math
from abc import abstractmethod
from typing import NamedTuple

from tnn._errors import ConfigError
from tnn._primitives.node import Axis, Node, NoDerivative, Primitive, Work
from tnn._primitives.types import Shape, Type


class Parameter(NamedTuple):
    name: str
    shape: Shape
    learned: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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
    """Some rows of a parameter, usually all, perhaps after drop-connect."""

    parameter: Parameter
    first_row: int
    rows: int
    mask: Mask | None = None


class Matrix(NamedTuple):
    """Bands stacked into W. A product is x @ W.T, or x @ W when transposed."""

    bands: tuple[Band, ...]
    transposed: bool = False

    @property
    def width(self) -> int:
        return self.bands[0].parameter.shape[1] if self.transposed else sum(band.rows for band in self.bands)

    def __str__(self) -> str:
        names = "; ".join(band.parameter.name + " (dropped)" * bool(band.mask) for band in self.bands)
        return f"[{names}]" + ("" if self.transposed else ".T")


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

    crosses = Axis.NONE

    @property
    def parameters(self) -> list[Parameter]:
        return [self.parameter]

    def shape(self, *args: Type) -> Shape:
        return (self.width,)

    def sliced(self, y: Node, start: int, width: int) -> Node:
        return y.builder.make(Vector(self.parameter, self.start + start, width))

    def parameter_gradient(self) -> Primitive:
        return VectorGradient(self.parameter, self.start)


class MatMul(ReadsParameters):
    matrix: Matrix

    crosses, work = Axis.COLUMNS, Work.STAGE

    @property
    def parameters(self) -> list[Parameter]:
        return [band.parameter for band in self.matrix.bands]

    def shape(self, *args: Type) -> Shape:
        return (self.matrix.width,)

    def derivative(self, gradient: Node, y: Node, position: int) -> Node:
        return y.builder.make(MatMul(Matrix(self.matrix.bands, not self.matrix.transposed)), gradient)

    def parameter_gradient(self) -> Primitive:
        return MatrixGradient(self.matrix)


class Lookup(NoDerivative, listed=False):
    """It takes an index, which must be below `limit`, and gives zeros for -1."""

    crosses = Axis.NONE

    @property
    @abstractmethod
    def limit(self) -> int: ...

    def _require_index(self, ids: Type) -> None:
        if not ids.is_index:
            raise ConfigError("it looks up something that is not an index port. List the port in `indices`.")


class Gather(Lookup, ReadsParameters):
    """The parameter's row of that number."""

    parameter: Parameter

    @property
    def limit(self) -> int:
        return self.parameter.shape[0]

    @property
    def parameters(self) -> list[Parameter]:
        return [self.parameter]

    def shape(self, *args: Type) -> Shape:
        self._require_index(args[0])
        return self.parameter.shape[1:]

    def parameter_gradient(self) -> Primitive:
        return EmbeddingGradient(self.parameter)


class OneHot(Lookup):
    """1 in the column of that number."""

    width: int

    @property
    def limit(self) -> int:
        return self.width

    def shape(self, *args: Type) -> Shape:
        self._require_index(args[0])
        return (self.width,)


class DrawMask(NoDerivative):
    """0 or the mask's gain, at random. Given an index, it draws by that and not by the row."""

    mask: Mask
    width: int

    crosses = Axis.NONE

    def shape(self, *args: Type) -> Shape:
        return (self.width,)

    def rate(self, *args: Type) -> int:
        return super().rate(*args) or 1

    @property
    def always_finite(self) -> bool:
        return True


class WritesParameter(NoDerivative, listed=False):
    """Nothing reads it: its result goes to memory that is shaped like a parameter."""

    crosses, work = Axis.ROWS | Axis.TIME, Work.STAGE

    def shape(self, *args: Type) -> Shape:
        return args[0].shape


class VectorGradient(WritesParameter):
    """Adds a gradient, over all steps and rows."""

    parameter: Parameter
    start: int

    work = Work.COLUMN_SUMS


class MatrixGradient(WritesParameter):
    """Adds the outer products of a gradient and x, leaving out the rows whose gradient is all 0."""

    matrix: Matrix


class EmbeddingGradient(WritesParameter):
    """Adds each row of a gradient to the row that its index names."""

    parameter: Parameter


class NewStatistic(WritesParameter):
    """After a training chunk, a running statistic takes its argument, which all steps and rows share."""

    parameter: Parameter

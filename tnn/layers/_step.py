"""What a layer's definition is handed: its parameters, masks and `dim`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tnn._errors import ConfigError, quoted
from tnn._primitives.arithmetic import Constant
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import Band, DrawMask, Gather, Mask, MatMul, Matrix, NewStatistic, Parameter, Vector
from tnn._primitives.types import LARGEST_SIZE, size
from tnn._primitives.value import Value, apply, node_of, value_of


@dataclass(frozen=True)
class Declaration:
    """A parameter as its layer asks for it, before ties and `init` are applied."""

    name: str
    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "vector", "statistic"]
    fan_in: int = 1
    value: float | tuple[float, ...] = 0.0  # A vector's initial value: for all columns, or for each.
    added: tuple[float, ...] = ()  # Added to equal parts of the initial vector, whatever `init` says.


class Step:
    """The first argument of a layer's definition. Parameters are declared by using them."""

    def __init__(
        self, builder: Builder, dim: int | None, training: bool, declare: Callable[[Declaration], Parameter]
    ) -> None:
        self._builder = builder
        self._dim = dim
        self._training = training
        self._declare = declare
        self._used_dim = False
        self._masks = 0
        self._updates: list[Node] = []

    @property
    def dim(self) -> int:
        """The layer's `dim` option. Reading it makes the option required."""
        if self._dim is None:
            raise ConfigError("it needs the option dim. Give it one, such as dim = 128.")
        self._used_dim = True
        return self._dim

    @property
    def training(self) -> bool:
        """Whether this is the step for `train=True`. Declare the same parameters either way."""
        return self._training

    def linear(self, x: Value, name: str, width: int, *, transpose: bool = False, drop_connect: float = 0.0) -> Value:
        """`x @ W.T` for the parameter W of shape (width, x.width); with `transpose`, `x @ W` for (x.width, width)."""
        width = size(f"the width of {name}", width)
        shape = (x.width, width) if transpose else (width, x.width)
        parameter = self._parameter(Declaration(name, shape, "matrix", fan_in=x.width))
        band = Band(parameter, 0, shape[0], self._mask(name, drop_connect, locked=True))
        return apply(MatMul(Matrix((band,), bool(transpose))), x)

    def vector(self, name: str, width: int, value: ArrayLike = 0.0) -> Value:
        """A learned vector that starts at `value`: one number, or one for each column."""
        width = size(f"the width of {name}", width)
        return self._vector(Declaration(name, (width,), "vector", fan_in=width, value=_initial(name, width, value)))

    def embed(self, ids: Value, name: str, vocab: int, width: int, *, word_dropout: float = 0.0) -> Value:
        """The rows of a parameter of shape (vocab, width) that an index port names."""
        if ids.width != 1:
            raise ConfigError(f"embed takes an index port, but got a value of width {ids.width}.")
        shape = size(f"the vocab of {name}", vocab), size(f"the width of {name}", width)
        rows = apply(Gather(self._parameter(Declaration(name, shape, "embedding", fan_in=shape[1]))), ids)
        mask = self._mask(name, word_dropout, locked=True)
        return rows * apply(DrawMask(mask, 1), ids) if mask else rows

    def constant(self, value: float, width: int = 1) -> Value:
        """`value` in every column."""
        return value_of(self._builder.make(Constant(float(value), size("a constant's width", width))))

    def dropout(self, x: Value, rate: float, *, locked: bool = False) -> Value:
        """In training, `x` with each element dropped at this rate and the rest scaled up."""
        self._masks += 1
        mask = self._mask(f"#{self._masks}", rate, locked)
        return x * value_of(self._builder.make(DrawMask(mask, x.width))) if mask else x

    def _mask(self, name: str, rate: float, locked: bool) -> Mask | None:
        if not 0 <= rate < 1:
            raise ConfigError(f"a dropout rate of {rate} is outside 0 to 1. Use, say, 0.1.")
        return Mask(f"{self._builder.owner}.{name}", float(rate), locked) if rate and self._training else None

    def _parameter(self, declaration: Declaration) -> Parameter:
        name, shape = declaration.name, declaration.shape
        if not isinstance(name, str) or not name.isidentifier():
            raise ConfigError(f"a parameter is named {quoted(name)}. Use letters, digits and underscores.")
        if not all(1 <= length <= LARGEST_SIZE for length in shape):
            raise ConfigError(f"its parameter {name} has shape {shape}. Keep sizes from 1 to {LARGEST_SIZE:,}.")
        return self._declare(declaration)

    def _vector(self, declaration: Declaration) -> Value:
        return value_of(self._builder.make(Vector(self._parameter(declaration), 0, declaration.shape[0])))

    def _gate_bias(self, name: str, width: int, added: Sequence[float]) -> Value:
        return self._vector(Declaration(name, (width,), "vector", fan_in=width, added=tuple(added)))

    def _statistic(self, name: str, width: int, value: float) -> Value:
        return self._vector(Declaration(name, (width,), "statistic", value=value))

    def _assign(self, statistic: Value, value: Value) -> None:
        """After the chunk, set a statistic to a value that all steps and rows share."""
        vector = node_of(statistic).primitive
        assert isinstance(vector, Vector)
        self._updates.append(self._builder.make(NewStatistic(vector.parameter), node_of(value)))


def _initial(name: str, width: int, value: ArrayLike) -> float | tuple[float, ...]:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.shape not in ((), (1,), (width,)) or np.isnan(array).any():
        raise ConfigError(f"its vector {name} starts at {quoted(value)}. Give one number, or {width} of them.")
    return float(array.item()) if array.size == 1 else tuple(array.astype(float).tolist())

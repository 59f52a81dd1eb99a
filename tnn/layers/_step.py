"""What a layer's definition is handed: its parameters, its reads of other steps, randomness and `dim`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tnn import ops
from tnn._errors import ConfigError, quoted
from tnn._primitives import shapes
from tnn._primitives.arithmetic import Constant, at_every_step, compute
from tnn._primitives.by_row import Context
from tnn._primitives.node import Builder, Node
from tnn._primitives.parameters import (
    Band,
    DrawMask,
    Gather,
    Mask,
    MatMul,
    Matrix,
    NewStatistic,
    Noise,
    Parameter,
    Parts,
    Vector,
)
from tnn._primitives.slicing import concat_of, slice_of
from tnn._primitives.types import LARGEST_SIZE, Shape, size
from tnn._primitives.value import (
    BOOL,
    FLOAT,
    WHOLE,
    Operand,
    Value,
    as_bool,
    as_values,
    constant_of,
    dtype_of,
    from_limbs,
    limbs_in,
    moved,
    node_of,
    value_of,
)
from tnn._primitives.whole import LIMBS
from tnn.layers._own_reads import OwnReads
from tnn.ops._indexing import looked_up

Draw = Callable[[np.random.Generator, Shape], ArrayLike]


@dataclass(frozen=True)
class Declaration:
    """A parameter as its layer asks for it, before ties and `init` are applied."""

    name: str
    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "vector", "statistic"]
    fan_in: int = 1
    value: float | tuple[float, ...] = 0.0  # A vector's initial value: for all columns, or for each.
    added: tuple[float, ...] = ()  # Added to equal parts of the initial vector, whatever `init` says.
    init: float | str | dict[str, Any] | Draw | None = None  # The definition's own initialiser.
    weight_decay: bool = True


class Step:
    """The first argument of a layer's definition. Parameters are declared by using them."""

    def __init__(
        self,
        builder: Builder,
        dim: int | None,
        training: bool,
        declare: Callable[[Declaration], Parameter],
        own_reads: OwnReads,
    ) -> None:
        self._own_reads = own_reads
        self._builder = builder
        self._dim = dim
        self._training = training
        self._declare = declare
        self._used_dim = False
        self._masks = 0
        self._dtypes: dict[str, np.dtype] = {}  # Of the states.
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

    def linear(
        self,
        x: Value,
        name: str,
        width: int,
        *,
        transpose: bool = False,
        drop_connect: float = 0.0,
        init: float | str | dict[str, Any] | Draw = "uniform",
        weight_decay: bool = True,
    ) -> Value:
        """`x @ W.T` along the last axis, for a parameter W of shape (width, that axis); with `transpose`, `x @ W`."""
        width, source, (*others, depth) = size(f"the width of {name}", width), at_every_step(node_of(x)), x.shape
        shape = (depth, width) if transpose else (width, depth)
        parameter = self._parameter(Declaration(name, shape, "matrix", depth, init=init, weight_decay=weight_decay))
        band = Band(parameter, 0, *shape, self._mask(name, drop_connect, locked=True))
        matrix = Matrix((band,), bool(transpose), Parts(repeats=x.width // depth))
        return value_of(compute(MatMul(matrix), source), (*others, width))

    def parameter(
        self,
        name: str,
        shape: int | Sequence[int],
        init: Any = "uniform",
        *,
        fan_in: int | None = None,
        weight_decay: bool = True,
    ) -> Value:
        """A learned array. `init` is a number, an array, an initialiser as in a config, or `init(random, shape)`.

        An initialiser with no scale draws within 1 / sqrt(fan_in), which is the last axis's length unless it is given.
        With `weight_decay=False`, no optimiser's decay pulls on it.
        """
        shape = shapes.as_shape(f"its parameter {name}", shape)
        fan_in = _within(f"the fan_in of {name}", shape[-1] if fan_in is None else fan_in, 1, LARGEST_SIZE)
        if isinstance(init, str | dict) or callable(init):
            role: Literal["vector", "matrix"] = "vector" if callable(init) else "matrix"
            return self._vector(
                Declaration(name, shape, role, fan_in, value=math.nan, init=init, weight_decay=weight_decay)
            )
        return self._vector(
            Declaration(name, shape, "vector", fan_in, _initial(name, shape, init), weight_decay=weight_decay)
        )

    def vector(self, name: str, width: int, value: ArrayLike = 0.0, *, weight_decay: bool = True) -> Value:
        """A learned vector that starts at `value`: one number, or one for each column."""
        width = size(f"the width of {name}", width)
        start = _initial(name, (width,), value)
        return self._vector(Declaration(name, (width,), "vector", width, start, weight_decay=weight_decay))

    def embed(self, ids: Value, name: str, vocab: int, width: int, *, word_dropout: float = 0.0) -> Value:
        """The rows of a parameter of shape (vocab, width) that an index port names."""
        shape = size(f"the vocab of {name}", vocab), size(f"the width of {name}", width)
        rows = looked_up("embed", Gather(self._parameter(Declaration(name, shape, "embedding", fan_in=shape[1]))), ids)
        mask = self._mask(name, word_dropout, locked=True)
        return rows * value_of(compute(DrawMask(mask, 1), node_of(ids))) if mask else rows

    def constant(self, value: float | np.ndarray, width: int = 1) -> Value:
        """A number in every column, or an array."""
        if isinstance(value, np.ndarray) and value.ndim and (value.size > 1 or width == 1):
            return constant_of(self._builder, value)
        number, width = constant_of(self._builder, np.asarray(value).item()), size("a constant's width", width)
        return moved(lambda node: self._builder.make(replace(node.primitive, width=width)), (width,), number)

    def dropout(self, x: Value, rate: float, *, locked: bool = False) -> Value:
        """In training, `x` with each element dropped at this rate and the rest scaled up."""
        self._masks += 1
        mask = self._mask(f"#{self._masks}", rate, locked)
        return x * value_of(self._builder.make(DrawMask(mask, x.width)), x.shape) if mask else x

    def noise(self, name: str, shape: int | Sequence[int], kind: Literal["normal", "uniform"] = "normal") -> Value:
        """Standard normal numbers, or uniform ones between 0 and 1. They are new at each step, in training or not."""
        _check_name("noise", name)
        if kind not in ("normal", "uniform"):
            raise ConfigError(f'its noise {name} is of the kind {quoted(kind)}. Give "normal" or "uniform".')
        shape = shapes.as_shape(f"the noise {name}", shape)
        key = f"{self._builder.owner}.{name} {kind} {shape}" + " outside training" * (not self._training)
        return value_of(self._builder.make(Noise(key, math.prod(shape), kind == "normal")), shape)

    def categorical(self, name: str, logits: Value) -> Value:
        """A place along the last axis, drawn with the probabilities softmax(logits). It is new at each step."""
        node_of(logits)
        return ops.argmax(logits - ops.log(-ops.log(self.noise(name, logits.shape, "uniform"))), -1)

    def state(self, name: str, shape: int | Sequence[int], initial: Operand = 0.0, dtype: Any = "float32") -> Value:
        """The last step's `update` of this name, or `initial` where a sequence begins: a number, array or value."""
        _check_name("a state", name)
        shape = shapes.as_shape(f"the state {name}", shape)
        if self._dtypes.setdefault(name, dtype := dtype_of(dtype)) != dtype:
            raise ConfigError(f"it reads the state {name} as {self._dtypes[name]} and as {dtype}. Give it one dtype.")
        node = self._own_reads.state(name, shape, LIMBS if dtype == WHOLE else 1)
        last = from_limbs(_limbs_of(node), shape) if dtype == WHOLE else value_of(node, shape)
        last = as_bool(ops.stop_gradient(last)) if dtype == BOOL else last
        _, first = as_values("state", last, initial)
        if shapes.broadcast(f"the state {name}, with its initial value,", [shape, first.shape]) != shape:
            raise ConfigError(f"its state {name}, of shape {shape}, starts at shape {first.shape}. Make them equal.")
        if node_of(first).primitive == Constant(0.0):
            return last
        return ops.where(value_of(self._own_reads.found(self._own_reads.direction)), last, first.astype(dtype))

    def update(self, name: str, value: Value) -> None:
        """Give the state of this name its value for the next step. Each state is updated once."""
        node, dtype = node_of(value), self._dtypes.get(name, FLOAT)
        if not np.can_cast(value.dtype, dtype, "same_kind"):
            raise ConfigError(f"it updates the {dtype} state {name} with {value.dtype}. Convert that with astype.")
        self._own_reads.update(name, concat_of(limbs_in(value)) if dtype == WHOLE else node, value.shape)

    def delay(self, x: Value, k: int) -> Value:
        """`x` at step t - k, or zeros where that finds nothing. A negative k looks ahead."""
        _, steps = node_of(x), _within("a delay", k, -LARGEST_SIZE, LARGEST_SIZE)
        return moved(lambda node: self._own_reads.delay(node, x.shape, steps), x.shape, x)

    def window(self, x: Value, n: int, *, dilation: int = 1, ahead: int = 0) -> Value:
        """The last n steps of `x`, oldest first, as (n, *x.shape), with zeros where a read finds nothing.

        They lie `dilation` steps apart, and the last `ahead` of them lie after this step.
        """
        _, count = node_of(x), _within("a window's length", n, 1, LARGEST_SIZE)
        dilation = _within("a window's dilation", dilation, 1, LARGEST_SIZE // count)
        ahead, shape = _within("a window's `ahead`", ahead, 0, count - 1), shapes.checked((count, *x.shape))
        return moved(lambda node: self._own_reads.window(node, x.shape, count, dilation, ahead), shape, x)

    def _mask(self, name: str, rate: float, locked: bool) -> Mask | None:
        if not 0 <= rate < 1:
            raise ConfigError(f"a dropout rate of {rate} is outside 0 to 1. Use, say, 0.1.")
        return Mask(f"{self._builder.owner}.{name}", float(rate), locked) if rate and self._training else None

    def _parameter(self, declaration: Declaration) -> Parameter:
        name, shape = declaration.name, declaration.shape
        _check_name("a parameter", name)
        if not all(1 <= length <= LARGEST_SIZE for length in shape):
            raise ConfigError(f"its parameter {name} has shape {shape}. Keep sizes from 1 to {LARGEST_SIZE:,}.")
        return self._declare(declaration)

    def _vector(self, declaration: Declaration) -> Value:
        parameter = self._parameter(declaration)
        return value_of(self._builder.make(Vector(parameter, 0, parameter.size)), parameter.shape)

    def _context(self, key: str, width: int) -> Value:
        """A vector that each row is given once for all its steps."""
        return value_of(self._builder.make(Context(key, width)))

    def _declare_array(self, name: str, shape: Shape) -> None:
        self._parameter(Declaration(name, shape, "vector"))

    def _gate_bias(self, name: str, width: int, added: Sequence[float]) -> Value:
        return self._vector(Declaration(name, (width,), "vector", fan_in=width, added=tuple(added)))

    def _statistic(self, name: str, width: int, value: float) -> Value:
        return self._vector(Declaration(name, (width,), "statistic", value=value))

    def _assign(self, statistic: Value, value: Value) -> None:
        """After the chunk, set a statistic to a value that all steps and rows share."""
        vector = node_of(statistic).primitive
        assert isinstance(vector, Vector)
        self._updates.append(self._builder.make(NewStatistic(vector.parameter), node_of(value)))


def _limbs_of(joined: Node) -> list[Node]:
    width = joined.width // LIMBS
    return [slice_of(joined, start, width) for start in range(0, joined.width, width)]


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ConfigError(f"{what} is named {quoted(name)}. Use letters, digits and underscores.")


def _within(what: str, number: object, least: int, most: int) -> int:
    if not least <= (whole := size(what, number)) <= most:
        raise ConfigError(f"{what} is {whole:,}. Give a number from {least:,} to {most:,}.")
    return whole


def _initial(name: str, shape: Shape, value: ArrayLike) -> float | tuple[float, ...]:
    array = np.asarray(value)
    fits = array.ndim <= len(shape) and all(n in (1, m) for n, m in zip(array.shape[::-1], shape[::-1], strict=False))
    if array.dtype.kind not in "biuf" or not fits or np.isnan(array).any():
        if len(shape) == 1:
            raise ConfigError(f"its vector {name} starts at {quoted(value)}. Give one number, or {shape[0]} of them.")
        raise ConfigError(
            f"its parameter {name}, of shape {shape}, starts at {quoted(value)}, of shape {array.shape}. "
            "Give numbers that broadcast to it."
        )
    return float(array.item()) if array.size == 1 else tuple(np.broadcast_to(array, shape).astype(float).flat)

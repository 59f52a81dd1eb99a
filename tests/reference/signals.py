"""What a layer's definition means: stand-ins for `tnn.Value`, `tnn.ops` and `tnn.Step` on plain PyTorch tensors.

A signal is a function of the row and the step, worked out when it is asked for. Padding is never worked out.
"""

import operator
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional


class Signal:
    __array_ufunc__ = None

    def __init__(self, shape, compute):
        self.shape, self.width, self._compute = tuple(shape), int(np.prod(shape)), compute

    def at(self, run, row, t):
        if (self, row, t) not in run.values:
            run.values[self, row, t] = self._compute(run, row, t)
        return run.values[self, row, t]

    def reshape(self, *shape):
        return lifted(torch.reshape)(self, shape)

    def transpose(self, *axes):
        return picked(self, lambda places: places.transpose(*axes))

    def __getitem__(self, index):
        return picked(self, lambda places: places[index])

    def __neg__(self):
        return lifted(operator.neg)(self)

    T = property(transpose)
    __hash__ = object.__hash__


def lifted(function):
    """A function of tensors, as one of signals and arrays. A result with no axes gets one."""

    def on_signals(*args, **options):
        signals = [constant(arg) if isinstance(arg, np.ndarray) else arg for arg in args]

        def apply(tensor_of):
            result = function(*[tensor_of(arg) if isinstance(arg, Signal) else arg for arg in signals], **options)
            return result if result.ndim else result[None]

        shape = apply(lambda signal: torch.ones(signal.shape)).shape
        return Signal(shape, lambda run, row, t: apply(lambda signal: signal.at(run, row, t)).to(run.dtype))

    return on_signals


def constant(numbers):
    array = np.atleast_1d(numbers)
    return Signal(array.shape, lambda run, row, t: torch.tensor(array, dtype=run.dtype))


def picked(signal, pick):
    """NumPy itself says which elements go where."""
    places = torch.tensor(np.atleast_1d(pick(np.arange(signal.width).reshape(signal.shape))).copy())
    return lifted(lambda x: x.reshape(-1)[places])(signal)


def shifted(source, shape, offset, otherwise=None):
    """`source()` is the signal to read, which a loop defines only later."""

    def read(run, row, t):
        if run.finds(row, t, t - offset):
            return source().at(run, row, t - offset)
        return otherwise.at(run, row, t).expand(shape) if otherwise else torch.zeros(shape, dtype=run.dtype)

    return Signal(shape, read)


for _name in "add", "sub", "mul", "truediv", "pow", "matmul":
    _function = getattr(operator, _name)
    setattr(Signal, f"__{_name}__", lifted(_function))
    setattr(Signal, f"__r{_name}__", lifted(lambda a, b, function=_function: function(b, a)))
for _name in "lt", "le", "gt", "ge", "eq", "ne":
    setattr(Signal, f"__{_name}__", lifted(getattr(operator, _name)))


def _reduction(function):
    def reduce(x, axis=None, keepdims=False):
        return function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)

    return lifted(reduce)


def _normalize(x, eps=1e-5, axis=-1):
    return (x - x.mean(axis, True)) / torch.sqrt(x.var(axis, correction=0, keepdim=True) + eps)


def _split(x, parts, axis=-1):
    cuts = parts if isinstance(parts, int) else np.cumsum(parts)[:-1]
    count = parts if isinstance(parts, int) else len(parts)
    return [picked(x, lambda places, number=number: np.split(places, cuts, axis)[number]) for number in range(count)]


ops = SimpleNamespace(
    **{
        name: lifted(getattr(torch, name))
        for name in ["sigmoid", "tanh", "relu", "exp", "log", "sqrt", "abs", "sin", "cos", "erf", "log1p", "expm1"]
    },
    **{name: lifted(getattr(functional, name)) for name in ["silu", "gelu"]},
    **{name: _reduction(getattr(torch, name)) for name in ["sum", "mean", "logsumexp"]},
    max=_reduction(torch.amax),
    min=_reduction(torch.amin),
    softplus=lifted(lambda x: torch.logaddexp(x, torch.zeros_like(x))),
    maximum=lifted(lambda a, b: torch.where(a >= b, a, b)),
    minimum=lifted(lambda a, b: torch.where(a <= b, a, b)),
    where=lifted(lambda condition, yes, no: torch.where(condition != 0, yes, no)),
    stop_gradient=lifted(torch.detach),
    softmax=lifted(lambda x, axis=-1: torch.softmax(x, axis)),
    log_softmax=lifted(lambda x, axis=-1: torch.log_softmax(x, axis)),
    normalize=lifted(_normalize),
    cumsum=lifted(lambda x, axis=-1: torch.cumsum(x, axis)),
    concat=lifted(lambda *parts, axis=-1: torch.cat(parts, axis)),
    stack=lifted(lambda *parts, axis=0: torch.stack(parts, axis)),
    take=lambda x, indices, axis=-1: picked(x, lambda places: np.take(places, indices, axis)),
    split=_split,
)


class Step:
    """`shapes` gets each parameter's, and `carried` has the signals that a later chunk may read."""

    def __init__(self, name="layer", reverse=False, ties=None):
        self._name, self._direction, self._ties = name, -1 if reverse else 1, ties or {}
        self._updates = {}
        self.shapes, self.carried = {}, []

    def parameter(self, name, shape):
        owner = self._ties.get(name, f"{self._name}.{name}")
        self.shapes[owner] = shape
        return Signal(shape, lambda run, row, t: run.leaves[owner])

    def linear(self, x, name, width, transpose=False):
        if transpose:
            return x @ self.parameter(name, (x.shape[-1], width))
        return lifted(functional.linear)(x, self.parameter(name, (width, x.shape[-1])))

    def constant(self, numbers):
        return constant(numbers)

    def state(self, name, shape, initial=0.0):
        first = initial if isinstance(initial, Signal) else constant(initial)
        return shifted(lambda: self._updates[name], shape, self._direction, first)

    def update(self, name, value):
        self._updates[name] = value
        self.carried.append(value)

    def delay(self, x, k):
        self.carried.append(x)
        return shifted(lambda: x, x.shape, k * self._direction)

    def window(self, x, n, dilation=1, ahead=0):
        return ops.stack(*[self.delay(x, (n - 1 - ahead - place) * dilation) for place in range(n)])

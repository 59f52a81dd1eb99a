"""Gradients against finite differences."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tnn._check.subject import Subject
from tnn._engine import model_of
from tnn._primitives import arithmetic, axes, functions, indexing, reductions, whole
from tnn._primitives.node import Node
from tnn._primitives.types import Key
from tnn._runtimes.numpy import NumpyRuntime
from tnn._runtimes.numpy.forms import Place, evaluate

TOLERANCE = 1e-6
_STEP_SIZES = 1e-5, 1e-7, 1e-9, 1e-3  # No one size suits both a sharp curve and a faint slope.
_ROUNDING = 16 * np.finfo(np.float64).eps


def _held_max(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    winners = x == x.max(-1, keepdims=True)
    return lambda x: np.where(winners, x, 0).sum(-1, keepdims=True) / winners.sum(-1, keepdims=True)


def _held_max_by(reduction: axes.ReduceMax, x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    columns = reduction.pattern.table()[0]
    winners, by_column = x == y[:, :, columns], np.argsort(columns).reshape(reduction.width, -1)
    return lambda x: np.where(winners, x, 0)[:, :, by_column].sum(-1) / winners[:, :, by_column].sum(-1)


# From a primitive's first arguments to the smooth function that it is there. A stopped value becomes a constant,
# and a kink keeps its branch, so that differences measure the gradient that the network is meant to have.
_HELD: dict[type, Callable[..., Any]] = {
    arithmetic.Where: lambda condition, *_: lambda _, yes, no: np.where(condition != 0, yes, no),
    arithmetic.Maximum: lambda a, b: lambda first, second: np.where(b > a, second, first),
    functions.Abs: lambda x: partial(np.multiply, np.sign(x)),
    arithmetic.Fmod: lambda a, b: lambda first, second: first - np.trunc(a / b) * second,
    reductions.RowMax: _held_max,
}


_HELD_AS_CONSTANTS = arithmetic.StopGradient | arithmetic.Comparison | arithmetic.Floor | whole.Exact | indexing.ArgSort


class _Holding:
    """Evaluates nodes with the choices that they made the first time."""

    def __init__(self) -> None:
        self._held: dict[Hashable, Callable[..., np.ndarray]] = {}

    def __call__(self, node: Node, place: Place, args: list[np.ndarray]) -> Any:
        key = node, place.span
        if key not in self._held:
            if isinstance(node.primitive, _HELD_AS_CONSTANTS):
                result = np.array(evaluate(node, place, args))
                self._held[key] = lambda *_: result
            elif isinstance(node.primitive, axes.ReduceMax):
                self._held[key] = _held_max_by(node.primitive, args[0], evaluate(node, place, args))
            elif hold := _HELD.get(type(node.primitive)):
                self._held[key] = hold(*map(np.array, args))
            else:
                return evaluate(node, place, args)
        return self._held[key](*args)

    def largest(self, run: Hashable, terms: np.ndarray) -> np.ndarray:
        if run not in self._held:
            self._held[run] = _held_max(terms.T)
        return self._held[run](terms.T).T[0]


def wrong_gradients(subject: Subject, disable: tuple[str, ...], too_steep: list[str]) -> Iterator[str]:
    """Moves each parameter and float input along a random direction, in training mode.

    Where no two step sizes agree, differences say nothing, and the name goes into `too_steep`.
    """
    net, random = subject.build(disable=disable), np.random.default_rng(0)

    def outputs(feed: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
        net.reset()
        net.train_steps = 0
        return net.propagate(feed, subject.flags, train=True)

    seeds = subject.seeds(outputs(subject.feed))
    of_inputs = net.backpropagate(seeds, wrt_inputs=True) or {}
    model = model_of(net)
    assert isinstance(model.runtime, NumpyRuntime)
    holding = _Holding()
    model.runtime.evaluate, model.runtime.largest = holding, holding.largest
    size = sum(np.abs(seeds[key] * output).sum() for key, output in outputs(subject.feed).items() if key in seeds)
    noise = _ROUNDING * size / _STEP_SIZES[0]

    def move_parameter(name: str, change: np.ndarray) -> dict[Key, np.ndarray]:
        net.params[name] = subject.arrays[name] + change
        moved = outputs(subject.feed)
        net.params[name] = subject.arrays[name]
        return moved

    def move_input(key: Key, change: np.ndarray) -> dict[Key, np.ndarray]:
        return outputs(subject.feed | {key: subject.feed[key] + change})

    cases = [(name, net.grads[name], partial(move_parameter, name)) for name in model.layout.parameters.learned]
    cases += [(f"the input {key}", gradient, partial(move_input, key)) for key, gradient in of_inputs.items()]
    for name, gradient, move in cases:
        direction = random.standard_normal(gradient.shape)
        slope, measured = float((gradient * direction).sum()), []
        for step in _STEP_SIZES:
            above, below = move(step * direction), move(-step * direction)
            measured.append(sum((seeds[key] * (above[key] - below[key])).sum() for key in seeds) / (2 * step))
            if abs(measured[-1] - slope) <= TOLERANCE * np.linalg.norm(gradient) + noise:
                break
        else:
            pairs = combinations(measured, 2)
            if settled := [a for a, b in pairs if not abs(a - b) > 0.1 * min(abs(a), abs(a - slope)) + noise]:
                yield f"{name} has slope {slope:.7g} by its gradient, but {settled[0]:.7g} by differences"
            else:
                too_steep.append(name)

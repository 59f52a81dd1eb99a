"""A traced cell as a network of one layer, and a call's tensors on their way into that and back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from tnn._engine import Model
from tnn._engine.model import ModelOptions
from tnn._engine.state import AGE
from tnn._errors import ConfigError, TNNError
from tnn._graph import wire
from tnn._graph.type_choice import PinnedTable
from tnn._graph.wiring import Wiring
from tnn._primitives.types import INDEX, LARGEST_SIZE, Width
from tnn._primitives.value import Value
from tnn.layers._registry import LayerType
from tnn.layers._step import Step
from tnn.torch._arguments import WHOLE, Arguments
from tnn.torch._givens import Givens
from tnn.torch._lowering import Lowering
from tnn.torch._prelude import Prelude
from tnn.torch._randomness import is_random
from tnn.torch._refusals import Refusal
from tnn.torch._runner import Runner, Settings, Tensors
from tnn.torch._tracing import Trace

_LAYER = "cell"


class Order(NamedTuple):
    """How a call goes through the steps."""

    lengths: np.ndarray | None = None
    reverse: bool = False


class StaleIndices(Exception):
    """A tensor of indices has changed since it was baked into the kernels."""


class Compiled:
    def __init__(
        self, trace: Trace, prelude: Prelude, tensors: Sequence[Tensor], options: ModelOptions, stand_ins: bool = False
    ) -> None:
        self._trace, self._prelude, self._tensors, self._stand_ins = trace, prelude, tensors, stand_ins
        self._draws = not stand_ins and any(is_random(node.target) for node in prelude.of_step)
        self._x_ports = [_ports(f"x{number}", node) for number, node in enumerate(trace.xs)]
        self._ys = {f"y{number}": node for number, node in enumerate(trace.ys)}
        self._states = {f"state{number}": node for number, node in enumerate(trace.next_state)}
        self._orders = {key: list(range(len(_shape(node)) + 1)) for key, node in self._states.items()}
        self._best_orders = dict(self._orders)
        table, wiring = self._wired()
        if self._best_orders != self._orders:
            self._orders = dict(self._best_orders)
            table, wiring = self._wired()
        self.runner = Runner(Model(table, options, wiring))

    def __call__(
        self, arguments: Arguments, tensors: Sequence[Tensor], order: Order
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of the outputs, and of the last state."""
        givens, steps, rows = self._givens, arguments.steps, arguments.rows
        results = self._prelude.run(givens.nodes, tensors, arguments.contexts, rows)
        if not givens.has_same_indices(results):
            raise StaleIndices
        self._tensors = tensors
        inputs: dict[str, Tensor] = {}
        for x, ports in zip(arguments.xs, self._x_ports, strict=True):
            flat = x if x.ndim == 3 else x.reshape(steps, rows, -1)
            inputs |= zip(ports, flat.unbind(2) if x.dtype in WHOLE else [flat], strict=True)
        self._check_indices(inputs, order.lengths)
        state = {AGE: torch.ones(1, rows, 1)} if arguments.state else {}
        for key, part in zip(self._states, arguments.state, strict=True):
            state[f"{_LAYER}.{key}"] = _permuted(part, self._orders[key]).reshape(1, rows, -1)
        contexts = {name: given.of(results[given.node], rows) for name, given in givens.contexts.items()}
        weights = {f"{_LAYER}.{name}": given.of(results[given.node]) for name, given in givens.weights.items()}
        settings = Settings(
            tuple(self._ys), rows, steps, order.lengths, train=True, reverse=order.reverse, draws=self._draws
        )
        outputs, state, _ = self.runner(Tensors(inputs, state, contexts, weights), settings)

        last = []
        for key, node in self._states.items():
            shape, own = (rows, *_shape(node)), self._orders[key]
            laid = state[f"{_LAYER}.{key}"].view([shape[axis] for axis in own])
            last.append(_permuted(laid, np.argsort(own).tolist()).contiguous())
        return [outputs[key].view(steps, rows, *_shape(node)) for key, node in self._ys.items()], last

    def _wired(self) -> tuple[dict[str, Any], Wiring]:
        self._givens = Givens()
        inputs = {key: width for ports in self._x_ports for key, width in ports.items()}
        outputs, loops = self._states | self._ys, {f"{key}_prev": key for key in self._states}
        indices = tuple(key for key, width in inputs.items() if width == INDEX)
        widths = [math.prod(_shape(node)) for node in outputs.values()]
        kind = LayerType(
            "Cell",
            self._define,
            inputs=(*inputs, *loops),
            outputs=lambda _: tuple(outputs),
            options={},
            loops=dict(loops.items()),
            indices=indices,
            loss=False,
            same_width=False,
            widths=lambda _: widths,
        )
        # An output that is a state shares its store.
        shared = {node: key for key, node in self._states.items() if self._orders[key] == sorted(self._orders[key])}
        connections = [[f"<input>.{key}", f"{_LAYER}.{key}"] for key in inputs]
        connections += [[f"{_LAYER}.{shared.get(node, key)}", f"<output>.{key}"] for key, node in self._ys.items()]
        layer: dict[str, Any] = {"type": kind.name}
        table = {"inputs": inputs, "layers": {_LAYER: layer}, "connections": connections}
        try:
            wiring = wire(table, pins=PinnedTable(table, (), is_saved=False, own=[kind]))
        except ConfigError as error:
            raise error.__cause__ if isinstance(error.__cause__, Refusal) else error from None
        frozen = [name for name, given in self._givens.weights.items() if given.node not in self._prelude.learned]
        if frozen:
            layer["frozen"] = dict.fromkeys(frozen, True)
            wiring = wire(table, pins=PinnedTable(table, (), is_saved=False, own=[kind]))
        return table, wiring

    def _define(self, step: Step, *ports: Value) -> list[Value]:
        trace, values = self._trace, iter(ports)
        lowering = Lowering(step, trace, self._prelude, self._tensors, self._givens, self._stand_ins)
        for node, keys in zip(trace.xs, self._x_ports, strict=True):
            lowering.take_input(node, {key: next(values) for key in keys}, range(len(_shape(node)) + 1))
        for node, key in zip(trace.state, self._states, strict=True):
            lowering.take_input(node, {key: next(values)}, self._orders[key])
        lowering.run()
        results = []
        for key, node in (self._states | self._ys).items():
            elements = lowering.output(node)
            if key in self._states and node not in trace.ys:
                self._best_orders[key] = lowering.places.order([elements])
            results.append(lowering.places.value(elements.transpose(self._orders.get(key, range(elements.ndim)))))
        return results

    def _check_indices(self, inputs: dict[str, Tensor], lengths: np.ndarray | None) -> None:
        for key, tensor in inputs.items():
            if tensor.dtype in WHOLE:
                ids, limit = tensor.numpy(), self._givens.limits.get(key)
                wrong = (ids < 0) | (ids >= limit) if limit else (ids < -1) | (ids >= LARGEST_SIZE)
                if lengths is not None:
                    wrong &= np.arange(len(ids))[:, None] < lengths
                for step, row in np.argwhere(wrong)[:1]:
                    takes = f"its embedding has the rows 0 to {limit - 1}. Mend the data" if limit else _AS_FLOATS
                    raise TNNError(f"xs holds {ids[step, row]} at step {step}, row {row}, but {takes}.")


_AS_FLOATS = f"whole numbers must be from -1 to {LARGEST_SIZE - 1:,}. Pass them as float32"


def _shape(node: fx.Node) -> tuple[int, ...]:
    """Of one row."""
    return tuple(map(int, node.meta["val"].shape[1:]))


def _ports(name: str, node: fx.Node) -> dict[str, Width]:
    width = math.prod(_shape(node))
    return {f"{name}_{column}": INDEX for column in range(width)} if node.meta["val"].dtype in WHOLE else {name: width}


def _permuted(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor if order == sorted(order) else tensor.permute(order)

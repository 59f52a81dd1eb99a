"""A cell's loop: it is traced when its arguments or attributes are new, and otherwise just run."""

import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from tnn._engine.model import ModelOptions
from tnn._errors import quoted
from tnn._plan import PlannerOptions
from tnn.torch._agreement import check_agreement
from tnn.torch._arguments import HELD_EXACTLY, Arguments, check_mode, check_tensor
from tnn.torch._attributes import Attributes
from tnn.torch._compiled import Compiled, Order, StaleIndices
from tnn.torch._operators import OPERATORS
from tnn.torch._prelude import Prelude
from tnn.torch._tracing import Trace, trace

_KEPT = 64
_LOADED_AT_ONCE = 4
_TOO_OFTEN = 8  # Builds for one reason.
_tracing = threading.RLock()  # PyTorch's tracer has global state.


@dataclass
class _Built:
    attributes: Attributes
    trace: Trace
    prelude: Prelude
    compiled: Compiled
    agreed_rows: set[int] = field(default_factory=set)
    agreed_cases: set[Hashable] = field(default_factory=set)


class Loop:
    """A copy or a pickle has the cell, and builds again."""

    def __init__(self, cell: nn.Module, backend: str, device: str | int | None, threads: int | None = None) -> None:
        self.cell, self._backend, self._device, self._threads = cell, backend, device, threads
        self.built: dict[Hashable, _Built] = {}  # By last use.
        self._reasons: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Loop, (self.cell, self._backend, self._device, self._threads)

    def __call__(self, arguments: Arguments, order: Order) -> tuple[Any, Any]:
        check_mode()
        with _tracing:
            attributes = Attributes(self.cell)
            key = arguments.key, attributes.key
            built = self.built.pop(key, None) or self._build(arguments, attributes)
            self._note_use(key, built)
        try:
            if arguments.rows not in built.agreed_rows:
                self._compare(built, attributes, arguments, order)
            ys, state = built.compiled(arguments, attributes.tensors, order)
        except StaleIndices:
            self.built.pop(key, None)
            self._count("a tensor of indices")
            return self(arguments, order)
        return tree_unflatten(ys, built.trace.y_spec), tree_unflatten(state, built.trace.state_spec)

    def _build(self, arguments: Arguments, attributes: Attributes) -> _Built:
        if self.built:
            name = attributes.first_difference(next(reversed(self.built.values())).attributes)
            self._count(f"the attribute {quoted(name)}" if name else "a shape or a number in the context")
        for name, parameter in self.cell.named_parameters():
            check_tensor(f"The parameter {quoted(name)}", parameter, HELD_EXACTLY)
        with _apart_from_the_caller():
            traced = trace(self.cell, attributes, arguments, OPERATORS)
            prelude, dtype = Prelude(traced, attributes), np.dtype(np.float32)
            options = ModelOptions(
                arguments.rows,
                arguments.steps,
                None,
                0,
                self._backend,
                self._device,
                dtype,
                PlannerOptions(),
                self._threads,
            )
            return _Built(attributes, traced, prelude, Compiled(traced, prelude, attributes.tensors, options))

    def _compare(self, built: _Built, attributes: Attributes, arguments: Arguments, order: Order) -> None:
        if (case := built.trace.case(arguments.rows)) not in built.agreed_cases:
            with _tracing, _apart_from_the_caller():
                if not check_agreement(self.cell, attributes, built.trace, built.prelude, arguments, order.lengths):
                    return
        built.agreed_cases.add(case)
        built.agreed_rows.add(arguments.rows)

    def _note_use(self, key: Hashable, built: _Built) -> None:
        self.built[key] = built
        if len(self.built) > _LOADED_AT_ONCE:
            runner = list(self.built.values())[-_LOADED_AT_ONCE - 1].compiled.runner
            with runner.lock:
                runner.model.programs.unload()
        if len(self.built) > _KEPT:
            del self.built[next(iter(self.built))]

    def _count(self, reason: str) -> None:
        self._reasons[reason] += 1
        if self._reasons[reason] == _TOO_OFTEN:
            warnings.warn(
                f"tnn.torch.fuse has built {type(self.cell).__name__} {_TOO_OFTEN} times, and each build takes "
                f"seconds. The cause is {reason} that keeps changing. Keep a changing number in a tensor, and pad a "
                "context to one shape.",
                stacklevel=2,
            )


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """With gradients on, and out of the sight of activation checkpointing."""
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), plain_saving:
        yield

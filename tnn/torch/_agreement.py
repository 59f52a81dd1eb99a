"""Compares a few steps of a traced cell, and their gradients, with the real cell's."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tnn._engine.model import ModelOptions
from tnn._plan import PlannerOptions
from tnn.torch._arguments import Arguments
from tnn.torch._attributes import Attributes
from tnn.torch._compiled import Compiled, Order
from tnn.torch._prelude import Prelude
from tnn.torch._randomness import StandIns
from tnn.torch._refusals import Refusal, refusal
from tnn.torch._tracing import Trace, forward_location, output_and_state
from tnn.torch._watching import CUSTOM_REMEDY

_STEPS = _ROWS = 3
_TOLERANCE = 1e-3  # Of an array's largest element,
_FLOOR = 1e-5  # and of the largest of its kind, since a gradient that should be 0 is all rounding.
_HUGE = 2.0**20  # Seeds this large show a backward that clips.


def check_agreement(
    cell: nn.Module,
    attributes: Attributes,
    trace: Trace,
    prelude: Prelude,
    arguments: Arguments,
    lengths: np.ndarray | None,
) -> bool:
    """Refuse the cell if they differ. False if these arguments cannot tell, as when they hold NaN. It runs on NumPy."""
    if (sample := _sample(arguments, lengths, trace)) is None:
        return False
    named = {f"the gradient of {attributes.name_of(own)}": own for own in attributes.tensors if own.requires_grad}
    for kind, group in ("xs", sample.xs), ("the state", sample.state), ("the context", sample.contexts):
        named |= {f"the gradient of tensor {n + 1} of {kind}": own for n, own in enumerate(group) if own.requires_grad}

    def found(run: Callable[[], list[Tensor]]) -> list[dict[str, Tensor]]:
        with _unhooked(attributes.tensors):
            return list(_results_and_gradients(run(), named, [1, _HUGE] if trace.custom_functions else [1]))

    def ours(dtype: type) -> list[dict[str, Tensor]]:
        options = ModelOptions(sample.rows, sample.steps, None, 0, "numpy", None, np.dtype(dtype), PlannerOptions())
        compiled = Compiled(trace, prelude, attributes.tensors, options, stand_ins=True)
        own = found(lambda: tree_leaves(compiled(sample, attributes.tensors, Order())))
        return [*own, _without_gradients(own[0].values())]

    single = ours(np.float32)
    try:
        with StandIns(), attributes.kept_as_they_are():
            expected = found(lambda: _plain_loop(cell, sample))
            with torch.no_grad():
                groups = ([part.detach() for part in group] for group in (sample.xs, sample.state, sample.contexts))
                expected.append(_without_gradients(_plain_loop(cell, sample.with_tensors(*groups))))
    except Refusal:
        raise
    except Exception as error:
        problem = f"with {sample.rows} row{'s' * (sample.rows > 1)}, its plain loop raises {error!r}"
        raise refusal(
            problem,
            "Mend the cell: a bare squeeze() is a common cause, or an operator with no gradient.",
            forward_location(cell),
        ) from error
    # An ill-conditioned cell magnifies rounding. Our own two precisions show by how much.
    if _difference(single, single, expected) and (what := _difference(single, ours(np.float64), expected)):
        for name, location in trace.custom_functions.items() if "gradient" in what else ():
            problem = f"{what}, so the backward of its autograd.Function {name} does more than scale each element"
            raise refusal(problem, CUSTOM_REMEDY, location)
        raise refusal(
            f"over {sample.steps} steps of {sample.rows} row{'s' * (sample.rows > 1)}, {what}",
            "See that it does the same for any number of rows, with gradients on or off, and reads nothing that "
            "changes between steps but its arguments.",
            forward_location(cell),
        )
    return not any(tensor.isnan().any() for tensor in expected[0].values())


@contextmanager
def _unhooked(tensors: list[Tensor]) -> Iterator[None]:
    """These gradients are none of the user's, so the tensors' hooks skip this thread's."""
    thread = threading.get_ident()

    def elsewhere(hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        return None if threading.get_ident() == thread else hook(gradient)

    found = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    try:
        for hooks, own in found:
            hooks.update({key: partial(elsewhere, hook) for key, hook in own.items()})
        yield
    finally:
        for hooks, own in found:
            hooks.update(own)


def _sample(arguments: Arguments, lengths: np.ndarray | None, trace: Trace) -> Arguments | None:
    """The first steps of the longest rows."""
    lengths = np.full(arguments.rows, arguments.steps) if lengths is None else lengths
    if not lengths.any():
        return None
    count = _ROWS if trace.case(_ROWS) == trace.case(arguments.rows) else arguments.rows
    rows = np.resize(np.argsort(-lengths, kind="stable")[: min(np.count_nonzero(lengths), _ROWS)], count)

    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.is_floating_point())

    steps = torch.from_numpy(np.arange(_STEPS)[:, None] % lengths[rows])
    state, contexts = ([own(part[rows]) for part in group] for group in (arguments.state, arguments.contexts))
    return arguments.with_tensors([own(x[steps, rows]) for x in arguments.xs], state, contexts)


def _plain_loop(cell: nn.Module, sample: Arguments) -> list[Tensor]:
    ys, state = [], sample.state
    for step in range(sample.steps):
        result = cell(*sample.with_tensors([x[step] for x in sample.xs], state, sample.contexts).nested())
        y, state = map(tree_leaves, output_and_state(cell, result, sample))
        ys.append(y)
    return [*map(torch.stack, zip(*ys, strict=True)), *state]


def _without_gradients(results: Iterable[Tensor]) -> dict[str, Tensor]:
    """The one trace serves for that too."""
    return {f"under no_grad, its result {number + 1}": result.detach() for number, result in enumerate(results)}


def _results_and_gradients(
    results: list[Tensor], named: dict[str, Tensor], scales: list[float]
) -> Iterator[dict[str, Tensor]]:
    yield {f"its result {number + 1}": result.detach() for number, result in enumerate(results)}
    random = torch.Generator().manual_seed(0)
    seeds = [torch.randn(result.shape, generator=random) for result in results]
    total = sum((result * seed).sum() for result, seed in zip(results, seeds, strict=True))
    assert isinstance(total, Tensor)
    for scale in scales:
        gradients: tuple[Tensor | None, ...] = (None,) * len(named)
        if total.requires_grad:
            gradients = torch.autograd.grad(scale * total, [*named.values()], retain_graph=True, allow_unused=True)
        pairs = zip(named.items(), gradients, strict=True)
        yield {name: torch.zeros_like(own) if gradient is None else gradient for (name, own), gradient in pairs}


def _difference(
    ours: list[dict[str, Tensor]], more_exact: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]
) -> str | None:
    def largest(tensor: Tensor) -> float:
        return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0

    for own, exact, wanted in zip(ours, more_exact, expected, strict=True):
        floor = _FLOOR * max(map(largest, wanted.values()), default=0)
        for name, real in wanted.items():
            if real.shape != own[name].shape:
                return f"{name} has shape {tuple(real.shape)}, where its trace gives {tuple(own[name].shape)}"
            allowed = _TOLERANCE * largest(real) + floor + 10 * largest(own[name] - exact[name])
            # Where PyTorch's gradient is NaN, ours may be the 0 that it is a multiple of.
            if not (torch.isclose(own[name], real, 0, allowed) | real.isnan()).all():
                gap = largest(own[name] - real)
                return f"{name} differs from that of its trace, by up to {gap:.2g} in {largest(real):.2g}"
    return None

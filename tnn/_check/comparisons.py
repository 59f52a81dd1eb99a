"""Pairs of runs that must agree."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tnn._check.subject import Subject
from tnn._engine import BaseNetwork

Results = dict[str, np.ndarray]

_FLOAT64, _FLOAT32 = 1e-9, 1e-4  # Shares of an array's largest value.
_FAINT = 1e-4  # Below this share of the largest of all, an array may be nothing but rounding.


def fused_against_dfs(subject: Subject, disable: tuple[str, ...] = ()) -> Iterator[str]:
    fused, dfs = _exercise(subject.build(disable=disable), subject), _exercise(subject.build(schedule="dfs"), subject)
    return _differences(fused, dfs, _FLOAT64)


def opencl_against_numpy(subject: Subject, disable: tuple[str, ...] = (), device: str | int | None = None) -> list[str]:
    """Allows for what float32 itself loses on this network, and tries again in case rounding crossed a kink."""
    for trial in subject, subject.nudged():
        exact, single = (_exercise(trial.build(dtype=dtype), trial) for dtype in ("float64", "float32"))
        slack = {name: 10 * np.abs(single[name] - exact[name]).max() for name in exact}
        net = trial.build(backend="opencl", dtype="float32", device=device, disable=disable)
        if not (found := list(_differences(_exercise(net, trial), exact, _FLOAT32, slack))):
            break
    return found


def chunked_against_whole(subject: Subject, disable: tuple[str, ...] = ()) -> Iterator[str]:
    steps = len(subject.flags)

    def outputs(chunk: int) -> Results:
        net = subject.build(chunk_size=chunk, disable=disable)
        windows = (slice(start, start + chunk + net.lookahead) for start in range(0, steps, chunk))
        pieces = [net.propagate(*subject.window(window)) for window in windows]
        return {f"the output {key}": np.concatenate([piece[key] for piece in pieces]) for key in net.outputs}

    whole = outputs(steps)
    for chunk in sorted({1, steps // 3 + 1}):
        yield from (f"in chunks of {chunk}, {found}" for found in _differences(outputs(chunk), whole, _FLOAT64))


def _exercise(net: BaseNetwork, subject: Subject) -> Results:
    """A full chunk of training, a shorter one that continues it, and one of inference."""
    results: Results = {}
    for chunk, steps in ("first", slice(None)), ("second", slice(subject.chunk // 2 + 1)):
        outputs = net.propagate(*subject.window(steps), train=True)
        inputs = net.backpropagate(subject.seeds(outputs), wrt_inputs=True) or {}
        groups: list[tuple[str, Mapping[Any, np.ndarray]]] = [
            ("the output", outputs),
            ("the gradient of", net.grads),
            ("the gradient of the input", inputs),
            ("the statistic", net.statistics),
        ]
        results |= {f"{what} {key} in the {chunk} chunk": arrays[key] for what, arrays in groups for key in arrays}
    outputs = net.propagate(subject.feed, subject.flags)
    return results | {f"the output {key} in inference": output for key, output in outputs.items()}


def _differences(
    actual: Results, expected: Results, tolerance: float, slack: dict[str, float] | None = None
) -> Iterator[str]:
    largest = {name: np.abs(array).max() for name, array in expected.items()}
    real = (size for name, size in largest.items() if expected[name].dtype.kind == "f")
    floor = _FAINT * max(filter(np.isfinite, real), default=0.0)
    for name, array in expected.items():
        with np.errstate(invalid="ignore"):
            error = np.abs(actual[name] - array).max()
        allowed = tolerance * max(largest[name], floor) + (slack[name] if slack else 0)
        if array.dtype.kind == "i" and (differing := np.count_nonzero(actual[name] != array)):
            yield f"{name} differs in {differing} of its {array.size} indices"
        elif not np.isfinite([error, allowed]).all():
            yield f"{name} is not finite"
        elif error > allowed:
            yield f"{name} is off by {error:.2g}, where its largest value is {largest[name]:.2g}"

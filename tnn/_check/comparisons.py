"""Pairs of runs that must agree."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tnn._check.subject import Subject
from tnn._engine import BaseNetwork, model_of
from tnn._flags import Flag
from tnn._made_up import whole_sequences

Results = dict[str, np.ndarray]

_FLOAT64, _FLOAT32 = 1e-9, 1e-4  # Shares of an array's largest value.
_FAINT = 1e-4  # Below this share of the largest of all, an array may be nothing but rounding.


def fused_against_dfs(subject: Subject, disable: tuple[str, ...]) -> Iterator[str]:
    fused, dfs = _exercise(subject.build(disable=disable), subject), _exercise(subject.build(schedule="dfs"), subject)
    return _differences(fused, dfs, _FLOAT64)


def kernels_against_numpy(
    subject: Subject, disable: tuple[str, ...], backend: str, device: str | int | None
) -> list[str]:
    """Allows for what float32 itself loses on this network, and tries again in case rounding crossed a kink."""
    for trial in subject, subject.nudged():
        exact, single = (_exercise(trial.build(dtype=dtype), trial) for dtype in ("float64", "float32"))
        slack = {name: 10 * np.abs(single[name] - exact[name]).max() for name in exact}
        net = trial.build(backend=backend, dtype="float32", device=device, disable=disable)
        if not (found := list(_differences(_exercise(net, trial), exact, _FLOAT32, slack))):
            break
    return found


def chunked_against_whole(subject: Subject, disable: tuple[str, ...]) -> Iterator[str]:
    steps = len(subject.flags)

    def outputs(net: BaseNetwork) -> Results:
        chunk, keys = net.chunk_size, [key for key in net.outputs if key not in model_of(net).per_sequence]
        windows = (slice(start, start + chunk + net.lookahead) for start in range(0, steps, chunk))
        pieces = [net.propagate(*subject.window(window), outputs=keys) for window in windows]
        return {f"the output {key}": np.concatenate([piece[key] for piece in pieces]) for key in keys}

    net = subject.build(chunk_size=steps, disable=disable)
    whole = outputs(net)
    for chunk in sorted({net.period, model_of(net).whole_periods(steps // 3 + 1)}):
        cut = outputs(subject.build(chunk_size=chunk, disable=disable))
        yield from (f"in chunks of {chunk}, {found}" for found in _differences(cut, whole, _FLOAT64))


def _exercise(net: BaseNetwork, subject: Subject) -> Results:
    """A full chunk of training, a shorter one that continues it, and one of inference."""
    results: Results = {}
    model = model_of(net)
    for chunk, steps in ("first", None), ("second", model.whole_periods(subject.chunk // 2 + 1)):
        feed, flags = subject.window(slice(steps))
        if model.per_sequence or len(flags) % net.period:  # Then no sequence can go on.
            flags = whole_sequences(flags, len(flags))
            feed |= {key: _fitting(feed[key], subject.flags[:steps]) for key in model.needs.ctc_layers}
        outputs = net.propagate(feed, flags, train=True)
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


def _fitting(labels: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """CTC's labels, with none for a sequence that was cut short, where they might not fit."""
    return np.where(np.logical_or.accumulate(flags[::-1] & Flag.SEQ_END != 0)[::-1], labels, -1)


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

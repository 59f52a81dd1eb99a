"""`tnn.check`: runs each check, and traces a failure to a layer or a pass."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tnn._check import comparisons
from tnn._check.gradients import wrong_gradients
from tnn._check.plan_order import misordered_read
from tnn._check.report import CheckReport
from tnn._check.subject import Subject
from tnn._check.survey import Survey
from tnn._config.plain import Config
from tnn._engine import BaseNetwork, checks, model_of, plan_for
from tnn._errors import TNNError, quoted
from tnn._flags import Flag
from tnn._made_up import made_up_feed, whole_sequences
from tnn._plan import PASSES, GradientRequest
from tnn._primitives.dataflow import ends
from tnn._primitives.types import PER_SEQUENCE
from tnn._runtimes.interface import Runtime
from tnn._runtimes.selection import BACKENDS, FLOAT32_ONLY, open_runtime
from tnn._text_table import counted, listing

# From a subject and the passes to switch off, to what is wrong.
Test = Callable[[Subject, tuple[str, ...]], Iterable[str]]

_ROWS, _STEPS, _LONGEST = 4, 16, 256


def check(
    config: Config | BaseNetwork,
    feed: Mapping[Any, ArrayLike] | None = None,
    flags: ArrayLike | None = None,
    *,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    backend: str = "auto",
    device: str | int | None = None,
) -> CheckReport:
    """Test a network's gradients, schedules, kernels and chunking, and look for what would stop it learning.

        report = tnn.check(config)
        assert report.ok, report

    Args:
        config: A table, a path or a shipped name; or a `Network`, to check a copy with its present parameters.
        feed: One chunk of your own data, with every input. By default the data is made up.
        flags: The feed's flags. Made-up data has a sequence start, padding and missing labels.
        batch_size: Rows of made-up data. Default: 4.
        chunk_size: Steps of made-up data. Default: 16 periods more than twice the longest offset, up to 256.
        seed: Decides the made-up data, the masks and a table's initial parameters.
        backend: Whose kernels to compare with NumPy, as for `Network`. "numpy" leaves that out.
        device: The same.
    """
    net = config if isinstance(config, BaseNetwork) else BaseNetwork(config, 1, 1, seed=seed, backend="numpy")
    found = open_runtime(checks.choice("backend", backend, BACKENDS), device)
    arrays = {**net.params, **net.statistics}
    if feed is None:
        if flags is not None:
            raise TNNError("check got flags but no feed. Give both, or neither.")
        subject, data = _made_up(net, arrays, batch_size, chunk_size, seed), "made-up data"
    elif (batch_size, chunk_size) != (None, None):
        raise TNNError("check takes its sizes from the feed. Leave batch_size and chunk_size out.")
    else:
        subject, data = _given(net, arrays, feed, flags, seed), "your data"
    survey = Survey(subject)
    if feed is None and survey.not_finite():  # Perhaps it takes the logarithm or the root of an input.
        positive = {key: np.abs(np.tanh(array)) + 0.1 for key, array in subject.feed.items() if array.ndim == 3}
        subject, data = replace(subject, feed=subject.feed | positive), "made-up positive data"
        survey = Survey(subject)

    steps, rows = subject.flags.shape
    report = CheckReport(f"Checks on {counted(rows, 'row')} x {counted(steps, 'step')} of {data}")
    _run_checks(report, subject, survey, found, device)
    report.warnings += survey.warnings()
    report._sections = [survey.ranges(), *([] if survey.not_finite() else [survey.reach()])]
    return report


def _run_checks(
    report: CheckReport, subject: Subject, survey: Survey, runtime: Runtime, device: str | int | None
) -> None:
    not_finite = survey.not_finite()
    report._add("outputs and gradients are finite", not_finite, [])
    no_numbers = "the numbers are not finite" if not_finite else None
    by_design = "with a backward loop, outputs depend on the chunk" if survey.wiring.has_backward_loop else None
    if set(survey.wiring.output_rates.values()) == {PER_SEQUENCE}:
        by_design = "every output needs whole sequences"
    too_steep: list[str] = []
    has_kernels = runtime.name in FLOAT32_ONLY
    tests: list[tuple[str, Test, str | None]] = [
        ("every read in the plans follows its write", _misordered, None),
        ("gradients against finite differences", partial(wrong_gradients, too_steep=too_steep), no_numbers),
        ("fused against dfs", comparisons.fused_against_dfs, no_numbers),
        ("chunked against whole", comparisons.chunked_against_whole, no_numbers or by_design),
        (
            "kernels against NumPy" + f", on {runtime.description}" * has_kernels,
            partial(comparisons.kernels_against_numpy, backend=runtime.name, device=device),
            no_numbers or (None if has_kernels else "the backend is NumPy"),
        ),
    ]
    for name, test, reason_to_skip in tests:
        if reason_to_skip:
            report._skip(name, reason_to_skip)
        else:
            findings = list(test(subject, ()))
            report._add(name, findings, _blame(test, subject, survey) if findings else [])
    if too_steep:
        report.warnings.append(
            f"These gradients are not checked, as the network is too steep for finite differences: "
            f"{listing(too_steep)}. Expect them to explode in training; a norm of all-zero values is one cause."
        )


def _misordered(subject: Subject, disable: tuple[str, ...]) -> Iterable[str]:
    for schedule in "fused", "dfs":
        net = subject.build(schedule=schedule, disable=disable)
        seeds = model_of(net).seedable(net.outputs)
        plans = {
            "training": plan_for(net, True, model_of(net).losses or None),
            "input gradients": plan_for(net, True, gradients=GradientRequest(seeds, wrt_inputs=True)),
            "inference": plan_for(net, False),
        }
        for purpose, plan in plans.items():
            if fault := misordered_read(plan):
                yield f"the {schedule} plan for {purpose}, {fault}"


def _blame(test: Test, subject: Subject, survey: Survey) -> list[str]:
    def fails(subject: Subject, *disable: str) -> bool:
        return any(test(subject, disable))

    passes = [name for name in PASSES if not fails(subject, name)]
    blame = [f"At fault: the pass {name}. With disable=[{quoted(name)}] this check passes." for name in passes]
    if layers := [layer for layer, alone in subject.layers_alone(survey.wiring, survey.ports) if fails(alone)]:
        blame.append(f"At fault: {listing(layers)}, failing this check even alone.")
    return blame or ["No layer fails alone, and no pass that can be switched off is the cause."]


def _made_up(
    net: BaseNetwork, arrays: dict[str, np.ndarray], rows: int | None, chunk: int | None, seed: int
) -> Subject:
    wiring, period = model_of(net).wiring, net.period
    if chunk is None:
        offsets = [edge.offset * wiring.rate(edge.source) for edge in wiring.edges()]
        for layer in wiring.layers.values():
            offsets += [k * layer.rate for read in layer.own_reads or () for k in ends(read.offsets)]
        chunk = min(_STEPS * period + 2 * max(map(abs, offsets), default=0), _LONGEST)
    sized = BaseNetwork(net.config, _ROWS if rows is None else rows, chunk, seed=seed, backend="numpy")
    steps = sized.chunk_size + sized.lookahead
    flags = np.full((steps, sized.batch_size), int(Flag.HAS_INPUT | Flag.HAS_LABEL))
    middle = steps // 2 // period * period
    flags[middle, 1::4] |= Flag.SEQ_START
    flags[max(middle - period // 2, 0) : middle, 1::4] = 0  # So the sequence before it stops off the period.
    flags[steps - steps // 4 :, 2::4] = 0
    flags[:: 1 if model_of(net).needs.ctc_layers else 3, 3::4] = Flag.HAS_INPUT  # CTC's labels count all or none.
    if PER_SEQUENCE in wiring.rates.values():
        flags = whole_sequences(flags, sized.chunk_size)
    feed = made_up_feed(sized, steps, np.random.default_rng(model_of(sized).noise_key), flags)
    return Subject(net.config, arrays, feed, flags, sized.chunk_size, seed)


def _given(net: BaseNetwork, arrays: dict[str, np.ndarray], feed: Any, flags: ArrayLike | None, seed: int) -> Subject:
    if not isinstance(feed, Mapping) or set(feed) != set(net.inputs):
        raise TNNError(f"check needs a feed that is a dict of exactly these inputs: {quoted(list(net.inputs))}.")
    feed = {key: checks.numbers(f"The input {quoted(key)}", array) for key, array in feed.items()}
    shape = next((array.shape[:2] for array in feed.values()), ())
    marks = np.full(shape, int(Flag.HAS_INPUT | Flag.HAS_LABEL)) if flags is None else checks.numbers("flags", flags)
    if marks.ndim != 2 or marks.dtype.kind not in "iu":
        raise TNNError("check needs inputs that start with the axes (steps, batch), and flags of ints in that shape.")
    if not (marks & Flag.HAS_INPUT).any():
        raise TNNError("The feed has no step with input, so there is nothing to check. Give some steps HAS_INPUT.")
    if flags is None and model_of(net).per_sequence:
        marks = whole_sequences(marks, len(marks))
    return Subject(net.config, arrays, feed, marks, len(marks), seed)

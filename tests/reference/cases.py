"""A case is a table, its parameters, a run of calls, and what the reference answers to each."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from compare import assert_close, relative_error

from .graphs import VOCAB, random_table
from .network import HAS_INPUT, HAS_LABEL, SEQ_END, SEQ_START, Reference

# Feeds and seeds are of order 1, and some results are zero but for rounding, such as a bias's gradient under BatchNorm.
FLOOR = 0.1
BAD_INDICES = [-7, 10**6]


@dataclass
class Call:
    feed: dict
    flags: np.ndarray
    train: bool
    seeds: dict


@dataclass
class Case:
    config: dict
    options: dict  # batch_size, chunk_size and lookahead, as Network takes them
    lookahead: int
    params: dict
    calls: list
    expected: list = field(default_factory=list)


def _single(array):
    """Values that float32 holds exactly, so that both precisions start from the same numbers."""
    return array.astype(np.float32).astype(np.float64)


def _flags(rng, steps, rows):
    padding, unlabelled, border = rng.choice([0, 0.1, 0.3]), rng.choice([0, 0.3]), rng.choice([0, 0.05, 0.2])
    shares = {HAS_INPUT: 1 - padding, HAS_LABEL: 1 - unlabelled, SEQ_START: border, SEQ_END: border}
    return sum(flag * (rng.random((steps, rows)) < share) for flag, share in shares.items())


def _data(rng, inputs, flags):
    data = {}
    for key, width in inputs.items():
        needed = HAS_INPUT | HAS_LABEL if str(key).startswith(("target", "label")) else HAS_INPUT
        ignored = flags & needed != needed
        if width == "index":
            data[key] = np.where(ignored, rng.choice(BAD_INDICES), rng.integers(-1, VOCAB, flags.shape))
        else:
            data[key] = np.where(ignored[..., None], np.nan, _single(rng.normal(size=(*flags.shape, width))))
    return data


def _calls(rng, reference, count, steady):
    """Steady calls all train and seed every output. They share their kernels, which saves compiling."""
    chunk, rows = reference.chunk_size, reference.rows
    longest = chunk + reference.lookahead
    flags = _flags(rng, count * longest, rows)
    data, start = _data(rng, reference.wiring.inputs, flags), 0
    for _ in range(count):
        steps = longest if rng.random() < 0.7 else int(rng.integers(1, longest + 1))
        emitted, window = min(steps, chunk), slice(start, start + steps)
        seeds = {}
        for key in reference.wiring.outputs:
            if steady or not seeds or rng.random() < 0.85:
                shape = (emitted, rows, reference.widths["<output>", key])
                seeds[key] = 0.5 if rng.random() < 0.2 else _single(rng.normal(size=shape))
        train = steady or rng.random() < 0.75
        yield Call({key: array[window] for key, array in data.items()}, flags[window], train, seeds)
        start += emitted


def _answers(case, dtype):
    reference = Reference(case.config, **case.options, dtype=dtype)
    reference.params = case.params
    for call in case.calls:
        outputs = reference.propagate(call.feed, call.flags, call.train)
        grads, input_grads = reference.backpropagate(call.seeds)
        yield {"outputs": outputs, "grads": grads, "input grads": input_grads, "statistics": dict(reference.statistics)}


def _is_well_conditioned(case):
    """Whether the reference itself, run in float32, keeps a tenth of the tolerance that float32 is given."""
    return all(
        relative_error(rounded[group][key], array, FLOOR) < 1e-5 and np.abs(array).max() < 1e4
        for exact, rounded in zip(case.expected, _answers(case, torch.float32), strict=True)
        for group, arrays in exact.items()
        for key, array in arrays.items()
    )


def _draw(rng, config, options, calls, steady):
    reference = Reference(config, **options)
    params = {
        name: _single(rng.normal(size=shape) * (0.7 if len(shape) == 1 else max(shape) ** -0.5))
        for name, shape in sorted(reference.shapes.items())
    }
    case = Case(config, options, reference.lookahead, params, list(_calls(rng, reference, calls, steady)))
    case.expected = list(_answers(case, torch.float64))
    return case if _is_well_conditioned(case) else None


def case_for(config, batch_size, chunk_size, lookahead=None, calls=3, seed=0, steady=False):
    """Random parameters, feeds and flags for a given table."""
    rng = np.random.default_rng(seed)
    options = {"batch_size": batch_size, "chunk_size": chunk_size, "lookahead": lookahead}
    for _ in range(5):
        if case := _draw(rng, config, options, calls, steady):
            return case
    raise AssertionError("This table is too ill-conditioned for float32.")


def random_case(seed, steady=False):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    while True:
        options = {
            "batch_size": choices.randint(1, 7),
            "chunk_size": choices.choice([1, 1, 2, 3, 4, 5, 6, 9]),
            "lookahead": choices.choice([None, None, None, None, 0, 1, 2, 5]),
        }
        if case := _draw(rng, random_table(choices), options, 3 if options["chunk_size"] > 2 else 6, steady):
            return case


def check_case(net, case, tolerance):
    """Make the case's calls on a new network, and compare every result."""
    assert net.lookahead == case.lookahead, f"lookahead is {net.lookahead}, expected {case.lookahead}"
    assert {name: net.params[name].shape for name in net.params} == {k: v.shape for k, v in case.params.items()}
    for name, value in case.params.items():
        net.params[name] = value
    for index, (call, expected) in enumerate(zip(case.calls, case.expected, strict=True)):
        outputs = net.propagate(call.feed, call.flags, train=call.train)
        input_grads = net.backpropagate(call.seeds, wrt_inputs=True)
        actual = {"outputs": outputs, "grads": net.grads, "input grads": input_grads, "statistics": net.statistics}
        assert_close(actual, expected, tolerance, floor=FLOOR, name=f"call {index}")

"""Cases for tables with rates and pools: sequences packed on the period, and what the reference answers."""

import random

import numpy as np
import torch
from compare import assert_close, relative_error

from .cases import FLOOR, Call, Case, _data, _single
from .graphs import VOCAB
from .network import HAS_INPUT, HAS_LABEL, SEQ_END, SEQ_START
from .rate_graphs import random_rated_table
from .rates import POOLED, RatedReference


def _packed(rng, steps, rows, period, unlabelled):
    """Flags, and each sequence's row and steps."""
    flags, spans, unlabelled = np.zeros((steps, rows), int), [], rng.choice([0, unlabelled])
    for row in range(rows):
        start = period * int(rng.random() < 0.15)
        while start < steps:
            stop = min(steps, start + int(rng.integers(1, rng.choice([period, steps, 2 * steps]) + 1)))
            flags[start:stop, row] = HAS_INPUT | HAS_LABEL * (rng.random(stop - start) >= unlabelled)
            flags[start, row] |= SEQ_START * int(rng.random() < 0.8)
            flags[stop - 1, row] |= SEQ_END
            spans.append((row, slice(start, stop)))
            start = stop + -stop % period + period * int(rng.random() < 0.15)
    return flags, spans


def packed_feed(rng, reference, steps, rows, unlabelled=0.3):
    """A feed with NaN and bad indices wherever they are ignored, its flags, and its sequences' places."""
    flags, spans = _packed(rng, steps, rows, reference.period, unlabelled)
    wiring, feed = reference.wiring, _data(rng, reference.wiring.inputs, flags)
    for name in (name for name in wiring.layers if wiring.kind(name) == "CTC"):
        spec, port = wiring.layers[name], wiring.wires[name, 1].source
        while port in wiring.wires:
            port = wiring.wires[port].source
        for row, span in spans:
            ids = feed[port[1]][span, row]
            frames = len(ids[:: reference.reads[name]])
            count = rng.integers((len(ids) if spec["zero_infinity"] else (frames + 1) // 2) + 1)
            ids[:count], ids[count:] = (spec["blank"] + rng.integers(1, VOCAB, count)) % VOCAB, -1
    return feed, flags, spans


def _calls(rng, reference, steady):
    """First some chunks, with look-ahead, that cut sequences. Then two of whole ones, which may stop off the period."""
    chunk, rows, rates = reference.chunk_size, reference.rows, reference.output_rates
    feed, flags, _ = packed_feed(rng, reference, 3 * chunk - int(rng.integers(reference.period)), rows)
    windows = [slice(start, start + chunk + reference.lookahead) for start in range(0, len(flags), chunk)]
    in_time = [key for key in rates if rates[key] != POOLED]
    parts = [({key: array[window] for key, array in feed.items()}, flags[window], in_time) for window in windows]
    if steady and in_time != list(rates):
        parts = []
    for steps in chunk, int(rng.integers(1, chunk + 1)):
        parts.append((*packed_feed(rng, reference, steps, rows)[:2], list(rates)))
    for feed, flags, keys in parts:
        seeds = {}
        for key in keys:
            if steady or not seeds or rng.random() < 0.85:
                steps = len(flags[: chunk : 1 if rates[key] == POOLED else rates[key]])
                seeds[key] = _single(rng.normal(size=(steps, rows, reference.widths["<output>", key])))
        yield Call(feed, flags, steady or rng.random() < 0.75, seeds), keys


def _answers(case, asked, dtype):
    reference = RatedReference(case.config, **case.options, dtype=dtype)
    reference.params = case.params
    for call, keys in zip(case.calls, asked, strict=True):
        outputs = reference.propagate(call.feed, call.flags, call.train)
        grads, input_grads = reference.backpropagate(call.seeds)
        outputs = {key: outputs[key] for key in keys}
        yield {"outputs": outputs, "grads": grads, "input grads": input_grads, "statistics": dict(reference.statistics)}


def random_rated_case(seed, steady=False, accepts=None):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    while True:
        config = next(filter(accepts, iter(lambda: random_rated_table(choices), None)))
        period = RatedReference(config, 1, 1, 0).period
        options = {
            "batch_size": choices.randint(1, 4),
            "chunk_size": period * choices.randint(1, max(2, 14 // period)),
            "lookahead": period * choices.choice([0, 1, 1, 2]),
        }
        reference = RatedReference(config, **options)
        params = {
            name: _single(rng.normal(size=shape) * (0.7 if len(shape) == 1 else max(shape) ** -0.5))
            for name, shape in sorted(reference.shapes.items())
        }
        calls, asked = zip(*_calls(rng, reference, steady), strict=True)
        case = Case(config, options, options["lookahead"], params, calls)
        case.expected = list(_answers(case, asked, torch.float64))
        if all(
            relative_error(rounded[group][key], array, FLOOR) < 1e-5 and np.abs(array).max() < 1e4
            for exact, rounded in zip(case.expected, _answers(case, asked, torch.float32), strict=True)
            for group, arrays in exact.items()
            for key, array in arrays.items()
        ):
            return case


def _directly(net, call, keys):
    outputs = net.propagate(call.feed, call.flags, train=call.train, outputs=keys)
    return outputs, net.backpropagate(call.seeds, wrt_inputs=True)


def roundabout(net, call, keys):
    """The state moves to other rows and back. One output is asked for, and all are seeded, in two passes."""
    count, state = net.batch_size, net.get_state()
    rows = list(range(count, 0, -1))
    net.resize(count + 2)
    net.set_state(state, rows)
    outputs = net.propagate(call.feed, call.flags, train=call.train, outputs=keys[:1], rows=rows)
    parts = [dict(list(call.seeds.items())[start::2]) for start in (0, 1)]
    one, rest = (net.backpropagate(part, accumulate=part is parts[1], wrt_inputs=True) for part in parts)
    net.set_state(net.get_state(rows), range(count))
    net.resize(count)
    return outputs, {key: one[key] + rest[key] for key in one}


def check_rated_case(net, case, tolerance, make_call=_directly):
    """Make the case's calls on a new network, and compare every result."""
    net.params.update(case.params)
    for index, (call, expected) in enumerate(zip(case.calls, case.expected, strict=True)):
        outputs, input_grads = make_call(net, call, list(expected["outputs"]))
        actual = {"outputs": outputs, "grads": net.grads, "input grads": input_grads, "statistics": net.statistics}
        if make_call is roundabout:
            expected = expected | {"outputs": dict(list(expected["outputs"].items())[:1])}
        assert_close(actual, expected, tolerance, floor=FLOOR, name=f"call {index}")

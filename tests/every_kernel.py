"""Small networks that between them use every kernel, once their limits are made small too."""

from itertools import pairwise

import numpy as np
from compare import assert_close
from tables import END, LIVE, START, random_feed, table

import tnn
from tnn import ops
from tnn._engine import Frame, feeding, model_of
from tnn._engine.state import AGE
from tnn._plan import Request
from tnn._plan.commands import ScanLoop, StepSums
from tnn._plan.stores import SEGMENT
from tnn._primitives.time import Carried

LAYERS = {
    "embed": {"type": "Embedding", "vocab": 11, "dim": 6, "word_dropout": 0.2},
    "cell": {"type": "LSTM", "dim": 9, "peephole": True, "drop_connect": 0.2},
    "drop": {"type": "Dropout", "rate": 0.2},
    "back": {"type": "GRU", "dim": 6, "reverse": True},
    "turn": {"type": "Transpose", "shape": [2, 3]},
    "batch": {"type": "BatchNorm"},
    "left": {"type": "Affine", "dim": 5},
    "right": {"type": "Affine", "dim": 5, "transpose": True},
    "other": {"type": "Affine", "dim": 5},
    "sum": {"type": "Add"},
    "norm": {"type": "LayerNorm"},
    "out": {"type": "Affine", "dim": 11},
    "ce": {"type": "SoftmaxCE"},
}
CHAIN = ["<input>.tokens", "embed", "cell", "drop", "back", "turn", "batch", "left", "sum", "norm", "out", "ce"]
VECTORS = table(
    {"tokens": "index", "targets": "index"},
    LAYERS,
    *zip(CHAIN, [*CHAIN[1:], "<output>.loss"], strict=True),
    ("batch", "right", -1),
    ("batch", "other"),
    ("right", "sum[2]"),
    ("other", "sum[3]"),
    ("norm", "sum[4]", 2),
    ("<input>.targets", "ce.label", 1),
)


@tnn.layer("Axes")
def axes(step, x):
    """Windows, reductions of each kind, products in parts, computed weights, running sums, takes and noise."""
    window = step.window(x, 3, dilation=2, ahead=1) + 0.1 * step.noise("normal", (3, x.width))
    heads = window[:, None, :] @ step.parameter("heads", (3, x.width, 6))
    mixed = step.linear(heads, "shared", 17)[:, 0] @ ops.tanh(step.parameter("computed", (17, 2)))
    clashing = ops.sum(mixed, axis=0)[:, None] * ops.max(mixed.reshape(2, 3), axis=0)
    picked = ops.take(ops.cumsum(clashing, axis=0), [2, 0, 2], axis=1) * step.noise("uniform", 3, "uniform")
    long = step.linear(x, "long", 34).reshape(2, 17)
    return ops.concat(ops.cumsum(picked)[:, ::-2], ops.logsumexp(long, axis=1, keepdims=True))


@tnn.layer("InParts")
def in_parts(step, x):
    """A scan in parts, with a learned decay and sums that cross the parts."""
    b, c = ops.split(step.linear(x, "bc", 8), 2)
    h = ops.sigmoid(step.parameter("decay", (16, 4))) * step.state("h", (16, 4)) + step.linear(x, "u", 16)[:, None] * b
    step.update("h", h)
    return ops.tanh(h @ c)[::4]


@tnn.layer("FedBack")
def fed_back(step, x):
    """A scan with a product inside it."""
    memory = step.state("memory", (4, 5))
    value = ops.tanh(step.linear(x @ memory, "back", 5) + step.vector("bias", 5, 0.5))
    step.update("memory", memory := 0.8 * memory + x[:, None] * value)
    return ops.mean(memory, axis=0)


@tnn.layer("WithContext")
def with_context(step, x):
    """Contexts that a loop, a scan and a product read."""
    gain, memory = step._context("gain", 4), step._context("memory", 20).reshape(4, 5)
    h = ops.tanh(step.linear(step.state("h", 4), "back", 4) + step.linear(x, "in", 4) * gain)
    step.update("h", h)
    matrix = 0.8 * step.state("matrix", (4, 5)) + h[:, None] * step.linear(gain, "key", 5)
    step.update("matrix", matrix)
    return ops.sum(matrix * memory, axis=1)


@tnn.layer("Routines")
def routines(step, x):
    """Computed indices, large whole numbers and linear algebra, in a loop."""
    h = ops.tanh(step.linear(x, "in", 18) + step.state("h", 18))
    values, places = ops.topk(h.reshape(2, 9), 3)
    places = (places * 2**40 + 1) // 2**40
    a = ops.put_along_axis(h.reshape(2, 9), places, ops.arctan(values) % 7).reshape(2, 3, 3) + 4 * np.eye(3)
    solved = ops.solve_triangular(ops.cholesky(a), ops.solve(a, values[:, :, None]), lower=True)
    step.update("h", (a * solved / 4).reshape(-1))
    return ops.logdet(a) + ops.floor(h[0] / 4)


def chain(*specs):
    layers = {f"layer{number}": spec for number, spec in enumerate(specs)}
    return table({"x": 3}, layers, *pairwise(["<input>.x", *layers, "<output>.loss"]))


# It reads back what it drew, and learns the likeliest token of the step before.
INDICES = table(
    {"tokens": "index"},
    {name: LAYERS[name] for name in ("embed", "out", "ce")}
    | {"select": {"type": "Select", "rate": 0.5}, "draw": {"type": "Sample"}, "best": {"type": "Argmax"}},
    *pairwise(["<input>.tokens", "select", "embed", "out", "ce", "<output>.loss"]),
    *pairwise(["out", "draw", "<output>.drawn"]),
    ("draw", "select.own", 1),
    ("out", "best"),
    ("best", "ce.label", 1),
)

POOLS = "last", "mean", "max"
RATES = table(
    {"x": 17, "units": "index"},
    {
        "down": {"type": "Subsample", "every": 4},
        "slow": {"type": "RNN", "dim": 5},
        "up": {"type": "Upsample", "every": 2},
        "ctc": {"type": "CTC", "zero_infinity": True},
        "half": {"type": "Subsample", "every": 2},
        "both": {"type": "Concat"},
        **{mode: {"type": "Pool", "mode": mode} for mode in POOLS},
        "join": {"type": "Concat"},
    },
    *pairwise(["<input>.x", "down", "slow", "up", "both", "ctc", "join", "<output>.loss"]),
    *pairwise(["<input>.x", "half", "both[2]"]),
    ("<input>.units", "ctc.labels"),
    *(pair for n, mode in enumerate(POOLS, 2) for pair in pairwise(["both", mode, f"join[{n}]"])),
)


def whole_sequences(feed, flags):
    """One that fills its row, with several segments for CTC, beside two short ones, of which one cannot fit."""
    flags[:], feed["units"][:] = 0, -1
    for row, start, stop, units in (0, 0, 16, [3, 3, 21, 1]), (1, 0, 3, [7, 7]), (1, 8, 13, []), (2, 4, 5, [2]):
        if (stop := min(stop, len(flags))) > start:
            flags[start:stop, row], flags[stop - 1, row] = LIVE, LIVE | END
            feed["units"][start:stop, row][: len(units)] = units[: stop - start]


# A table, its rows and its chunk. A scan's feed has a second segment, and two work-groups share its middle row.
NETWORKS = {
    "vectors": (VECTORS, 5, 3),
    "indices": (INDICES, 3, 3),
    "axes": (chain({"type": "Axes"}), 2, 3),
    "routines": (chain({"type": "Routines"}), 2, 3),
    "rates": (RATES, 3, 16),
    "scans": (chain({"type": "InParts"}, {"type": "FedBack", "reverse": True}), 3, SEGMENT),
    "contexts": (chain({"type": "WithContext"}), 3, SEGMENT + 1),
}


def call_as_pytorch_does(model, rows, steps):
    """Rows that stop early, contexts, a first state and a seed for the last one. Returns all results and gradients."""
    rng, sizes, state = np.random.default_rng(0), model.sizes(rows, steps), model.new_state(rows)

    def random(*shape):
        return rng.normal(size=shape).astype(np.float32)

    first = {key: random(*part.shape) for key, part in state.get(slice(None)).items() if key != AGE}
    state.set(first | {AGE: np.ones((1, rows, 1))}, slice(None))
    contexts = {key: random(rows, width) for key, width in model.wiring.contexts.items()}
    lengths = np.array([steps, 0, 2])
    feed = feeding.prepare(model, {"x": random(steps, rows, 3)}, None, sizes, state, lengths=lengths, contexts=contexts)
    request = Request(True, ("loss",), ("loss",), through_state=True, wrt_inputs=True, wrt_contexts=True)
    frame = Frame(model, model.programs.load(request, sizes), feed, state)
    outputs = frame.forward()
    seeds = {"loss": random(steps, rows, 4)} | {Carried(key): random(*part.shape) for key, part in first.items()}
    gradients = frame.backward(seeds, wrt_inputs=True, wrt_state=True, wrt_contexts=True)
    assert any(isinstance(command, StepSums) for command in frame.plan.backward)
    assert any(isinstance(command, ScanLoop) for command in frame.plan.backward)
    return {"outputs": outputs, "last": state.get(slice(None)), "weights": model.weights.grads, **gradients._asdict()}


def train(net, plain, rows, chunk):
    rng = np.random.default_rng(0)
    optimizers = [tnn.Adam(each, eps=1e-2, clip_norm=1.0) for each in (net, plain)]
    for steps in chunk + 1, 2:
        feed = random_feed(net, rng, steps, rows, vocab=11)
        flags = rng.choice([LIVE] * 8 + [LIVE | START, 0], (steps, rows))
        if "units" in feed:
            whole_sequences(feed, flags)
        assert_close(net.propagate(feed, flags, train=True), plain.propagate(feed, flags, train=True))
        for each, optimizer in zip((net, plain), optimizers, strict=True):
            each.backpropagate({"loss": 1.0})
            optimizer.step()
        assert_close(net.grads, plain.grads, floor=0.1)
    assert_close(net.params, plain.params, floor=0.1)
    assert_close(net.propagate(feed, flags), plain.propagate(feed, flags))


def assert_like_numpy(name, net):
    config, rows, chunk = NETWORKS[name]
    plain = tnn.Network(config, rows, chunk, lookahead=1, backend="numpy")
    if name == "contexts":
        assert_close(*(call_as_pytorch_does(model_of(each), rows, chunk) for each in (net, plain)))
    else:
        train(net, plain, rows, chunk)

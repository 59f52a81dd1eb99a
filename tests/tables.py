"""Small tables and feeds that several test files use."""

import numpy as np

import tnn

LIVE = tnn.Flag.HAS_INPUT | tnn.Flag.HAS_LABEL
START, END = tnn.Flag.SEQ_START, tnn.Flag.SEQ_END


def table(inputs, layers, *connections):
    return {"inputs": inputs, "layers": layers, "connections": list(connections)}


def one_layer(spec, width=1, offset=0):
    """x -> layer -> y."""
    return table({"x": width}, {"layer": spec}, ("<input>.x", "layer", offset), ("layer", "<output>.y"))


def shift(offset):
    return one_layer({"type": "Identity"}, offset=offset)


def running_sum(offset=1):
    """y(t) = x(t) + y(t - offset)."""
    connections = ("<input>.x", "sum[1]"), ("sum", "sum[2]", offset), ("sum", "<output>.y")
    return table({"x": 1}, {"sum": {"type": "Add"}}, *connections)


def exact(config, batch_size=1, chunk_size=8, **options):
    """A network on NumPy in float64."""
    return tnn.Network(config, batch_size, chunk_size, backend="numpy", dtype="float64", **options)


def column(*values):
    """A feed of one row and width 1."""
    return np.array(values, float).reshape(-1, 1, 1)


def flag_column(*flags):
    return np.array(flags).reshape(-1, 1)


def ragged_flags(lengths):
    """One sequence in each row, followed by padding."""
    return np.where(np.arange(max(lengths))[:, None] < np.array(lengths), int(LIVE), 0)


def random_feed(net, rng, *shape, vocab=5):
    return {
        key: rng.integers(vocab, size=shape) if width == "index" else rng.normal(size=(*shape, width))
        for key, width in net.inputs.items()
    }


def randomise(net, rng, scale=0.3):
    """Move every parameter off its initial value, where zeros and ones would hide mistakes."""
    for name in sorted(net.params):
        net.params[name] = rng.normal(0, scale, net.params[name].shape).astype(np.float32)


def in_chunks(net, feed, flags=None, **options):
    """The outputs for a feed of any length, cut into full feeds as the look-ahead requires."""
    pieces = []
    for start in range(0, len(next(iter(feed.values()))), net.chunk_size):
        window = slice(start, start + net.chunk_size + net.lookahead)
        part = {key: array[window] for key, array in feed.items()}
        pieces.append(net.propagate(part, None if flags is None else flags[window], **options))
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}

"""Small networks for the converters' tests."""

import numpy as np
import pytest
from compare import assert_close

import tnn

X = np.random.default_rng(0).normal(size=(6, 3, 5)).astype(np.float32)


def chain(*layers, x=5, more=()):
    """The layers one after another, named a, b, c, ..."""
    names = "abcdefgh"[: len(layers)]
    connections = [*zip(["<input>.x", *names], [*names, "<output>.y"], strict=True), *more]
    config = {"inputs": {"x": x}, "layers": dict(zip(names, layers, strict=True)), "connections": connections}
    return tnn.Network(config, batch_size=3, chunk_size=6, backend="numpy")


def cell(kind, **options):
    return {"type": kind, "dim": 7, **options}


def output(net, x=X):
    net.reset()
    return net.propagate({"x": x})["y"]


def assert_refused(message, convert, net, *arguments, **options):
    """The call is refused, and leaves the network as it was."""
    before = {**net.params, **net.statistics}
    with pytest.raises(tnn.TNNError, match=message):
        convert(net, *arguments, **options)
    assert_close({**net.params, **net.statistics}, before, 0)

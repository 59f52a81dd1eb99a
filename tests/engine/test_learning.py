"""Networks learn what their wiring lets them, and no more. This also runs the tagging and regression examples."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from tables import random_feed, table

import tnn

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("offset", "learns"), [(4, False), (5, True), (6, False)])
def test_a_delayed_copy_is_learned_only_with_the_right_offset(offset, learns):
    layers = {"embed": {"type": "Embedding", "vocab": 5, "dim": 8}, "out": {"type": "Affine", "dim": 5}}
    wires = ("<input>.tokens", "embed"), ("embed", "out", offset), ("out", "ce.logits"), ("ce", "<output>.loss")
    inputs = {"tokens": "index", "targets": "index"}
    config = table(inputs, layers | {"ce": {"type": "SoftmaxCE"}}, *wires, ("<input>.targets", "ce.label"))
    net = tnn.Network(config, 16, 3, backend="numpy")
    optimizer = tnn.Adam(net, lr=0.05)
    tokens = random_feed(net, np.random.default_rng(0), 500, 16)["tokens"]
    losses = []
    for t in range(5, 490, 3):
        losses.append(
            net.propagate({"tokens": tokens[t : t + 3], "targets": tokens[t - 5 : t - 2]}, train=True)["loss"]
        )
        net.backpropagate({"loss": 1 / 48})
        optimizer.step()
    loss = np.mean(losses[-10:])
    assert loss < 0.05 if learns else loss > 0.95 * np.log(5)


@pytest.mark.parametrize(("reverse", "backend"), [(True, "native"), (False, "numpy")])
def test_the_tagger_needs_its_backward_direction(reverse, backend):
    example = runpy.run_path(str(EXAMPLES / "tagging.py"))
    config = example["tagger"]()
    config["layers"]["backward"]["reverse"] = reverse
    accuracy = example["train"](config, backend, epochs=4)
    assert accuracy > 0.97 if reverse else accuracy < 0.4


def test_regression_removes_most_of_the_noise():
    example = runpy.run_path(str(EXAMPLES / "regression.py"))
    assert example["streamed_error"](example["train"]("numpy")) < example["NOISE"] ** 2 / 4

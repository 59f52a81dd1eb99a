"""A scan's parts need not line up with the axes of what it reads."""

import numpy as np
from compare import assert_close
from tables import exact, one_layer, random_feed

import tnn
from tnn._engine import plan_for
from tnn._plan.commands import ScanLoop


def test_a_broadcast_over_an_axis_that_the_parts_cut():
    @tnn.layer("GroupedDecay")
    def grouped_decay(step, x):
        k, v = (step.linear(x, name, 128).reshape(2, 2, 32) for name in "kv")
        kept = tnn.ops.sigmoid(step.parameter("decay", (2, 1, 32, 32))) * step.state("memory", (2, 2, 32, 32))
        step.update("memory", memory := kept + k[..., None] * v[..., None, :])
        return memory @ step.linear(x, "q", 32)

    config = one_layer({"type": "GroupedDecay"}, width=3)
    net, plain = tnn.Network(config, 2, 3, backend="native"), exact(config, 2, 3, schedule="dfs")
    assert [command.parts for command in plan_for(net, True).forward if isinstance(command, ScanLoop)] == [4]
    feed = random_feed(net, np.random.default_rng(0), 3, 2)
    assert_close(net.propagate(feed, train=True), plain.propagate(feed, train=True))
    for each in net, plain:
        each.backpropagate({"y": 1.0})
    assert_close(net.grads, plain.grads)

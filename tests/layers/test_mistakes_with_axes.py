"""A mistake with shapes or state names the layer, the line and the shapes."""

import inspect

import numpy as np
import pytest
from own_types import forget_own_types  # noqa: F401
from tables import exact, one_layer, table

import tnn
from tnn import ops


def never_updated(step, x):
    return step.state("memory", (2, 3))


def updated_twice(step, x):
    return [step.state("memory", (2, 3)), step.update("memory", x.reshape(2, 3)), step.update("memory", x)][0]


def updated_wrongly(step, x):
    return [step.state("memory", (2, 3)), step.update("memory", x.reshape(3, 2))][0]


def misspelt(step, x):
    return [step.state("memory", 6), step.update("memry", x)][0]


MISTAKES = [
    (lambda step, x: x.reshape(2, 3) + x.reshape(3, 2), ["(2, 3)", "(3, 2)", "do not broadcast"]),
    (lambda step, x: x * np.ones(4), ["(6,)", "(4,)"]),
    (lambda step, x: x.reshape(2, 3) @ x.reshape(2, 3), ["@ got the shapes (2, 3) and (2, 3)"]),
    (lambda step, x: x.reshape(2, 1, 3) @ np.ones((3, 3, 1)), ["(2, 1, 3)", "(3, 3, 1)"]),
    (lambda step, x: x @ 2, ["use *"]),
    (lambda step, x: x.reshape(4, 2), ["(6,)", "(4, 2)"]),
    (lambda step, x: x.reshape(-1, 4), ["(6,)", "(-1, 4)"]),
    (lambda step, x: x.reshape(-1, -1), ["(6,)", "(-1, -1)"]),
    (lambda step, x: x.reshape(x.width / 2, 2), ["use //"]),
    (lambda step, x: x[None, None, None, None], ["at most 4 axes", "(1, 1, 1, 1, 6)"]),
    (lambda step, x: ops.sum(x.reshape(2, 3), axis=2), ["axis 2", "(2, 3)"]),
    (lambda step, x: ops.max(x.reshape(2, 3), axis=(0, -2)), ["twice", "(2, 3)"]),
    (lambda step, x: ops.softmax(x, axis=1), ["no axis for rows or time"]),
    (lambda step, x: x.reshape(1, 2, 3).transpose(1, 2), ["List each of its axes once", "(1, 2, 3)"]),
    (lambda step, x: x[6], ["index 6", "(6,)"]),
    (lambda step, x: x[:, 0], ["too many", "(6,)"]),
    (lambda step, x: x[x > 0], ["tnn.ops.take"]),
    (lambda step, x: ops.take(x, [6]), ["from -6 to 5"]),
    (lambda step, x: ops.take(x, x), ["Give whole numbers"]),
    (lambda step, x: ops.concat(x.reshape(2, 3), x.reshape(3, 2)), ["(2, 3)", "(3, 2)"]),
    (lambda step, x: ops.stack(x, x[:3]), ["(6,)", "(3,)"]),
    (lambda step, x: ops.stack([x, x]), ["stack(*parts)"]),
    (lambda step, x: ops.split(x.reshape(2, 3), 2)[0], ["axis 1 of the shape (2, 3)"]),
    (lambda step, x: step.parameter("w", (2, 3), np.ones(2)), ["(2, 3)", "(2,)"]),
    (lambda step, x: step.state("memory", (2, 3), x), ["(2, 3)", "(6,)"]),
    (lambda step, x: step.state("memory", (2, 3)) + step.state("memory", (3, 2)), ["(2, 3)", "(3, 2)"]),
    (lambda step, x: step.state("memory", (2, 0)), ["lengths of 1 or more"]),
    (lambda step, x: step.window(x, 0), ["window's length is 0"]),
    (lambda step, x: step.window(x, 3, ahead=3), ["from 0 to 2"]),
    (lambda step, x: step.delay(x, 0.5), ["whole number"]),
    (lambda step, x: step.noise("z", 3, "gaussian"), ['"normal" or "uniform"']),
    (never_updated, ["memory", "(2, 3)", "never updated"]),
    (updated_twice, ["memory", "(2, 3)", "(6,)", "twice"]),
    (updated_wrongly, ["memory", "(2, 3)", "(3, 2)"]),
    (misspelt, ['Did you mean "memory"']),
]


def refusal(config):
    with pytest.raises(tnn.ConfigError) as caught:
        exact(config).propagate({"x": np.ones((1, 1, 6))})
    return str(caught.value)


@pytest.mark.parametrize(("define", "words"), MISTAKES, ids=[words[-1] for _, words in MISTAKES])
def test_a_mistake_is_named(define, words):
    tnn.layer("Mine")(define)
    lines, first = inspect.getsourcelines(define)
    line = first if define is never_updated else first + len(lines) - 1
    message = refusal(one_layer({"type": "Mine"}, 6))
    assert [word for word in ['layer "layer" (Mine)', f"{__file__}, line {line}.", *words] if word not in message] == []


def in_a_loop(spec):
    wires = ("<input>.x", "sum[1]"), ("sum", "it"), ("it", "sum[2]", 1), ("it", "<output>.y")
    return table({"x": 6}, {"sum": {"type": "Add"}, "it": spec}, *wires)


def test_a_state_in_a_loop_of_the_other_direction():
    @tnn.layer("Mine", same_width=True)
    def mine(step, x):
        total = step.state("total", (2, 3)) + x.reshape(2, 3)
        step.update("total", total)
        return total

    exact(in_a_loop({"type": "Mine"}))
    message = refusal(in_a_loop({"type": "Mine", "reverse": True}))
    words = ['layer "it" (Mine)', "opposite directions", "it:total (2, 3)", "it.y (6,)", "reverse", __file__]
    assert [word for word in words if word not in message] == []


def test_a_read_ahead_that_undoes_a_loops_delay():
    assert "cancel out" in refusal(in_a_loop({"type": "Conv", "dim": 6, "kernel": 2, "ahead": 1}))


def test_reverse_is_for_layers_that_read_other_steps():
    assert "reads no other step" in refusal(one_layer({"type": "Tanh", "reverse": True}, 6))
    exact(one_layer({"type": "Conv", "dim": 2, "kernel": 1, "reverse": True}, 6))


def test_reads_that_differ_outside_training():
    tnn.layer("Mine")(lambda step, x: step.delay(x, 1 if step.training else 2))
    assert "differently outside training" in refusal(one_layer({"type": "Mine"}, 6))

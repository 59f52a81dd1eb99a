"""After an exception at any line of a training step, a network computes with what it shows."""

import itertools
import linecache
import sys
from pathlib import Path

import numpy as np
import pytest
from compare import assert_close
from tables import exact, random_feed

import tnn

PACKAGE = str(Path(tnn.__file__).parent)
CONFIG = tnn.load_config("lstm_lm", vocab=5, hidden=4, layers=1)


def interrupted(work, lines):
    """Whether `work` was stopped, by Ctrl-C after so many lines of TNN."""
    counter, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        # A `with` line is traced again just before it lets go of its lock, where Python delivers no signal.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip().startswith("with ")
        if event == "line" and not is_with and next(counter) == lines:
            raise KeyboardInterrupt
        # An exception in a generator that is being dropped is only printed.
        return trace if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "<genexpr>" else None

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize(("backend", "every"), [("native", 1), ("opencl", 1), ("numpy", 23)])
def test_ctrl_c_anywhere_leaves_the_weights_and_state_that_are_shown(backend, every):
    net, plain, rng = tnn.Network(CONFIG, 2, 3, backend=backend), exact(CONFIG, 2, 3), np.random.default_rng(0)
    optimizer, feed = tnn.SGD(net, 0.5, clip_norm=1), random_feed(net, rng, 3, 2)

    def step():
        net.params["lstm1.weight_hh"] = rng.normal(size=(16, 4))
        net.propagate(feed, train=True)
        net.backpropagate({"loss": 1}, accumulate=True)
        optimizer.step()

    def results(each):
        outputs = each.propagate(feed, train=True)
        each.backpropagate({"loss": 1})
        return outputs | dict(each.grads)

    step()
    stops = 0
    while interrupted(step, stops * every):
        stops += 1
        plain.blend(net, 1)
        plain.set_state(net.get_state())
        assert_close(results(net), results(plain), floor=0.1, name=f"after line {stops * every}")
    assert stops > 50

"""Frames: several alive at once, gradients through the carried state, and weights that change meanwhile."""

import itertools
import weakref

import numpy as np
import pytest
from compare import assert_close
from reference import random_case
from reference.cases import FLOOR
from tables import exact, one_layer, random_feed, randomise, table

import tnn
from tnn._engine import Frame, feeding, frame_of, model_of
from tnn._engine.feed import Draws
from tnn._plan import Request
from tnn._primitives.time import Carried

CELL = one_layer({"type": "GRU", "dim": 5, "drop_connect": 0.3}, width=3)


def start(model, feed, flags, state, request, counter=0):
    rows, steps = next(iter(feed.values())).shape[1::-1]
    sizes = model.sizes(rows, steps)
    prepared = feeding.prepare(model, feed, flags, sizes, state, draws=Draws(counter, 0, model.noise_key))
    frame = Frame(model, model.programs.load(request, sizes), prepared, state)
    return frame, frame.forward()


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_frames_of_any_sizes_are_alive_at_once_and_go_back_in_any_order(backend):
    rng, net = np.random.default_rng(0), tnn.Network(CELL, 3, 4, backend=backend)
    model, alive = model_of(net), []
    for counter, (steps, rows) in enumerate([(4, 3), (4, 3), (2, 1), (9, 5)]):
        feed, alone = random_feed(net, rng, steps, rows), exact(CELL, rows, steps)
        alone.train_steps = counter
        frame, outputs = start(model, feed, None, model.new_state(rows), Request(True, ("y",), ("y",)), counter)
        assert_close(outputs, alone.propagate(feed, train=True))
        alive.append((frame, outputs, alone.backpropagate(outputs, wrt_inputs=True) | dict(alone.grads)))
    for number in 1, 3, 0, 2, 1:
        frame, seeds, expected = alive[number]
        assert_close(frame.backward(seeds, wrt_inputs=True).inputs | dict(net.grads), expected)


def test_a_dropped_frame_gives_its_memory_back(monkeypatch):
    net, buffers = exact(CELL, 2, 3), []
    model, feed = model_of(net), {"x": np.ones((3, 2, 3))}
    state, allocate = model.new_state(2), model.runtime.allocate

    def noting(size, **options):
        buffers.append(weakref.ref(buffer := allocate(size, **options)))
        return buffer

    def alive():
        return sum(buffer() is not None for buffer in buffers)

    monkeypatch.setattr(model.runtime, "allocate", noting)
    frames = [start(model, feed, None, state, Request(True, ("y",), ("y",)))[0]]
    with_one = alive()
    frames += [start(model, feed, None, state, Request(True, ("y",), ("y",)))[0] for _ in range(3)]
    assert alive() > with_one
    frames.clear()
    assert alive() == with_one
    made = len(buffers)
    for _ in range(3):
        net.propagate(feed, train=True)
    assert len(buffers) == made


def cases_that_only_look_back():
    for case in map(random_case, itertools.count(500)):
        wiring = model_of(exact(case.config)).wiring
        pools = any(layer.options.get("over") == "chunk" for layer in wiring.layers.values())
        if wiring.longest_delays() and not (pools or any(edge.offset < 0 for edge in wiring.edges())):
            yield case


def check_through_state(config, params, feed, flags, cuts, tolerance, **options):
    """Gradients handed back from chunk to chunk are those of one long chunk."""
    rng, (steps, rows) = np.random.default_rng(0), flags.shape
    whole, net = exact(config, rows, steps), tnn.Network(config, rows, steps, **options)
    for each in whole, net:
        each.params.update(params)
    seeds = {key: rng.normal(size=y.shape) for key, y in whole.propagate(feed, flags, train=True).items()}
    expected = whole.backpropagate(seeds, wrt_inputs=True) | dict(whole.grads)

    model, windows = model_of(net), [slice(*ends) for ends in itertools.pairwise([0, *cuts, steps])]
    state, request = model.new_state(rows), Request(True, tuple(net.outputs), tuple(net.outputs), through_state=True)
    frames = [start(model, {key: x[w] for key, x in feed.items()}, flags[w], state, request)[0] for w in windows]
    handed, inputs = {}, []
    for frame, window in zip(frames[::-1], windows[::-1], strict=True):
        own = {key: seed[window] for key, seed in seeds.items()} | {Carried(port): g for port, g in handed.items()}
        found, handed, _ = frame.backward(own, accumulate=bool(inputs), wrt_inputs=True, wrt_state=True)
        inputs.insert(0, found)
    joined = {key: np.concatenate([part[key] for part in inputs]) for key in inputs[0]}
    assert_close(joined | dict(net.grads), expected, tolerance, floor=FLOOR)


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
def test_gradients_pass_through_the_carried_state_of_random_graphs(schedule):
    for case in itertools.islice(cases_that_only_look_back(), 12):
        flags = np.concatenate([call.flags for call in case.calls])
        feed = {key: np.concatenate([call.feed[key] for call in case.calls]) for key in case.calls[0].feed}
        cuts = sorted({1, len(flags) // 2, len(flags) // 2 + 1} - {0, len(flags)})
        options = {"backend": "numpy", "dtype": "float64", "schedule": schedule}
        if feed:
            check_through_state(case.config, case.params, feed, flags, cuts, 1e-9, **options)


def test_gradients_pass_through_the_carried_state_on_kernels(kernels):
    layers = {"cell": {"type": "LSTM", "dim": 4}, "sum": {"type": "Add"}}
    config = table(
        {"x": 4}, layers, ("<input>", "sum[1]"), ("cell", "sum[2]", 3), ("sum", "cell"), ("cell", "<output>")
    )
    net, rng, flags = exact(config), np.random.default_rng(0), np.full((8, 2), 3)
    flags[3, 1] |= tnn.Flag.SEQ_START
    randomise(net, rng)
    check_through_state(config, net.params, random_feed(net, rng, 8, 2), flags, [3, 4], 1e-4, backend=kernels)


OWN_READS = {
    "Mamba": {"type": "Mamba", "state": 32},
    "DeltaNet": {"type": "DeltaNet", "dim": 24, "heads": 2},
    "mLSTM": {"type": "mLSTM", "dim": 24, "heads": 2},
    "MinGRU": {"type": "MinGRU", "dim": 3},
    "Conv": {"type": "Conv", "dim": 3, "kernel": 4, "dilation": 2},
    "Attention": {"type": "Attention", "dim": 4, "heads": 2, "window": 6},
}
EXACT = {"backend": "numpy", "dtype": "float64"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, EXACT | {"schedule": schedule}) for name in OWN_READS for schedule in ("fused", "dfs")),
        ("Mamba", {"backend": "native"}),
    ],
)
def test_gradients_pass_through_a_layers_own_state_and_windows(name, options):
    """The first three have a state of 256 floats or more, which is replayed. Some chunks are shorter than a window."""
    config, rng, flags = one_layer(OWN_READS[name], 4), np.random.default_rng(0), np.full((45, 3), 3)
    flags[[4, 21], [1, 2]] |= tnn.Flag.SEQ_START
    flags[1:3, 2] = flags[42:, 1] = 0
    randomise(net := exact(config), rng)
    tolerance = 1e-9 if options["backend"] == "numpy" else 1e-4
    check_through_state(config, net.params, random_feed(net, rng, 45, 3), flags, [3, 4, 6, 41], tolerance, **options)


def test_a_frame_that_must_run_again_is_refused_once_its_state_has_moved_on():
    model = model_of(exact(CELL))
    state, feed = model.new_state(1), {"x": np.ones((2, 1, 3))}
    (first, seeds), (second, _) = (start(model, feed, None, state, Request(False, ("y",))) for _ in range(2))
    second.backward(seeds)
    with pytest.raises(tnn.TNNError, match="moved on"):
        first.backward(seeds)


CHANGES = {
    "step": lambda net: tnn.SGD(net, 0.1).step(),
    "assignment": lambda net: net.params.update({"layer.bias_ih": 1}),
    "blend": lambda net: net.blend(exact(CELL, seed=1), 0.5),
}


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("train", [True, False])
def test_backpropagation_is_refused_after_the_weights_change(backend, change, train):
    net, feed = tnn.Network(CELL, 1, 2, backend=backend), {"x": np.ones((2, 1, 3))}
    net.propagate(feed, train=train)
    net.backpropagate({"y": 1})
    grads = dict(net.grads)
    CHANGES[change](net)
    with pytest.raises(tnn.TNNError, match="weights have changed"):
        net.backpropagate({"y": 2})
    assert_close(net.grads, grads, 0)


def test_running_statistics_count_as_weights_only_outside_training():
    net, feed = exact(one_layer({"type": "BatchNorm"}), 2, 1), {"x": [[[1], [2]]]}
    net.propagate(feed, train=True)
    net.statistics["layer.running_mean"] = 5  # As MPI does, between two backward passes.
    net.backpropagate({"y": 1})
    assert net.grads["layer.bias"] == 2
    net.propagate(feed)
    net.statistics["layer.running_mean"] = 6
    with pytest.raises(tnn.TNNError, match="weights have changed"):
        net.backpropagate({"y": 1})


def test_no_backward_pass_makes_a_training_chunk_run_again():
    net = exact(tnn.load_config("lstm_lm", vocab=5, hidden=3), 2, 3)
    net.propagate(random_feed(net, np.random.default_rng(0), 3, 2), train=True)
    program = frame_of(net).program
    for seeds, wrt_inputs in (
        ({"logits": 1}, False),
        ({"loss": 1}, True),
        ({"loss": 1, "logits": 1}, False),
        ({}, False),
    ):
        before = net.launches
        net.backpropagate(seeds, wrt_inputs=wrt_inputs)
        assert frame_of(net).program is program and net.launches - before <= 3 * len(frame_of(net).plan.backward)
    assert not any(gradient.any() for gradient in net.grads.values())

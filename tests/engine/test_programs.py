"""Planning and compiling happen a bounded number of times, and work follows what is fed."""

import numpy as np
import pytest
from compare import assert_close
from tables import exact, one_layer, random_feed, table

import tnn
from tnn._codegen.sources import Module
from tnn._engine import frame_of, model_of, program
from tnn._runtimes.native.linker import NativeLinker

CELL = one_layer({"type": "GRU", "dim": 7}, width=3)
BOTH_WAYS = table(
    {"x": 3},
    {"on": {"type": "RNN", "dim": 4}, "back": {"type": "RNN", "dim": 4, "reverse": True}},
    *[("<input>.x", "on"), ("on", "back"), ("back", "<output>.y")],
)


@pytest.fixture
def planned(monkeypatch):
    """The request and capacity of each forward pass that is planned."""
    made, planner = [], program.Planner
    monkeypatch.setattr(program, "Planner", lambda *args: made.append(args[3:5]) or planner(*args))
    return made


@pytest.fixture
def sources(monkeypatch):
    """The modules of generated kernels that a runtime asks for."""
    asked, new = set(), Module.__new__
    monkeypatch.setattr(Module, "__new__", lambda kind, own: asked.update([own] * bool(own[0].body)) or new(kind, own))
    return asked


def train_step(net, rng):
    net.reset()
    feed = random_feed(net, rng, net.chunk_size, net.batch_size)
    outputs = net.propagate(feed, train=True)
    net.backpropagate({"y": 1})
    return feed, outputs | dict(net.grads)


def test_run_on_a_bidirectional_network_plans_few_times_and_compiles_once(planned, sources):
    net, plain, rng = tnn.Network(BOTH_WAYS, 4, 8, backend="native"), exact(BOTH_WAYS, 1, 130), np.random.default_rng(0)
    sequences = [{"x": rng.normal(size=(length, 3))} for length in range(1, 130, 3)]
    expected = plain.run(sequences)
    planned.clear()
    for _ in range(2):
        for sequence, outputs in zip(sequences, expected, strict=True):
            assert_close(net.run([sequence])[0], outputs)
    assert [capacity for _, capacity in planned] == [(1, 8), (1, 16), (1, 32), (1, 64), (1, 128)]
    assert len(sources) == 1


def test_resizing_back_and_forth_plans_once_for_each_size(planned):
    net, rng = exact(CELL, 4, 6), np.random.default_rng(0)
    for sizes in [(4, 6), (1, 20), (2, 3), (9, 2)] * 5:
        net.resize(*sizes)
        train_step(net, rng)
    assert [capacity for _, capacity in planned] == [(4, 6), (1, 24), (16, 2)]


def test_a_changing_batch_size_compiles_once(planned, sources, kernels):
    net, rng = tnn.Network(CELL, 1, 3, backend=kernels), np.random.default_rng(0)
    for rows in [*range(1, 34), 5, 33, 1]:
        net.resize(rows)
        feed, found = train_step(net, rng)
        plain = exact(CELL, rows, 3)
        outputs = plain.propagate(feed, train=True)
        plain.backpropagate({"y": 1})
        planned.pop()
        assert_close(found, outputs | dict(plain.grads))
    assert [capacity.rows for _, capacity in planned] == [1, 2, 4, 8, 16, 32, 64]
    assert len(sources) == 1


def test_many_requests_in_turn_are_planned_once_though_few_hold_memory(planned):
    wires = [("<input>.x", "t"), *(("t", f"<output>.y{number}") for number in range(7))]
    net = exact(table({"x": 1}, {"t": {"type": "Tanh"}}, *wires))
    programs = set()
    for key in [*net.outputs] * 3:
        assert_close(net.propagate({"x": [[[2]]]}, outputs=[key]), {key: [[[np.tanh(2)]]]}, 1e-12)
        programs.add(frame_of(net).program)
    assert len(planned) == len(programs) == 7
    assert sum(bool(each.scratch) for each in programs) == 4


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_results_depend_on_neither_spare_room_nor_earlier_calls(backend):
    fresh, used = tnn.Network(CELL, 3, 4, backend=backend), tnn.Network(CELL, 40, 9, backend=backend)
    train_step(used, np.random.default_rng(1))
    used.backpropagate({"y": 2}, wrt_inputs=True)
    used.resize(3, 4)
    assert_close(*(train_step(net, np.random.default_rng(0))[1] for net in (used, fresh)), 0)
    assert frame_of(used).program.capacity == (40, 9)


def test_one_row_of_a_large_network_costs_what_it_does_in_a_small_one(monkeypatch):
    def cost(rows, steps, row):
        net, noted = tnn.Network(CELL, rows, steps, backend="native"), []

        def noting(linker, schedule, packs, *places):
            noted.append([launch[1:] for launch in schedule.launches] + [p.shape for own in places for p in own])
            return record(linker, schedule, packs, *places)

        monkeypatch.setattr(NativeLinker, "record", noting)
        y = net.propagate({"x": np.ones((1, 1, 3))}, rows=[row])["y"]
        assert noted
        return y.tolist(), noted

    record = NativeLinker.record
    assert cost(256, 50, 77) == cost(1, 1, 0)


def test_run_takes_memory_for_the_steps_that_there_are(planned):
    net = exact(BOTH_WAYS, 32, 8)
    sequences = [{"x": np.ones((length, 3))} for length in (1000, *[5] * 31)]
    together, alone = net.run(sequences), net.run(sequences[:1])
    assert_close(together[0], alone[0], 1e-12)
    assert_close(together[7], exact(BOTH_WAYS).run(sequences[7:8])[0], 1e-12)
    assert planned[0][1] == (4, 1024)
    planned.clear()
    exact(BOTH_WAYS, 32, 8).run(sequences[:1])
    assert planned[0][1] == (1, 1024)


def test_a_huge_call_gives_its_memory_back_at_the_next_small_one(planned, monkeypatch):
    monkeypatch.setattr(program, "_WORTH_GIVING_BACK", 1000)
    net, used = exact(CELL, 2, 4), []
    for steps in [4, 500] * 2 + [4]:
        net.resize(2, steps)
        net.propagate({"x": np.ones((steps, 2, 3))})
        used.append(frame_of(net).program)
    assert [(each.capacity.steps, bool(each.scratch)) for each in used[-2:]] == [(512, False), (4, True)]
    assert len(planned) == 2


def test_room_is_not_rounded_up_beyond_the_memory():
    net = exact(one_layer({"type": "Tanh"}, width=1000), 1, 64)
    model_of(net).runtime.largest_buffer = 8 * 1008 * 100
    net.resize(1, 65)
    assert_close(net.propagate({"x": np.ones((65, 1, 1000))})["y"], np.full((65, 1, 1000), np.tanh(1)), 1e-12)
    assert frame_of(net).program.capacity == (1, 65)

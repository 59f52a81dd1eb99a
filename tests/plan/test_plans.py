"""The schedulers' order, margins and stores, on small graphs."""

from itertools import pairwise

import numpy as np
import pytest
from compare import assert_close
from tables import column, exact, one_layer, random_feed, randomise, running_sum, table

import tnn
from tnn._check.plan_order import misordered_read
from tnn._engine import frame_of, plan_for
from tnn._explain.text import list_plan
from tnn._plan import PASSES
from tnn._plan.commands import AtStep, Fusions, Loop, OuterProducts, Product, stages_of

AFFINE, TANH = {"type": "Affine", "dim": 5}, {"type": "Tanh"}


def pair(offset):
    """x -> a -> (offset) -> b -> y."""
    return table({"x": 3}, {"a": AFFINE, "b": TANH}, ("<input>.x", "a"), ("a", "b", offset), ("b", "<output>.y"))


def plan_of(config, chunk=4, train=True, **options):
    plan = plan_for(exact(config, 2, chunk, **options), train)
    assert misordered_read(plan) is None
    return plan


def visits(commands):
    return [(c.layer, c.step) for c in commands if isinstance(c, AtStep) and not c.layer.startswith("<")]


def shapes(plan):
    return {store.name: store.shape for store in plan.stores}


def weights_in(stages, kind):
    return [[block.store.name for block in stage.blocks] for stage in stages if isinstance(stage, kind)]


def loops(commands):
    return [command for command in commands if isinstance(command, Loop)]


@pytest.mark.parametrize("chunk", [4, 2])
def test_a_delay_of_three_is_a_left_margin_whatever_the_chunk(chunk):
    plan = plan_of(pair(3), chunk, schedule="dfs")
    found = shapes(plan)
    assert found["a.y"] == found["d a.y"] == (3 + chunk, 2, 5)
    assert found["b.y"] == found["d b.y"] == (chunk, 2, 5)
    assert {name: (store.steps, store.width) for name, store in plan.layout.state.stores.items()} == {"a.y": (3, 5)}
    assert plan.capacity == (2, chunk)


def test_depth_first_runs_a_source_before_its_reader_and_mirrors_that_backward():
    plan = plan_of(pair(3), 5, schedule="dfs")
    order = visits(plan.forward)
    assert sorted(order) == [(layer, step) for layer in "ab" for step in range(5)]
    assert all(order.index(("a", step)) < order.index(("b", step + 3)) for step in range(2))
    assert visits(plan.backward) == order[::-1]


def test_a_look_ahead_is_a_right_margin_and_pulls_its_source_forward():
    plan = plan_of(pair(-2), schedule="dfs")
    order = visits(plan.forward)
    assert plan.capacity == (2, 4 + 2) and not plan.layout.state.stores
    assert shapes(plan)["a.y"] == shapes(plan)["d a.y"] == (4 + 2, 2, 5)
    assert all(order.index(("a", step + 2)) < order.index(("b", step)) for step in range(4))
    assert order.index(("b", 0)) < order.index(("a", 3))  # Depth first: it waits for no more than it needs.


def test_a_fan_out_has_one_store_with_the_longest_margin():
    wires = [("a", f"all[{port}]", offset) for port, offset in enumerate([0, 1, 6, -1], 1)]
    config = table({"x": 3}, {"a": AFFINE, "all": {"type": "Add"}}, ("<input>.x", "a"), *wires, ("all", "<output>.y"))
    plan = plan_of(config, schedule="dfs")
    assert [store.shape for store in plan.stores if store.name == "a.y"] == [(6 + 4 + 1, 2, 5)]
    assert sorted(step for layer, step in visits(plan.forward) if layer == "a") == list(range(5))
    readers = next(c for c in plan.forward if isinstance(c, AtStep) and c.layer == "all")
    reads = {(view.store.name, view.shift) for stage in readers.stages for view in stage.reads()}
    assert reads == {("a.y", 0), ("a.y", 1), ("a.y", 6), ("a.y", -1)}


def test_an_unconnected_layer_is_kept_and_only_dfs_runs_it():
    config = pair(0)
    config["layers"]["idle"] = {"type": "Parameter", "dim": 7}
    plan = plan_of(config, schedule="dfs")
    assert [step for layer, step in visits(plan.forward) if layer == "idle"] == [0, 1, 2, 3]
    assert shapes(plan)["idle.y"] == (4, 2, 7)
    assert "idle.y" not in shapes(plan_of(config))
    assert exact(config).params["idle.value"].shape == (7,)


@pytest.mark.parametrize("schedule", ["dfs", "fused"])
def test_a_chunk_of_5000_steps_meets_no_recursion_limit(schedule):
    net = exact(running_sum(-1), 1, 5000, schedule=schedule)  # Step 0 waits for all the others.
    assert_close(net.propagate({"x": np.ones((5000, 1, 1))})["y"], column(*range(5000, 0, -1)), 0)
    if schedule == "dfs":
        assert visits(frame_of(net).plan.forward) == [("sum", step) for step in range(4999, -1, -1)]


def test_a_chain_of_1500_layers_meets_no_recursion_limit():
    names = [f"n{number}" for number in range(1500)]
    wires = zip(["<input>.x", *names], [*names, "<output>.y"], strict=True)
    net = exact(table({"x": 1}, {name: {"type": "Combiner", "weights": [1.001]} for name in names}, *wires))
    assert_close(net.propagate({"x": column(1)})["y"], column(1.001**1500), 1e-12)
    assert_close(net.backpropagate({"y": 1}, wrt_inputs=True)["x"], column(1.001**1500), 1e-12)


def test_only_the_recurrent_product_stays_in_the_loop():
    plan = plan_of(one_layer({"type": "LSTM", "dim": 5}, width=3))
    (forward,), (backward,) = loops(plan.forward), loops(plan.backward)
    assert (forward.direction, backward.direction) == (1, -1)
    assert weights_in(plan.forward[: plan.forward.index(forward)], Product) == [["layer.weight_ih"]]
    assert weights_in(forward.stages, Product) == weights_in(backward.stages, Product) == [["layer.weight_hh"]]
    after = plan.backward[plan.backward.index(backward) + 1 :]
    assert sorted(weights_in(after, OuterProducts)) == [["d layer.weight_hh"], ["d layer.weight_ih"]]


def test_a_fused_plan_does_not_grow_with_the_chunk():
    config = tnn.load_config("wired_lstm", vocab=7, hidden=4)
    short, long = (
        [len(stages_of(c)) for c in (*p.forward, *p.backward)] for p in (plan_of(config, n) for n in (2, 40))
    )
    assert short == long


def test_a_loop_of_plus_two_and_minus_one_runs_forward_with_a_lag_of_one():
    layers = {"sum": {"type": "Add"}, "a": AFFINE, "b": AFFINE}
    wires = ("<input>.x", "sum[1]"), ("sum", "a"), ("a", "b", -1), ("b", "sum[2]", 2), ("sum", "<output>.y")
    (loop,) = loops(plan_of(table({"x": 5}, layers, *wires), 6).forward)
    lags = {stage.blocks[0].store.name: stage.lag for stage in loop.stages if isinstance(stage, Product)}
    assert (loop.direction, lags) == (1, {"a.weight": 0, "b.weight": 1})
    assert sorted(loop.schedule(3)) == [(number, step) for number in range(len(loop.stages)) for step in range(3)]


def test_stores_share_memory_and_inference_keeps_less():
    config = tnn.load_config("lstm_lm", vocab=7, hidden=16, layers=6)

    def floats(**options):
        return sum(plan_of(config, 20, **options).spaces.values())

    assert floats() < 0.9 * floats(disable=["share_stores"])
    assert floats(train=False) < 0.4 * floats()
    apart = sorted((s.offset, s.offset + s.size) for s in plan_of(config, train=False, disable=["share_stores"]).stores)
    assert all(end <= start for (_, end), (start, _) in pairwise(apart))


def fusions(plan):
    stages = (stage for command in plan.forward for stage in stages_of(command))
    return [fusion for stage in stages if isinstance(stage, Fusions) for fusion in stage.fusions]


# What each pass makes smaller.
COSTS = {
    "push_slices": lambda plan: sum(view.width for fusion in fusions(plan) for _, view in fusion.writes),
    "merge_products": lambda plan: sum(len(weights_in(stages_of(c), Product)) for c in plan.forward),
    "fuse_pointwise": lambda plan: len(plan.stores),
    "shrink_stores": lambda plan: sum(store.size for store in plan.stores),
    "share_stores": lambda plan: sum(plan.spaces.values()),
    "recompute": lambda plan: sum(plan.kept.values()),
    "scan": lambda plan: sum(plan.kept.values()),
}


@pytest.mark.parametrize("name", COSTS)
def test_each_pass_does_its_work_and_can_be_switched_off(name):
    config = tnn.load_config("lstm_lm" if name == "push_slices" else "wired_lstm", vocab=7, hidden=4)
    config = one_layer({"type": "Mamba"}, 32) if name == "scan" else config
    assert COSTS[name](plan_of(config)) < COSTS[name](plan_of(config, disable=[name]))


@pytest.mark.parametrize("disable", [*([name] for name in COSTS), list(COSTS)], ids="+".join)
@pytest.mark.parametrize("name", ["wired_gru", "tdnn_lstm"])
def test_the_answers_do_not_depend_on_the_passes(name, disable):
    def answers(**options):
        net, rng = exact(tnn.load_config(name, vocab=5, hidden=4), 2, 4, **options), np.random.default_rng(0)
        randomise(net, rng)
        for _ in range(2):
            outputs = net.propagate(random_feed(net, rng, 4 + net.lookahead, 2), train=True)
        return outputs | net.backpropagate({"loss": 1}, wrt_inputs=True) | dict(net.grads)

    assert_close(answers(disable=disable), answers(schedule="dfs"), 1e-12)


def test_loop_kernels_save_launches_and_change_no_answer(kernels):
    assert set(PASSES) - set(COSTS) == {"loop_kernels", "chain", "wavefront"}  # They act on kernels alone.
    config, x = one_layer({"type": "GRU", "dim": 5}, width=3), np.random.default_rng(0).normal(size=(6, 2, 3))

    def run(net, steps):
        net.reset()
        before, outputs = net.launches, net.propagate({"x": x[:steps]}, train=True)
        net.backpropagate({"y": 1})
        return net.launches - before, outputs | dict(net.grads)

    growth = []
    for disable in [], ["loop_kernels"]:
        net = tnn.Network(config, 2, 6, backend=kernels, disable=disable)
        assert_close(run(net, 6)[1], run(exact(config, 2, 6), 6)[1])
        growth.append(run(net, 6)[0] - run(net, 5)[0])
    assert growth[0] == 0 and growth[1] >= 2


def test_gates_are_stored_and_a_softmax_is_recomputed_and_the_plan_says_so():
    plan = plan_of(tnn.load_config("lstm_lm", vocab=7, hidden=4, layers=1))
    gates, (exp,) = (
        [n for n in nodes if n.primitive.name in ("sigmoid", "exp")] for nodes in (plan.stored, plan.recomputed)
    )
    assert [node.primitive.name for node in gates] == ["sigmoid"] * 3 and exp.owner == "ce"
    assert {repr(node) for node in gates} <= set(shapes(plan)) and repr(exp) not in shapes(plan)
    stored, recomputed = list_plan(plan).split("needed again, and ")[1:]
    assert repr(gates[0]) in stored and repr(exp) in recomputed


@pytest.mark.parametrize("reverse", [False, True])
def test_products_read_another_step_where_it_lies(reverse):
    plan = plan_of(one_layer({"type": "LSTM", "dim": 5, "reverse": reverse}, width=3))
    (loop,) = loops(plan.forward)
    assert [type(stage) for stage in loop.stages] == [Product, Fusions]
    reads = [loop.stages[0].x, *(c.x for c in plan.backward if isinstance(c, OuterProducts) and c.x.shift)]
    assert [(view.store.name, view.shift) for view in reads] == [("layer.h", -1 if reverse else 1)] * 2

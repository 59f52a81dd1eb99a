"""What plans with axes store, and what they do not."""

import numpy as np
import pytest
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import exact, one_layer, table

import tnn
from tnn import ops
from tnn._codegen.families import CpuFamily, Family, GpuFamily
from tnn._codegen.tiles import CpuTiles, GpuTiles
from tnn._codegen.translation import Translation
from tnn._engine import plan_for
from tnn._plan.commands import Loop, OuterProducts, Product, ScanLoop, stages_of
from tnn._plan.layout import Extent

STEPS = 160
FAMILIES = [CpuFamily(CpuTiles(8, 6, 2), cores=4), GpuFamily(GpuTiles(32, 64, 32, 4, 4), cores=4)]


def plan_of(spec, width=8, train=True, rows=1, steps=STEPS):
    return plan_for(tnn.Network(one_layer(spec, width), rows, steps, backend="numpy"), train)


def widest_history(plan):
    return max(store.width for store in plan.stores if store.steps == plan.capacity.steps)


def stages(plan):
    return [stage for phase in plan.phases.values() for command in phase for stage in stages_of(command)]


def scans(commands):
    return [command for command in commands if isinstance(command, ScanLoop)]


def outer(step, x):
    return step.linear(x, "k", 32)[:, None] * step.linear(x, "v", 32)


def rank_two(step, x):
    return step.linear(x, "k", 64).reshape(32, 2) @ step.linear(x[:4], "v", 64).reshape(2, 32)


def with_state(read, added=outer):
    def define(step, x):
        memory = 0.5 * step.state("memory", (32, 32)) + added(step, x)
        step.update("memory", memory)
        return read(step, x, memory)

    return define


def rotating(step, x):
    memory = step.state("memory", (32, 32))
    memory += memory @ outer(step, x) + outer(step, x)
    step.update("memory", memory)
    return memory @ step.linear(x, "q", 32)


NEVER_STORED = {
    "broadcast": lambda step, x: ops.max(ops.tanh(outer(step, x) + step.linear(x, "b", 32)), axis=0),
    "reshaped": lambda step, x: ops.sum(outer(step, x).reshape(4, 8, 32) * x[:4, None, None], axis=(0, 2)),
    "transposed": lambda step, x: outer(step, x).T @ step.linear(x, "q", 32),
    "sliced": lambda step, x: ops.sum(outer(step, x)[4:20, ::2], axis=1),
    "with a parameter": lambda step, x: ops.sum(outer(step, x) * ops.exp(step.parameter("a", (32, 32))), axis=0),
    "window": lambda step, x: ops.max(step.window(step.linear(x, "k", 32), 9) ** 2 * step.linear(x, "q", 32), axis=0),
    "state": with_state(lambda step, x, memory: memory @ step.linear(x, "q", 32)),
    "transposed state": with_state(lambda step, x, memory: memory.T @ step.linear(x, "q", 32)),
    "state of rank-two updates": with_state(lambda step, x, memory: memory @ step.linear(x, "q", 32), rank_two),
    "state read by weights": with_state(lambda step, x, memory: step.linear(memory, "q", 2)),
    "state read by computed weights": with_state(lambda s, x, memory: ops.tanh(s.parameter("q", (2, 32))) @ memory),
    "state times an outer product": rotating,
    "state read twice": with_state(lambda step, x, memory: memory @ step.linear(memory @ np.ones(32), "q", 32)),
}


@pytest.mark.parametrize("name", NEVER_STORED)
@pytest.mark.parametrize("train", [False, True])
def test_nothing_expanded_is_stored_for_every_step(name, train):
    tnn.layer("Mine")(NEVER_STORED[name])
    assert widest_history(plan_of({"type": "Mine"}, train=train)) <= 4 * 32  # A partial sum from each part.


@pytest.mark.parametrize("name", ["state read by weights", "state read by computed weights"])
def test_a_state_read_by_weights_has_the_gradients_of_single_steps(name, kernels):
    tnn.layer("Mine")(NEVER_STORED[name])
    config, results = one_layer({"type": "Mine"}, 8), []
    x = np.random.default_rng(0).normal(size=(40, 2, 8))
    for net in tnn.Network(config, 2, 40, backend=kernels), exact(config, 2, 40, schedule="dfs"):
        y = net.propagate({"x": x}, train=True)
        results.append(y | net.backpropagate({"y": np.cos(y["y"])}, wrt_inputs=True) | {**net.grads})
    assert_close(*results, 1e-5)


@pytest.mark.parametrize(
    ("spec", "width", "state"),
    [
        ({"type": "Mamba"}, 128, 256 * 16),
        ({"type": "mLSTM", "dim": 128, "heads": 4}, 8, 4 * 32 * 32),
        ({"type": "DeltaNet", "dim": 128, "heads": 4}, 8, 4 * 32 * 32),
    ],
)
def test_a_large_state_keeps_two_steps_to_infer_and_checkpoints_to_train(spec, width, state):
    def steps_kept(plan):
        return sorted(store.left + store.steps for store in plan.stores if store.width == state and not store.invariant)

    assert steps_kept(plan_of(spec, width, train=False)) == [2]
    plan = plan_of(spec, width)
    assert max(steps_kept(plan)) == 17 and STEPS // 16 in steps_kept(plan)
    (forward,), (backward,) = scans(plan.forward), scans(plan.backward)
    assert backward.replay and forward.parts == backward.parts == 4
    for family in FAMILIES:
        translation = Translation(plan, ["forward", "backward"], family)
        for scan in forward, backward:
            ((call, rounds, *_),) = translation.launches(scan, 1, Extent(STEPS))
            assert call.grid(1, len(rounds)).work_groups == 4  # One row, on every core.


def test_a_product_in_the_loop_does_not_bring_the_history_back():
    @tnn.layer("Mine", outputs=["h"])
    def mine(step, x, h_prev):
        return with_state(lambda step, x, memory: memory @ x[:32])(step, ops.concat(h_prev, x))

    plan = plan_of({"type": "Mine", "dim": 32})
    assert widest_history(plan) <= 2 * 32
    assert all(any(isinstance(stage, Product) for stage in scan.body) for scan in scans(plan.forward + plan.backward))


@pytest.mark.parametrize(
    "define",
    [with_state(lambda step, x, memory: memory), with_state(lambda step, x, memory: ops.max(memory, 0), rank_two)],
    ids=["it is an output", "a replay could round its maximum away"],
)
def test_a_state_keeps_its_history_if(define):
    tnn.layer("Mine")(define)
    plan = plan_of({"type": "Mine"})
    assert not scans(plan.forward) and any(isinstance(command, Loop) for command in plan.forward)


def test_two_scans_that_share_a_broadcast_and_a_parameter_stay_apart():
    @tnn.layer("Mine")
    def mine(step, x, query):
        memory = step.parameter("keep", (32, 32), 0.5) * step.state("memory", (32, 32)) + x[:, None] * x
        step.update("memory", memory)
        return memory @ query

    layers = {"a": {"type": "Mine"}, "b": {"type": "Mine", "params": {"keep": "a.keep"}}}
    layers["back"] = {"type": "RNN", "dim": 32, "reverse": True}
    wires = [("<input>.x", port) for port in ("a.x", "a.query", "b.x")]
    config = table({"x": 32}, layers, *wires, ("a", "back"), ("back", "b.query"), ("b", "<output>.y"))
    x, results = np.random.default_rng(0).normal(0, 0.2, (20, 2, 32)), []
    for net in exact(config, 2, 20), exact(config, 2, 20, schedule="dfs"):
        results.append(
            net.propagate({"x": x}, train=True) | net.backpropagate({"y": x}, wrt_inputs=True) | {**net.grads}
        )
    assert_close(*results, 1e-10)
    plan = plan_for(exact(config, 2, STEPS), True)
    assert len(scans(plan.backward)) == 2 and widest_history(plan) == 32


@pytest.mark.parametrize(
    "product",
    [
        lambda step, x: x[:, None] @ step.parameter("w", (4, 6, 5)),
        lambda step, x: step.parameter("w", (4, 5, 6)) @ x[:, :, None],
        lambda step, x: x @ step.parameter("w", (5, 6)).T,
        lambda step, x: x @ ops.exp(step.parameter("w", (6, 5))),
        lambda step, x: x @ step.parameter("w", (5, 9))[:, :6].T,
        lambda step, x: step.linear(x, "w", 5),
    ],
)
def test_a_product_with_a_parameter_is_one_tuned_product(product):
    tnn.layer("Mine")(lambda step, x: product(step, x.reshape(4, 6)))
    plan = plan_of({"type": "Mine"}, 24)
    assert [stage.parts.number for stage in stages(plan) if isinstance(stage, Product | OuterProducts)] == [4, 4]
    assert widest_history(plan) <= 24


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"type": "DeltaNet", "dim": 64, "heads": 2}, {"dim": 2048, "heads": 16}),
        ({"type": "mLSTM", "dim": 64, "heads": 2}, {"dim": 2048, "heads": 16}),
        ({"type": "Attention", "dim": 32, "heads": 2, "window": 4}, {"dim": 512, "heads": 16, "window": 512}),
        ({"type": "Conv", "dim": 8, "kernel": 2, "groups": 2}, {"kernel": 100, "groups": 4}),
    ],
)
def test_plans_and_source_do_not_grow_with_heads_or_windows(small, large):
    def sizes(spec):
        plan = plan_of(spec)
        translations = (Translation(plan, list(plan.phases), family) for family in FAMILIES)
        sources = ([call.kernel.body for call in each.calls(1, Extent(STEPS))] for each in translations)
        return np.array([len(stages(plan)), len(plan.stores), *("\n".join(own).count("\n") for own in sources)])

    assert (sizes(small | large) <= 1.1 * sizes(small)).all()


@pytest.mark.parametrize(("train", "most"), [(True, 1.2e9), (False, 0.5e9)])
def test_a_long_mamba_block_plans_little_memory_in_proportion_to_its_steps(train, most):
    short, long = (4 * sum(plan_of({"type": "Mamba"}, 768, train, 8, n).spaces.values()) for n in (1024, 10240))
    assert short < most and long < 10.1 * short


def with_noise_and_masks(step, x, ids):
    k = step.linear(x.reshape(2, 2), "k", 16, drop_connect=0.3).reshape(32) + step.noise("z", 32)
    memory = step.dropout(step.state("memory", (32, 32)), 0.2) + k[:, None] * step.embed(step.delay(ids, 2), "v", 5, 32)
    step.update("memory", memory := 0.5 * memory + 0.1 * step.noise("drift", (32, 32), "uniform"))
    return ops.where(ids == 1, memory @ k, k)


def with_rows_that_meet(step, x, ids):
    k, memory = step.linear(x, "k", 32), step.state("memory", (32, 32))
    step.update("memory", 0.5 * memory + ops.tanh(ops.batch_mean(memory @ k) + k)[:, None] * k)
    return memory @ k


@pytest.mark.parametrize("define", [with_noise_and_masks, with_rows_that_meet])
def test_what_random_expressions_leave_out(define, monkeypatch):
    monkeypatch.setattr(Family, "longest_launch", 2)  # So that a scan takes several launches.
    tnn.layer("Mine", indices=["ids"])(define)
    wires = ("<input>.x", "it.x"), ("<input>.ids", "it.ids"), ("it", "<output>.y")
    config = table({"x": 4, "ids": "index"}, {"it": {"type": "Mine"}}, *wires)
    report = tnn.check(config, batch_size=2, chunk_size=35, backend="native")
    assert report.ok, report
    assert len(scans(plan_for(exact(config), True).backward)) == 1


def read_by_weights(step, x):
    """Its products have enough repeats to be taken as rows, where they are not fused."""
    wide = step.linear(ops.tanh(outer(step, x)), "wide", 16)
    memory = 0.5 * step.state("memory", (32, 32)) + outer(step, x)
    step.update("memory", memory)
    step.update("h", h := ops.tanh(step.linear(step.state("h", (32, 16)), "back", 16) + wide))
    gates = ops.split(h, 4)
    merged = step.linear(memory, "one", 2) * step.linear(memory, "other", 2, transpose=True)
    return ops.concat(
        merged, (ops.tanh(step.parameter("q", (3, 32))) @ memory).T, gates[0] * gates[1] + gates[2] * gates[3] ** 2
    )


@pytest.mark.parametrize("disable", [[], ["loop_kernels"]])
def test_products_with_a_matrix_for_their_x_match_the_plain_schedule(disable, kernels):
    tnn.layer("Mine")(read_by_weights)
    config, xs, found = one_layer({"type": "Mine"}, 8), np.random.default_rng(0).normal(size=(19, 3, 8)), []
    for net in tnn.Network(config, 3, 19, backend=kernels, disable=disable), exact(config, 3, 19, schedule="dfs"):
        outputs = net.propagate({"x": xs}, train=True)
        found.append(
            outputs
            | net.backpropagate({"y": np.cos(np.arange(19 * 3 * 288)).reshape(19, 3, -1)}, wrt_inputs=True)
            | dict(net.grads)
        )
    assert_close(*found)

"""`tnn.check` passes sound networks, and names what is planted in unsound ones."""

import random
import re

import numpy as np
import pytest
from from_outside import main
from reference.graphs import random_table
from tables import LIVE, exact, one_layer, running_sum, table

import tnn
from tnn._check.plan_order import misordered_read
from tnn._engine import plan_for
from tnn._plan import allocation, planner
from tnn._plan.commands import Carry, Clear, Loop
from tnn._primitives.arithmetic import Log, Maximum, Multiply, compute
from tnn._primitives.functions import Abs, Tanh
from tnn._runtimes.numpy.executable import NumpyExecutable
from tnn._runtimes.numpy.forms import FORMS

AFFINE = {"type": "Affine", "dim": 3}
CELL = one_layer({"type": "LSTM", "dim": 3}, width=2)


def chain(**layers):
    names = list(layers)
    return table({"x": 3}, layers, *zip(["<input>.x", *names], [*names, "<output>.y"], strict=True))


def check(config, *data, **options):
    sizes = {} if data else {"chunk_size": 5}
    return tnn.check(config, *data, **{"backend": "numpy", **sizes, **options})


def failure(report, name):
    (found,) = [text for text in report.failures if text.startswith(name)]
    assert not report.ok and not report
    return found


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_pass(seed):
    report = check(random_table(random.Random(seed)))
    assert report.ok, report


@pytest.mark.parametrize("kind", ["StopGradient", "ReLU", "Abs", "SELU"])
def test_stopped_gradients_and_values_right_on_a_kink_raise_no_alarm(kind):
    config = chain(zeros={**AFFINE, "init": 0}, kink={"type": kind}, top=AFFINE)
    report = check(config)
    assert report.ok, report


def test_a_tie_and_a_half_stopped_path_raise_no_alarm():
    layers = {"a": AFFINE, "stop": {"type": "StopGradient"}, "tie": {"type": "Maximum"}, "both": {"type": "Multiply"}}
    wires = ("a", "stop"), ("stop", "tie[1]"), ("a", "tie[2]"), ("tie", "both[1]"), ("a", "both[2]")
    report = check(table({"x": 3}, layers, ("<input>.x", "a"), *wires, ("both", "<output>.y")))
    assert report.ok and not report.warnings, report


@pytest.mark.parametrize(("primitive", "kind"), [(Tanh, "Tanh"), (Maximum, "ReLU"), (Abs, "Abs")])
def test_a_derivative_that_is_slightly_wrong_is_traced_to_its_layer(primitive, kind, monkeypatch):
    rule = primitive.derivative
    monkeypatch.setattr(primitive, "derivative", lambda *arguments: compute(Multiply(), 1.001, rule(*arguments)))
    report = check(chain(first=AFFINE, culprit={"type": kind}, gate={"type": "Sigmoid"}, last=AFFINE))
    found = failure(report, "gradients against finite differences")
    assert len(report.failures) == 1 and "first.weight" in found and "last." not in found
    assert f'At fault: layer "culprit" ({kind}), failing' in found and "the pass" not in found


def test_a_network_too_steep_for_differences_is_a_warning_not_a_failure():
    layers = {"zeros": {"type": "Constant", "dim": 3}, "cell": {"type": "LSTM", "dim": 3, "layer_norm": True}}
    report = check(table({}, layers, ("zeros", "cell.x"), ("cell.h", "<output>.y")), chunk_size=8)
    assert report.ok and "too steep for finite differences: cell.bias" in report.warnings[0]


def test_a_faulty_pass_is_named(monkeypatch):
    lifetimes = allocation.lifetimes
    monkeypatch.setattr(allocation, "lifetimes", lambda *plan: {s: (a, a) for s, (a, _) in lifetimes(*plan).items()})
    report = check(CELL)
    assert "but its place holds" in failure(report, "every read")
    for name in "every read", "fused against dfs":
        assert 'At fault: the pass share_stores. With disable=["share_stores"]' in failure(report, name)


def test_a_misordered_loop_is_named(monkeypatch):
    schedule = planner.schedule_fused

    def misorder(*arguments):
        return [Loop(c.direction, c.stages[::-1]) if isinstance(c, Loop) else c for c in schedule(*arguments)]

    monkeypatch.setattr(planner, "schedule_fused", misorder)
    found = failure(check(chain(first=AFFINE, cell={"type": "RNN", "dim": 3})), "every read")
    assert "the fused plan for training, in forward" in found and "reads cell:matmul" in found
    assert "at step 0 " in found and 'At fault: layer "cell" (RNN), failing' in found


def first(commands, kind):
    return next(command for command in commands if isinstance(command, kind))


def store(plan, name):
    return next(store for store in plan.stores if store.name == name)


def shrink(store):
    store.transient, store.steps, store.left = True, 1, 0


def turn(loop):
    loop.direction *= -1


DAMAGE = {
    r"reads layer.h\(t-1\) at step 2 before it is written": lambda plan: turn(first(plan.forward, Loop)),
    "in backward.* reads layer:.* at step 1 ": lambda plan: turn(first(plan.backward, Loop)),
    r"reads layer.h\(t-1\) at step -1 before": lambda plan: plan.forward.remove(first(plan.forward, Carry)),
    "steps -1 to -1 of layer.h, which has no room": lambda plan: setattr(store(plan, "layer.h"), "left", 0),
    "but its place holds layer.": lambda plan: setattr(store(plan, "layer.c"), "offset", store(plan, "layer.h").offset),
    "of layer:sigmoid.*no room|its place holds step 3": lambda plan: shrink(
        next(store for store in plan.stores if "sigmoid" in store.name)
    ),
    "adds to d layer.bias before it is cleared": lambda plan: plan.backward.remove(first(plan.backward, Clear)),
    "wipes out what was added to d layer.bias": lambda plan: plan.backward.append(first(plan.backward, Clear)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_plan_checker_finds_each_kind_of_damage(message):
    plan = plan_for(exact(CELL, 2, 4), True)
    assert misordered_read(plan) is None
    DAMAGE[message](plan)
    assert re.search(message, misordered_read(plan))


def test_lost_state_fails_only_the_comparison_of_chunk_sizes(monkeypatch):
    run = NumpyExecutable.prepare

    def forgetful(self, commands, *rest):
        return run(self, [command for command in commands if not getattr(command, "saves", False)], *rest)

    monkeypatch.setattr(NumpyExecutable, "prepare", forgetful)
    report = check(running_sum())
    assert len(report.failures) == 1 and "in chunks of 1, the output y" in failure(report, "chunked against whole")


def test_kernels_are_compared_and_a_disagreement_is_traced_to_its_layer(monkeypatch):
    config = chain(culprit={"type": "Abs"})
    assert "ok       kernels against NumPy" in str(check(config, backend="native"))
    monkeypatch.setitem(FORMS, Abs, lambda primitive, place, x: 1.001 * np.abs(x))
    assert 'layer "culprit" (Abs)' in failure(check(config, backend="native"), "kernels against NumPy")


def test_the_layer_that_makes_a_nan_is_named():
    report = check(chain(first=AFFINE, root={"type": "Sqrt"}, last=AFFINE))
    found = failure(report, "outputs and gradients are finite")
    assert 'layer "root" (Sqrt) turns finite inputs' in found and '"last"' not in found
    assert "skipped  gradients against" in str(report)


def test_a_network_that_needs_positive_inputs_gets_them():
    report = check(chain(log={"type": "Log"}))
    assert report.ok and "positive data" in str(report)


def test_parameters_with_no_gradient_are_listed_but_frozen_ones_are_not():
    config = chain(cut=AFFINE, stop={"type": "StopGradient"}, fixed={**AFFINE, "frozen": True}, last=AFFINE)
    report = check(config)
    assert report.ok and report.warnings == ["These parameters get no gradient: cut.bias, cut.weight."]


def test_a_loss_that_never_counts_is_reported_and_one_that_is_zero_is_not():
    layers = {"zero": {"type": "MSE"}, "late": {"type": "MSE"}}
    wires = [("<input>.x", port) for port in ("zero.x", "zero.target", "late.x")]
    config = table({"x": 1}, layers, *wires, ("<input>.x", "late.target", 9), ("late", "<output>.loss"))
    (warning,) = check(config).warnings
    assert 'layer "late" (MSE) counts at no step' in warning
    assert not check(config, chunk_size=None).warnings
    assert len(check(config, {"x": np.ones((12, 1, 1))}, np.full((12, 1), tnn.Flag.HAS_INPUT)).warnings) == 2


def test_ranges_and_saturation_come_from_the_steps_with_input():
    x, flags = np.array([9.0, -9.0, 0.0, 0.0, np.nan]).reshape(5, 1, 1), np.array([[LIVE]] * 4 + [[0]])
    report = check(one_layer({"type": "Tanh"}), {"x": x}, flags)
    assert report.ok and re.search(r"layer\.y +-1 +1 +0\.707 +50\.0%", str(report))


def test_the_gradients_norm_is_given_by_step():
    config = running_sum()
    config["layers"]["sum"] = {"type": "Combiner", "weights": [1, 0.2]}
    text = " ".join(str(check(config, {"x": np.ones((8, 1, 1))})).split())
    norms = [float(norm) for norm in re.findall(r"\d: (\de[-+]\d\d)", text)]
    assert len(norms) == 8 and np.allclose(np.log(norms) - np.log(norms[0]), np.log(0.2) * np.arange(8), atol=0.5)
    assert "peak 4 steps back." in text


def test_a_network_is_checked_with_its_own_parameters_and_left_alone():
    net = exact(chain(first=AFFINE, squash={"type": "Tanh"}))
    net.params["first.bias"] = np.full(3, 50.0)
    assert "100.0%" in str(check(net)) and net.train_steps == net.launches == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feed": {"z": np.ones((2, 1, 2))}}, "exactly these inputs"),
        ({"feed": {"x": np.ones((2, 1, 9))}}, r"has shape \(2, 1, 9\)"),
        ({"feed": {"x": np.ones(2)}}, r"axes \(steps, batch\)"),
        ({"feed": {"x": np.ones((2, 1, 2))}, "flags": [[0], [0]]}, "no step with input"),
        ({"feed": {"x": np.ones((2, 1, 2))}, "batch_size": 2}, "sizes from the feed"),
        ({"flags": [[3]]}, "no feed"),
        ({"chunk_size": 0}, "chunk_size is 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(tnn.TNNError, match=message):
        tnn.check(CELL, backend="numpy", **arguments)


def test_the_command_exits_with_0_1_or_2(monkeypatch, capsys):
    command = ["check", "lstm_lm", "--set", "hidden=3", "--set", "layers=1", "--chunk-size", "3", "--backend", "numpy"]
    assert main(command) == 0
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 100
    monkeypatch.setattr(Log, "derivative", lambda self, gradient, y, position: gradient)
    assert main(command) == 1
    assert 'layer "ce" (SoftmaxCE)' in capsys.readouterr().out
    assert main([*command, "--set", "hiden=3"]) == 2

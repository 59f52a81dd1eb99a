"""Initial values, ties, freezing and blending."""

import numpy as np
import pytest
from compare import assert_close
from tables import column, exact, one_layer, table

import tnn


def affine(width=100, dim=200, **options):
    return exact(one_layer({"type": "Affine", "dim": dim, **options}, width)).params


def chain(*names, **options):
    layers = {name: {"type": "Affine", "dim": 4, **options.get(name, {})} for name in names}
    return table({"x": 4}, layers, *zip(["<input>.x", *names], [*names, "<output>.y"], strict=True))


def test_an_initial_value_depends_on_the_seed_and_the_name_alone():
    first, second = exact(chain("a", "b")).params, exact(chain("c", "b", "a"), 3, 2).params
    assert_close({name: second[name] for name in first}, first, 0)
    assert (first["a.weight"] != first["b.weight"]).all()
    assert (first["a.weight"] != exact(chain("a"), seed=1).params["a.weight"]).all()


@pytest.mark.parametrize("options", [{}, {"init": "uniform"}, {"init": "normal"}, {"transpose": True}])
def test_initial_weights_scale_with_the_fan_in(options):
    narrow, wide = (affine(width, **options)["layer.weight"].std() for width in (25, 400))
    assert narrow / wide == pytest.approx(4, rel=0.05)


def test_initialisers():
    assert all((value == 0.25).all() for value in affine(init=0.25).values())
    for value in affine(init={"type": "uniform", "scale": 0.1}).values():
        assert -0.1 <= value.min() < -0.09 and 0.09 < value.max() <= 0.1
    normal = affine(init={"type": "normal", "scale": 2})["layer.weight"]
    assert normal.std() == pytest.approx(2, rel=0.03) and normal.max() > 6
    separate = affine(init={"weight": "orthogonal", "bias": 3})
    assert_close(separate["layer.weight"].T @ separate["layer.weight"], np.eye(100), 1e-5)
    assert (separate["layer.bias"] == 3).all()
    wide = affine(dim=30, init="orthogonal")["layer.weight"]
    assert_close(wide @ wide.T, np.eye(30), 1e-5)


@pytest.mark.parametrize(("options", "forget"), [({}, 1), ({"forget_bias": -2.5}, -2.5)])
def test_the_forget_gates_bias_starts_raised(options, forget):
    bias = exact(one_layer({"type": "LSTM", "dim": 2, **options})).params["layer.bias"]
    assert bias.tolist() == [0, 0, forget, forget, 0, 0, 0, 0]


def test_parameters_are_read_as_copies_and_assigned_whole():
    net = exact(one_layer({"type": "Scale", "init": 2}))
    net.params["layer.weight"] = value = np.array([3.0])
    value[0] = 4
    assert net.propagate({"x": column(1)})["y"].item() == 3
    with pytest.raises(tnn.TNNError, match=r"layer\.weight"):
        net.params["layer.weight"] = [1, 2]
    with pytest.raises(tnn.TNNError, match=r'Did you mean "layer\.weight"'):
        net.params["layer.wieght"] = [1]


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_frozen_layers_stay_and_lr_scale_scales_the_step(backend):
    config = chain("plain", "frozen", "slow", frozen={"frozen": True}, slow={"lr_scale": 0.25})
    net = tnn.Network(config, backend=backend)
    before, optimizer = dict(net.params), tnn.SGD(net, lr=0.5, weight_decay=0.1)
    net.propagate({"x": np.ones((2, 1, 4))}, train=True)
    net.backpropagate({"y": 1})
    grads = dict(net.grads)
    optimizer.step()
    assert grads["plain.weight"].all()
    for name, value in before.items():
        rate = {"plain": 0.5, "frozen": 0, "slow": 0.125}[name.split(".")[0]]
        assert_close(net.params[name], value - rate * (grads[name] + 0.1 * value), 1e-6, name=name)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_blend_moves_towards_another_network(backend):
    net, other = tnn.Network(chain("a"), backend=backend), exact(chain("a"), 5, seed=1)
    mine, theirs = dict(net.params), dict(other.params)
    net.blend(other, 0.25)
    assert_close(net.params, {name: 0.75 * mine[name] + 0.25 * theirs[name] for name in mine}, 1e-6)
    assert_close(other.params, theirs, 0)


def test_blend_refuses_another_architecture():
    net = exact(chain("a", "b"))
    before = dict(net.params)
    for config in chain("a"), chain("a", "b", b={"dim": 5}):
        with pytest.raises(tnn.TNNError, match=r"b\.(weight|bias)"):
            net.blend(exact(config, seed=1), 0.5)
    assert_close(net.params, before, 0)


def stepped(config, backend):
    """Each parameter's gradient, and how far one step of SGD at rate 1 moves it."""
    net = tnn.Network(config, 2, 3, backend=backend)
    before = dict(net.params)
    net.propagate({"x": np.random.default_rng(0).normal(size=(3, 2, 4))}, train=True)
    net.backpropagate({"y": 1})
    tnn.SGD(net, lr=1).step()
    return dict(net.grads), {name: before[name] - net.params[name] for name in before}


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_frozen_and_lr_scale_name_single_parameters(backend):
    """The mLSTM's weights share an input, so frozen and learned ones lie in one merged product."""
    cell = {"type": "mLSTM", "dim": 4, "heads": 2}
    options = {"frozen": {"weight_k": True, "bias_o": True, "weight_q": False}, "lr_scale": {"weight_v": 0.25}}
    free, _ = stepped(one_layer(cell, 4), "numpy")
    grads, moved = stepped(one_layer(cell | options, 4), backend)
    rates = {"layer.weight_k": 0, "layer.bias_o": 0, "layer.weight_v": 0.25}
    assert all(free[name].all() for name in rates)
    assert_close(grads, {name: bool(rates.get(name, 1)) * free[name] for name in free})
    assert_close(moved, {name: rates.get(name, 1) * free[name] for name in free}, floor=0.01)
    assert not moved["layer.weight_k"].any()


def nested(inner=None, **options):
    layers = {"a": {"type": "Affine", "dim": 4}, "b": {"type": "RNN", "dim": 4}, "c": {"type": "Tanh"}}
    layers["d"] = {"type": "Affine", "dim": 4, **(inner or {})}
    graph = table({"x": 4}, layers, *zip(["<input>.x", *layers], [*layers, "<output>.y"], strict=True))
    return one_layer({"type": "Graph", **one_layer({"type": "Graph", **graph}, 4), **options}, 4)


def test_a_graph_names_parameters_that_only_some_of_its_layers_have():
    free, _ = stepped(nested(), "numpy")
    config = nested({"frozen": {"bias": True}}, frozen={"weight": True}, lr_scale={"weight_hh": 0.5})
    rates = {"layer.layer.a.weight": 0, "layer.layer.d.bias": 0, "layer.layer.b.weight_hh": 0.5}
    assert_close(stepped(config, "numpy")[1], {name: rates.get(name, 1) * free[name] for name in free})
    assert_close(stepped(nested(frozen=[], lr_scale={}), "numpy")[1], free)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (nested({"frozen": {"wieght": True}}), r'd" \(Affine\): frozen names .* "wieght". Did you mean "weight"'),
        (nested({"lr_scale": {"weight_hh": 2}}), r'\(Affine\): lr_scale names the parameter "weight_hh"'),
        (nested(lr_scale={"weight_h": 2}), r'"layer" \(Graph\): lr_scale names .* Did you mean "weight_[hi]h"'),
        (nested({"frozen": {"bias": 1}}), r"frozen.bias = 1. Give it true or false"),
        (nested({"lr_scale": {"bias": -1}}), r"lr_scale.bias = -1. Give it a number that is 0 or more"),
        (nested({"frozen": ["bias"]}), r"write frozen = \{weight = true\}"),
        (nested({"params": {"weight": "a.weight"}, "frozen": {"weight": True}}), r'tied to "a.weight"'),
        (one_layer({"type": "BatchNorm", "frozen": {"running_mean": True}}), r'names the parameter "running_mean"'),
        (one_layer({"type": "Tanh", "frozen": {"weight": True}}), r"none to choose from"),
    ],
)
def test_a_bad_setting_for_one_parameter_is_refused(config, message):
    with pytest.raises(tnn.ConfigError, match=message):
        exact(config)

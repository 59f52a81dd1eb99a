"""The optimisers against torch.optim, given the same gradients."""

import numpy as np
import pytest
import torch
from compare import assert_close
from own_types import forget_own_types  # noqa: F401
from tables import exact, one_layer, random_feed, randomise, table

import tnn

CONFIG = table(
    {"ids": "index"},
    {"embed": {"type": "Embedding", "vocab": 11, "dim": 7}, "out": {"type": "Affine", "dim": 19}},
    *[("<input>.ids", "embed"), ("embed", "out"), ("out", "<output>.y")],
)
SETTINGS = [
    ("SGD", {}, None),
    ("SGD", {}, 3.0),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.05}, 30.0),
    ("Adam", {}, None),
    ("Adam", {"betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.05}, 3.0),
    ("AdamW", {}, None),
    ("AdamW", {"betas": (0.7, 0.9), "eps": 1e-2, "weight_decay": 0.5}, 3.0),
]


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize(("kind", "options", "clip_norm"), SETTINGS)
def test_training_follows_pytorch(kind, options, clip_norm, backend):
    rng = np.random.default_rng(0)
    randomise(net := tnn.Network(CONFIG, 2, 3, backend=backend), rng)
    initial = dict(net.params)
    peers = {name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in initial.items()}
    ours = getattr(tnn, kind)(net, lr=0.05, clip_norm=clip_norm, **options)
    theirs = getattr(torch.optim, kind)(peers.values(), lr=0.05, **options)
    for step in range(6):
        theirs.zero_grad()
        for chunk in range(1 + step % 2):
            feed, seed = random_feed(net, rng, 3, 2, vocab=11), rng.normal(0, 0.1 * 2**step, (3, 2, 19))
            net.propagate(feed, train=True)
            net.backpropagate({"y": seed}, accumulate=chunk > 0)
            y = peers["embed.weight"][feed["ids"]] @ peers["out.weight"].T + peers["out.bias"]
            y.backward(torch.tensor(seed))
        norm = torch.nn.utils.clip_grad_norm_(peers.values(), clip_norm or np.inf)
        ours.lr = theirs.param_groups[0]["lr"] = 0.05 / (1 + step)
        ours.step()
        theirs.step()
        assert_close(ours.grad_norm, norm.item())
        moved = {name: net.params[name] - value for name, value in initial.items()}
        assert_close(moved, {name: peers[name].detach().numpy() - value for name, value in initial.items()})
    assert ours.steps == 6


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_a_step_uses_assigned_gradients(backend):
    net = tnn.Network(CONFIG, 2, 3, backend=backend)
    optimizer, before = tnn.SGD(net, lr=0.5), dict(net.params)
    net.propagate({"ids": [[0, 1]]}, train=True)
    net.backpropagate({"y": 1})
    for name, value in before.items():
        net.grads[name] = np.ones_like(value)
    optimizer.step()
    assert_close(net.params, {name: value - 0.5 for name, value in before.items()}, 1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"lr": np.nan}),
        ("SGD", {"lr": "fast"}),
        ("SGD", {"momentum": -0.5, "lr": 1}),
        ("SGD", {"clip_norm": -1, "lr": 1}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("Adam", {"betas": 0.9}),
    ],
)
def test_bad_settings_are_refused(kind, options):
    with pytest.raises(tnn.TNNError, match=next(iter(options)).rstrip("s")):
        getattr(tnn, kind)(exact(CONFIG), **options)


def saved_with(optimizer_of, path):
    """The step after a save, for another optimiser to repeat."""
    net = exact(CONFIG, 2, 3)
    optimizer = optimizer_of(net)
    step_with(net, optimizer)
    net.save(path, optimizer)
    return step_with(net, optimizer)


def step_with(net, optimizer):
    net.propagate({"ids": [[0, 1]]}, train=True)
    net.backpropagate({"y": 1 + optimizer.steps})
    optimizer.step()
    return dict(net.params)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (tnn.Adam, {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2, "clip_norm": 0.3}),
        (tnn.AdamW, {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2, "clip_norm": 0.3}),
        (tnn.SGD, {"momentum": 0.7, "weight_decay": 0.2, "clip_norm": 0.3}),
    ],
)
def test_load_takes_the_settings_that_were_not_given(kind, settings, tmp_path):
    path = tmp_path / "model.safetensors"
    expected = saved_with(lambda net: kind(net, 0.1, **settings), path)

    def resumed(**given):
        net = tnn.load(path)
        optimizer = kind(net, 9.0, **given)
        optimizer.load(path)
        return step_with(net, optimizer)

    assert_close(resumed(), expected, 0)
    unclipped = resumed(clip_norm=None)  # Given, although it is the default.
    assert_close(unclipped, resumed(**settings | {"clip_norm": None}), 0)
    assert not np.allclose(unclipped["out.bias"], expected["out.bias"])


def test_adam_and_adamw_do_not_load_each_other(tmp_path):
    for saved, other in (tnn.Adam, tnn.AdamW), (tnn.AdamW, tnn.Adam):
        saved_with(saved, tmp_path / "model")
        with pytest.raises(tnn.TNNError, match=f'is "{saved.__name__}", not {other.__name__}'):
            other(exact(CONFIG)).load(tmp_path / "model")


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_adamw_shrinks_each_parameter_at_its_own_rate_and_no_frozen_one(backend):
    layers = CONFIG["layers"]
    layers = {"embed": layers["embed"] | {"lr_scale": 0.5}, "out": layers["out"] | {"frozen": {"bias": True}}}
    randomise(net := tnn.Network(CONFIG | {"layers": layers}, backend=backend), np.random.default_rng(0))
    before, kept = dict(net.params), {"embed.weight": 0.9, "out.weight": 0.8, "out.bias": 1}
    tnn.AdamW(net, lr=0.5, weight_decay=0.4).step()  # All gradients are 0.
    assert_close(net.params, {name: kept[name] * value for name, value in before.items()}, 1e-6)


def decayed(config, kind="AdamW", backend="numpy"):
    """The parameters that a step moves when no gradient does."""
    randomise(net := tnn.Network(config, backend=backend), np.random.default_rng(0))
    before = dict(net.params)
    getattr(tnn, kind)(net, lr=0.1, weight_decay=0.5).step()
    return {name.removeprefix("layer."): not np.array_equal(net.params[name], value) for name, value in before.items()}


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
@pytest.mark.parametrize(
    ("layer", "exempt"),
    [
        ({"type": "Mamba"}, {"a_log", "d"}),
        ({"type": "DeltaNet", "dim": 4, "heads": 2}, {"a_log", "dt_bias"}),
        ({"type": "Mamba", "weight_decay": {"d": True, "dt_bias": False}}, {"a_log", "dt_bias"}),
        ({"type": "Mamba", "weight_decay": True}, set()),
        ({"type": "Affine", "dim": 2, "weight_decay": False}, {"weight", "bias"}),
        ({"type": "Graph", "weight_decay": {"bias": False}, **one_layer({"type": "LayerNorm"}, 4)}, {"layer.bias"}),
    ],
)
def test_a_layer_and_a_config_can_exempt_a_parameter_from_decay(layer, exempt, kind, backend):
    assert {name for name, moved in decayed(one_layer(layer, 4), kind, backend).items() if not moved} == exempt


def test_a_layer_of_ones_own_can_exempt_any_kind_of_parameter():
    @tnn.layer("Mine")
    def mine(step, x):
        kept = step.vector("vector", 2, weight_decay=False) + step.parameter("array", 2, weight_decay=False)
        return step.linear(x, "matrix", 2, weight_decay=False) + kept + step.vector("usual", 2)

    assert [name for name, moved in decayed(one_layer({"type": "Mine"})).items() if moved] == ["usual"]
    with pytest.raises(tnn.ConfigError, match='weight_decay names the parameter "vectr"'):
        decayed(one_layer({"type": "Mine", "weight_decay": {"vectr": False}}))

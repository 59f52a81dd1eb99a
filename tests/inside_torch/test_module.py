"""`tnn.torch.Module`, against `tnn.Network` and against PyTorch's own layers."""

import copy
import inspect
import io
from itertools import pairwise

import numpy as np
import pytest
import torch
from compare import assert_close
from plain_loop import leaves, results_and_gradients
from tables import END, one_layer, ragged_flags, table
from torch import nn

import tnn.torch


def chain(*layers, width=3):
    named = {f"layer{number}": layer for number, layer in enumerate(layers)}
    return table({"x": width}, named, *pairwise(["<input>.x", *named, "<output>.y"]))


def module_of(config, **options):
    return tnn.torch.Module(config, backend="numpy", **options)


def arrays(tensors):
    return {key: tensor.detach().numpy() for key, tensor in tensors.items()}


GRU, AFFINE = {"type": "GRU", "dim": 4}, {"type": "Affine", "dim": 3}
LANGUAGE_MODEL = table(
    {"tokens": "index", "targets": "index"},
    {
        "embed": {"type": "Embedding", "vocab": 7, "dim": 4},
        "gru": GRU | {"frozen": {"bias_hh": True}},
        "out": {"type": "Affine", "dim": 7, "params": {"weight": "embed.weight"}},
        "ce": {"type": "SoftmaxCE"},
    },
    *pairwise(["<input>.tokens", "embed", "gru", "out", "ce", "<output>.loss"]),
    ("<input>.targets", "ce.label"),
    ("out", "<output>.scores"),
)
CONFIGS = {
    "look-ahead": one_layer(GRU, 3, offset=-2),
    "both ways": chain(GRU, GRU | {"reverse": True}),
    "scan and window": chain({"type": "Affine", "dim": 16}, {"type": "Mamba"}),
    "statistics": chain(AFFINE, {"type": "BatchNorm"}, GRU),
    "slower": chain(GRU, {"type": "Subsample", "every": 4}, GRU),
    "pooled": chain({"type": "Subsample", "every": 2}, GRU, {"type": "Pool", "mode": "mean"}, AFFINE),
    "tied and frozen": LANGUAGE_MODEL,
}


@pytest.mark.parametrize("lengths", [None, [6, 2, 0, 5]])
@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_what_the_network_does(name, lengths):
    module, net = module_of(CONFIGS[name], seed=3), tnn.Network(CONFIGS[name], 4, 6, seed=3, backend="numpy")
    assert_close(arrays(module.state_dict()), {**net.params, **net.statistics}, 0)
    feed = {key: torch.randint(7, (6, 4)) if n == "index" else torch.randn(6, 4, n) for key, n in net.inputs.items()}
    feed = leaves(feed)
    outputs, _ = module(feed, lengths=lengths)
    flags = lengths and ragged_flags(lengths) | (np.arange(1, 7)[:, None] == lengths) * int(END)
    assert_close(arrays(outputs), net.propagate(arrays(feed), flags, train=True))
    seeds = {key: torch.randn_like(y) for key, y in outputs.items()}
    torch.autograd.backward([*outputs.values()], [*seeds.values()])
    of_inputs = net.backpropagate(arrays(seeds), wrt_inputs=True)
    assert_close(arrays({key: x.grad for key, x in feed.items() if x.requires_grad}), of_inputs)
    learned = {key: own.grad for key, own in module.named_parameters() if own.grad is not None}
    assert_close(arrays(learned), {key: net.grads[key] for key in net.params if key != "gru.bias_hh"}, floor=1e-2)
    assert_close(arrays(dict(module.named_buffers())), net.statistics)


def test_state_and_its_gradient_cross_calls_as_with_pytorchs_gru():
    module, plain, x = module_of(one_layer(GRU, 3)), nn.GRU(3, 4), torch.randn(7, 2, 3, requires_grad=True)
    plain.load_state_dict({f"{key}_l0": value for key, value in module.layer.state_dict().items()})
    first, state = module({"x": x[:4]}, lengths=[4, 2])
    second, _ = module({"x": x[4:]}, state)
    found = results_and_gradients([second["y"], first["y"][:2]], module.layer, x)
    long, short = plain(x[:, 0])[0], plain(torch.cat([x[:2, 1], x[4:, 1]]))[0]
    ys = [torch.stack([long[-3:], short[-3:]], 1), torch.stack([long[:2], short[:2]], 1)]
    assert_close(found, {key.removesuffix("_l0"): y for key, y in results_and_gradients(ys, plain, x).items()})


@pytest.mark.parametrize(("name", "steps"), [("scan and window", [2, 1, 3]), ("slower", [4, 8, 3])])
def test_short_calls_add_up_to_one_call(name, steps):
    module, x = module_of(CONFIGS[name]), torch.randn(sum(steps), 2, 3, requires_grad=True)
    ys, state = [], None
    for part in x.split(steps):
        outputs, state = module({"x": part}, state)
        ys.append(outputs["y"])
    whole = module({"x": x})[0]["y"]
    assert_close(*(results_and_gradients(y, module, x) for y in (torch.cat(ys), whole)))


def test_batch_norm_as_pytorchs_with_several_passes_before_one_backward():
    module, plain = module_of(one_layer({"type": "BatchNorm", "over": "chunk"}, 3)), nn.BatchNorm1d(3)
    xs, modes = leaves([*torch.randn(4, 5, 2, 3)]), (True, False, True, False)
    found = [module.train(mode)({"x": x})[0]["y"] for x, mode in zip(xs, modes, strict=True)]
    expected = []
    for x, mode in zip(xs, modes, strict=True):
        plain.running_mean, plain.running_var = plain.running_mean.clone(), plain.running_var.clone()
        expected.append(plain.train(mode)(x.view(-1, 3)).view_as(x))
    assert_close(results_and_gradients(found, module.layer, xs), results_and_gradients(expected, plain, xs))
    torch.testing.assert_close([*module.buffers()], [plain.running_mean, plain.running_var])


def test_only_what_the_loss_reaches_and_is_not_frozen_gets_a_gradient():
    heads = [("<input>.x", name) for name in "ab"] + [(name, f"<output>.{name}") for name in "ab"]
    module = module_of(table({"x": 3}, dict.fromkeys("ab", AFFINE), *heads))
    module.a.bias.requires_grad_(False)
    module({"x": torch.randn(2, 2, 3)})[0]["a"].sum().backward()
    assert [key for key, own in module.named_parameters() if own.grad is not None] == ["a.weight"]


@pytest.mark.parametrize("layer", [{"type": "Dropout", "rate": 0.5}, GRU | {"drop_connect": 0.5}])
def test_dropout_follows_the_mode_and_pytorchs_seed(layer):
    module, feed = module_of(chain(layer)), {"x": torch.randn(5, 4, 3)}

    def run(seed):
        torch.manual_seed(seed)
        return module(feed)[0]["y"]

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))
    module.eval()
    assert torch.equal(run(1), run(2))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_copies_and_networks_have_the_present_weights_and_keep_them():
    module, feed = module_of(CONFIGS["statistics"]), {"x": torch.randn(5, 2, 3)}
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    module(feed)[0]["y"].square().sum().backward()
    optimizer.step()
    net = module.eval().network(2, 5)
    twins = [copy.deepcopy(module), saved_and_loaded(module), module_of(net).eval()]
    expected = arrays(module(feed)[0])
    optimizer.step()
    assert not np.allclose(arrays(module(feed)[0])["y"], expected["y"])
    assert_close(net.propagate(arrays(feed)), expected)
    for twin in twins:
        assert_close(arrays(twin(feed)[0]), expected)


def test_network_takes_what_a_network_does_and_defaults_to_the_modules_own():
    ours, theirs = (list(inspect.signature(own).parameters)[1:] for own in (tnn.torch.Module.network, tnn.Network))
    assert ours == theirs
    module = tnn.torch.Module(chain({"type": "Tanh"}), seed=5, backend="numpy")
    net = module.network()
    assert (net.batch_size, net.chunk_size, net.seed, net.backend) == (1, 32, 5, "numpy")
    net = module.network(2, 3, seed=0, schedule="dfs", lookahead=4, dtype="float64")
    assert (net.batch_size, net.chunk_size, net.seed, net.schedule, net.lookahead) == (2, 3, 0, "dfs", 4)
    assert net.dtype == np.float64


def test_a_network_keeps_its_metadata_and_look_ahead_through_a_module():
    net = tnn.Network(chain({"type": "Tanh"}), lookahead=4, backend="numpy")
    net.metadata = {"labels": ["a"]}
    module = tnn.torch.Module(net, backend="numpy")
    net.metadata["labels"].append("b")
    for own in module, copy.deepcopy(module):
        assert (own.network().metadata, own.network().lookahead) == ({"labels": ["a"]}, 4)


def test_outputs_are_those_that_the_feed_is_enough_for():
    module, tokens = module_of(LANGUAGE_MODEL), torch.randint(7, (3, 2))
    assert list(module({"tokens": tokens})[0]) == ["scores"]
    assert list(module({"tokens": tokens, "targets": tokens}, outputs=["loss"])[0]) == ["loss"]
    with pytest.raises(tnn.TNNError, match='lacks the input "targets"'):
        module({"tokens": tokens}, outputs=["loss"])


TOKENS = torch.zeros(3, 2, dtype=torch.long)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TOKENS], "Give a dict of tensors"),
        ([{}], "Give a dict of tensors"),
        ([{"token": TOKENS}], "tokens"),
        ([{"targets": TOKENS}], 'lacks the input "tokens"'),
        ([{"tokens": TOKENS.float()}], r"is an index.*\.long\(\)"),
        ([{"tokens": TOKENS.numpy()}], "where a tensor belongs"),
        ([{"tokens": TOKENS[0]}], "one step and one row"),
        ([{"tokens": TOKENS + 7}], "holds 7 at step 0, row 0"),
        ([{"tokens": TOKENS, "targets": TOKENS[:2]}], "has shape"),
        ([{"tokens": TOKENS[:2], "targets": TOKENS}], "has shape"),
        ([{"tokens": TOKENS}, torch.zeros(2, 4)], "Give the dict that an earlier call returned"),
        ([{"tokens": TOKENS}, {"h": torch.zeros(2, 4)}], "The state holds"),
        ([{"tokens": TOKENS}, None, [4, 1]], "from 0 to 3"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tnn.TNNError, match=message):
        module_of(LANGUAGE_MODEL)(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (nn.Module.double, "float64"),
        (nn.Module.requires_grad_, "the config freezes it"),
        (lambda module: module.gru.eval(), '"gru" is in another mode'),
        (lambda module: setattr(module.out, "bias", nn.Parameter(torch.zeros(3))), r"Give it \(7,\)"),
    ],
)
def test_changes_that_the_network_cannot_follow(change, message):
    change(module := module_of(LANGUAGE_MODEL))
    with pytest.raises(tnn.TNNError, match=message):
        module({"tokens": TOKENS})

"""A fused nn.LSTM, nn.GRU or nn.RNN against the module itself."""

import copy

import pytest
import torch
from compare import assert_close
from plain_loop import leaves, results_and_gradients, steps_in_kernels
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import tnn.torch

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

MODULES = {
    "stacked": lambda: nn.LSTM(3, 5, 2),
    "projected, both ways": lambda: nn.LSTM(3, 5, 2, proj_size=4, bidirectional=True, batch_first=True),
    "GRU": lambda: nn.GRU(3, 5, 2, bias=False, batch_first=True),
    "tanh, both ways": lambda: nn.RNN(3, 5, bidirectional=True),
    "relu": lambda: nn.RNN(3, 5, 2, "relu", dropout=0.5).eval(),
}


def assert_alike(fused, module, x, hx=None, lengths=None, is_sorted=False):
    found = []
    for each in fused, module:
        own = leaves((x, hx))
        given = pack_padded_sequence(own[0], lengths, module.batch_first, is_sorted) if lengths else own[0]
        y, last = each(given, own[1])
        if lengths:
            assert isinstance(y, PackedSequence)
            torch.testing.assert_close(y[1:], given[1:])
        found.append(results_and_gradients((y.data if lengths else y, last), each, own))
    assert_close(*found, floor=1e-2)


def first_state(module, *rows):
    count = module.num_layers * (1 + module.bidirectional)
    h, c = (torch.randn(count, *rows, width) for width in (module.proj_size or 5, 5))
    return (h, c) if isinstance(module, nn.LSTM) else h


@pytest.mark.parametrize("name", MODULES)
def test_every_way_to_call_it(name):
    module = MODULES[name]()
    fused = tnn.torch.fuse(module, backend="numpy")
    assert list(fused.state_dict()) == list(module.state_dict())
    x = torch.randn(4, 6, 3) if module.batch_first else torch.randn(6, 4, 3)
    for hx in None, first_state(module, 4):
        assert_alike(fused, module, x, hx)
        assert_alike(fused, module, x, hx, [6, 4, 4, 1], is_sorted=True)
        assert_alike(fused, module, x, hx, [2, 5, 1, 4])
    assert_alike(fused, module, x[0])
    assert_alike(fused, module, x[0], first_state(module))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_dropout_lies_between_layers_and_is_new_at_each_step(bidirectional):
    module = nn.RNN(8, 8, 2, "relu", bias=False, dropout=0.25, bidirectional=bidirectional)
    for name, weight in module.named_parameters():
        weight.data = torch.eye(*weight.shape) * ("_ih_" in name)
    fused, x = tnn.torch.fuse(module, backend="numpy"), torch.ones(30, 20, 8)
    y, h = fused(x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (h[0] == 1).all() and not torch.equal(y[0], y[1])
    module.dropout = 1.0
    assert_alike(fused, module, x)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "change", [nn.utils.weight_norm, parametrizations.weight_norm, lambda *own: prune.l1_unstructured(*own, 0.5)]
)
def test_weights_that_are_worked_out(change):
    module = change(nn.GRU(3, 5), "weight_hh_l0")
    fused = tnn.torch.fuse(module, backend="numpy")
    for _ in range(2):
        assert_alike(fused, module, torch.randn(6, 4, 3))
        for parameter in module.parameters():
            parameter.data += torch.randn_like(parameter) / 4


@pytest.mark.parametrize(
    ("is_before", "with_kwargs", "hook"),
    [
        (True, False, lambda module, args: (2 * args[0], *args[1:])),
        (True, False, lambda module, args: 2 * args[0]),
        (True, True, lambda module, args, kwargs: (args[:1], {"hx": 2 * args[1]})),
        (True, True, lambda module, args, kwargs: None),
        (False, False, lambda module, args, result: (result[0].sin(), result[1] + args[1])),
        (False, True, lambda module, args, kwargs, result: (result[0] * module.bias_hh_l0[0], result[1])),
        (False, False, lambda module, args, result: None),
    ],
)
def test_forward_hooks(is_before, with_kwargs, hook):
    module, seen = nn.GRU(3, 5), []
    fused = tnn.torch.fuse(module, backend="numpy")
    register = module.register_forward_pre_hook if is_before else module.register_forward_hook
    register(lambda *given: seen.append(given[0]) or hook(*given), with_kwargs=with_kwargs)
    with steps_in_kernels() as counts:
        assert_alike(fused, module, torch.randn(6, 4, 3), first_state(module, 4))
    assert counts and seen == [module, module]


def test_backward_hooks():
    module, x = nn.GRU(3, 5), torch.randn(6, 4, 3)
    module.register_full_backward_hook(lambda module, of_inputs, of_outputs: (-of_inputs[0], None))
    with pytest.warns(UserWarning, match="has a backward hook. Use fuse_loops"):
        assert_alike(tnn.torch.fuse(module, backend="numpy"), module, x)
    with steps_in_kernels() as counts:
        assert_alike(tnn.torch.fuse_loops(module, backend="numpy"), module, x)
    assert counts


def test_a_copy_has_weights_of_its_own():
    module, x = nn.GRU(3, 5), torch.randn(6, 4, 3)
    fused = tnn.torch.fuse(module, backend="numpy")
    twin, plain = copy.deepcopy(fused), copy.deepcopy(module)
    module.reset_parameters()
    twin.flatten_parameters()
    assert_alike(twin, plain, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(6, 4, 2),), r"shape \(6, 4, 2\).* the last of 3"),
        ((torch.zeros(3),), "two or three axes"),
        (([1.0],), "where a tensor belongs"),
        ((torch.zeros(6, 4, 3), torch.zeros(1, 4, 5)), r"Give it \[\(1, 4, 5\), \(1, 4, 5\)\]"),
        ((torch.zeros(6, 4, 3).double(),), "float64"),
        ((torch.zeros(6, 4, 3).long(),), "int64"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tnn.TNNError, match=message):
        tnn.torch.fuse(nn.LSTM(3, 5), backend="numpy")(*arguments)


def test_what_the_fused_module_would_leave_out_is_refused():
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(tnn.TNNError, match="Doubled has a forward of its own"):
        tnn.torch.fuse(Doubled(3, 5))
    patched = nn.GRU(3, 5)
    patched.forward = lambda x: nn.GRU.forward(patched, 2 * x)
    with pytest.raises(tnn.TNNError, match="GRU has a forward of its own"):
        tnn.torch.fuse(patched)
    for option in "reverse", "batch_first":
        with pytest.raises(tnn.TNNError, match="to it, not to fuse"):
            tnn.torch.fuse(nn.GRU(3, 5), **{option: True})

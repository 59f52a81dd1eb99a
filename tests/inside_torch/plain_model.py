"""A comparison of a model under `fuse_loops` with the model as it is."""

import copy
import warnings

import torch
from plain_loop import assert_same, changeable, leaves, results_and_gradients, steps_in_kernels
from torch import nn
from torch.utils._pytree import tree_leaves

import tnn.torch


def outcome(function, module, arguments):
    """Tensors and their gradients by name, and all other results."""
    torch.manual_seed(1)
    own = leaves(arguments)
    results = tree_leaves(function(*changeable((None, own))[1]))
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    others = [(type(result), getattr(result, "requires_grad", result)) for result in results]
    others = [(torch.Tensor if issubclass(kind, torch.Tensor) else kind, value) for kind, value in others]
    return results_and_gradients([*tensors, torch.ones(1, requires_grad=True)], module, own), others


def assert_like_the_plain(model, *arguments, fused=None, backend="numpy"):
    """It returns the fused model, the steps that each loop ran in kernels, and TNN's warnings."""
    module = model if isinstance(model, nn.Module) else nn.Module()
    twin = copy.deepcopy(module)
    fused = fused or tnn.torch.fuse_loops(model, backend=backend)
    with steps_in_kernels() as counts, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found, found_others = outcome(fused, module, arguments)
    expected, others = outcome(twin if model is module else model, twin, arguments)
    assert found_others == others
    assert_same(found, expected)
    return fused, counts, [str(own.message) for own in warned if "tnn" in str(own.message)]

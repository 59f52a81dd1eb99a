"""mambapy's MambaBlock, and PyTorch's Conv1d, MultiheadAttention and RMSNorm, in both directions."""

import pytest
import safetensors.torch
import torch
from compare import assert_close
from converting import X, assert_refused, chain, output
from mambapy.mamba import MambaBlock, MambaConfig, ResidualBlock
from own_types import forget_own_types  # noqa: F401
from torch import nn

import tnn
from tnn.interop import from_torch, to_torch

MAMBA = {"type": "Mamba"}
CONV = {"type": "Conv", "dim": 10, "kernel": 3}
ATTENTION = {"type": "Attention", "dim": 5, "heads": 5, "window": 4}
RMS = {"type": "RMSNorm"}


def block(width=5, **options):
    return MambaBlock(MambaConfig(width, 1, **options))


def conv(kernel=3, **options):
    return nn.Conv1d(5, 10, kernel, **options)


def attention(**options):
    return nn.MultiheadAttention(5, 5, **options)


def shaken(module):
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


@torch.no_grad()
def theirs(module):
    x = torch.tensor(X)
    if isinstance(module, nn.Conv1d):
        return module(x.permute(1, 2, 0)).permute(2, 0, 1)[: len(x)].numpy()
    if isinstance(module, nn.MultiheadAttention):
        band = torch.ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - ATTENTION["window"])
        return module(x, x, x, attn_mask=~band)[0].numpy()
    return module(x.transpose(0, 1)).transpose(0, 1).numpy()


BOTH_WAYS = [
    (MAMBA, block),
    (
        MAMBA | {"state": 3, "expand": 3, "conv": 2, "rank": 4},
        lambda: block(d_state=3, expand_factor=3, d_conv=2, dt_rank=4),
    ),
    (CONV, lambda: conv(padding=2)),
    (CONV | {"ahead": 1, "groups": 5, "dilation": 2}, lambda: conv(padding="same", groups=5, dilation=2)),
    (CONV | {"kernel": 4, "ahead": 2, "bias": False}, lambda: conv(4, padding="same", bias=False)),
    (ATTENTION, attention),
    (RMS, lambda: nn.RMSNorm(5)),
    (RMS | {"eps": 0.5}, lambda: nn.RMSNorm(5, 0.5)),
]
WITH_LESS = [
    (MAMBA, lambda: block(conv_bias=False)),
    (CONV, lambda: conv(padding=2, bias=False)),
    (ATTENTION, lambda: attention(bias=False)),
]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.", "ignore:`torch.jit.trace")


def shaken_net(spec):
    net = chain(spec)
    for name, value in net.params.items():
        net.params[name] = value + 0.3 * torch.randn(value.shape).numpy()
    return net


@pytest.mark.parametrize("form", [lambda module: module, nn.Module.state_dict], ids=["module", "state dict"])
@pytest.mark.parametrize(("spec", "make"), BOTH_WAYS + WITH_LESS)
def test_a_loaded_layer_computes_what_the_module_does(spec, make, form):
    module, net = shaken(make()), shaken_net(spec)
    from_torch(net, form(module), "a")
    assert_close(output(net), theirs(module), 1e-5)


@pytest.mark.parametrize(("spec", "make"), BOTH_WAYS)
def test_a_module_computes_what_the_layer_did(spec, make):
    net, module, other = shaken_net(spec), make(), make()
    to_torch(net, "a", into=module)
    assert_close(theirs(module), output(net), 1e-5)
    other.load_state_dict({name: torch.tensor(value) for name, value in to_torch(net, "a").items()})
    assert_close(theirs(other), output(net), 1e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: {"model": model.state_dict()},
        lambda m: safetensors.torch.save(m.state_dict()),
    ],
)
def test_a_residual_block_of_mambapy_inside_a_model(form):
    model, net = shaken(nn.Sequential(ResidualBlock(MambaConfig(5, 1)))), chain(RMS | {"eps": 1e-5}, MAMBA)
    from_torch(net, form(model), {"0.norm": "a", "0.mixer": "b"})
    assert_close(X + output(net), theirs(model), 1e-5)


def test_a_convolution_with_no_padding_fits_any_alignment():
    module = conv()
    for ahead in range(3):
        from_torch(net := chain(CONV | {"ahead": ahead}), module, "a")
        assert_close(output(net)[2 - ahead : len(X) - ahead], theirs(module), 1e-5)


def test_the_parts_of_a_block_still_load_alone():
    module, net = attention(), chain({"type": "Affine", "dim": 5})
    from_torch(net, module, {"out_proj": "a"})
    assert_close(output(net), theirs(module.out_proj), 1e-5)


@pytest.mark.parametrize(
    ("spec", "make", "message"),
    [
        (MAMBA, lambda: block(bias=True), "bias=True"),
        (MAMBA, lambda: block(bias=True).state_dict(), "bias=True"),
        (MAMBA, lambda: block(inner_layernorms=True).state_dict(), "inner_layernorms"),
        (MAMBA, lambda: block(inner_layernorms=True, mup=True), "inner_layernorms"),
        (MAMBA, lambda: block(d_state=8), "Set state = 8"),
        (MAMBA, lambda: block(expand_factor=1), "Set expand = 1"),
        (MAMBA, lambda: block(d_conv=3), "Set conv = 3"),
        (MAMBA, lambda: block(dt_rank=2), "Set rank = 2"),
        (MAMBA | {"rank": 2}, block, "Set rank = 1"),
        (MAMBA, lambda: block(6), "same widths"),
        (MAMBA, lambda: block().state_dict() | {"A_b_log": torch.ones(10, 16)}, "extra tensor .A_b_log"),
        (MAMBA, lambda: {k: v for k, v in block().state_dict().items() if "x_proj" not in k}, "no tensor .x_proj"),
        (MAMBA, lambda: type("Mine", (MambaBlock,), {"forward": abs})(MambaConfig(5, 1)), "forward"),
        (MAMBA, lambda: nn.Linear(5, 5), "matches a layer of type Affine"),
        (ATTENTION, block, "matches a layer of type Mamba"),
        (CONV, lambda: conv(padding=1), "Set ahead = 1"),
        (CONV, lambda: conv(dilation=2), "Set dilation = 2"),
        (CONV, lambda: conv(groups=5), "Set groups = 5"),
        (CONV, lambda: conv(groups=5).state_dict(), "shape"),
        (CONV, lambda: conv(2), "Set kernel = 2"),
        (CONV | {"bias": False}, conv, "Set bias = True"),
        (CONV, lambda: conv(stride=2), "stride of 2"),
        (CONV, lambda: conv(padding=1, padding_mode="reflect"), "reflect padding"),
        (CONV, lambda: conv(padding=1, dilation=2), "padding of 1"),
        (CONV, lambda: conv(padding=3), "padding of 3"),
        (CONV, lambda: nn.ConvTranspose1d(10, 5, 3), "is a ConvTranspose1d"),
        (CONV, lambda: nn.Conv2d(5, 10, 3), "4 axes"),
        (CONV, lambda: torch.jit.trace(conv(stride=2), torch.ones(1, 5, 6)), "was traced"),
        (ATTENTION | {"heads": 1}, attention, "Set heads = 5"),
        (ATTENTION, lambda: attention(kdim=3), "kdim"),
        (ATTENTION, lambda: attention(add_bias_kv=True).state_dict(), "add_bias_kv"),
        (ATTENTION, lambda: attention(add_zero_attn=True), "add_zero_attn"),
        (RMS, lambda: nn.RMSNorm(5, 1e-5), "Set eps = 1e-05"),
        (RMS, lambda: nn.RMSNorm((1, 5)), "axes"),
        (RMS, lambda: nn.LayerNorm(5, bias=False), "matches a layer of type LayerNorm"),
        (RMS, lambda: nn.LayerNorm(5).state_dict(), "matches a layer of type LayerNorm"),
    ],
)
def test_what_would_compute_something_else_is_refused(spec, make, message):
    assert_refused(message, from_torch, chain(spec), make(), "a")


@pytest.mark.parametrize(
    ("spec", "make", "message"),
    [
        (MAMBA, lambda: block(conv_bias=False), "conv_bias=True"),
        (MAMBA, lambda: block(bias=True), "bias=True"),
        (CONV, lambda: conv(padding=1), "ahead"),
        (ATTENTION, lambda: attention(bias=False), "bias=True"),
        (ATTENTION | {"dim": 10}, lambda: None, "keeps its width"),
        ({"type": "MinGRU", "dim": 3}, lambda: None, "read other weights from net.params"),
    ],
)
def test_what_pytorch_cannot_hold_is_refused(spec, make, message):
    with pytest.raises(tnn.TNNError, match=message):
        to_torch(shaken_net(spec), "a", into=make())


def test_a_users_type_is_not_taken_for_the_built_in_one_of_its_name():
    tnn.layer("RMSNorm")(lambda step, x: x * step.vector("weight", x.width))
    assert_refused("your own", from_torch, chain(RMS), nn.RMSNorm(5), "a")
    assert_refused("your own", to_torch, chain(RMS), "a")

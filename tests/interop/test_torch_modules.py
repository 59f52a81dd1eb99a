"""PyTorch's cells and norms, live, scripted and traced, against their own outputs."""

import io

import numpy as np
import pytest
import safetensors.torch
import torch
from compare import assert_close
from converting import X, assert_refused, cell, chain, output
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tnn
from tnn.interop import config_from_torch, from_torch, to_torch

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

CASES = {
    "LSTMCell": (lambda: nn.LSTMCell(5, 7), cell("LSTM")),
    "GRUCell": (lambda: nn.GRUCell(5, 7), cell("GRU")),
    "GRUCell, no bias": (lambda: nn.GRUCell(5, 7, bias=False), cell("GRU", bias=False)),
    "RNNCell": (lambda: nn.RNNCell(5, 7), cell("RNN")),
    "RNNCell, relu": (lambda: nn.RNNCell(5, 7, nonlinearity="relu"), cell("RNN", activation="relu")),
    "LSTM": (lambda: nn.LSTM(5, 7), cell("LSTM")),
    "RNN, relu": (lambda: nn.RNN(5, 7, nonlinearity="relu"), cell("RNN", activation="relu")),
    "Linear": (lambda: nn.Linear(5, 7), cell("Affine")),
    "LayerNorm": (lambda: nn.LayerNorm(5, eps=0.1), {"type": "LayerNorm", "eps": 0.1}),
    "BatchNorm": (lambda: nn.BatchNorm1d(5, eps=0.1), {"type": "BatchNorm", "eps": 0.1}),
    "BatchNorm, not affine": (lambda: nn.BatchNorm1d(5, affine=False), {"type": "BatchNorm"}),
}


def randomised(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.2, 1.0)
    return module.eval()


def scrambled(net):
    rng = np.random.default_rng(3)
    for arrays in net.params, net.statistics:
        for key in arrays:
            arrays[key] = rng.uniform(0.1, 0.4, arrays[key].shape)
    return net


@torch.no_grad()
def torch_output(module, x=X):
    x = torch.tensor(x.copy())
    if isinstance(module, nn.RNNBase):
        return module(x)[0].numpy()
    if not isinstance(module, nn.RNNCellBase):
        return torch.stack([module(step) for step in x]).numpy()
    state, outputs = None, []
    for step in x:
        state = module(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs).numpy()


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def traced(module):
    return torch.jit.trace(module, torch.tensor(X if isinstance(module, nn.RNNBase) else X[0]))


FORMS = {
    "module": lambda module: module,
    "state dict": lambda module: module.state_dict(),
    "safetensors": lambda module: safetensors.torch.save(module.state_dict()),
    "scripted": lambda module: reloaded(torch.jit.script(module)),
    "traced": traced,
    "traced and reloaded": lambda module: reloaded(traced(module)),
}
LIVE_FORMS = ["module", "scripted", "traced", "traced and reloaded"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", FORMS)
def test_from_torch(name, form):
    make, layer = CASES[name]
    module, net = randomised(make()), scrambled(chain(layer))
    from_torch(net, FORMS[form](module), "a")
    assert_close(output(net), torch_output(module))


@pytest.mark.parametrize("name", [name for name in CASES if "not affine" not in name])
@pytest.mark.parametrize("scripted", [False, True])
def test_to_torch(name, scripted):
    make, layer = CASES[name]
    module, net = make().eval(), scrambled(chain(layer))
    state = to_torch(net, "a", into=torch.jit.script(module) if scripted else module)  # The two share their tensors.
    assert_close(torch_output(module), output(net))
    fresh = make().eval()
    fresh.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    assert_close(torch_output(fresh), output(net))


@pytest.mark.parametrize("options", [{"elementwise_affine": False}, {"bias": False}])
def test_a_layer_norm_without_some_weights(options):
    module, net = randomised(nn.LayerNorm(5, **options)), scrambled(chain({"type": "LayerNorm"}))
    with pytest.raises(tnn.TNNError, match="Build it with"):
        to_torch(net, "a", into=module)
    from_torch(net, nn.Sequential(nn.Tanh(), module), {"1": "a"})
    assert_close(output(net), torch_output(module))
    to_torch(net, "a", into=module)
    assert_close(output(net), torch_output(module))


def test_a_cell_may_run_backwards():
    module, net = nn.LSTMCell(5, 7), chain(cell("LSTM", reverse=True))
    from_torch(net, module, "a")
    assert_close(output(net), torch_output(module, X[::-1])[::-1])


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell, no bias", "RNNCell, relu", "RNN, relu"])
@pytest.mark.parametrize("form", LIVE_FORMS)
def test_the_table_of_a_module(name, form):
    module = CASES[name][0]()
    source = FORMS[form](module)
    net = tnn.Network(config_from_torch(source), batch_size=3, chunk_size=6, backend="numpy")
    from_torch(net, source)
    assert_close(output(net), torch_output(module))


@pytest.mark.parametrize("form", LIVE_FORMS)
def test_the_table_keeps_dropout(form):
    assert config_from_torch(FORMS[form](nn.GRU(5, 7, 2, dropout=0.25).eval()))["layers"]["dropout1"]["rate"] == 0.25


class LayerNorm(nn.Module):
    """A namesake of PyTorch's, with its tensors and another function."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(5)), nn.Parameter(torch.zeros(5))

    def forward(self, x):
        return x / x.std(-1, keepdim=True) * self.weight + self.bias


@pytest.mark.parametrize(
    ("make", "layer", "message"),
    [
        (lambda: nn.RNNCell(5, 7, nonlinearity="relu"), cell("RNN"), 'activation = "relu"'),
        (lambda: nn.RNN(5, 7, nonlinearity="relu"), cell("RNN"), 'activation = "relu"'),
        (lambda: nn.LayerNorm(5, eps=1e-3), {"type": "LayerNorm"}, "eps = 0.001"),
        (lambda: nn.BatchNorm1d(5, eps=1e-3), {"type": "BatchNorm"}, "eps = 0.001"),
        (lambda: nn.BatchNorm1d(5), {"type": "LayerNorm"}, "type BatchNorm"),
        (lambda: nn.BatchNorm1d(5, track_running_stats=False), {"type": "LayerNorm"}, "no running statistics"),
        (lambda: nn.LayerNorm((3, 5)), {"type": "LayerNorm"}, "axes"),
        (lambda: nn.RMSNorm(5), {"type": "LayerNorm"}, "matches a layer of type RMSNorm"),
        (lambda: nn.GroupNorm(1, 5), {"type": "LayerNorm"}, "is a GroupNorm"),
        (LayerNorm, {"type": "LayerNorm"}, "only PyTorch's own"),
    ],
)
@pytest.mark.parametrize("form", LIVE_FORMS)
def test_settings_that_weights_do_not_show_are_checked(make, layer, message, form):
    assert_refused(message, from_torch, chain(layer), FORMS[form](make().eval()), "a")


@pytest.mark.parametrize("convert", [torch.jit.script, lambda module: torch.jit.trace(module, torch.tensor([1]))])
def test_a_scripted_embedding(convert):
    net, ids, module = chain(cell("Embedding", vocab=9), x="index"), np.arange(18).reshape(6, 3) % 9, nn.Embedding(9, 7)
    assert_refused("max_norm", from_torch, net, convert(nn.Embedding(9, 7, max_norm=1.0)), "a")
    from_torch(net, convert(module), "a")
    assert_close(output(net, ids), torch_output(module, ids))


def test_a_module_that_a_trace_never_called_is_refused():
    class Skips(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(5, eps=0.1)

        def forward(self, x):
            return x + 1

    assert_refused("does not show its eps", from_torch, chain({"type": "LayerNorm"}), traced(Skips()), {"norm": "a"})


@pytest.mark.parametrize("option", [{"activation": "relu"}, {"recurrent_activation": "hard_sigmoid"}])
@pytest.mark.parametrize("make", [nn.LSTM, nn.LSTMCell])
def test_an_lstm_with_other_activations_is_refused(option, make, tmp_path):
    net, module, message = chain(cell("LSTM", **option)), make(5, 7), f"has {next(iter(option))} = .* LSTM lacks"
    for source in module, module.state_dict():
        assert_refused(message, from_torch, net, source, "a")
    for into in module, tmp_path / "weights", None:
        assert_refused(message, to_torch, net, "a", into=into)
    assert not (tmp_path / "weights").exists()


def test_a_subclass_with_its_own_forward():
    def doubled(base):
        return type("Doubled", (base,), {"forward": lambda self, x: 2 * base.forward(self, x)})

    assert_refused("forward", from_torch, chain({"type": "LayerNorm"}), doubled(nn.LayerNorm)(5), "a")
    assert_refused("Doubled with a forward", from_torch, chain(cell("Affine")), doubled(nn.Linear)(5, 7), "a")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prune.l1_unstructured(nn.Linear(5, 7), "weight", 0.5), "prune.remove"),
        (lambda: nn.utils.weight_norm(nn.Linear(5, 7)), "remove_weight_norm"),
        (lambda: nn.utils.spectral_norm(nn.Linear(5, 7)).state_dict(), "remove_spectral_norm"),
        (lambda: parametrizations.weight_norm(nn.Linear(5, 7)), "remove_parametrizations"),
        (lambda: parametrizations.weight_norm(nn.Linear(5, 7, bias=False)), "remove_parametrizations"),
        (lambda: parametrize.register_parametrization(nn.Linear(5, 7), "bias", nn.Tanh()), "remove_parametrizations"),
        (lambda: nn.Linear(5, 7).state_dict() | {"lora_A.weight": torch.ones(2, 5)}, "LoRA"),
        (lambda: torch.ao.nn.quantized.dynamic.Linear(5, 7), "quantised"),
        (lambda: nn.Linear(5, 7, device="meta"), "meta"),
        (lambda: nn.LazyLinear(7), "lazy"),
        (lambda: {"weight": torch.ones(7, 5).to_sparse()}, "sparse"),
        (lambda: {"weight": torch.ones(7, 5, dtype=torch.int8)}, "quantised"),
        (lambda: nn.RMSNorm(5).state_dict(), "RMSNorm"),
        (lambda: torch.jit.freeze(torch.jit.script(nn.Linear(5, 7).eval())), "frozen"),
    ],
)
def test_weights_that_are_not_plain_get_their_remedy(make, message):
    assert_refused(message, from_torch, chain(cell("Affine")), make(), "a")


def test_padding_idx_changes_no_output_even_if_its_row_is_not_zero():
    net, ids = chain(cell("Embedding", vocab=9), x="index"), np.arange(18).reshape(6, 3) % 9
    source, target = (nn.Embedding.from_pretrained(torch.randn(9, 7), padding_idx=2) for _ in range(2))
    from_torch(net, source, "a")
    to_torch(net, "a", into=target)
    for module in source, target:
        assert_close(output(net, ids), module(torch.tensor(ids)).numpy())

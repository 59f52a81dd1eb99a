"""Weights from and to PyTorch, against PyTorch's own outputs."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from compare import assert_close
from torch import nn

import tnn
from tnn.interop import config_from_torch, from_torch, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

X = np.random.default_rng(0).normal(size=(6, 3, 5)).astype(np.float32)
MODULES = {
    "lstm": lambda: nn.LSTM(5, 7),
    "lstm, everything": lambda: nn.LSTM(5, 7, 2, bidirectional=True, proj_size=4, dropout=0.5),
    "lstm, no bias": lambda: nn.LSTM(5, 7, 3, bias=False),
    "gru": lambda: nn.GRU(5, 7, 2, bidirectional=True),
    "gru, no bias": lambda: nn.GRU(5, 7, bias=False),
    "rnn": lambda: nn.RNN(5, 7, 2),
    "rnn, relu": lambda: nn.RNN(5, 7, 2, nonlinearity="relu", bidirectional=True),
}


def network(config):
    return tnn.Network(config, batch_size=3, chunk_size=6, backend="numpy")


def single(**layer):
    connections = [("<input>.x", "cell"), ("cell", "<output>.y")]
    return network({"inputs": {"x": 5}, "layers": {"cell": {"dim": 7} | layer}, "connections": connections})


def assert_same_outputs(net, module):
    net.reset()
    expected = module.eval()(torch.tensor(X))
    assert_close(
        net.propagate({"x": X})["y"], (expected[0] if isinstance(expected, tuple) else expected).detach().numpy()
    )


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("form", ["module", "state dict", "file"])
def test_from_torch(name, form, tmp_path):
    module = MODULES[name]()
    safetensors.torch.save_file(module.state_dict(), tmp_path / "weights")
    source = {"module": module, "state dict": module.state_dict(), "file": tmp_path / "weights"}[form]
    net = network(config_from_torch(source, nonlinearity=getattr(module, "nonlinearity", None)))
    from_torch(net, source)
    assert_same_outputs(net, module)


@pytest.mark.parametrize("name", MODULES)
def test_to_torch(name):
    module = MODULES[name]()
    net, rng = network(config_from_torch(module)), np.random.default_rng(1)
    for key in net.params:
        net.params[key] = rng.normal(size=net.params[key].shape) * 0.4 * (module.bias or "bias" not in key)
    to_torch(net, into=module)
    assert_same_outputs(net, module)


def test_a_written_file_loads_strictly_in_torch(tmp_path):
    module = MODULES["lstm, everything"]()
    net = network(config_from_torch(module))
    to_torch(net, into=tmp_path / "weights")
    module.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    assert_same_outputs(net, module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype, tmp_path):
    module = nn.GRU(5, 7).to(dtype)
    safetensors.torch.save_file(module.state_dict() | {"norm.count": torch.tensor(3)}, tmp_path / "weights")
    nets = single(type="GRU"), single(type="GRU")
    from_torch(nets[0], tmp_path / "weights", "cell")
    from_torch(nets[1], module, "cell")
    for net in nets:
        assert_same_outputs(net, module.float())


def test_dropout_between_layers_comes_along():
    layers = config_from_torch(nn.GRU(5, 7, 3, dropout=0.25))["layers"]
    assert [layer["rate"] for layer in layers.values() if layer["type"] == "Dropout"] == [0.25, 0.25]


class WordModel(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.encoder, self.rnn, self.decoder = nn.Embedding(11, 4), nn.LSTM(4, 4, 2), nn.Linear(4, 11)
        if tied:
            self.decoder.weight = self.encoder.weight

    def forward(self, tokens):
        return self.decoder(self.rnn(self.encoder(torch.tensor(tokens)))[0]).detach().numpy()


WORD_LAYERS = {"encoder": "embed", "rnn": "stack", "decoder": "out"}


def word_network(tied):
    layers = {
        "embed": {"type": "Embedding", "vocab": 11, "dim": 4},
        "stack": {"type": "Graph", **config_from_torch(WordModel(tied), "rnn")},
        "out": {"type": "Affine", "dim": 11} | ({"params": {"weight": "embed.weight"}} if tied else {}),
    }
    connections = [("<input>.tokens", "embed"), ("embed", "stack"), ("stack", "out"), ("out", "<output>.logits")]
    return network({"inputs": {"tokens": "index"}, "layers": layers, "connections": connections})


@pytest.mark.parametrize("tied", [False, True])
def test_a_whole_model_goes_in_and_out(tied):
    tokens = np.random.default_rng(0).integers(0, 11, (6, 3))
    model, other, net = WordModel(tied), WordModel(tied), word_network(tied)
    from_torch(net, model, WORD_LAYERS)
    assert_close(net.propagate({"tokens": tokens})["logits"], model(tokens))
    to_torch(net, WORD_LAYERS | {"rnn": ["stack.l0", "stack.l1"]}, into=other)
    assert_close(other(tokens), model(tokens))


def test_different_weights_do_not_go_into_a_tie():
    net = word_network(tied=True)
    before = dict(net.params)
    with pytest.raises(tnn.TNNError, match="one parameter here"):
        from_torch(net, WordModel(tied=False), WORD_LAYERS)
    assert_close(net.params, before, 0)
    with pytest.raises(tnn.TNNError, match="ties"):
        to_torch(word_network(tied=False), WORD_LAYERS, into=WordModel(tied=True))


@pytest.mark.parametrize(
    ("layer", "make"),
    [
        ({"type": "Affine", "transpose": True}, lambda: nn.Linear(5, 7)),
        ({"type": "Affine", "bias": False}, lambda: nn.Linear(5, 7, bias=False)),
        ({"type": "GRU", "integrate_bias": True}, lambda: nn.GRU(5, 7)),
        ({"type": "GRU", "bias": False}, lambda: nn.GRU(5, 7)),
    ],
)
def test_other_layouts_of_the_same_function(layer, make):
    net, module = single(**layer, init={"type": "uniform", "scale": 0.5}), make()
    to_torch(net, "cell", into=module)
    assert_same_outputs(net, module)
    fresh = single(**layer)
    from_torch(fresh, module, "cell")
    assert_same_outputs(fresh, module)


@pytest.mark.parametrize(
    ("layer", "make", "message"),
    [
        ({"type": "GRU", "reset_after": False}, lambda: nn.GRU(5, 7), "reset_after"),
        ({"type": "GRU", "activation": "relu"}, lambda: nn.GRU(5, 7), "activation"),
        ({"type": "GRU", "recurrent_activation": "tanh"}, lambda: nn.GRU(5, 7), "recurrent_activation"),
        ({"type": "GRU"}, lambda: nn.LSTM(5, 7), "type LSTM"),
        ({"type": "RNN"}, lambda: nn.RNN(5, 7, nonlinearity="relu"), "activation"),
        ({"type": "RNN", "activation": "selu"}, lambda: nn.RNN(5, 7), "selu"),
        ({"type": "LSTM", "peephole": True}, lambda: nn.LSTM(5, 7), "peephole"),
        ({"type": "LSTM", "layer_norm": True}, lambda: nn.LSTM(5, 7), "layer_norm"),
        ({"type": "LSTM", "reverse": True}, lambda: nn.LSTM(5, 7), "reverse"),
        ({"type": "LSTM"}, lambda: nn.LSTM(5, 7, proj_size=3), "projection"),
        ({"type": "LSTM"}, lambda: nn.LSTM(5, 7, 2), "2 layer"),
        ({"type": "LSTM"}, lambda: nn.LSTM(5, 8), "dim"),
        ({"type": "LSTM"}, lambda: nn.LSTM(4, 7), "shape"),
        ({"type": "Affine"}, lambda: nn.Embedding(7, 5), "type Embedding"),
        ({"type": "Affine"}, lambda: nn.Embedding(7, 5, max_norm=1), "max_norm"),
        ({"type": "Affine"}, lambda: nn.Conv1d(5, 7, 1), "2 axes"),
        ({"type": "Affine"}, lambda: nn.EmbeddingBag(7, 5), "EmbeddingBag"),
    ],
)
@pytest.mark.parametrize("direction", ["from", "to"])
def test_what_would_compute_something_else_is_refused(layer, make, message, direction):
    net, module = single(**layer), make()
    with pytest.raises(tnn.TNNError, match=message):
        from_torch(net, module, "cell") if direction == "from" else to_torch(net, "cell", into=module)


def test_biases_are_never_dropped():
    with pytest.raises(tnn.TNNError, match="inside the reset gate"):
        from_torch(single(type="GRU", integrate_bias=True), nn.GRU(5, 7), "cell")
    with pytest.raises(tnn.TNNError, match="bias = True"):
        from_torch(single(type="GRU", bias=False), nn.GRU(5, 7), "cell")
    with pytest.raises(tnn.TNNError, match="bias=True"):
        to_torch(single(type="LSTM"), "cell", into=nn.LSTM(5, 7, bias=False))


@pytest.mark.parametrize("layer", [{"type": "GRU", "reset_after": False}, {"type": "LSTM", "peephole": True}])
def test_a_state_dict_is_refused_for_what_torch_lacks(layer):
    with pytest.raises(tnn.TNNError, match=list(layer)[1]):
        to_torch(single(**layer), "cell")


def test_bad_sources_and_names(tmp_path):
    net, weights = single(type="LSTM"), nn.LSTM(5, 7).state_dict()
    torch.save(weights, tmp_path / "model.pt")
    for source, layers, message in [
        (tmp_path / "model.pt", "cell", "no pickles"),
        (tmp_path / "absent", "cell", "Cannot read"),
        (7, "cell", "Expected a PyTorch module"),
        (weights, "cel", 'Did you mean "cell"'),
        (weights, "", "Say which layers"),
        (weights, {"rnn": "cell"}, 'no module "rnn"'),
        (weights | {"weight_hh_l0_raw": torch.ones(1)}, "cell", "weight_hh_l0_raw"),
        ({key: weights[key] for key in list(weights)[:-1]}, "cell", "bias_hh_l0"),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            from_torch(net, source, layers)
    with pytest.raises(tnn.TNNError, match="nonlinearity"):
        config_from_torch(nn.RNN(5, 7).state_dict())


def test_files_convert_without_the_other_libraries(tmp_path):
    safetensors.torch.save_file(nn.LSTM(5, 7).state_dict(), tmp_path / "weights")
    script = """
import sys, tnn.interop
net = tnn.Network(tnn.interop.config_from_torch("weights"), backend="numpy")
tnn.interop.from_torch(net, "weights")
tnn.interop.to_torch(net, into="again")
assert not {"torch", "keras", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_example_scores_the_same_and_trains_on():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "from_pytorch.py"))
    in_torch, loaded, trained = example["main"]("numpy", steps=40)
    assert loaded == pytest.approx(in_torch, rel=1e-4)
    assert trained < 0.95 * loaded

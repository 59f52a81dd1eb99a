"""Wrapped modules, checkpoints, safetensors files and weight dropout, against PyTorch's own outputs."""

import copy
import io

import pytest
import safetensors.torch
import torch
from compare import assert_close
from converting import X, assert_refused, cell, chain, output
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from tnn.interop import config_from_torch, from_torch, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

LAYERS = {"rnn": "a", "out": "b"}


class Tagger(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.rnn, self.out = wrap(nn.LSTM(5, 7)), nn.Linear(7, 4)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


def tagger_network():
    return chain(cell("LSTM"), {"type": "Affine", "dim": 4})


@torch.no_grad()
def torch_output(model):
    result = model.eval()(torch.tensor(X))
    return (result[0] if isinstance(result, tuple) else result).numpy()


def assert_loads(source, model, layers=LAYERS):
    net = tagger_network()
    from_torch(net, source, layers)
    assert_close(output(net), torch_output(model))


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "both": lambda module: nn.DataParallel(compiled(module)),
    "averaged": AveragedModel,
    "checkpointed": checkpoint_wrapper,
    "scripted": torch.jit.script,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("wrapped", ["model", "part", "single module"])
def test_wrappers(wrapper, live, wrapped):
    model, net, wrap = Tagger(), tagger_network(), WRAPPERS[wrapper]
    layers = LAYERS
    if wrapped == "model":
        source = wrap(model)
    elif wrapped == "part":
        source = nn.ModuleDict({"rnn": wrap(model.rnn), "out": model.out})
    else:
        model, net, layers = model.rnn, chain(cell("LSTM")), "a"
        source = wrap(model)
    from_torch(net, source if live else source.state_dict(), layers)
    assert_close(output(net), torch_output(model))


@pytest.mark.parametrize("wrapper", ["parallel", "both", "checkpointed"])
def test_to_torch_through_wrappers(wrapper):
    model, net = Tagger(), tagger_network()
    to_torch(net, LAYERS, into=WRAPPERS[wrapper](model))
    assert_close(torch_output(model), output(net))


def test_a_prefix_may_be_spelled_out():
    model = Tagger()
    assert_loads(nn.DataParallel(model), model, {"module.rnn": "a", "module.out": "b"})


def test_a_module_that_is_named_module_is_no_prefix():
    model, other = Tagger(), Tagger()
    assert_loads(nn.DataParallel(other).state_dict() | model.state_dict(), model)

    class Residual(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

    assert_refused('holds "rnn.module"', from_torch, tagger_network(), Tagger(Residual), LAYERS)


def checkpoint_of(model, key):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    settings = {"bias": True, "weight_decay": 0.1, "rnn": {"weight": 0.5}}
    rest = {"epoch": 3, "loss": torch.tensor(0.5), "optimizer": optimizer.state_dict(), "settings": settings, 7: None}
    file = io.BytesIO()
    torch.save(rest | {key: model.state_dict()}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("key", ["model_state_dict", "state_dict", "net"])
def test_a_state_dict_under_a_key(key):
    model = Tagger()
    checkpoint = checkpoint_of(nn.DataParallel(model), key)
    assert_loads(checkpoint, model)
    assert_loads({"run": checkpoint}, model)
    assert config_from_torch(checkpoint, "rnn") == config_from_torch(model.rnn)


def test_a_single_module_under_a_key():
    module, net = nn.GRU(5, 7), chain(cell("GRU"))
    from_torch(net, checkpoint_of(module, "model"), "a")
    assert_close(output(net), torch_output(module))


def test_a_live_module_under_a_key_is_checked():
    assert_refused("relu", from_torch, chain(cell("RNN")), {"model": nn.RNN(5, 7, nonlinearity="relu")}, "a")


def test_two_models_in_a_checkpoint_are_not_chosen_from():
    model, averaged = Tagger(), Tagger()
    checkpoint = {"model": model.state_dict(), "ema": averaged.state_dict()}
    assert_refused('"model.rnn", "ema.rnn"', from_torch, tagger_network(), checkpoint, LAYERS)
    assert_loads(checkpoint, averaged, {"ema.rnn": "a", "ema.out": "b"})


def test_wrong_names_are_told_the_right_ones():
    net, state = tagger_network(), nn.ModuleDict({"model": Tagger()}).state_dict()
    assert_refused('Did you mean "model.rnn"', from_torch, net, state, LAYERS)
    assert_refused('holds "model.rnn", "model.out"', from_torch, net, state, "a")
    assert_refused("single module", from_torch, net, nn.LSTM(5, 7), {"rnn": "a"})
    looped = {"epoch": 3}
    looped["self"] = looped
    assert_refused("no plain weights", from_torch, net, looped, "a")


def test_a_tied_weight_that_save_model_left_out(tmp_path):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5, bias=False))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, tmp_path / "weights", {"note": "0.bias"})
    assert len(safetensors.torch.load_file(tmp_path / "weights")) == 2
    net = chain({"type": "Affine", "dim": 5}, {"type": "Affine", "dim": 5})
    from_torch(net, tmp_path / "weights", {"0": "a", "1": "b"})
    assert_close(output(net), torch_output(model))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_eight_bit_floats(dtype):
    model = Tagger()
    state = {key: value.to(getattr(torch, dtype)) for key, value in model.state_dict().items()}
    model.load_state_dict(state)
    assert_loads(state, model)
    assert_loads(safetensors.torch.save(state), model)


def test_other_types_in_a_file_matter_only_where_they_are_needed():
    model = Tagger()
    others = {"mask": torch.ones(2, dtype=torch.bool), "fft.weight": torch.ones(2, dtype=torch.complex64)}
    assert_loads(safetensors.torch.save(model.state_dict() | others), model)
    quantised = safetensors.torch.save(model.state_dict() | {"out.weight": torch.ones(4, 7, dtype=torch.int8)})
    assert_refused('"out.weight" is of type I8', from_torch, tagger_network(), quantised, LAYERS)
    assert_refused("not a whole safetensors", from_torch, tagger_network(), quantised[:-1], LAYERS)


class WeightDropped(nn.Module):
    """Keeps the true weight on itself or on the LSTM, and may leave the last masked copy among the parameters."""

    def __init__(self, lstm, raw_outside=True, keeps_copy=True, attribute="module"):
        super().__init__()
        self.add_module(attribute, lstm)
        self.places, self.keeps_copy = (self if raw_outside else lstm, lstm), keeps_copy
        self.places[0].weight_hh_l0_raw = nn.Parameter(lstm.weight_hh_l0.detach().clone())
        del lstm.weight_hh_l0
        self(torch.tensor(X))

    def forward(self, x):
        holder, lstm = self.places
        masked = nn.functional.dropout(holder.weight_hh_l0_raw, 0.5, self.training).clone()
        (lstm._parameters if self.keeps_copy else lstm.__dict__)["weight_hh_l0"] = masked
        return lstm(x)


WEIGHT_DROPS = pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "rnn"),
        ({}, "rnn.module"),
        ({"keeps_copy": False}, "rnn"),
        ({"raw_outside": False}, "rnn"),
        ({"raw_outside": False, "keeps_copy": False}, "rnn.module"),
        ({"attribute": "lstm"}, "rnn.lstm"),
    ],
)


@WEIGHT_DROPS
@pytest.mark.parametrize("live", [True, False])
def test_weight_dropout_gives_the_raw_weight(options, name, live):
    model = Tagger(lambda lstm: WeightDropped(lstm, **options))
    source = nn.DataParallel(model)
    assert_loads(source if live else {"model": copy.deepcopy(source.state_dict())}, model, {name: "a", "out": "b"})


@WEIGHT_DROPS
def test_to_torch_sets_the_raw_weight(options, name):
    model, net = Tagger(lambda lstm: WeightDropped(lstm, **options)), tagger_network()
    to_torch(net, {name: "a", "out": "b"}, into=model)
    assert_close(torch_output(model), output(net))


def test_a_raw_weight_beside_a_wrappers_own_weights():
    model = Tagger(WeightDropped)
    assert_loads(model.state_dict() | {"rnn.bias": torch.ones(7)}, model, {"rnn.module": "a", "out": "b"})


def test_the_raw_weight_of_a_linear():
    model = Tagger()
    state = model.state_dict()
    raw, bias = state.pop("out.weight"), state.pop("out.bias")
    state |= {"out.weight_raw": raw, "out.module.weight": nn.functional.dropout(raw), "out.module.bias": bias}
    assert_loads(state, model)


def test_a_raw_weight_of_another_shape_is_not_the_modules():
    model = Tagger()
    assert_loads(model.state_dict() | {"weight_raw": torch.ones(3)}, model)


@pytest.mark.parametrize(
    "more",
    [
        {"raw_weight_hh_l0": torch.ones(28, 7)},
        {"rnn_weight_hh_l0_raw": torch.ones(28, 7)},
        {"weight_raw": torch.ones(4, 7)},
        {"weight_hh_l0_raw": torch.ones(28, 7)} | nn.LSTM(5, 7).state_dict(prefix="second."),
    ],
)
def test_a_raw_weight_of_uncertain_owner_is_refused(more):
    assert_refused("may be a masked copy", from_torch, tagger_network(), Tagger().state_dict() | more, LAYERS)


def test_a_module_taken_out_of_its_wrapper_is_refused():
    assert_refused("masked copy", from_torch, chain(cell("LSTM")), WeightDropped(nn.LSTM(5, 7)).module, "a")

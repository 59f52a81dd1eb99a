"""Published models with a loop over time in their `forward`, from their own packages, and two in tutorials' forms.

Each function gives a model of about this width, and a function from rows and steps to the arguments of its call.
torchaudio and SpeechBrain need only be there: pip install --no-deps torchaudio speechbrain
"""

import importlib.util
import logging
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional


def _from_its_file(name, stubs):
    """A module, without the rest of its package, which needs compiled code or many other packages."""
    package, *path = name.split(".")
    if not (found := importlib.util.find_spec(package)):
        raise ImportError(f"No module named {package}")

    def load(*path):
        spec = importlib.util.spec_from_file_location(
            path[-1], Path(found.origin).parent.joinpath(*path[:-1], f"{path[-1]}.py")
        )
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    with mock.patch.dict(sys.modules, {package: mock.Mock(), **stubs}):
        return load(*path)


def _features(width, *more):
    return lambda rows, steps: (torch.randn(rows, steps, width), *(own(rows, steps) for own in more))


def _tokens(count, *more):
    return lambda rows, steps: (torch.randint(count, (rows, steps)), *(own(rows, steps) for own in more))


def cfc(width=64):
    from ncps.torch import CfC

    return CfC(width // 4, width), _features(width // 4)


def cfc_with_spans(width=64):
    spans = lambda rows, steps: torch.rand(rows, steps, 1).expand(-1, -1, width) + 0.5  # noqa: E731
    return cfc(width)[0], _features(width // 4, lambda *_: None, spans)


def ltc(width=32):
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return LTC(width // 4, AutoNCP(width, width // 8)), _features(width // 4)


def ltc_with_spans(width=32):
    spans = lambda rows, steps: torch.rand(rows, steps, 1).expand(-1, -1, width) + 0.5  # noqa: E731
    return ltc(width)[0], _features(width // 4, lambda *_: None, spans)


def mamba(width=64):
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.MambaConfig(vocab_size=100, hidden_size=width, num_hidden_layers=2, use_cache=False)
    return transformers.MambaForCausalLM(config), _tokens(100)


def rwkv(width=128):
    import transformers

    config = transformers.RwkvConfig(vocab_size=100, hidden_size=width, num_hidden_layers=2, use_cache=False)
    return transformers.RwkvForCausalLM(config), _tokens(100)


def predictor(width=256):
    module = _from_its_file("torchaudio.models.rnnt", {"torchaudio.models": mock.Mock()})
    model = module._Predictor(100, width, width // 2, 2, width, lstm_layer_norm=True, lstm_layer_norm_epsilon=1e-3)
    return model, _tokens(100, lambda rows, steps: torch.full([rows], steps))


def light_gru(width=256):
    logger = types.SimpleNamespace(get_logger=logging.getLogger)
    stubs = {"speechbrain.nnet.attention": mock.Mock(), "speechbrain.utils.logger": logger}
    module = _from_its_file("speechbrain.nnet.RNN", stubs)
    return module.LiGRU(width, input_shape=(32, 1, 40), num_layers=2, dropout=0.2), _features(40)


def crf(width=17):
    from torchcrf import CRF

    def mask(rows, steps):
        return torch.arange(steps) < torch.randint(steps // 2 + 1, steps + 1, (rows, 1))

    return CRF(width, batch_first=True), _features(width, lambda *shape: torch.randint(width, shape), mask)


class SpikingNetwork(nn.Module):
    """Two layers of snnTorch's neurons, with their potentials handed from step to step and recorded in lists."""

    def __init__(self, width):
        import snntorch

        super().__init__()
        self.first, self.second = nn.Linear(width // 4, width), nn.Linear(width, 10)
        self.hidden, self.output = snntorch.Leaky(beta=0.875), snntorch.Leaky(beta=0.875)
        for parameter in self.parameters():  # Sums are then exact, and so no rounding decides on a spike.
            parameter.data = (parameter.data * 256).round() / 64

    def forward(self, x):
        hidden, output = self.hidden.init_leaky(), self.output.init_leaky()
        spikes, potentials = [], []
        for step in range(len(x)):
            between, hidden = self.hidden(self.first(x[step]), hidden)
            spike, output = self.output(self.second(between), output)
            spikes.append(spike)
            potentials.append(output)
        return torch.stack(spikes, dim=0), torch.stack(potentials, dim=0)


def spiking(width=128):
    return SpikingNetwork(width), lambda rows, steps: ((torch.rand(steps, rows, width // 4) < 0.25).float(),)


class Translator(nn.Module):
    """An `nn.GRU` encoder, and a decoder that attends, calls an `nn.GRU` for one step and is fed the true token."""

    def __init__(self, width, tokens=100):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(tokens, width), nn.GRU(width, width, batch_first=True)
        self.query, self.key, self.score = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.gru, self.out = nn.GRU(2 * width, width, batch_first=True), nn.Linear(width, tokens)

    def forward(self, source, target=None):
        memory, hidden = self.encoder(self.embed(source))
        token, outputs, attentions = torch.zeros(len(source), 1, dtype=torch.long), [], []
        for i in range(source.shape[1] if target is None else target.shape[1]):
            output, hidden, weights = self.step(token, hidden, memory)
            outputs.append(output)
            attentions.append(weights)
            if target is not None:  # noqa: SIM108
                token = target[:, i].unsqueeze(1)
            else:
                token = output.topk(1)[1].squeeze(-1).detach()
        return functional.log_softmax(torch.cat(outputs, dim=1), dim=-1), hidden, torch.cat(attentions, dim=1)

    def step(self, token, hidden, memory):
        scores = self.score(torch.tanh(self.query(hidden.permute(1, 0, 2)) + self.key(memory)))
        weights = functional.softmax(scores.squeeze(2).unsqueeze(1), dim=-1)
        output, hidden = self.gru(torch.cat((self.embed(token), torch.bmm(weights, memory)), dim=2), hidden)
        return self.out(output), hidden, weights


def translator(width=128):
    return Translator(width), _tokens(100, lambda *shape: torch.randint(100, shape))


def transformer(width=128):
    """It has no loop over time."""
    import transformers

    sizes = {"n_embd": width, "n_layer": 4, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=100, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config), _tokens(100)

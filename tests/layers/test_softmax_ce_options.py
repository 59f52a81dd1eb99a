"""Label smoothing and class weights, against PyTorch."""

import numpy as np
import pytest
import torch
from compare import assert_close
from tables import exact, table

import tnn

CLASSES = 19
WEIGHTS = [0.0, *np.linspace(0.2, 3, CLASSES - 1).tolist()]
OPTIONS = {
    "smoothed": {"label_smoothing": 0.1},
    "uniform": {"label_smoothing": 1},
    "weighted": {"weights": WEIGHTS},
    "both": {"label_smoothing": 0.3, "weights": WEIGHTS},
}


def losses(**options):
    layers = {name: {"type": "SoftmaxCE", **own} for name, own in options.items()}
    wires = [[("<input>.x", name), ("<input>.label", f"{name}.label"), (name, f"<output>.{name}")] for name in options]
    return table({"x": CLASSES, "label": "index"}, layers, *(wire for own in wires for wire in own))


@pytest.mark.parametrize(("backend", "dtype", "tolerance"), [("numpy", "float64", 1e-12), ("native", "float32", 1e-5)])
def test_losses_and_gradients_are_pytorchs(backend, dtype, tolerance):
    net, rng = tnn.Network(losses(**OPTIONS), 3, 7, backend=backend, dtype=dtype), np.random.default_rng(0)
    x = torch.tensor(
        100 + 3 * rng.standard_normal((7, 3, CLASSES), np.float32), dtype=torch.float64, requires_grad=True
    )
    label = rng.permutation(np.arange(21) % (CLASSES + 1) - 1).reshape(7, 3)
    out = net.propagate({"x": x.detach(), "label": label}, train=True)
    for name, options in OPTIONS.items():
        expected = torch.nn.functional.cross_entropy(
            x.transpose(1, 2),
            torch.tensor(label),
            torch.tensor(WEIGHTS, dtype=torch.float64) if "weights" in options else None,
            ignore_index=-1,
            reduction="none",
            label_smoothing=options.get("label_smoothing", 0),
        )
        assert_close(out[name][..., 0], expected.detach().numpy(), tolerance, name=name)
        found = net.backpropagate(dict.fromkeys(OPTIONS, 0) | {name: 1}, wrt_inputs=True)["x"]
        assert_close(found, torch.autograd.grad(expected.sum(), x)[0].numpy(), tolerance, name=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "2 weights for 19 logits"),
        ({"weights": [-1] * CLASSES}, "0 or more"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tnn.ConfigError, match=message):
        exact(losses(ce=options))


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weights": [1, 2, 3]}])
def test_a_language_models_loss_stays_a_log_probability(options):
    layers = {"embed": {"type": "Embedding", "vocab": 3, "dim": 3}, "ce": {"type": "SoftmaxCE", **options}}
    wires = [
        ("<input>.tokens", "embed"),
        ("embed", "<output>.logits"),
        ("embed", "ce"),
        ("<input>.targets", "ce.label"),
    ]
    net = exact(table({"tokens": "index", "targets": "index"}, layers, *wires, ("ce", "<output>.loss")))
    with pytest.raises(tnn.ConfigError, match="is no log-probability"):
        tnn.lm.LanguageModel(net, tnn.lm.Vocabulary(["<unk>", "\n", "a"], "char"))

"""The child process of `tnn devices`: two training steps of a small language model, on a device and on NumPy."""

import sys

import numpy as np

from tnn._engine import BaseNetwork
from tnn._errors import DeviceError, TNNError
from tnn._optimizers import SGD
from tnn._runtimes.opencl.devices import survey

TOLERANCE = 1e-4  # of an array's largest value
_VOCAB, _WIDTH, _ROWS, _STEPS = 23, 37, 5, 7
_CONFIG = {
    "inputs": {"tokens": "index", "targets": "index"},
    "layers": {
        "embed": {"type": "Embedding", "vocab": _VOCAB, "dim": 19},
        "lstm": {"type": "LSTM", "dim": _WIDTH},
        "out": {"type": "Affine", "dim": _VOCAB},
        "ce": {"type": "SoftmaxCE"},
    },
    "connections": [
        ("<input>.tokens", "embed"),
        ("embed", "lstm"),
        ("lstm", "out"),
        ("out", "ce.logits"),
        ("<input>.targets", "ce.label"),
        ("ce", "<output>.loss"),
    ],
}


def results(backend: str, device: int | None = None) -> dict[str, np.ndarray]:
    net = BaseNetwork(_CONFIG, _ROWS, _STEPS, backend=backend, device=device)
    optimizer = SGD(net, lr=0.5, clip_norm=1.0)
    for tokens, targets in np.random.default_rng(0).integers(_VOCAB, size=(2, 2, _STEPS, _ROWS)):
        found = {"the loss": net.propagate({"tokens": tokens, "targets": targets}, train=True)["loss"]}
        net.backpropagate({"loss": 1 / _ROWS})
        found |= {f"the gradient of {name}": gradient for name, gradient in net.grads.items()}
        optimizer.step()
    return found | {f"the updated {name}": value for name, value in net.params.items()}


def largest_error(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    errors = {name: float(np.abs(found[name] - value).max() / np.abs(value).max()) for name, value in expected.items()}
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise DeviceError(f"Compared with NumPy, {name} is off by {error:.1e} of its largest value.")
    return max(errors.values())


if __name__ == "__main__":
    try:
        if number := sys.argv[1:]:
            survey(retesting=True)
        worst = largest_error(results("opencl", int(number[0])) if number else results("native"), results("numpy"))
    except TNNError as refusal:
        sys.exit(str(refusal))
    print(f"an LSTM's loss, gradients and update are within {worst:.0e} of NumPy's.")

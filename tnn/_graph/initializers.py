"""Initial values of parameters."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnn._errors import ConfigError, quoted, suggest
from tnn.layers._options import NotNegative, convert
from tnn.layers._step import Declaration, Draw

_RANDOM = ("uniform", "normal", "orthogonal")


@dataclass(frozen=True)
class Initializer:
    kind: str  # "constant", "own", or one of _RANDOM
    scale: float | tuple[float, ...] | None = None
    function: Draw | None = None  # A definition's own way to draw it.

    def draw(self, declaration: Declaration, name: str, seed: int) -> np.ndarray:
        """The float32 value, which depends on the seed and the name alone."""
        shape, spread = declaration.shape, 1 / math.sqrt(declaration.fan_in)
        digest = hashlib.sha256(f"{seed} {name}".encode(errors="surrogatepass")).digest()
        random = np.random.default_rng(int.from_bytes(digest))
        if self.function:
            return _drawn(self.function, random, name, shape)
        if self.kind == "uniform":
            # An embedding's rows are inputs, so they get unit length; a product keeps PyTorch's smaller bound.
            spread *= math.sqrt(3) if declaration.role == "embedding" else 1
            value = random.random(shape, np.float32)
            value -= 0.5
            value *= 2
        elif self.kind == "normal":
            value = random.standard_normal(shape, np.float32)
        elif self.kind == "orthogonal":
            rows, width = math.prod(shape[:-1]), shape[-1]
            q, r = np.linalg.qr(random.standard_normal((max(rows, width), min(rows, width))))
            q *= np.where(np.diag(r) < 0, -1, 1)
            value, spread = np.ascontiguousarray(q if rows >= width else q.T, np.float32).reshape(shape), 1
        else:
            value = np.ones(shape, np.float32)
        scale = np.asarray(spread if self.scale is None else self.scale, np.float32)
        value *= scale.reshape(shape) if scale.ndim else scale
        if declaration.added:
            value += np.repeat(np.array(declaration.added, np.float32), shape[0] // len(declaration.added))
        return value


def choose_initializers(init: Any, declarations: dict[str, Declaration]) -> dict[str, Initializer]:
    """Apply a layer's `init` option to its parameters."""
    learned = {name: declared for name, declared in declarations.items() if declared.role != "statistic"}
    matrices = [name for name, declared in learned.items() if declared.role != "vector"]
    chosen = {name: _default(declared) for name, declared in declarations.items()}
    if isinstance(init, dict) and "type" not in init:
        for name, own in init.items():
            # A Graph hands its init to layers with no parameters too.
            if learned and name not in learned:
                raise ConfigError(f"init names the parameter {quoted(name)}. {suggest(name, ['type', *learned])}")
            chosen[name] = _parse(own)
    elif init is not None:
        initializer = _parse(init)
        # Gains, which start at 1, would switch a cell off if they were drawn like its weights.
        biases = [name for name, declared in learned.items() if declared.role == "vector" and declared.value == 0]
        with_biases = initializer.scale is not None and initializer.kind != "orthogonal"
        chosen |= dict.fromkeys(matrices + biases * with_biases if matrices else learned, initializer)
    return chosen


def _default(declared: Declaration) -> Initializer:
    if callable(declared.init):
        return Initializer("own", function=declared.init)
    if declared.role in ("matrix", "embedding"):
        return _parse("uniform" if declared.init is None else declared.init)
    return Initializer("constant", declared.value)


def _drawn(function: Draw, random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.array(np.broadcast_to(function(random, shape), shape), np.float32, order="C")
    except Exception as error:
        raise ConfigError(
            f"The initialiser of {quoted(name)} raised {quoted(error)}. It must take a NumPy generator and the shape "
            f"{shape}, and return numbers of that shape."
        ) from error


def _parse(init: Any) -> Initializer:
    table = init if isinstance(init, dict) else {"type": init}
    for key in table.keys() - {"type", "scale"}:
        raise ConfigError(f"init has the unknown option {quoted(key)}. {suggest(key, ['type', 'scale'])}")
    kind, scale = table.get("type"), table.get("scale")
    try:
        if kind in _RANDOM:
            return Initializer(kind, convert(scale, NotNegative | None))
        return Initializer("constant", convert(init, float))
    except ValueError:
        raise ConfigError(
            f'init is {quoted(init)}. Give a number, "uniform", "normal", "orthogonal", '
            'or a table such as {type = "uniform", scale = 0.1}.'
        ) from None

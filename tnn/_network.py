"""`tnn.Network`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tnn import _model_file, _sequences
from tnn._engine import BaseNetwork, model_of
from tnn._model_file.user_metadata import USER_KEY, plain_metadata
from tnn._optimizers import Optimizer
from tnn._primitives.types import Key


class Network(BaseNetwork):
    """A network unrolled in time, with its parameters and the state that it carries between chunks.

        net = tnn.Network(tnn.load_config("lstm_lm", vocab=65), batch_size=20, chunk_size=35)
        out = net.propagate({"tokens": x, "targets": y}, train=True, outputs=["loss"])
        net.backpropagate({"loss": 1 / 20})

    Args:
        config: The table, as a dict; or the path of a Lua file, or the name of a shipped one.
        batch_size: Rows, each holding its own sequences.
        chunk_size: Steps that one `propagate` emits at most. Gradients stop at a chunk's left edge.
        seed: Decides the initial parameters and the random masks.
        backend: "native", "opencl", "numpy", or "auto": an OpenCL GPU if there is one, and otherwise native.
        schedule: "fused", or the slow "dfs" that defines it.
        device: "cpu", "gpu", or a number or part of a name from `tnn devices`. Default: TNN_DEVICE, or the best one.
        lookahead: Steps that a feed may hold beyond the chunk. Default: as far as the connections reach.
        dtype: "float32", or "float64" on NumPy.
        disable: Passes of "fused" to switch off, to trace a wrong answer.
        threads: For the native runtime. Default: TNN_THREADS, or the cores that this process may use.
    """

    @property
    def metadata(self) -> dict[str, Any]:
        """Your own JSON data, such as a label set, which model files and copies keep. Change it, or assign a dict."""
        return model_of(self).extras.metadata.setdefault(USER_KEY, {})

    @metadata.setter
    def metadata(self, metadata: Mapping[str, Any]) -> None:
        model_of(self).extras.metadata[USER_KEY] = plain_metadata(metadata)

    def run(
        self, sequences: Iterable[Mapping[Any, ArrayLike]], *, outputs: Iterable[Key] | None = None, extend: int = 0
    ) -> list[dict[Key, np.ndarray]]:
        """Each sequence's outputs, in order. A sequence is a dict of arrays with no batch axis, of any length.

        `extend` adds that many empty steps to each, for outputs that are delayed. The carried state is left as it is.
        """
        return _sequences.run(self, sequences, outputs=outputs, extend=extend)

    def stream(self, *, outputs: Iterable[Key] | None = None) -> _sequences.Stream:
        """A stream that takes any number of steps at a time, and returns the outputs that have become final."""
        return _sequences.Stream(self, outputs=outputs)

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the config, parameters, state and `metadata`, and any optimiser, for `tnn.load`. It is atomic."""
        _model_file.save(self, path, optimizer, model_of(self).extras)

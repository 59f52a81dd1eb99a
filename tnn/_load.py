"""Build a network from a model file."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from tnn._engine import model_of
from tnn._errors import ConfigError, TNNError, printable, quoted
from tnn._graph.type_choice import PinnedTable
from tnn._model_file import ModelFile, read
from tnn._model_file.reading import damaged
from tnn._network import Network
from tnn._runtimes.selection import FLOAT32_ONLY


def load(path: str | os.PathLike[str], *, weights: str = "float32", **options: Any) -> Network:
    """Open a model written by `net.save` or `tnn train`.

    `options` are those of `Network`. `batch_size`, `chunk_size`, `seed`, `lookahead` and `dtype` default to the
    saved ones. With the saved batch size, every row goes on from its carried state (`net.reset()` drops that);
    with another, every row starts afresh.

    With `weights="bfloat16"` or `"int8"`, matrices and embeddings are rounded as `export_c` rounds them. The network
    then only infers, and faster if it is large.

        net = tnn.load("run/best.safetensors", batch_size=1, backend="numpy")
    """
    return build(read(path), path, weights=weights, **options)


def build(model: ModelFile, path: object, weights: str = "float32", **options: Any) -> Network:
    """The network of a file that has been read already. `path` is for messages."""
    saved = {name: getattr(model, name) for name in ("batch_size", "chunk_size", "seed", "lookahead", "dtype")}
    if options.get("backend") in FLOAT32_ONLY:
        saved["dtype"] = "float32"
    options = saved | options
    if options["dtype"] == "float64":
        options.setdefault("backend", "numpy")
    try:
        net = Network(PinnedTable(model.config, model.built_in_types, is_saved=True), **options)
    except ConfigError as error:
        raise ConfigError(f"Cannot build the network saved in {printable(path)}: {error}") from error
    _assign(net.params, model.params, "parameter", path)
    _assign(net.statistics, model.statistics, "running statistic", path)
    if net.batch_size == model.batch_size:
        try:
            net.set_state(model.state)
        except TNNError as error:
            raise damaged(path, f"its carried state does not fit its network ({error})") from error
    net.train_steps, net.noise_counter = model.train_steps, model.noise_counter
    model_of(net).extras = model.extras
    model_of(net).shrink(weights)
    return net


def _assign(into: MutableMapping[str, np.ndarray], saved: Mapping[str, np.ndarray], kind: str, path: object) -> None:
    def mismatch(cause: str) -> TNNError:
        return TNNError(
            f"{printable(path)} does not fit the network that it describes: {cause}. If it uses a layer type "
            "of your own, register that type as it was when the model was saved. Otherwise the file is damaged."
        )

    for name in sorted(set(into) ^ set(saved)):
        raise mismatch(f"the {kind} {quoted(name)} is {'not used' if name in saved else 'missing'}")
    for name, array in saved.items():
        shape = into[name].shape
        if array.shape != shape or array.dtype.kind != "f":
            raise mismatch(f"the {kind} {quoted(name)} is {array.dtype} {array.shape}, not floats {shape}")
        into[name] = array

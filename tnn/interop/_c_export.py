"""Export a network as plain C."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tnn._codegen.plain.constants import Constants, require_numbers
from tnn._codegen.plain.files import Beginning, Export
from tnn._codegen.plain.functions import Port
from tnn._engine import BaseNetwork, Model, checks, model_of, noise
from tnn._errors import TNNError, printable, quoted
from tnn._graph.lowering import lower
from tnn._model_file.atomic import as_path, write_together
from tnn._plan.commands import Plan
from tnn._plan.layout import Capacity, Control, Extent
from tnn._plan.stores import CONTEXTS, PARAMETERS, Store, View, feed_at
from tnn._plan.ticks import TickPlan, plan_ticks
from tnn._primitives.node import Builder
from tnn._primitives.small_weights import BITS, matrices_among
from tnn._primitives.time import LABELLED
from tnn._primitives.types import INDEX, Key
from tnn._runtimes.numpy import NumpyRuntime
from tnn.interop._outputs import outputs_to_export

_EXACT = 2**24


class Given(NamedTuple):
    """What a PyTorch cell has, and no table can say."""

    state: Mapping[str, np.ndarray] = {}  # By port: its value before the first step.
    contexts: Mapping[str, np.ndarray] = {}
    whole: frozenset[Key] = frozenset()  # The inputs and outputs that are whole numbers.
    names: Mapping[Any, str] = {}


def export_c(
    net: BaseNetwork, path: str | os.PathLike[str], outputs: Iterable[Key] | None = None, weights: str = "float32"
) -> None:
    """Write what `net.stream()` computes as PATH.h and PATH.c, and print what that takes.

        tnn.export_c(net, "out/vad")  # vad_reset, vad_step, vad_run and vad_flush

    Args:
        outputs: The ports to export, in this order, with only the inputs that they need. By default, those that depend
            on no loss and can stream.
        weights: "float32", "bfloat16" or "int8", for matrices and embeddings.
    """
    write_c(model_of(net), path, outputs, weights, Given(), net.noise_counter)


def write_c(
    model: Model, path: object, outputs: Iterable[Key] | None, weights: str, given: Given, noise_counter: int = 0
) -> None:
    bits, stem = BITS[checks.choice("weights", weights, BITS)], _stem_of(path)
    dataflow = lower(model.wiring, False, Builder(push_slices=True))
    asked = None if outputs is None else [model.output_keys([key])[0] for key in checks.listed(outputs)]
    keys = outputs_to_export(model, dataflow, asked and list(dict.fromkeys(asked)), streaming=True)
    plan = plan_ticks(dataflow, keys, model.layout)
    if model.lookahead < plan.latency:
        raise TNNError(
            f"The network was given a lookahead of {model.lookahead}, but reads {plan.latency} steps ahead, so its "
            "outputs depend on where chunks end. Make or load it with a lookahead that is large enough."
        )
    plan.keeps_subnormals |= model.options.planner.keeps_subnormals
    buffers = _constant_spaces(model, plan, matrices_among(dataflow.builder.nodes), bits, given)

    def values(store: Store) -> np.ndarray:
        if store.space not in buffers:  # It says that a step has a label.
            return np.ones(1, np.float32)
        return buffers[store.space][store.offset :][: store.rows * store.width]

    def port(key: Key, view: View, is_index: bool, limits: tuple[int, int] | None = None) -> Port:
        return Port(given.names.get(key, str(key)), view, is_index or key in given.whole, limits)

    limits = {
        key: (-1, own.labelled.size if LABELLED in plan.inputs else own.always.size)
        for key, own in model.needs.limits.items()
    }
    limits |= dict.fromkeys(given.whole, (-_EXACT, _EXACT))
    fed = [key for key in model.wiring.inputs if key in plan.inputs]
    inputs = [port(key, model.layout.feed.views[key], key in limits, limits.get(key)) for key in fed]
    results = [port(key, plan.outputs[key], model.wiring.width_of_output(key) == INDEX) for key in keys]
    export = Export(stem.name, plan, inputs, results, Constants(values, bits), model.period)
    state = {
        store: given.state[store.name].astype(np.float32) for store in plan.stager.stores if store.name in given.state
    }
    source = export.source(
        Beginning(noise.key_for(noise_counter, model.noise_key), noise_counter % noise.SERIES, state)
    )
    files = {Path(f"{stem}.h"): export.header().encode(), Path(f"{stem}.c"): source.encode()}
    write_together(files, makes_folder=True)
    print(f"Wrote {' and '.join(map(printable, files))}: {export.footprint}")


def _stem_of(path: object) -> Path:
    whole = as_path(path)
    stem = whole.with_suffix("") if whole.suffix in (".c", ".h") else whole
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", stem.name):
        raise TNNError(
            f"The C functions are named after the file, which {quoted(stem.name)} cannot be. Begin its name with a "
            "letter, and go on with letters, digits, _ or -."
        )
    return stem


def _constant_spaces(model: Model, plan: TickPlan, matrices: Mapping, bits: int, given: Given) -> dict[str, np.ndarray]:
    """The parameters, rounded, and all that follows from them alone."""
    layout, runtime = model.layout, NumpyRuntime(np.dtype(np.float32))
    sizes = plan.invariants | {PARAMETERS: layout.parameters.size, CONTEXTS: layout.contexts.pitch}
    buffers = {space: runtime.allocate(size) for space, size in sizes.items()}
    for name, array in (*model.weights.params.items(), *model.weights.statistics.items()):
        require_numbers(name, array)
        array = matrices[name].rounded(array, bits) if name in matrices else array
        buffers[PARAMETERS][layout.parameters.values[name].offset :][: array.size] = array.ravel()
    for name, array in given.contexts.items():
        buffers[CONTEXTS][layout.contexts.columns[name]] = array
    feeds = {feed_at(rate): runtime.allocate(feed.size(1, 1)) for rate, feed in layout.feeds.items()}
    for feed in feeds.values():
        feed.view(np.int32)[[Control.ROWS, Control.STEPS, Control.EMITTED]] = 1
    runtime.load(Plan(layout, Capacity(1, 1)), []).prepare(plan.once, 1, Extent(1), (), ())(buffers | feeds, [], 0)
    return buffers

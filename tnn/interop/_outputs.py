"""Which outputs an export has."""

from collections.abc import Sequence

from tnn._engine import Model
from tnn._errors import TNNError, quoted
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.time import LABELLED, Input
from tnn._primitives.types import Key


def outputs_to_export(model: Model, dataflow: Dataflow, asked: Sequence[Key] | None, streaming: bool) -> list[Key]:
    """By default those that depend on no loss or, if that leaves none, all."""

    def has_loss(key: Key) -> bool:
        primitives = (node.primitive for node in dataflow.ancestors([dataflow.outputs[key]]))
        return any(isinstance(own, Input) and own.key == LABELLED for own in primitives)

    if asked == [] or not model.outputs:
        raise TNNError("There is no output to export. Name one, and connect it to <output>.")
    possible = [key for key in dataflow.outputs if not (streaming and key in model.per_sequence)]
    keys = list(asked or [key for key in possible if not has_loss(key)] or possible or dataflow.outputs)
    for key in (key for key in keys if key not in possible):
        raise TNNError(
            f"The output {quoted(key)} has one value for each sequence, so cannot stream. Export without streaming, "
            "to ONNX" + (f", or with outputs={quoted(possible)}." if possible else ".")
        )
    return keys

"""Export a network to ONNX."""

import json
import os
from collections.abc import Iterable

from tnn._engine import BaseNetwork, model_of
from tnn._errors import TNNError, quoted, require
from tnn._model_file.atomic import write_atomically
from tnn._primitives.types import Key


def export_onnx(
    net: BaseNetwork,
    path: str | os.PathLike[str],
    *,
    flags: bool = False,
    streaming: bool = False,
    outputs: Iterable[Key] | None = None,
) -> None:
    """Write what `net` computes with `train=False` as an ONNX model, for any number of steps and rows.

    Args:
        flags: Add the input `flags`, for padding and for several sequences in a row.
        streaming: Add an input `state.PORT` and an output `next_state.PORT` for all that is carried between calls.
            If the network looks ahead, also add the input `emit`: how many of the steps fed to give outputs for.
        outputs: The ports to export, with only the inputs that they need. By default, those that depend on no loss.
            With `streaming`, those that have one value for each sequence are left out too.

        tnn.export_onnx(net, "model.onnx", streaming=True)
    """
    require("onnx", "onnx", "Exporting to ONNX")
    from tnn.interop._onnx_writer.model import build_model

    model = model_of(net)
    keys = None if outputs is None else list(model.output_keys(outputs))
    if streaming and model.needs_whole_sequences:
        name = next(members[0] for members, direction in model.wiring.loops if direction < 0)
        raise TNNError(
            f"The layer {quoted(name)} is in a loop that runs backwards, so it needs whole sequences and cannot be "
            "streamed. Export without streaming, or give the network a lookahead."
        )
    try:
        exported = build_model(model, keys, flags=flags, streaming=streaming)
    except UnicodeEncodeError as error:
        raise TNNError(f"ONNX cannot hold the name {quoted(error.object)}, which is not Unicode. Rename it.") from error
    exported.metadata_props.add(key="lookahead", value=str(net.lookahead))
    exported.metadata_props.add(key="period", value=str(net.period))
    if "vocabulary" in model.extras.metadata:
        exported.metadata_props.add(key="vocabulary", value=json.dumps(model.extras.metadata["vocabulary"]))
    write_atomically(path, exported.SerializeToString())

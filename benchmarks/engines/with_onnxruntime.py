"""onnxruntime, on TNN's streaming export, which has ONNX's own LSTM and GRU nodes."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tnn
from benchmarks.engines.with_tnn import recurrent_layers
from benchmarks.workloads import float_input


def infer(work, gpu):
    if gpu:
        raise ImportError("it is timed on the CPU only")
    with tempfile.TemporaryDirectory() as folder:
        tnn.export_onnx(recurrent_layers(work, gpu, "numpy"), path := Path(folder, "model.onnx"), streaming=True)
        if work.call == "int8":
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(path, path := path.with_stem("small"), per_channel=True)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {
        port.name: np.zeros((port.shape[0], work.rows, *port.shape[2:]), np.int32 if "int" in port.type else np.float32)
        for port in session.get_inputs()
        if port.name.startswith("state.")
    }
    carried, outputs = list(feed), ["y", *(f"next_{name}" for name in feed)]
    feed["x"] = float_input(work)

    def step():
        y, *state = session.run(outputs, feed)
        feed.update(zip(carried, state, strict=True))
        return y

    return step, onnxruntime.__version__

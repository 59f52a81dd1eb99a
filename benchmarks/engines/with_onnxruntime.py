"""onnxruntime: ONNX's own LSTM nodes, with constant weights that it can pack beforehand."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.workloads import LAYERS, float_input, initial_weights


def in_onnx_order(array):
    i, f, g, o = np.split(array, 4)
    return np.concatenate([i, o, f, g])[None]


def infer(work, gpu):
    if gpu:
        raise ImportError("it is timed on the CPU only")
    nodes, constants = [], {"direction_axis": np.array([1])}
    for n, weights in enumerate(initial_weights(work)[1]):
        bias = in_onnx_order(weights["bias"])
        constants[f"W{n}"], constants[f"R{n}"] = map(in_onnx_order, (weights["weight_ih"], weights["weight_hh"]))
        constants[f"B{n}"] = np.concatenate([bias, np.zeros_like(bias)], 1)
        inputs = [f"x{n}", f"W{n}", f"R{n}", f"B{n}", "", f"h{n}", f"c{n}"]
        nodes.append(helper.make_node("LSTM", inputs, [f"y{n}", f"next_h{n}", f"next_c{n}"], hidden_size=work.width))
        nodes.append(helper.make_node("Squeeze", [f"y{n}", "direction_axis"], [f"x{n + 1}"]))

    def tensor(name, steps=1):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (steps, work.rows, work.width))

    carried = [f"{part}{n}" for n in range(LAYERS) for part in "hc"]
    graph = helper.make_graph(
        nodes,
        "lstm",
        [tensor("x0", work.steps), *map(tensor, carried)],
        [tensor(f"x{LAYERS}", work.steps), *(tensor(f"next_{name}") for name in carried)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {"x0": float_input(work)} | {name: np.zeros((1, work.rows, work.width), np.float32) for name in carried}

    def step():
        y, *state = session.run(None, feed)
        feed.update(zip(carried, state, strict=True))
        return y

    return step, onnxruntime.__version__

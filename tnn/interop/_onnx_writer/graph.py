"""An ONNX graph under construction.

Port names never hold a dot, and every name made up here does, so the two cannot clash.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tnn._errors import TNNError, quoted

FLOAT, INT32, INT64, BOOL = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "INT32", "INT64", "BOOL"))
END = np.iinfo(np.int64).max
# A protobuf message holds 2 GiB. The rest is room for the nodes and the vocabulary.
MOST_WEIGHT_BYTES = 2_000_000_000

Shape = Sequence[int | str]


class Constants:
    """The stored tensors, which the main graph shares with the bodies of its loops."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.tensors: list[onnx.TensorProto] = []
        self.numbers = count()
        self._names: dict[Hashable, str] = {}
        self._bytes = 0

    def literal(self, value: Any, dtype: type) -> str:
        array: np.ndarray = np.asarray(value, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._names:
            self._names[key] = self.store(f"constant.{next(self.numbers)}", array)
        return self._names[key]

    def parameter(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = self.store(f"params.{name}", self.weights[name].astype(np.float32))
        return self._names[name]

    def store(self, name: str, array: np.ndarray) -> str:
        self._bytes += array.nbytes
        if self._bytes > MOST_WEIGHT_BYTES:
            raise TNNError(
                f"With {quoted(name)} the weights pass {MOST_WEIGHT_BYTES:,} bytes, which is all that one ONNX file "
                "holds. Export fewer outputs, or a smaller network."
            )
        self.tensors.append(numpy_helper.from_array(array, name))
        return name


class Graph:
    """The main graph or a loop's body. Tensors are known by their names."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def fresh_name(self) -> str:
        return f"value.{next(self.constants.numbers)}"

    def add_input(self, name: str, dtype: int, shape: Shape) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def add_output(self, tensor: str, name: str, dtype: int, shape: Shape) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor], [name], self.fresh_name()))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, shape))

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.op_with_results(1, op_type, *inputs, **attributes)[0]

    def op_with_results(self, results: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        names = [self.fresh_name() for _ in range(results)]
        # Older runtimes name fused nodes after these, and refuse two of one name.
        self.nodes.append(helper.make_node(op_type, inputs, names, **{"name": names[0]} | attributes))
        return names

    def floats(self, value: Any) -> str:
        return self.constants.literal(value, np.float32)

    def ints(self, value: Any) -> str:
        return self.constants.literal(value, np.int64)

    def slice(self, tensor: str, start: int | str, stop: int | str, axis: int = 0) -> str:
        """The bounds are numbers, or tensors of one element."""
        bounds = [bound if isinstance(bound, str) else self.ints([bound]) for bound in (start, stop)]
        return self.op("Slice", tensor, *bounds, self.ints([axis]))

    def every(self, tensor: str, stride: int) -> str:
        """Steps 0, stride, 2 * stride and so on."""
        return self.op("Slice", tensor, *(self.ints([number]) for number in (0, END, 0, stride)))

    def pad_steps(self, tensor: str, before: int, after: int) -> str:
        """Add steps of zeros to a (steps, batch, width) tensor."""
        return self.op("Pad", tensor, self.ints([before, 0, 0, after, 0, 0])) if before or after else tensor

    def delay(self, tensor: str, offset: int) -> str:
        """The tensor at step t - offset, or zeros where it has no such step."""
        if offset > 0:
            return self.slice(self.pad_steps(tensor, offset, 0), 0, -offset)
        return self.slice(self.pad_steps(tensor, 0, -offset), -offset, END) if offset else tensor

    def where(self, condition: str, yes: str, no: str | None = None) -> str:
        """Select by a condition held in floats. `no` defaults to zero."""
        return self.op("Where", self.op("Cast", condition, to=BOOL), yes, no or self.floats(0))

    def finish_body(self) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, self.fresh_name(), self.inputs, self.outputs)

    def finish_main(self) -> onnx.GraphProto:
        """The graph with its stored tensors, less all that no output needs."""
        needed, nodes = {output.name for output in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                body = [inner for attribute in node.attribute for inner in attribute.g.node]
                needed.update(name for reader in (node, *body) for name in reader.input)
        stored = [tensor for tensor in self.constants.tensors if tensor.name in needed]
        return helper.make_graph(nodes[::-1], "tnn", self.inputs, self.outputs, stored)

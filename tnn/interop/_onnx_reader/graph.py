"""An ONNX model's graphs, nested ones too, and the tensors that are constant in them."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tnn._errors import TNNError, printable, quoted, require
from tnn._model_file.atomic import as_path

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")  # The beginnings of their names.
_SHAPE_OPS = ("Shape", "Size")


def onnx_module(name: str = "onnx") -> Any:
    return require(name, "onnx", "Reading ONNX")


def read_model(source: Any) -> "Graph":
    """The main graph of a path or a ModelProto, with the model's own functions written out in it."""
    model = source if isinstance(source, onnx_module().ModelProto) else _load(as_path(source))
    if model.functions:
        inline = onnx_module("onnx.inliner").inline_local_functions
        try:
            model = inline(model)
        except Exception as error:  # The C++ library raises several kinds.
            raise TNNError(
                f"Cannot inline the ONNX model's functions: {printable(error)}. Export it without functions."
            ) from error
    return Graph(model.graph, model.opset_import, None)


def _load(path: os.PathLike[str]) -> Any:
    onnx = onnx_module()
    try:
        return onnx.load(path, format="protobuf")
    except Exception as error:  # Protobuf, the checker and the system each raise their own.
        raise TNNError(
            f"Cannot read {printable(path)} as an ONNX model: {printable(error)}. Check the path and the file."
        ) from error


class Graph:
    """The main graph, or a branch or body that the node `owner` runs."""

    def __init__(self, proto: Any, opsets: Any, owner: "Node | None") -> None:
        self.opsets, self.owner = opsets, owner
        self.inputs = [value.name for value in proto.input]
        self.outputs = [value.name for value in proto.output]
        self.stored = {tensor.name: tensor for tensor in proto.initializer}
        self.nodes = [Node(node, self) for node in proto.node]
        self.producers = {name: node for node in self.nodes for name in node.proto.output}

    def walk(self) -> Iterator["Node"]:
        """Every node in the model's order, each followed by those inside it."""
        for node in self.nodes:
            yield node
            for graph in node.graphs.values():
                yield from graph.walk()

    def tensor(self, name: str) -> "Tensor":
        """What a name means here. A nested graph also sees the tensors of those around it."""
        if self.owner is None or name in self.stored or name in self.producers or name in self.inputs:
            return Tensor(self, name)
        return self.owner.graph.tensor(name)


class Node:
    def __init__(self, proto: Any, graph: Graph) -> None:
        self.proto, self.graph = proto, graph
        # Another domain's operator may share a standard one's name, but not its meaning.
        self.op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.graphs = {a.name: Graph(a.g, graph.opsets, self) for a in proto.attribute if a.HasField("g")}

    @property
    def inputs(self) -> list["Tensor"]:
        """An input that is left out has the name ""."""
        return [self.graph.tensor(name) for name in self.proto.input]

    @property
    def attributes(self) -> dict[str, Any]:
        return {a.name: onnx_module().helper.get_attribute_value(a) for a in self.proto.attribute}


class Tensor(NamedTuple):
    graph: Graph  # The one that defines it.
    name: str

    @property
    def producer(self) -> Node | None:
        return None if self.name in self.graph.stored else self.graph.producers.get(self.name)

    @property
    def is_input(self) -> bool:
        """Whether its graph must be given it. An input with a stored default counts as stored."""
        return self.name in self.graph.inputs and self.name not in self.graph.stored

    def model_inputs(self) -> set[str]:
        """The inputs of the model whose values, not just whose shapes, can reach this tensor."""
        seen, pending = set(), [self]
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            node = tensor.graph.owner if tensor.is_input else tensor.producer
            if node and node.op not in _SHAPE_OPS:
                pending += node.inputs
                pending += [graph.tensor(name) for graph in node.graphs.values() for name in graph.outputs]
        return {tensor.name for tensor in seen if tensor.is_input and tensor.graph.owner is None}

    def constant(self) -> np.ndarray | None:
        """Its value, or None if that is not the same in every run."""
        needed, pending = set(), [self]
        while pending:
            if (tensor := pending.pop()) in needed or not tensor.name:
                continue
            needed.add(tensor)
            if tensor.name not in tensor.graph.stored:
                node = tensor.producer
                if node is None or node.graphs or node.op.startswith(_RANDOM_OPS):
                    return None
                pending += node.inputs
        evaluator = onnx_module("onnx.reference").ReferenceEvaluator
        model = _model_of(self, needed)
        try:
            return np.asarray(evaluator(model).run(None, {})[0])
        except Exception as error:  # Each operator fails in its own way.
            raise TNNError(
                f"Cannot work out the ONNX tensor {quoted(self.name)}: {printable(error)}. "
                "Export with constant folding."
            ) from error


def _model_of(result: Tensor, needed: set[Tensor]) -> Any:
    """A model with one flat graph that computes `result`."""
    onnx, graphs = onnx_module(), [result.graph]
    while graphs[0].owner:
        graphs.insert(0, graphs[0].owner.graph)

    def flat_name(tensor: Tensor) -> str:
        return tensor.name and f"{graphs.index(tensor.graph)}/{tensor.name}"

    flat, producers = onnx.GraphProto(name="constant"), {tensor.producer for tensor in needed}
    for node in (node for graph in graphs for node in graph.nodes if node in producers):
        flat.node.append(node.proto)
        flat.node[-1].input[:] = map(flat_name, node.inputs)
        flat.node[-1].output[:] = [flat_name(Tensor(node.graph, name)) for name in node.proto.output]
    for tensor in (tensor for tensor in needed if tensor.producer is None):
        flat.initializer.append(tensor.graph.stored[tensor.name])
        flat.initializer[-1].name = flat_name(tensor)
        if flat.initializer[-1].data_location == onnx.TensorProto.EXTERNAL:
            raise TNNError(
                f"The ONNX tensor {quoted(tensor.name)} lies in a separate file that was not loaded. "
                "Pass the model's path instead."
            )
    flat.output.append(onnx.helper.make_empty_tensor_value_info(flat_name(result)))
    return onnx.helper.make_model(flat, opset_imports=result.graph.opsets)

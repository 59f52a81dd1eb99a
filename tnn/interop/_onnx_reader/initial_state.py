"""Prove that a recurrent node's initial state is zero or is fed by the caller, since TNN's cells start from zero."""

from tnn._errors import TNNError
from tnn.interop._onnx_reader.graph import Node, Tensor, onnx_module

# What a state is made of, besides zeros: inputs of the model, or the node's own last state. None: anything else.
Origins = frozenset[Tensor] | None
_ZERO: Origins = frozenset()

_RESHAPING_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "CastLike"}
# These give only values that their first input holds.
_COPYING_OPS = _RESHAPING_OPS | {"Expand", "Tile", "Slice", "Split", "Transpose", "SplitToSequence", "SequenceAt"}
_COPYING_OPS |= {"Gather", "GatherElements", "GatherND"}
_ZERO_KEEPING_OPS = {"Neg", "Abs", "Relu", "Tanh", "ReduceSum", "ReduceMean"}
# The cell's port that each state goes to, its place among the node's inputs, and the outputs that hold its next value.
_STATES = {"initial_h": ("h_prev", 5, (0, 1)), "initial_c": ("c_prev", 6, (2,))}


def check_initial_states(node: Node, label: str, started_ports: set[str]) -> None:
    """`started_ports` are those of the cell's ports for which the network itself provides a first value."""
    inputs = node.inputs
    for role, (port, position, results) in _STATES.items():
        if position >= len(inputs) or not (state := inputs[position]).name:
            continue
        own = {Tensor(node.graph, name) for n, name in enumerate(node.proto.output) if n in results}
        if node.attributes.get("direction", b"forward") != b"forward":  # Going on from there is no one sequence.
            own = set()
        try:
            origins = _Tracer(own, {}).origins(state)
        except RecursionError:  # A damaged graph may hold a cycle.
            origins = None
        if origins is not None and not _is_the_data(origins - own, inputs[0]):
            continue
        if not state.model_inputs():
            raise TNNError(
                f"{label} has a stored {role} that is not provably zero, which a cell alone does not hold. Remove it "
                f"from the node, and wire it to {port} as a Parameter layer with a fallback connection."
            )
        if port not in started_ports:
            raise TNNError(
                f"{label} has an {role} that the model computes, but TNN's cell would start from zero. Compute it in "
                f"the network too, and give it to {port} with a fallback connection."
            )


def _is_the_data(fed: frozenset[Tensor], x: Tensor) -> bool:
    """A state that is cut from the sequence itself is no input that a caller could leave at zero."""
    sources = x.model_inputs() if fed else set()
    return bool(sources) and sources <= {tensor.name for tensor in fed}


class _Tracer:
    """Follows a state back. `own` holds the outputs that a loop may feed back to the node."""

    def __init__(self, own: set[Tensor], known: dict[Tensor, Origins]) -> None:
        self._own, self._known = own, known

    def origins(self, tensor: Tensor) -> Origins:
        if tensor not in self._known:
            self._known[tensor] = self._trace(tensor)
        return self._known[tensor]

    def _trace(self, tensor: Tensor) -> Origins:
        if tensor in self._own or (tensor.is_input and tensor.graph.owner is None):
            return frozenset([tensor])
        if tensor.is_input and tensor.graph.owner:
            return self._loop_input(tensor, tensor.graph.owner)
        if (value := tensor.constant()) is not None:
            return None if value.any() else _ZERO
        if (node := tensor.producer) is None:
            return None
        if node.op == "If":
            position = list(node.proto.output).index(tensor.name)
            results = [graph.tensor(name) for graph in node.graphs.values() for name in graph.outputs[position:][:1]]
            return self._any_of(results)
        origins = self._through(node)
        return None if origins and origins & self._own and node.op not in _RESHAPING_OPS else origins

    def _through(self, node: Node) -> Origins:
        inputs = node.inputs
        if node.op == "ConstantOfShape":
            value = node.attributes.get("value")
            return _ZERO if value is None or not onnx_module().numpy_helper.to_array(value).any() else None
        if node.op in _COPYING_OPS:
            return self._any_of(inputs[:1])
        if node.op in ("Concat", "Where"):
            return self._any_of(inputs[node.op == "Where" :])
        if node.op in _ZERO_KEEPING_OPS:
            return _ZERO if self._any_of(inputs[:1]) == _ZERO else None
        if node.op in ("Mul", "MatMul"):
            return _ZERO if _ZERO in map(self.origins, inputs) else None
        if node.op in ("Add", "Sub") and len(inputs) == 2:
            first, second = map(self.origins, inputs)
            return first if second == _ZERO else second if first == _ZERO and node.op == "Add" else None
        return None

    def _loop_input(self, tensor: Tensor, loop: Node) -> Origins:
        """A carried value is first what the loop was given, and later what its body gave."""
        body, given = tensor.graph, loop.inputs
        position = body.inputs.index(tensor.name)
        if loop.op == "Loop":  # Its first two inputs count the turns and end the loop; only the second is an output.
            result = position - 1 if position >= 2 else None
        else:
            result = position if position < len(given) - loop.attributes.get("num_scan_inputs", len(given)) else None
        if result is None or result >= len(body.outputs) or len(given) != len(body.inputs):
            return None
        if (first := self.origins(given[position])) is None:
            return None
        # By induction: suppose that it is the first value or the node's own state, and see that the body keeps it so.
        supposing = _Tracer(self._own, self._known | {tensor: first | self._own})
        later = supposing.origins(body.tensor(body.outputs[result]))
        return first | later if later is not None and later <= first | self._own else None

    def _any_of(self, tensors: list[Tensor]) -> Origins:
        found = [self.origins(tensor) for tensor in tensors]
        return None if not found or None in found else frozenset().union(*filter(None, found))

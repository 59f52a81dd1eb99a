"""The part of a step that depends on parameters and context alone. PyTorch runs it, once a call."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tnn.torch._attributes import Attributes
from tnn.torch._randomness import is_random
from tnn.torch._tracing import Trace


def is_number(node: fx.Node) -> bool:
    """It is a size, or follows from sizes."""
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


class Prelude:
    def __init__(self, trace: Trace, attributes: Attributes) -> None:
        self._trace = trace
        numbers = {id(tensor): number for number, tensor in enumerate(attributes.tensors)}
        self.held: dict[fx.Node, Tensor] = {}  # What each attribute was when it was traced.
        self.numbers: dict[fx.Node, int] = {}  # Where it is among a call's attributes, unless it is a constant.
        self.of_step: dict[fx.Node, frozenset[fx.Node]] = {}  # The other nodes, with the states that each depends on.
        self.learned: set[fx.Node] = set()
        self._orders: dict[tuple[fx.Node, ...], list[fx.Node]] = {}
        for node in trace.graph.graph.nodes:
            sources = [] if is_number(node) else node.all_input_nodes
            if node.op == "get_attr":
                tensor = self.held[node] = getattr(trace.graph, str(node.target))
                self.numbers |= {node: numbers[id(tensor)]} if id(tensor) in numbers else {}
                self.learned.update([node] * tensor.requires_grad)
            elif node in trace.xs or node in trace.state:
                self.of_step[node] = frozenset([node] if node in trace.state else ())
            elif is_random(node.target) or any(source in self.of_step for source in sources):
                self.of_step[node] = frozenset().union(*(self.of_step.get(source, ()) for source in sources))
            elif node in trace.contexts or not self.learned.isdisjoint(sources):
                self.learned.add(node)

    def before(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """These, and all that they need, in order."""
        if (key := tuple(nodes)) not in self._orders:
            needed = set(key)
            for node in reversed(self._trace.graph.graph.nodes):
                needed.update(node.all_input_nodes if node in needed and not is_number(node) else ())
            self._orders[key] = [node for node in self._trace.graph.graph.nodes if node in needed]
        return self._orders[key]

    def run(
        self, wanted: Iterable[fx.Node], tensors: Sequence[Tensor], contexts: Sequence[Tensor], rows: int
    ) -> dict[fx.Node, Any]:
        results: dict[fx.Node, Any] = dict(zip(self._trace.contexts, contexts, strict=False))
        for node in self.before(wanted):
            if node.op == "get_attr":
                results[node] = tensors[self.numbers[node]] if node in self.numbers else self.held[node]
            elif is_number(node):
                results[node] = self._trace.size(node.meta["val"], rows)
            elif callable(node.target):
                args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
                results[node] = node.target(*args, **kwargs)
        return results

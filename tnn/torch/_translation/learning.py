"""Which of a loop's results require a gradient. The record cannot tell, since all its state was made to."""

from torch import Tensor

from tnn.torch._translation.expressions import Expression
from tnn.torch._translation.graph import Graph

_ALWAYS = -1


class Learning:
    """For each result, the places in the state that it takes a gradient to."""

    def __init__(self, graph: Graph) -> None:
        sources = {old: frozenset([place]) for place, (old, _) in enumerate(graph.state) if old and old.learns}
        for each in graph.order:
            if each.learns and each not in sources:
                inputs = each.args["inputs"] if each.name == "own_gradient" else each.inputs
                sources[each] = frozenset().union(*(sources.get(own, ()) for own in inputs)) or frozenset([_ALWAYS])

        def of(each: Expression) -> frozenset[int]:
            return sources.get(each, frozenset([_ALWAYS] * each.learns))

        self._ys, self._state = list(map(of, graph.ys)), [of(new) for _, new in graph.state]

    def after(self, first: list[Tensor], keeps_first: bool) -> tuple[list[bool], list[bool]]:
        """Whether each output does, and each tensor of the last state."""
        learning = {_ALWAYS, *(place for place, tensor in enumerate(first) if tensor.requires_grad)}
        while more := {place for place, own in enumerate(self._state) if own & learning} - learning:
            learning |= more
        state = [bool(own & learning) or (keeps_first and place in learning) for place, own in enumerate(self._state)]
        return [bool(own & learning) for own in self._ys], state

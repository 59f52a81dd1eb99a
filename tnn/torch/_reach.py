"""What a gradient can get to. The rest gets None, as in PyTorch, and so no momentum and no weight decay."""

from collections.abc import Iterable

from tnn._primitives.by_row import Context
from tnn._primitives.dataflow import Dataflow
from tnn._primitives.parameters import ReadsParameters
from tnn._primitives.time import Carried, Input, SeedKey

Reach = tuple[set[object], ...]  # The keys of some inputs, state, contexts and weights.


def reach(flow: Dataflow, seeds: Iterable[SeedKey]) -> Reach:
    """A plan cannot tell: it merges products, whether or not each has a gradient."""
    seen = {flow.taps[key.tap] if isinstance(key, Carried) else flow.outputs[key] for key in seeds}
    stack = list(seen)
    while stack:
        sources = flow.gradient_sources(stack.pop())
        stack += set(sources) - seen
        seen.update(sources)
    kinds = [node.primitive for node in seen]
    return (
        {kind.key for kind in kinds if isinstance(kind, Input)},
        {tap for tap, node in flow.taps.items() if node in seen},
        {kind.key for kind in kinds if isinstance(kind, Context)},
        {own.name for kind in kinds if isinstance(kind, ReadsParameters) for own in kind.parameters if own.learned},
    )

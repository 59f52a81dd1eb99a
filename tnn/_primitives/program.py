"""A whole network's step, as values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tnn._primitives.value import Builder, Value

Key = str | int

# An input that the flags supply, and the tap through which a loss reads it at another step.
LABELLED = "<labelled>"


@dataclass
class Program:
    """Arguments never form a cycle: a shift names what it reads, and `taps` resolves the name."""

    builder: Builder
    outputs: dict[Key, Value] = field(default_factory=dict)
    taps: dict[str, Value] = field(default_factory=dict)
    ports: dict[str, Value] = field(default_factory=dict)
    # "assign" values, whose attr is the running statistic that takes their argument after a training chunk.
    updates: list[Value] = field(default_factory=list)

    def sources(self, value: Value) -> Sequence[Value]:
        return (self.taps[value.attr.tap],) if value.op == "shift" else value.args

    def ancestors(self, roots: Iterable[Value]) -> list[Value]:
        """The roots and all that they read, at any step, with arguments first."""
        seen = set(roots)
        stack = list(seen)
        while stack:
            for source in self.sources(stack.pop()):
                if source not in seen:
                    seen.add(source)
                    stack.append(source)
        return sorted(seen, key=lambda value: value.number)

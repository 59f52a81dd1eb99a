"""What the engine is given of a cell: the prelude's results, as weights and contexts, and the sizes of its tables."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx


class Weight(NamedTuple):
    node: fx.Node
    part: tuple[slice, slice, int] | None = None  # Some rows and columns, with rows this long.

    def of(self, tensor: Tensor) -> Tensor:
        if self.part is None:
            return tensor
        rows, columns, pitch = self.part
        matrix = tensor if tensor.shape[1:] == (pitch,) else tensor.reshape(-1, pitch)
        return (matrix if rows.stop - rows.start == len(matrix) else matrix[rows])[:, columns]


class ByRow(NamedTuple):
    node: fx.Node
    axis: int  # The one with the rows, which are taken to be its outer factor.
    order: list[int]  # Of a row's axes in memory.

    def of(self, tensor: Tensor, rows: int) -> Tensor:
        by_row = tensor.unflatten(self.axis, (rows, -1)).movedim(self.axis, 0)
        return by_row.permute(0, *(axis + 1 for axis in self.order))


@dataclass
class Givens:
    weights: dict[str, Weight] = field(default_factory=dict)
    contexts: dict[str, ByRow] = field(default_factory=dict)
    indices: dict[fx.Node, Tensor] = field(default_factory=dict)  # Their values are baked into the kernels.
    limits: dict[str, int] = field(default_factory=dict)  # For each port that is embedded, the table's rows.

    @property
    def nodes(self) -> list[fx.Node]:
        """Those that the prelude must work out."""
        weights = [weight.node for weight in self.weights.values()]
        return [*weights, *(context.node for context in self.contexts.values()), *self.indices]

    def has_same_indices(self, results: dict[fx.Node, Any]) -> bool:
        return all(torch.equal(results[node], baked) for node, baked in self.indices.items())

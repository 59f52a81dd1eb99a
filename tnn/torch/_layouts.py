"""A tensor on its way into the kernels and out again: rows first, padded, in their order of axes, and as floats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tnn._primitives.whole import LIMBS, joined, limbs_of
from tnn.torch._translation.expressions import Expression
from tnn.torch._translation.sizes import Sizes, factors_of


class Layout(NamedTuple):
    """Each method takes the axes that come first, such as the steps, as they are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    factors: tuple[int, ...]  # The shape, with an axis of its own for the rows and for each length.
    padded: tuple[int, ...]  # The same in the kernels.
    rows: int | None  # Which of those they are.
    row: tuple[int, ...]  # The shape of one row in the kernels,
    order: tuple[int, ...] = ()  # and the order of its axes in memory, unless that is the usual one.

    @staticmethod
    def of(each: Expression, sizes: Sizes) -> "Layout":
        factors = factors_of(sizes.axes[each])
        real, padded = (tuple(own.get(axis, axis.size) for axis in factors) for own in ({}, sizes.capacities))
        rows = factors.index(sizes.rows) if sizes.rows in factors else None
        return Layout(
            tuple(axis.size for axis in sizes.axes[each]), each.dtype, real, padded, rows, sizes.shape_in_kernels(each)
        )

    def ordered(self, order: Sequence[int]) -> "Layout":
        long = [axis for axis in order if self.row[axis] > 1]
        return self._replace(order=() if long == sorted(long) else tuple(order))

    @property
    def is_plain(self) -> bool:
        """Whether the kernels hold its elements in the same order."""
        return self.rows == 0 and not self.order and self.factors == self.padded

    def packed(self, tensor: Tensor, rows: int | None, *first: int) -> Tensor:
        """With the elements of (*first, rows, width), in any shape. With no `rows`, it is a weight."""
        if self.factors != self.padded:
            widths = [
                side
                for real, padded in zip(self.factors[::-1], self.padded[::-1], strict=True)
                for side in (0, padded - real)
            ]
            tensor = functional.pad(tensor.reshape(*first, *self.factors), widths)
        if rows and self.rows is None and rows > 1:
            tensor = tensor.reshape(*first, 1, -1).expand(*first, rows, -1)
        elif self.rows:
            tensor = tensor.reshape(*first, *self.padded).movedim(len(first) + self.rows, len(first))
        if self.order:
            tensor = tensor.reshape(-1, *self.row).permute(0, *(axis + 1 for axis in self.order))
        if self.dtype is torch.float32:
            return tensor
        if self.dtype is torch.bool or self.dtype.is_floating_point:
            return tensor.float()
        return torch.cat(limbs_of(tensor.reshape(*first, rows or 1, -1).long()), -1)

    def unpacked(self, tensor: Tensor, longest: int) -> Tensor:
        """From (*first, rows, width). What has no rows is the same in all, as far as the `longest` goes."""
        first, width = tensor.shape[:-2], math.prod(self.row)
        if tensor.shape[-1] > width:
            tensor = joined(*tensor.long().chunk(LIMBS, -1))
        if self.order:
            laid = tensor.view(-1, *(self.row[axis] for axis in self.order))
            tensor = laid.permute(0, *(self.order.index(axis) + 1 for axis in range(len(self.row)))).reshape(
                *first, -1, width
            )
        if self.rows is None:
            tensor = tensor[..., longest, :]
        elif self.rows:
            others = [size for axis, size in enumerate(self.padded) if axis != self.rows]
            tensor = tensor.reshape(*first, -1, *others).movedim(len(first), len(first) + self.rows)
        if self.factors != self.padded:
            tensor = tensor.reshape(*first, *self.padded)[tuple(map(slice, (*first, *self.factors)))]
        # To autograd it is then no view, so that detach_ works.
        return torch.ops.aten._unsafe_view.default(tensor.contiguous().to(self.dtype), (*first, *self.shape))

"""Matrices in bfloat16, or in int8 with a scale for each output. Arrays here are (outputs, terms)."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tnn._primitives.node import Node
from tnn._primitives.parameters import Gather, MatMul

BITS = {"float32": 32, "bfloat16": 16, "int8": 8}


class Lines(NamedTuple):
    """How a parameter is cut up into outputs: as rows of this width or, in each of some groups, as columns."""

    width: int
    groups: int | None = None

    def rounded(self, parameter: np.ndarray, bits: int) -> np.ndarray:
        if self.groups is None:
            return widened(*shrunk(parameter.reshape(-1, self.width), bits)).reshape(parameter.shape)
        columns = parameter.reshape(self.groups, -1, self.width).swapaxes(1, 2)
        return widened(*shrunk(columns, bits)).swapaxes(1, 2).reshape(parameter.shape)


class SmallWeights(NamedTuple):
    bits: int = 32
    names: frozenset[str] = frozenset()  # The parameters that have been rounded to those.


def matrices_among(nodes: Iterable[Node]) -> dict[str, Lines]:
    """The parameters that products and lookups read, where all agree on what an output is."""
    found: dict[str, set[Lines | None]] = defaultdict(set)
    for primitive in (node.primitive for node in nodes):
        if isinstance(primitive, Gather):
            found[primitive.parameter.name].add(Lines(primitive.parameter.shape[1]))
        elif isinstance(primitive, MatMul):
            bands, transposed, parts = primitive.matrix
            for parameter, start, rows, width, _ in bands:
                fits = rows * width == parameter.size if transposed else not (start % width or parameter.size % width)
                found[parameter.name].add(Lines(width, parts.groups if transposed else None) if fits else None)
    return {name: lines for name, own in found.items() if len(own) == 1 and (lines := next(iter(own)))}


def shrunk(matrix: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray | None]:
    """With the scales, for int8. To shrink what was widened gives the same again."""
    matrix = np.ascontiguousarray(matrix, np.float32)
    if bits == 32:
        return matrix, None
    if bits == 16:
        whole = matrix.view(np.uint32)
        return ((whole + (0x7FFF + (whole >> 16 & 1))) >> 16).astype(np.uint16), None  # To the nearest, ties to even.
    scales = np.abs(matrix).max(-1, keepdims=True) / np.float32(127)
    return np.rint(matrix / np.where(scales, scales, 1)).astype(np.int8), scales


def widened(small: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
    if small.dtype == np.uint16:
        return (small.astype(np.uint32) << 16).view(np.float32)
    return small if scales is None else small * scales

"""An export's `const` arrays: parameters, what follows from them alone, and the weights of products in panels."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from tnn._errors import TNNError, quoted
from tnn._plan.commands import Product
from tnn._plan.stores import Store
from tnn._primitives.small_weights import shrunk, widened

MOST_BYTES = 32 << 20  # A compiler needs about a second and 40 MB for each million numbers.
_PANEL, _PADDED_TO = 64, 16  # Columns, as in kernels/plain/products.c.
_NARROW = 8
_TYPES = {"float32": "float", "uint32": "uint32_t", "uint16": "uint16_t", "int8": "int8_t", "int32": "int32_t"}


class Matrix(NamedTuple):
    """The names of its arrays."""

    numbers: str
    scales: str | None
    bits: int


class Constants:
    """`values` gives all the numbers of a store that never changes. Matrices take `bits` if they lose nothing by it."""

    def __init__(self, values: Callable[[Store], np.ndarray], bits: int) -> None:
        self._values, self._bits = values, bits
        self._arrays: dict[Hashable, tuple[str, np.ndarray]] = {}
        self._matrices: dict[Hashable, list[Matrix]] = {}

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for _, array in self._arrays.values())

    def array(self, key: Hashable, numbers: np.ndarray) -> str:
        return self._arrays.setdefault(key, (f"constants{len(self._arrays)}", numbers.ravel()))[0]

    def of_store(self, store: Store) -> str:
        return self.array((store.space, store.offset), self._values(store))

    def table(self, store: Store, width: int) -> Matrix:
        """For lookups by row."""
        small, scales = self._small(self._values(store).reshape(-1, width))
        if small.dtype == np.float32:
            return Matrix(self.of_store(store), None, 32)
        numbers = self.array((store.offset, "small"), small)
        scaled = None if scales is None else self.array((store.offset, "scales"), scales)
        return Matrix(numbers, scaled, 8 * small.itemsize)

    def weights(self, product: Product) -> list[Matrix]:
        """For each group. Those of a narrow product lie as (width, depth), and have no bits."""
        runs = tuple((block.store.space, block.origin, block.size) for block in product.blocks)
        if (key := (runs, product.transposed, product.depth, product.width)) not in self._matrices:
            rows = [self._values(own.store)[own.start :][: own.size].reshape(-1, own.width) for own in product.blocks]
            groups = np.split(np.concatenate(rows), product.parts.groups)
            self._matrices[key] = [
                self._packed((key, number), own.T if product.transposed else own) for number, own in enumerate(groups)
            ]
        return self._matrices[key]

    def source(self) -> str:
        if self.size > MOST_BYTES:
            raise TNNError(
                f"The weights take {self.size / 2**20:,.0f} MB, and a C file is practical up to {MOST_BYTES >> 20} MB. "
                + ('Try weights="int8", or export' if self._bits > 8 else "Export")
                + " to ONNX."
            )
        return "".join(_declared(name, array) for name, array in self._arrays.values())

    def _small(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        with np.errstate(invalid="ignore"):
            small = shrunk(matrix, self._bits)
            return small if np.allclose(widened(*small), matrix, 1e-6, 0) else shrunk(matrix, 32)

    def _packed(self, key: Hashable, matrix: np.ndarray) -> Matrix:
        width, depth = matrix.shape
        if width <= _NARROW and depth >= _PADDED_TO:
            return Matrix(self.array(key, matrix), None, 0)
        small, scales = self._small(matrix)
        padding = -width % _PADDED_TO
        words = np.pad(small, [(0, padding), (0, -depth % (4 // small.itemsize))])
        if small.itemsize < 4:
            words = words.astype(words.dtype.newbyteorder("<")).view("<u4").astype(np.uint32)
        panels = np.concatenate([words[start : start + _PANEL].T.ravel() for start in range(0, width, _PANEL)])
        scaled = None if scales is None else self.array((key, "scales"), np.pad(scales[:, 0], (0, padding)))
        return Matrix(self.array(key, panels), scaled, 8 * small.itemsize)


def require_numbers(name: str, array: np.ndarray) -> None:
    if np.isnan(array).any():
        raise TNNError(f"The parameter {quoted(name)} holds NaN. Export a model from before its training diverged.")


def _declared(name: str, array: np.ndarray) -> str:
    if array.dtype == np.float32:
        texts = [f"{number:.8e}f" if number else "0" for number in array.tolist()]
        for place in np.flatnonzero(~np.isfinite(array)):
            texts[place] = "NO_NUMBER" if np.isnan(array[place]) else "-ENDLESS" if array[place] < 0 else "ENDLESS"
    else:
        texts = [f"{number}{'u' * (array.dtype == np.uint32)}" for number in array.tolist()]
    lines = ",\n".join(",".join(texts[start : start + 8]) for start in range(0, len(texts), 8))
    return f"static const {_TYPES[array.dtype.name]} {name}[{len(texts)}] ALIGNED = {{\n{lines}\n}};\n"

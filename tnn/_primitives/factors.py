"""Primitives that factorise small matrices, and solve with the factors. `ops` gives them their gradients."""

from tnn._primitives.node import Axis, NoDerivative, Work
from tnn._primitives.types import Type

LARGEST_MATRIX = 32


class OnMatrices(NoDerivative, listed=False):
    matrices: int
    size: int

    crosses, work = Axis.COLUMNS, Work.ROUTINE


class Cholesky(OnMatrices):
    """The lower factor, from the lower triangle. Its last element is NaN unless the matrix is positive definite."""

    def columns(self, *args: Type) -> int:
        return args[0].width


class FactorLu(OnMatrices):
    """L and U in one square, with partial pivoting. A row under it says which row each was swapped with."""

    def columns(self, *args: Type) -> int:
        return self.matrices * (self.size + 1) * self.size


class Solver(OnMatrices, listed=False):
    """From a factor of A and B, the X for which A @ X or, if `transposed`, A.T @ X is B."""

    width: int  # Of B.
    transposed: bool

    def columns(self, *args: Type) -> int:
        return args[1].width


class SolveLu(Solver):
    pass


class SolveTriangular(Solver):
    lower: bool

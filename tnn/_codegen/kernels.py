"""Kernels as data. Their signatures are written into the source from this, and calls are checked against it."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np


@dataclass(frozen=True)
class Type:
    element: str
    is_pointer: bool = False
    is_written: bool = False
    is_alone: bool = False  # Nothing that the kernel reads through it is written through another pointer.

    def declare(self, name: str) -> str:
        if not self.is_pointer:
            return f"{self.element} {name}"
        return f"__global {'const ' * (not self.is_written)}{self.element} *{'restrict ' * self.is_alone}{name}"

    def takes(self, value: object) -> bool:
        """For a pointer, a str names a space and an array is a table."""
        if self.is_pointer:
            return isinstance(value, str) or (isinstance(value, np.ndarray) and not self.is_written)
        return isinstance(value, Integral if self.element == "long" else Real)


LONG, FLOAT = Type("long"), Type("float")
READ, WRITTEN = Type("float", is_pointer=True), Type("float", is_pointer=True, is_written=True)
CHUNK = Type("int", is_pointer=True, is_alone=True)  # A feed.

Signature = tuple[tuple[str, Type], ...]


@dataclass(frozen=True)
class Kernel:
    """A library kernel has a name and files. A generated one has a body, and is named by its place in a module."""

    signature: Signature
    name: str = ""
    files: tuple[str, ...] = ()
    body: str = ""
    keeps_subnormals: bool = False

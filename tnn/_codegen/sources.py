"""Puts source together, from the files in kernels/ and from generated kernels."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from tnn._codegen.kernels import Kernel
from tnn._codegen.library import LIBRARY
from tnn._codegen.tiles import Tiles
from tnn._flags import Flag
from tnn._plan.layout import INPUTS, Control, OfRow
from tnn._primitives.whole import LIMB_BITS, Operation
from tnn._resources import KERNELS

_FOR_GENERATED = "whole.cl", "routines.cl"


class Module(NamedTuple):
    """Kernels that are compiled together."""

    kernels: tuple[Kernel, ...]

    @property
    def names(self) -> dict[Kernel, str]:
        return {kernel: kernel.name or f"generated{number}" for number, kernel in enumerate(self.kernels)}

    @property
    def keeps_subnormals(self) -> bool:
        return self.kernels[0].keeps_subnormals

    def source(self, tiles: Tiles, prelude: str) -> str:
        """`prelude` spells what differs by runtime: KERNEL, WORK_GROUP, WORK_GROUPS, PREFETCH, SIN and COS."""
        numbers = tiles.defines | {each.name: int(each) for each in (*Control, *OfRow, *Flag)} | {"INPUTS": INPUTS}
        numbers |= {"KEEPS_SUBNORMALS": 1} if self.keeps_subnormals else {}
        numbers |= {f"EXACT_{each.name}": int(each) for each in Operation} | {"LIMB_BITS": LIMB_BITS}
        parts = [f"#define {name} {number}\n" for name, number in numbers.items()]
        for kernel, name in self.names.items():
            arguments = ", ".join(kind.declare(argument) for argument, kind in kernel.signature)
            parts.append(f"#define ARGUMENTS_{name} {arguments}\n")
        parts += [prelude, *map(read_source, (*tiles.files, *(self.kernels[0].files or _FOR_GENERATED)))]
        parts += [f"\nKERNEL({name}) {kernel.body}\n" for kernel, name in self.names.items() if kernel.body]
        return "".join(parts)


def modules_for(kernels: Iterable[Kernel]) -> list[Module]:
    """The generated ones share a module. A library's is the same for every network, so it is compiled once."""
    distinct = dict.fromkeys(kernels)
    return [
        Module(tuple(kernel for kernel in (LIBRARY if files else distinct) if kernel.files == files))
        for files in dict.fromkeys(kernel.files for kernel in distinct)
    ]


@cache
def read_source(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")

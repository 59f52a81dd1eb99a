"""Puts a program's source together, from the files in kernels/ and from generated kernels."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

from tnn._backends.opencl.calls import Call
from tnn._backends.opencl.families import Family
from tnn._backends.opencl.tiles import Tiles
from tnn._plan.layout import INPUTS, Control
from tnn._resources import KERNELS

_SHARED = ["vectors.cl", "{}/team.cl", "chunk.cl", "math.cl", "random.cl", "axes.cl", "{}/tile.cl"]
_GPU_ONLY = ["gpu/narrow.cl", "gpu/held.cl"]
_LIBRARY = ["jobs.cl", "stores.cl", "optimizer.cl"]
_MACROS = {"CHUNK": "__global const int *chunk", "SPAN": "int4 span"}  # As in chunk.cl.


def opening(tiles: Tiles, defines: dict[str, int]) -> str:
    """What every program starts with."""
    numbers = tiles.defines | {control.name: int(control) for control in Control} | {"INPUTS": INPUTS} | defines
    lines = "".join(f"#define {name} {number}\n" for name, number in numbers.items())
    files = _SHARED + _GPU_ONLY * (tiles.family == "gpu")
    return lines + "".join(_read(name.format(tiles.family)) for name in files)


def names_for(calls: Sequence[Call]) -> dict[str, str]:
    """For the generated kernels' sources. Equal ones share a name."""
    generated = dict.fromkeys(call.kernel for call in calls if call.generated)
    return {source: f"generated{number}" for number, source in enumerate(generated)}


def source_of(family: Family, call: Call, names: dict[str, str]) -> str:
    """A generated kernel, or the whole library that a kernel lies in."""
    if call.parts:
        entry = f"\n#undef KERNEL\n#define KERNEL ENTRY\nKERNEL chain{call.kernel}\n"
        return _read("cpu/chain.cl") + call.parts + entry
    if call.generated:
        return f"\nKERNEL {names[call.kernel]}{call.kernel}\n"
    return _library(call.files or (*_LIBRARY, *family.library))


@lru_cache(maxsize=8)
def signatures(source: str) -> dict[str, dict[str, str]]:
    """For each kernel, its arguments' names and types, in order. Any pointer's type is "*"."""
    found = {}
    for kernel, arguments in re.findall(r"^KERNEL (\w+)\((.*?)\)", re.sub("//.*", "", source), re.M | re.S):
        declarations = [_MACROS.get(text.strip(), text) for text in arguments.split(",")]
        found[kernel] = {re.findall(r"\w+", text)[-1]: "*" if "*" in text else text.split()[0] for text in declarations}
    return found


@cache
def _library(files: tuple[str, ...]) -> str:
    return "".join(map(_read, files))


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")

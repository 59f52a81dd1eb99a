"""How a cell is refused: with what it does, the user's line, and a remedy."""

import linecache
import os
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch
from torch import fx

from tnn._errors import TNNError, printable

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_PYTORCH_LAYERS = os.path.join(_PYTORCH, "nn", "modules")

MIXES_ROWS = (
    "mixes rows, or picks some of them",
    "Keep the rows apart in the cell, and do that before or after the loop.",
)


class Location(NamedTuple):
    """A line of a cell, and perhaps the function of PyTorch's that it calls."""

    file: str
    line: int
    function: str = ""


class Refusal(TNNError):
    """A cell that cannot be fused, or not with the same results."""


def refusal(problem: str, remedy: str, location: Location | None = None) -> Refusal:
    """`problem` is a sentence without its full stop."""
    text = f"tnn.torch.fuse cannot run this cell: {problem}. {remedy}"
    if location:
        source = linecache.getline(location.file, location.line).strip()
        text += f"\n  {printable(location.file)}, line {location.line}" + f": {printable(source)}" * bool(source)
    return Refusal(text)


def refusal_of(node: fx.Node, problem: str, remedy: str) -> Refusal:
    """`problem` goes on from the operator's name."""
    location = location_of(node)
    name = str(getattr(node.target, "overloadpacket", node.name))
    if location and location.function.strip("_") not in ("", name.rpartition(".")[2].strip("_")):
        name += f" (from {location.function})"
    return refusal(f"{name} {problem}" if node.op == "call_function" else f"it {problem}", remedy, location)


def location_of(node: fx.Node) -> Location | None:
    return node.meta.get("custom", {}).get("location")


def users_location(innermost_first: Iterable[tuple[FrameType, int]], function: str = "") -> Location | None:
    """The user's own line in a cell's call or, if the whole cell is PyTorch's, that of its layer."""
    fallback = None
    for frame, line in innermost_first:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "one_step" and file.startswith(_OURS):  # Further out lie the loop's callers.
            break
        if not file.startswith((_OURS, _PYTORCH, "<frozen", "<string>", "<eval_with_key>")) and not _is_python(frame):
            return Location(file, line, function)
        if file.startswith(_PYTORCH_LAYERS) and frame.f_code.co_name == "forward":
            fallback = fallback or Location(file, line, function)
    return fallback


def _is_python(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("contextlib", "functools")

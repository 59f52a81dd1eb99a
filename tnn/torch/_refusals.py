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


class Site(NamedTuple):
    """A line of a cell, and perhaps the function of PyTorch's that it calls."""

    file: str
    line: int
    function: str = ""


class Refusal(TNNError):
    """A cell that cannot be fused, or not with the same results."""


def refusal(problem: str, remedy: str, site: Site | None = None) -> Refusal:
    """`problem` is a sentence without its full stop."""
    text = f"tnn.torch.fuse cannot run this cell: {problem}. {remedy}"
    if site:
        source = linecache.getline(site.file, site.line).strip()
        text += f"\n  {printable(site.file)}, line {site.line}" + f": {printable(source)}" * bool(source)
    return Refusal(text)


def refusal_of(node: fx.Node, problem: str, remedy: str) -> Refusal:
    """`problem` goes on from the operator's name."""
    site = site_of(node)
    name = str(getattr(node.target, "overloadpacket", node.name))
    if site and site.function.strip("_") not in ("", name.rpartition(".")[2].strip("_")):
        name += f" (from {site.function})"
    return refusal(f"{name} {problem}" if node.op == "call_function" else f"it {problem}", remedy, site)


def site_of(node: fx.Node) -> Site | None:
    return node.meta.get("custom", {}).get("site")


def users_site(innermost_first: Iterable[tuple[FrameType, int]], function: str = "") -> Site | None:
    """The user's own line in a cell's call or, if the whole cell is PyTorch's, that of its layer."""
    fallback = None
    for frame, line in innermost_first:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "one_step" and file.startswith(_OURS):  # Further out lie the loop's callers.
            break
        if not file.startswith((_OURS, _PYTORCH, "<frozen", "<string>", "<eval_with_key>")) and not _is_python(frame):
            return Site(file, line, function)
        if file.startswith(_PYTORCH_LAYERS) and frame.f_code.co_name == "forward":
            fallback = fallback or Site(file, line, function)
    return fallback


def _is_python(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("contextlib", "functools")

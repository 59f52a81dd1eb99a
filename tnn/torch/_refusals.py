"""How a cell is refused: with all that is in the way, each with the user's line and a remedy."""

import linecache
import os
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from tnn._errors import TNNError, printable

_OURS, _PYTORCH, _NUMPY = (
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__, np.__file__)
)
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_PYTORCH_LAYERS = os.path.join(_PYTORCH, "nn", "modules")

OTHERWISE = "Write it with other operators, or move it out of the loop."


class Location(NamedTuple):
    """A line of a cell, and perhaps the function of PyTorch's that it calls."""

    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{printable(self.file)}, line {self.line}" + f": {printable(source)}" * bool(source)


class Obstacle(NamedTuple):
    problem: str  # A sentence with no full stop.
    remedy: str
    location: Location | None = None

    def __str__(self) -> str:
        return f"- {self.problem}. {self.remedy}" + (f"\n  {self.location}" if self.location else "")


class Refusal(TNNError):
    """A cell that TNN cannot fuse with the same results."""

    @property
    def reason(self) -> str:
        return "these limits of TNN's are in the way:\n" + str(self).partition("\n")[2]

    @staticmethod
    def of(obstacles: Iterable[Obstacle]) -> "Refusal":
        opening = "tnn.torch.fuse cannot run this cell as its loop would. These are limits of TNN's:"
        return Refusal("\n".join([opening, *dict.fromkeys(map(str, obstacles))]))


class Lacking(Exception):
    """What TNN has no rule for: an operator's option, or something that an `autograd.Function`'s backward does."""


@cache
def is_library(file: str) -> bool:
    """Whether it is Python's, PyTorch's, NumPy's or ours, and so no part of the user's cell."""
    is_pythons = file.startswith(_PYTHON) and "site-packages" not in file and "dist-packages" not in file
    return is_pythons or file.startswith((_OURS, _PYTORCH, _NUMPY, "<frozen"))


def is_users(frame: FrameType) -> bool:
    return is_users_code(frame.f_code, frame.f_globals)


def is_users_code(code: CodeType, scope: dict[str, Any]) -> bool:
    """Code that a library makes as it runs, such as a dataclass's, has no file."""
    module = str(scope.get("__name__"))
    return not (is_library(code.co_filename) or module.startswith(("namedtuple_", "tnn.", "torch.")))


def users_location(frame: FrameType | None, outermost: CodeType | None, function: str = "") -> Location | None:
    """The user's own line within a call of `outermost` or, if all of it is PyTorch's, that of its layer."""
    fallback = None
    while frame and frame.f_code is not outermost:
        location = Location(frame.f_code.co_filename, frame.f_lineno, function)
        if is_users(frame):
            return location
        if location.file.startswith(_PYTORCH_LAYERS) and frame.f_code.co_name == "forward":
            fallback = fallback or location
        frame = frame.f_back
    return fallback

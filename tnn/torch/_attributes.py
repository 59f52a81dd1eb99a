"""What a cell holds. A trace has its plain values baked in, so each call looks whether they are still the same."""

import dis
import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from tnn._errors import quoted
from tnn.torch._refusals import Site, refusal

_PLAIN = bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_MAKE_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm  # PyTorch's hooks that work a weight out at each call.
_SKIPPED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_SKIPPED |= {"_flat_weights", "_flat_weight_refs"}  # nn.LSTM's copies of its parameters.
_LONGEST = 1000  # Of a container or an array that is looked into.
_DEEPEST = 2  # Objects within objects, modules aside.


class Attributes:
    """The cell's and its submodules' attributes, and the plain globals and class attributes that their code names."""

    def __init__(self, cell: nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self.names: list[str] = []
        self.values: list[Any] = []  # For each name. They stay alive, so their ids stay theirs.
        self._described: list[Hashable] = []
        self._numbers: dict[int, int] = {}
        self._holders: list[Any] = []
        self._visit("the cell", cell, 0)
        self.key = tuple(self._described)

    def name_of(self, tensor: torch.Tensor) -> str:
        named = (name for name, own in self.modules[0].named_parameters() if own is tensor)
        return next(named, None) or next(n for n, own in zip(self.names, self.values, strict=True) if own is tensor)

    def first_difference(self, other: "Attributes", same_tensors: bool = False) -> str | None:
        """The name of an attribute that differs."""
        mine, theirs = (zip(each.names, each.key, each.values, strict=True) for each in (self, other))
        for (name, description, value), (other_name, other_description, other_value) in zip(mine, theirs, strict=False):
            is_replaced = same_tensors and isinstance(value, torch.Tensor) and value is not other_value
            if name != other_name:
                return name if name not in other.names else other_name
            if is_replaced or (description,) != (other_description,):  # In a tuple, a NaN equals itself.
                return name
        extra = self.names[len(other.names) :] + other.names[len(self.names) :]
        return extra[0] if extra else None

    def refuse_hooks(self) -> None:
        for module in self.modules:
            for hook in (hook for kind in _HOOKS for hook in getattr(module, kind).values()):
                if not isinstance(hook, _MAKE_WEIGHTS):
                    code = getattr(hook, "__code__", None)
                    raise refusal(
                        f"{type(module).__name__} has a hook, which would not be called at each step",
                        "Remove it, or put it on the module that fuse returns.",
                        code and Site(code.co_filename, code.co_firstlineno),
                    )

    @contextmanager
    def kept_as_they_are(self) -> Iterator[None]:
        """Refuse a cell that changes them within the block, and put them back whatever happens."""
        copies = [holder.copy() for holder in self._holders]
        try:
            yield
            changed = Attributes(self.modules[0]).first_difference(self, same_tensors=True)
        finally:
            for holder, copy in zip(self._holders, copies, strict=True):
                holder.clear()
                (holder.extend if isinstance(holder, list | deque) else holder.update)(copy)
        if changed:
            raise refusal(
                f"it keeps state in its attribute {quoted(changed)}, which changes as it runs",
                "Take that in as part of the state and return it, or return it as an output.",
                _assignment(self.modules, changed),
            )

    def _visit(self, name: str, value: Any, depth: int) -> None:
        self.names.append(name)
        self.values.append(value)
        if isinstance(value, _PLAIN):
            self._described.append(value)
        elif id(value) in self._numbers:
            self._described.append(("as before", self._numbers[id(value)]))
        else:
            self._numbers[id(value)] = len(self._described)
            self._look_into(name, value, depth)

    def _look_into(self, name: str, value: Any, depth: int) -> None:
        describe = self._described.append
        if isinstance(value, torch.Tensor):
            describe((value.shape, value.dtype, value.is_cpu, value.requires_grad))
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            describe((type(value), *(len(getattr(value, kind)) for kind in _HOOKS)))
            self.modules.append(value)
            self._holders.append(own := vars(value))
            for key, item in own.items():
                if key not in _SKIPPED and not (isinstance(item, torch.Tensor) and _is_made_by_a_hook(value, key)):
                    self._visit(key, item, depth)
            for key, read in _named_outside(type(value)):  # type: ignore[arg-type]
                self._visit(key, read(), _DEEPEST - 1)
        elif isinstance(value, dict | list | tuple | deque) and len(value) <= _LONGEST:
            describe(dict if isinstance(value, dict) else len(value))
            self._holders += [] if isinstance(value, tuple) else [value]
            for place, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit(place if isinstance(place, str) else name, item, depth)
        elif isinstance(value, np.ndarray) and value.size <= _LONGEST:
            describe(value.tobytes())
        elif depth < _DEEPEST and hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
            describe(repr(type(value)))
            self._visit(name, vars(value), depth + 1)
        else:
            describe((id(value), len(value) if isinstance(value, dict | list | set | deque) else 0))


def _is_made_by_a_hook(module: nn.Module, name: str) -> bool:
    return f"{name}_orig" in module._parameters or f"{name}_g" in module._parameters


def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__[:-1] if not base.__module__.startswith(("torch.", "tnn."))]


def _functions(kind: type) -> list[FunctionType]:
    """All but the constructor."""
    members = [member for base in _users_classes(kind) for name, member in vars(base).items() if name != "__init__"]
    plain = (getattr(member, "fget", getattr(member, "__func__", member)) for member in members)
    return [inspect.unwrap(function) for function in plain if isinstance(function, FunctionType)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


@lru_cache(maxsize=256)
def _named_outside(kind: type) -> list[tuple[str, Callable[[], Any]]]:
    """A class's attributes, and the globals and closures of its methods and of the functions that those call."""
    found: dict[tuple[int, str], Callable[[], Any]] = {}
    for base in _users_classes(kind):
        found |= {(id(base), name): partial(getattr, base, name, None) for name in vars(base) if name[:2] != "__"}
    functions = _functions(kind)
    for function in functions:
        instructions = (each for code in _codes(function.__code__) for each in dis.get_instructions(code))
        names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
        reads = {(id(function.__globals__), name): partial(function.__globals__.get, name) for name in names}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                cell.cell_contents  # noqa: B018
                reads[id(cell), name] = partial(getattr, cell, "cell_contents")
        for key, read in reads.items():
            value = read()
            if isinstance(value, FunctionType) and value.__globals__ is function.__globals__ and key not in found:
                functions.append(value)
            found[key] = read
    return [(name, read) for (_, name), read in found.items() if not _is_code(read())]


def _is_code(value: Any) -> bool:
    return isinstance(value, ModuleType | property | type) or (callable(value) and not isinstance(value, nn.Module))


def _assignment(modules: list[nn.Module], name: str) -> Site | None:
    """A line that assigns the attribute or, failing that, one that names it."""
    mentions = [
        (not each.opname.startswith("STORE"), function.__name__ != "forward", Site(code.co_filename, line))
        for kind in dict.fromkeys(map(type, modules))
        for function in _functions(kind)
        for code in _codes(function.__code__)
        for each in dis.get_instructions(code)
        if each.argval == name and each.positions and (line := each.positions.lineno)
    ]
    return min(mentions)[2] if mentions else None

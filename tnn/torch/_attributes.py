"""What a cell holds. A trace has its plain values baked in, so each call looks whether they are still the same."""

import logging
import operator
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from tnn._errors import quoted
from tnn.torch import _code
from tnn.torch._refusals import Location, refusal
from tnn.torch._wrapper import Wrapper

_PLAIN = bool, int, float, complex, str, bytes, type(None), range, np.generic, torch.dtype, torch.device
_CODE = FunctionType, type, ModuleType, MethodType, BuiltinMethodType, staticmethod, classmethod, partial
_WRAPPED = "__self__", "__func__", "func", "args", "keywords"  # What a method or a partial is made of.
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_MAKE_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm  # PyTorch's hooks that work a weight out at each call.
_SKIPPED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_SKIPPED |= {"_flat_weights", "_flat_weight_refs"}  # nn.LSTM's copies of its parameters.
_LONGEST = 1000  # Of a container that is looked into,
_LARGEST = 1 << 20  # and of an array.
_DEEPEST = 2  # Of objects within objects, modules aside. Deeper down, only attributes that some code names count.


class Attributes:
    """The cell's and its submodules' attributes, and all that their code can reach by name."""

    def __init__(self, cell: nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self.names: list[str] = []
        self.values: list[Any] = []  # For each name. They stay alive, so their ids stay theirs.
        self._described: list[Hashable] = []
        self._numbers: dict[int, int] = {}
        self._holders: list[Any] = []
        self.words: set[str] = set()  # The names in that code.
        self._unread: list[tuple[Any, set[str]]] = []  # Objects, with their attributes that no code has named yet.
        self._visit("the cell", cell, 0)
        while named := [(own, name, rest) for own, rest in self._unread for name in sorted(rest & self.words)]:
            for own, name, rest in named:
                rest.remove(name)
                self._visit(name, getattr(own, name, None), _DEEPEST)
        self.key = *self._described, tuple(self.names)

    def name_of(self, tensor: torch.Tensor) -> str:
        named = (name for name, own in self.modules[0].named_parameters() if own is tensor)
        return next(named, None) or next(n for n, own in zip(self.names, self.values, strict=True) if own is tensor)

    def change_of(self, tensor: torch.Tensor) -> tuple[str, str]:
        """The problem with changing it in place, and the remedy."""
        name = f" {self.name_of(tensor)}" if any(own is tensor for own in self.tensors) else ""
        return f"keeps state in the attribute{name}", "Take that in as part of the state, and return it."

    def first_difference(self, other: "Attributes", same_tensors: bool = False) -> str | None:
        """The name of an attribute that differs."""
        mine, theirs = (zip(each.names, each._described, each.values, strict=True) for each in (self, other))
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
                        code and Location(code.co_filename, code.co_firstlineno),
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
                _put_back(holder, copy)
        if changed:
            raise refusal(
                f"it keeps state in its attribute {quoted(changed)}, which changes as it runs",
                "Take that in as part of the state and return it, or return it as an output.",
                _code.assignment((own for own in self.values if isinstance(own, FunctionType)), changed),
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
            if nn.parameter.is_lazy(value):
                raise refusal(f"its {quoted(name)} is lazy, and has no shape yet", "Call the cell itself once first.")
            describe((value.shape, value.dtype, value.is_cpu, value.requires_grad))
            self.tensors.append(value)
        elif isinstance(value, Wrapper):
            raise refusal(f"{quoted(name)} holds a fused module", "Fuse only the outer cell.")
        elif isinstance(value, nn.Module):
            describe((type(value), *(len(getattr(value, kind)) for kind in _HOOKS)))
            self.modules.append(value)
            own = vars(value)
            self._holders += [own, own["_flat_weights"]] if "_flat_weights" in own else [own]
            for key, item in own.items():
                if key not in _SKIPPED and not (isinstance(item, torch.Tensor) and _is_made_by_a_hook(value, key)):
                    self._visit(key, item, depth)
            self._visit(name, type(value), depth)
        elif isinstance(value, dict | list | tuple | deque) and len(value) <= _LONGEST:
            describe(tuple(value) if isinstance(value, dict) else len(value))
            self._holders += [] if isinstance(value, tuple) else [value]
            for place, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._visit(place if isinstance(place, str) else name, item, depth)
        elif isinstance(value, set | frozenset) and len(value) <= _LONGEST:
            describe(frozenset(value))
        elif isinstance(value, np.ndarray) and value.size <= _LARGEST:
            describe((value.shape, value.dtype, zlib.crc32(value.tobytes())))
        elif isinstance(value, _CODE):
            self._look_into_code(name, value)
        elif depth < _DEEPEST and hasattr(value, "__dict__") and not isinstance(value, logging.Logger):
            describe(None)
            self._visit(name, vars(value), depth + 1)
            self._visit(name, type(value), depth)
        else:
            describe((id(value), len(value) if isinstance(value, dict | list | set | deque) else 0))
            slots = {key for key, member in _code.members(type(value)) if isinstance(member, MemberDescriptorType)}
            self._unread.append((value, slots | set(getattr(value, "__dict__", ()))))
            self._visit(name, type(value), depth)

    def _look_into_code(self, name: str, value: Any) -> None:
        parts: Iterable[tuple[str, Any]] = ()
        depth = _DEEPEST - 1
        if isinstance(value, FunctionType):
            self._described.append(id(value.__code__))
            self.words |= _code.words(value.__code__)
            parts = _code.named_outside(value)
        elif isinstance(value, type):
            self._described.append(value)
            parts = _code.members(value)
        elif isinstance(value, ModuleType):
            self._described.append(value)
            self._unread += [(value, set(vars(value)))] if _code.is_users(value) else []
        else:
            self._described.append(getattr(value, "__name__", None))
            parts, depth = ((name, getattr(value, key)) for key in _WRAPPED if hasattr(value, key)), _DEEPEST
        for key, part in parts:
            self._visit(key, part, depth)


def _put_back(holder: Any, copy: Any) -> None:
    """It is never empty meanwhile, since another thread may be reading it."""
    if isinstance(holder, dict):
        for key in holder.keys() - copy.keys():
            del holder[key]
        holder.update({key: value for key, value in copy.items() if key not in holder or holder[key] is not value})
    elif len(holder) != len(copy) or not all(map(operator.is_, holder, copy)):
        holder.clear()
        holder.extend(copy)


def _is_made_by_a_hook(module: nn.Module, name: str) -> bool:
    return f"{name}_orig" in module._parameters or f"{name}_g" in module._parameters

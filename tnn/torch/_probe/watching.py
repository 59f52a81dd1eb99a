"""What a step changes in Python: attributes, items, closures and globals.

What it *reads* needs no watching, since that shows in the record. A watch looks at all that the cell holds, and follows
the attributes and globals that its code names.
"""

import array
import dis
import inspect
import io
import numbers
import operator
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tnn.torch._refusals import Location, is_library

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
_MOST_FOLLOWED = 1000  # Items of one container.
_MOST_VETTED = 1024
_EVERY_MODULES = frozenset(vars(nn.Module()))
_HELD_BY_MODULES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
_PLAIN = str, bytes, numbers.Number, range, np.generic, np.ufunc, CodeType, NoneType
_HEAP_TYPE = 1 << 9  # The flag of a class that is written in Python.
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_once_a_type: Any = cache  # mypy does not take a class for hashable.


@dataclass
class Code:
    """The user's code that a cell has been seen to run."""

    scopes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # With its globals.
    names: set[str] = field(default_factory=set)
    vetted: dict[Hashable, None] = field(default_factory=dict)  # The sights from which a step was inspected and passed.
    _places: set[tuple[str, int]] = field(default_factory=set)  # A rewritten copy starts where the original does.
    _methods: dict[type, list[FunctionType]] = field(default_factory=dict)

    def add(self, code: CodeType, scope: dict[str, Any]) -> None:
        self.scopes[code] = scope
        self.names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        self._places.add((code.co_filename, code.co_firstlineno))
        self._methods.clear()

    def has_run(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return bool(code and (code.co_filename, code.co_firstlineno) in self._places)

    def vet(self, watches: Iterable["Watch"]) -> None:
        self.vetted.update(dict.fromkeys(watch.sight for watch in watches))
        while len(self.vetted) > _MOST_VETTED:
            del self.vetted[next(iter(self.vetted))]

    def methods_of(self, kind: type) -> list[FunctionType]:
        """Those of the class's own that have run."""
        if kind not in self._methods:
            parts = (getattr(own, "fget", own) for base in _users_classes(kind) for own in vars(base).values())
            decorated = [own for own in parts if isinstance(own, FunctionType | staticmethod | classmethod)]
            functions = (each for own in decorated for each in (own, inspect.unwrap(own)))  # type: ignore[arg-type]
            self._methods[kind] = list(filter(self.has_run, functions))  # type: ignore[arg-type]
        return self._methods[kind]


@dataclass(frozen=True, eq=False)
class Slot:
    """A place that holds one value."""

    holder: Any
    key: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        if isinstance(self.holder, list | deque):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        try:
            return vars(self.holder)[self.key] if isinstance(self.holder, type) else getattr(self.holder, self.key)
        except (KeyError, AttributeError, ValueError):
            return MISSING

    def put(self, value: Any) -> None:
        if isinstance(self.holder, dict | list | deque):
            delete, assign = operator.delitem, operator.setitem
        else:
            delete, assign = delattr, setattr  # type: ignore[assignment]
        if value is not MISSING:
            assign(self.holder, self.key, value)
        elif self.get() is not MISSING:
            delete(self.holder, self.key)


class Change(NamedTuple):
    name: object
    slot: Slot | None = None  # None if it is no assignment, as when a list grows.
    before: Any = None
    grown: Any = None  # A list that was only appended to. Then `before` is the length that it had.


class Watch:
    """A picture of all that a step could change, taken before it runs.

    Its `sight` has all in there that could send the step another way: plain values, types, code and shapes.
    """

    def __init__(self, roots: Iterable[Any], code: Code, left_out: Iterable[int] = ()) -> None:
        self._left_out = frozenset(left_out)  # The ids of what it does not look into.
        self.iterators: dict[object, None] = {}  # The names of those that its code could move on.
        self.scripts: dict[object, torch.jit.ScriptModule] = {}  # Their attributes are out of sight.
        self.tensors: dict[int, Tensor] = {}
        self._roots, self._code = (*roots, *_GLOBAL_HOOKS), code
        self._containers: dict[int, tuple[object, Any, Any]] = {}  # A name, the container and a copy.
        self._slots: dict[Slot, tuple[object, Any]] = {}
        self._namespaces: dict[int, tuple[Any, Any, set[str]]] = {}  # Classes and modules, with the names they had.
        self._opaque: dict[int, tuple[object, Any, bytes]] = {}
        self._look()
        self.sight = tuple(self._sight)

    @property
    def has_learned(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors.values())

    def location_of(self, name: object) -> Location | None:
        """A line that assigns to this name, or else one that reads it: the last, as a first may only start it off."""
        scopes = self._code.scopes
        uses = [(code, each) for code in scopes for each in [*dis.get_instructions(code)][::-1] if each.argval == name]
        for code, use in sorted(uses, key=lambda use: not use[1].opname.startswith("STORE")):
            return Location(code.co_filename, (use.positions and use.positions.lineno) or code.co_firstlineno)
        return None

    def add(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Before that code runs."""
        if code not in self._code.scopes:
            self._code.add(code, scope)
            self._look()

    def add_item(self, container: Any, item: Any) -> None:
        """Before the step uses it. A long container's items are not all followed."""
        if len(container) > _MOST_FOLLOWED and not isinstance(item, Tensor) and _way_to_look(type(item)):
            self._roots += (item,)
            self._look()

    def copy_of(self, container: Any) -> Any:
        """As it was, or None if it is new or out of sight."""
        return self._containers.get(id(container), [None])[-1]

    def changes(self) -> Iterator[Change]:
        for name, now, then in self._containers.values():
            if isinstance(now, dict):
                if len(now) != len(then) or not all(map(operator.is_, now.values(), then.values())):
                    for key in (key for key in then | now if now.get(key, MISSING) is not then.get(key, MISSING)):
                        yield Change(key if isinstance(key, str) else name, Slot(now, key), then.get(key, MISSING))
            elif type(now) is list and len(now) > len(then) and all(map(operator.is_, now, then)):
                yield Change(name, None, len(then), now)
            elif len(now) != len(then) or (isinstance(now, set) and now != then):
                yield Change(name)
            elif not isinstance(now, set) and not all(map(operator.is_, now, then)):
                pairs = enumerate(zip(now, then, strict=True))
                yield from (Change(name, Slot(now, key), old) for key, (new, old) in pairs if new is not old)
        for slot, (name, before) in self._slots.items():
            if slot.get() is not before:
                yield Change(name, slot, before)
        for holder, own, names in self._namespaces.values():
            yield from (Change(name, Slot(holder, name), MISSING) for name in (own.keys() - names) & self._code.names)
        yield from (Change(name) for name, value, before in self._opaque.values() if _bytes_of(value) != before)

    def undo(self) -> None:
        for _, slot, before, _ in list(self.changes()):
            if slot:
                slot.put(before)
        for _, now, then in self._containers.values():
            if not isinstance(now, dict) and len(now) != len(then):
                now.clear()
                now.update(then) if isinstance(now, set) else now.extend(then)
        for _, value, before in self._opaque.values():
            if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.tobytes() != before:
                value[...] = np.frombuffer(before, value.dtype).reshape(value.shape)

    def _look(self) -> None:
        """A later look goes through what it has seen as that was, and so finds nothing that the step has made."""
        self._sight: list[Any] = []
        self._waiting: list[tuple[object, Any]] = [("its arguments", root) for root in self._roots]
        for code, scope in self._code.scopes.items():
            self._named(scope, (name for name in code.co_names if name in scope or name in _stored_globals(code)))
        seen, waiting, sight = set(self._left_out), self._waiting, self._sight
        while waiting:
            name, value = waiting.pop()
            look = _way_to_look(kind := type(value))
            sight.append(kind if look else value)
            if look and id(value) not in seen:
                seen.add(id(value))
                look(self, name, value)

    def _named(self, holder: Any, names: Iterable[str], called: object = None) -> None:
        for name in names:
            slot = Slot(holder, name)
            self._waiting.append(self._slots.setdefault(slot, (called or name, slot.get())))

    def _tensor(self, name: object, tensor: Tensor) -> None:
        self.tensors.setdefault(id(tensor), tensor)
        if not is_lazy(tensor):
            self._sight.append((tensor.shape, tensor.dtype, tensor.requires_grad))
        self._attributes(name, vars(tensor))

    def _container(self, name: object, container: Any) -> None:
        if isinstance(container, dict | list | set | deque) and id(container) not in self._containers:
            kind: Any = next((own for own in (dict, set) if isinstance(container, own)), list)
            self._containers[id(container)] = name, container, kind(container)
        container = container if isinstance(container, tuple) else self.copy_of(container)
        if len(container) <= _MOST_FOLLOWED:
            items = container.values() if isinstance(container, dict) else container
            self._waiting += [(name, item) for item in items]

    def _attributes(self, name: object, own: dict[str, Any], left_out: frozenset[str] = frozenset()) -> dict[str, Any]:
        own = self._containers.setdefault(id(own), (name, own, dict(own)))[2]
        self._waiting += [(key, own[key]) for key in own.keys() & self._code.names - left_out]
        return own

    def _instance(self, name: object, value: Any) -> None:
        code, own, is_module = self._code, getattr(value, "__dict__", None), isinstance(value, nn.Module)
        if isinstance(own, dict):
            own = self._attributes(name, own, _EVERY_MODULES if is_module else frozenset())
            if is_module or code.methods_of(type(value)):  # It may work an attribute's name out.
                unnamed = own.keys() - _EVERY_MODULES - code.names
                self._waiting += [(key, own[key]) for key in unnamed if _may_hold_state(type(own[key]))]
            self._waiting += [(key, own[key]) for key in (_HELD_BY_MODULES if is_module else ["_data"]) if own.get(key)]
        if isinstance(value, dict | list | tuple):
            self._container(name, value)
        if isinstance(value, Iterator) and ("next" in code.names or not isinstance(value, io.IOBase)):
            self.iterators[name] = None
        if isinstance(value, torch.jit.ScriptModule):
            self.scripts[name] = value
        self._sight.append(is_module and value.training)
        self._named(value, code.names.intersection(_slots_of(type(value))))
        self._waiting.append((name, type(value)))

    def _class(self, name: object, kind: type) -> None:
        self._sight.append(kind)
        self._waiting += [(name, method) for method in self._code.methods_of(kind)]
        for base in _users_classes(kind):
            own = vars(base)
            self._namespaces.setdefault(id(base), (base, own, set(own)))
            self._named(base, own.keys() & self._code.names)

    def _module(self, name: object, module: ModuleType) -> None:
        own = vars(module)
        if module.__name__.startswith("numpy"):  # For its generator.
            self._waiting += [(key, own[key]) for key in own.keys() & self._code.names]
        elif not is_library(own.get("__file__") or "<frozen>") or module.__spec__ is None:
            self._namespaces.setdefault(id(module), (own, own, set(own)))
            self._named(own, own.keys() & self._code.names)

    def _function(self, name: object, function: FunctionType) -> None:
        code = function.__code__
        self._sight.append(code)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._named(cell, ["cell_contents"], variable)
        if self._code.has_run(function):
            self._waiting += (name, function.__defaults__), (name, function.__kwdefaults__), (name, vars(function))

    def _bound(self, name: object, method: Any) -> None:
        parts = "__self__", "__func__", "func", "args", "keywords"
        self._waiting += [(name, getattr(method, part, None)) for part in parts]
        self._sight.append(getattr(method, "__name__", None))

    def _bytes(self, name: object, value: Any) -> None:
        if id(value) not in self._opaque:
            self._opaque[id(value)] = name, value, _bytes_of(value)
        self._sight.append(zlib.crc32(self._opaque[id(value)][2]))


def _bytes_of(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else pickle.dumps(value)


@_once_a_type
def _may_hold_state(kind: type) -> bool:
    ways = Watch._container, Watch._instance, Watch._function, Watch._bound
    return _way_to_look(kind) in ways and not issubclass(kind, Iterator)


@_once_a_type
def _way_to_look(kind: type) -> Callable[[Watch, object, Any], None] | None:
    if kind in (dict, list, tuple, set, deque) or kind.__module__ == "collections":
        return Watch._container if issubclass(kind, dict | list | tuple | set | deque) else Watch._instance
    ways: list[tuple[Any, Any]] = [
        (_PLAIN, None),
        (Tensor, Watch._tensor),
        (type, Watch._class),
        (ModuleType, Watch._module),
        (FunctionType, Watch._function),
        (MethodType | BuiltinMethodType | MethodWrapperType | partial | staticmethod | classmethod, Watch._bound),
        (np.ndarray | np.random.Generator | np.random.RandomState | bytearray | array.array, Watch._bytes),
    ]
    return next((way for kinds, way in ways if issubclass(kind, kinds)), Watch._instance)


@cache
def _users_classes(kind: type) -> list[type]:
    files = {base: getattr(sys.modules.get(base.__module__), "__file__", None) for base in kind.__mro__}
    return [base for base, file in files.items() if base.__flags__ & _HEAP_TYPE and not (file and is_library(file))]


@_once_a_type
def _slots_of(kind: type) -> frozenset[str]:
    return frozenset(name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if name[:2] != "__")


@cache
def _stored_globals(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL")

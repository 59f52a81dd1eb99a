"""Follows a call into all the user's code that it reaches, by calling rewritten copies in place of the originals."""

import dis
import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

from tnn._errors import TNNError
from tnn.torch._arguments import other_mode, what_is_foreign
from tnn.torch._binding import Settings
from tnn.torch._loops.for_steps import FEWEST, LONG, Body, Exit
from tnn.torch._loops.reporting import Report
from tnn.torch._loops.rewriting import Statement, rewritten
from tnn.torch._loops.running import NOW, TOO_FEW, Site, WhileTurns
from tnn.torch._loops.source import codes_within
from tnn.torch._loops.stepping import Watched
from tnn.torch._loops.varying import Varying, pinned
from tnn.torch._recurrent import FORWARDS, Recurrence
from tnn.torch._refusals import Location, is_library, is_users_code, users_location
from tnn.torch._wrapper import Wrapper

_GLOBAL_HOOKS = [
    own for name, own in vars(nn.modules.module).items() if name.endswith("_hooks") and isinstance(own, dict)
]
_CALL_A_MODULE = nn.Module._wrapped_call_impl, nn.Module._call_impl
_SCRIPTED = "it is TorchScript, whose loops TNN cannot reach. Leave the module unscripted, or set PYTORCH_JIT=0."
_OFF_LIMITS = "tnn.", "torch._dynamo", "torch.jit"
_NO_SOURCE = "TNN cannot read its source, or the file has changed since it was imported. Import it afresh from a file."


class Follower:
    """Rewritten code calls `follow`, `watch`, `pin`, `run`, `pass_by` and `count`. A copy or a pickle starts afresh."""

    def __init__(self, settings: Settings, strict: bool) -> None:
        self.report, self._settings = Report(strict), settings
        self._codes: dict[int, tuple[CodeType, CodeType | None]] = {}  # By the id of the first: what runs in its place.
        self._sites: dict[int, Site] = {}
        self._recurrences = weakref.WeakKeyDictionary[nn.Module, Recurrence]()

    def __reduce__(self) -> tuple[type, tuple[Settings, bool]]:
        return Follower, (self._settings, self.report.strict)

    def follow(self, called: Any) -> Any:
        """What to call in its place."""
        kind, found = type(called), None
        if kind is FunctionType:
            found = self._through_checkpoint if called is checkpoint else self._function(called)
        elif kind is MethodType:
            found = self._method(called.__func__, called.__self__)
        elif kind is partial:
            found = partial(self.follow(called.func), *called.args, **called.keywords)
        elif isinstance(called, nn.Module):
            found = self._module(called)
        elif type(call := getattr(kind, "__call__", None)) is FunctionType and kind is not type:  # noqa: B004
            found = self._method(call, called)
        if found is not None:
            return found
        return partial(NOW.step.call, called) if NOW.step else called

    def watch(self, value: Any) -> Any:
        return Watched(NOW.step, value) if NOW.step else value

    def pin(self, value: Any) -> Any:
        """For where no stand-in may go, and a list is read whole."""
        if NOW.step:
            NOW.step.use_whole(value)
            return pinned(value) if type(value) in (Varying, tuple) else value
        return value

    def run(self, iterable: Iterable[Any], body: Body, statement: Statement) -> Exit:
        if id(statement) not in self._sites:
            self._sites.setdefault(id(statement), Site(statement, self._settings, self.report))
        return self._sites[id(statement)].run(iterable, body)

    def pass_by(self, iterable: Any, location: Location) -> Any:
        """A loop whose body cannot be made a function."""
        if isinstance(iterable, range | Tensor) and len(iterable) >= LONG:
            reason = "it yields, or its function reads its own frame. Append to a list, and leave locals and eval out."
            self.report.note(location, reason, is_a_loss=True)
        return iterable

    def count(self, location: Location, variables: Body) -> Callable[[], None]:
        return WhileTurns(location, variables, self.report)

    def _module(self, module: nn.Module) -> Any:
        if isinstance(module, Wrapper):
            return None
        hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
        if type(module).__call__ is not _CALL_A_MODULE[0] or any(hooks) or any(_GLOBAL_HOOKS):
            return self._method(type(module).__call__, module)
        if isinstance(module, torch.jit.ScriptModule):
            self.report.note(Location(getattr(module, "original_name", "ScriptModule"), 0), _SCRIPTED, is_a_loss=True)
        return self.follow(module.forward) if module._compiled_call_impl is None else None

    def _method(self, function: Any, owner: Any) -> Any:
        if function in FORWARDS:
            return partial(self._recurrent, function, owner)
        if type(function) is not FunctionType:
            return None
        # PyTorch's own code may be all that stands between two of the user's modules.
        is_parent = isinstance(owner, nn.Module) and owner._modules and function.__module__ != nn.Module.__module__
        found = self._function(function, bool(is_parent) or function in _CALL_A_MODULE)
        return found and MethodType(found, owner)

    def _function(self, function: FunctionType, leads_on: bool = False) -> FunctionType | None:
        code = function.__code__
        if id(code) not in self._codes:
            is_users = is_users_code(code, function.__globals__)
            if not (is_users or leads_on or _decorates_the_users(function)):
                return None
            self._rewrite(function, is_users)
        if (new := self._codes[id(code)][1]) is None or new is code:
            return new and function
        closure = function.__closure__
        if closure and new.co_freevars != code.co_freevars:  # Only an annotation used the others.
            closure = tuple(closure[code.co_freevars.index(name)] for name in new.co_freevars)
        twin = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def _rewrite(self, function: FunctionType, is_users: bool) -> None:
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        is_off_limits = module.startswith(_OFF_LIMITS) or inspect.iscoroutinefunction(function)
        new = None if is_off_limits else rewritten(code, function.__globals__, self, is_users)
        self._codes.setdefault(id(code), (code, new))
        if new:
            self._codes |= {id(own): (own, own) for own in (new, *codes_within(new))}
        elif is_users and not is_off_limits:
            has_loops = any(each.opname == "FOR_ITER" for each in dis.get_instructions(code))
            if has_loops or code.co_name == "forward":
                self.report.note(Location(code.co_filename, code.co_firstlineno), _NO_SOURCE, is_a_loss=True)

    def _through_checkpoint(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.follow(function), *args, **kwargs)

    def _recurrent(self, forward: Any, module: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        if isinstance(input, PackedSequence):
            data, steps = input.data, len(input.batch_sizes)
        else:
            data, steps = input, input.shape[module.batch_first and input.ndim == 3] if input.ndim else 0
        if NOW.claims(steps):
            location = users_location(inspect.currentframe(), None) or Location(type(module).__name__, 0)
            if steps < FEWEST or not data.numel():
                self.report.note(location, TOO_FEW, unless_known=True)
            elif foreign := what_is_foreign([data]) or other_mode():
                self.report.note(location, foreign, is_a_loss=True)
            else:
                try:
                    results = self._recurrences.setdefault(module, Recurrence(self._settings))(module, input, hx)
                    self.report.note(location, None)
                except TNNError as error:
                    results = forward(module, input, hx)  # For a bad input it raises its own error.
                    self.report.note(location, str(error), is_a_loss=True)
                return results
        return forward(module, input, hx)


def _decorates_the_users(function: FunctionType) -> bool:
    code = "__wrapped__" in vars(function) and getattr(inspect.unwrap(function), "__code__", None)
    return bool(code and not is_library(code.co_filename))

"""A close look at a step that TNN has not met before: the code that it runs, and what it does besides operators."""

import dis
import os
import random
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tnn.torch._nested import tensors_in
from tnn.torch._probe.recording import Record
from tnn.torch._probe.watching import Watch
from tnn.torch._refusals import Lacking, Location, Obstacle, is_users, users_location

READS = "Keep it as a tensor, and use torch.where in place of a branch."
_OUTSIDE = "Do that outside the loop."
_AS_INPUTS = "Pass its items as part of xs."
_READ_QUIETLY = {"tolist", "numpy", "__array__", "__dlpack__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_AS_NUMBERS = {"__float__", "__int__", "__index__", "__complex__"}
_MAY_TEST = {"__bool__", "item", "equal", "allclose", "is_nonzero", ""}
_IN_AUTOGRAD = {"register_hook", "retain_grad", "backward", "detach_", "__set__"}
_EFFECTS = {"print", "input", "breakpoint", "write", "writelines", "readline", "urandom", "system", "send", "sendall"}
_EFFECTS |= {"register_hook", "register_prehook", "now", "put", "manual_seed", "set_state"}
_REWRITING = os.path.join("torch", "_loops", "rewriting.py")
_BETWEEN = "__torch_function__", "handle_torch_function", "__torch_dispatch__", "Step.call"
_NOT_THE_CELLS = "<frozen importlib._bootstrap>", warnings.formatwarning.__code__.co_filename, _REWRITING


class Inspection(TorchFunctionMode):
    def __init__(self, watch: Watch, record: Record) -> None:
        super().__init__()
        record.on_call = self._note_call
        self.locations: list[Location | None] = []  # For each call of the record.
        self.only_raise: set[int] = set()  # The calls whose result decides nothing but whether to raise.
        self.obstacles: list[Obstacle] = []
        self.if_of_step: list[tuple[Tensor, Obstacle]] = []  # These stand unless the tensor is the same at each step.
        self._watch, self._record, self._function = watch, weakref.proxy(record), ""
        self._checks_range = False  # As one_hot does, if it is told the number of classes.
        self._muted: FrameType | None = None

    @property
    def findings(self) -> object:
        """Equal for steps of one record that are judged alike."""
        return frozenset(self.only_raise), [(self._record.find(own), obstacle) for own, obstacle in self.if_of_step]

    def _note_call(self) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_qualname.endswith(_BETWEEN):
            frame = frame.f_back
        if self._checks_range or (self._function in _MAY_TEST and frame and _raises_next(frame)):
            self.only_raise.add(len(self.locations))
        self.locations.append(self._location())

    @contextmanager
    def following(self, outermost: CodeType) -> Iterator[None]:
        """`outermost` is the code that calls the cell."""
        other: Any = sys.getprofile()
        self._outermost = outermost
        with self:
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(other if callable(other) else None)
                if hasattr(other, "enable"):  # cProfile's
                    other.enable()
        for name, script in self._watch.scripts.items():
            graphs = (script._c._get_method(method).inlined_graph for method in script._c._method_names())
            if any(graph.findAllNodes(kind) for graph in graphs for kind in ("prim::SetAttr", "prim::Print")):
                problem = f"TNN cannot follow what the TorchScript of {name} assigns or prints"
                self.obstacles.append(Obstacle(problem, "Leave it unscripted."))
        for name in self._watch.iterators:
            location = self._watch.location_of(name)
            self.obstacles.append(Obstacle(f"TNN cannot move the iterator {name} on", _AS_INPUTS, location))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._record.is_stopped:
            return function(*args, **kwargs or {})
        name = self._function = getattr(function, "__name__", "")
        self._checks_range = name == "one_hot" and [*args[1:], *(kwargs or {}).values(), -1][0] > 0
        if name in _READ_QUIETLY | _AS_NUMBERS:
            self._unless_invariant(args[:1], f"TNN cannot follow a tensor's values into Python ({name})", READS)
        elif name in _FROM_LISTS:
            listed = [each for each in args if isinstance(each, list | tuple)]
            self._unless_invariant(listed, f"{name} takes a tensor as a plain number", "Use torch.stack.")
        elif name == "__set__" and self._record.is_in_backward and function.__self__.__name__ != "requires_grad":
            raise Lacking(f"it assigns to a tensor's {function.__self__.__name__}")
        elif name in _IN_AUTOGRAD:
            self._unless_invariant(args[:2], f"TNN cannot take a hand in autograd within a step ({name})", _OUTSIDE)
        try:
            return function(*args, **kwargs or {})
        finally:
            self._function, self._checks_range = "", False

    def _location(self) -> Location | None:
        return users_location(sys._getframe(), self._outermost, self._function)

    def _unless_invariant(self, values: Any, problem: str, remedy: str) -> None:
        self.if_of_step += [(tensor, Obstacle(problem, remedy, self._location())) for tensor in tensors_in(values)]

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._record.is_stopped:
            sys.setprofile(None)
        elif self._muted:
            self._muted = None if event == "return" and frame is self._muted else self._muted
        elif event == "call" and frame.f_code.co_filename.endswith(_NOT_THE_CELLS):
            self._muted = frame
        elif event == "call" and frame.f_code is torch.autograd.backward.__code__ and self._record.is_in_backward:
            raise Lacking("it goes backward itself, as checkpoint does with use_reentrant=True")
        elif event == "call" and is_users(frame):
            self._watch.add(frame.f_code, frame.f_globals)
        elif event == "c_call" and (found := self._effect_of(called)):
            self.obstacles.append(Obstacle(*found, users_location(frame, self._outermost)))

    def _effect_of(self, function: Any) -> tuple[str, str] | None:
        name, owner, module = function.__name__, function.__self__, str(function.__module__)
        if isinstance(owner, Tensor):  # Within a registered operator, where no function mode looks.
            with torch._C.DisableTorchFunction():
                problem = f"TNN cannot follow a tensor's values into Python ({name})"
                self._unless_invariant([owner] * (name in _READ_QUIETLY), problem, READS)
        elif isinstance(owner, random.Random):
            return "TNN cannot repeat Python's random numbers", "Draw with torch.rand, or before the loop."
        elif (name in _EFFECTS and not module.startswith("numpy")) or module == "time":
            return f"TNN's kernels cannot call {name} at each step", _OUTSIDE
        elif type(owner).__name__.startswith(("PyCapsule", "pybind11")) and not module.startswith(("torch.", "None")):
            return f"TNN cannot see into {module}.{name}", "Write it in PyTorch's operators."
        return None


def _raises_next(frame: FrameType) -> bool:
    """Whether one way out of the next branch leads straight to a raise, as with an assert.

    A wrong guess costs only time: when such a test comes out otherwise in the kernels, the plain loop decides.
    """
    if frame.f_globals is vars(torch.distributions.constraints):  # Their answers go to a distribution's validation.
        return True
    ahead = [each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    for spans in (each.positions for each in ahead if each.opname.startswith("RAISE")):
        if spans and (spans.lineno or 0) <= frame.f_lineno <= (spans.end_lineno or 0):  # However it is compiled.
            return True

    def ends(each: dis.Instruction) -> bool:
        return each.opname.startswith(("RAISE", "RETURN", "FOR_ITER", "POP_JUMP", "JUMP"))

    branch = next((each for each in ahead if ends(each)), None)
    if branch is None or not branch.opname.startswith("POP_JUMP"):
        return False
    for start in branch.offset + 1, branch.argval:
        if next((each.opname for each in ahead if each.offset >= start and ends(each)), "").startswith("RAISE"):
            return True
    return False

"""The kernels for one loop. Each call runs a real step, and finds those for the rest by that step's record."""

import threading
import warnings
from collections.abc import Hashable
from typing import Any, Protocol

from tnn.torch._arguments import what_is_foreign
from tnn.torch._binding import Binding, Builds, Settings
from tnn.torch._probe.probing import Probe
from tnn.torch._probe.watching import Code

_MOST_PROBES = 5  # A step that is not steady by then never will be.
_KEPT = 256
_TOO_MANY = 24  # Builds.


class Foreign(Exception):
    """The step has a tensor that the kernels cannot take, or runs under autocast."""

    @property
    def reason(self) -> str:
        return f"{self}. Its kernels take float32 tensors on the CPU."


class RealSteps(Protocol):
    @property
    def left(self) -> int: ...

    def probe(self, closely: bool) -> Probe: ...


class Loop:
    """A copy or a pickle builds again. Saved modules name this class, so it cannot move."""

    def __init__(self, settings: Settings, *from_1_1: Any) -> None:
        if from_1_1:  # Its pickles give the cell, the backend and the device.
            settings = Settings(from_1_1[0], from_1_1[1], None)
        self.builds, self.code = Builds(settings), Code()
        self._bindings: dict[Hashable, Binding] = {}  # By last use.
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[Settings]]:
        return Loop, (self.builds.settings,)

    def settle(self, steps: RealSteps, rows: int | None) -> tuple[Probe, Binding] | None:
        """Take real steps until one is steady and known. None if they run out first. With no `rows`, it finds them."""
        probes: list[Probe] = []
        closely = False
        with self._lock:
            while steps.left:
                probes.append(probe := steps.probe(closely))
                # Only a second step shows which tensors the first has left sharing their memory.
                is_early = not probe.is_steady or (probe.changes_in_place and len(probes) == 1)
                if is_early and not probe.obstacles and len(probes) < _MOST_PROBES:
                    continue
                if foreign := what_is_foreign([probe.record.tensors[ref.number] for ref in probe.record.outside]):
                    raise Foreign(foreign)
                if binding := self._binding_for(probe, rows, steps.left):
                    self.code.vet(own.watch for own in probes if own.inspection and not own.inspection.obstacles)
                    return (probe, binding) if steps.left else None
                closely = True
        return None

    def warn(self, message: str, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"tnn.torch {message}", stacklevel=2)

    def _binding_for(self, probe: Probe, rows: int | None, steps: int) -> Binding | None:
        """None if it needs a closer look."""
        binding = self._bindings.pop(key := probe.key, None)
        if binding is None or not binding.holds_for(probe):
            if probe.inspection is None:
                return None
            binding = Binding(probe, rows, steps, self.builds)
            if len(self.builds.compiled) == _TOO_MANY:
                self.warn(
                    f"has built this cell {_TOO_MANY} times, and each build takes seconds. Some size or index that is "
                    "a Python int keeps changing, such as the batch size of a step that sums over the batch. Pad to a "
                    "few sizes, keep an index in a tensor, and sum over the batch after the loop.",
                    "builds",
                )
        self._bindings[key] = binding
        if len(self._bindings) > _KEPT:
            del self._bindings[next(iter(self._bindings))]
            self.code.vetted.clear()  # Or a probe would find no binding, and cost a step more than the last time.
        return binding

"""Runs a plan's commands as kernel launches."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pyopencl as cl

from tnn._backends.interface import Buffer, Executable
from tnn._backends.opencl.calls import PACKED, SCRATCH, Call
from tnn._backends.opencl.launches import Launch, bind
from tnn._backends.opencl.sharing import Sharing
from tnn._backends.opencl.tiles import CpuTiles
from tnn._backends.opencl.translation import Stepped, Translation
from tnn._plan.commands import AtStep, Command, DropWeights, Loop, Plan
from tnn._plan.stores import PARAMETERS


class Device(Protocol):
    """What the executable and the updater use of the backend."""

    context: cl.Context
    parameters_version: int

    def allocate(self, size: int, *, zeroed: bool = True) -> Buffer: ...

    def read(self, parts: Sequence[tuple[Buffer, int, int]]) -> list[np.ndarray]: ...

    def launch(self, launches: Sequence[tuple[Launch, int]]) -> None: ...


class OpenCLExecutable(Executable):
    def __init__(
        self, device: Device, sharing: Sharing, plan: Plan, buffers: dict[str, Buffer], loop_kernels: bool
    ) -> None:
        self._device = device
        self._translation = translation = Translation(plan, sharing, loop_kernels)
        scratch = sharing.cores * sharing.tiles.scratch if isinstance(sharing.tiles, CpuTiles) else 0
        own = {PACKED: device.allocate(translation.products.packed_size), SCRATCH: device.allocate(scratch)}
        self._launches = bind(device.context, sharing.tiles, translation.calls, buffers | own)
        self._packed_version = -1
        self._last_drop = next((c for c in reversed(plan.forward) if isinstance(c, DropWeights)), None)

    def run(self, commands: Sequence[Command], steps: int) -> None:
        self._device.launch([(self._launches[call], step) for call, step in self._calls(commands, steps)])

    def _calls(self, commands: Sequence[Command], steps: int) -> Iterator[tuple[Call, int]]:
        packing = self._translation.packing
        if self._packed_version != self._device.parameters_version and PARAMETERS in packing:
            self._packed_version = self._device.parameters_version
            yield packing[PARAMETERS], -1
        for command in commands:
            calls = self._translation.commands[command]
            if isinstance(calls, Stepped):
                assert isinstance(command, Loop)
                yield from ((call, step) for number, step in command.schedule(steps) for call in calls.calls[number])
            elif not isinstance(command, AtStep) or command.step is None:
                yield from ((call, -1) for call in calls)
            elif command.step < steps:
                yield from ((call, command.step) for call in calls)
            if command is self._last_drop:  # Dropped weights are new in every chunk.
                yield from ((call, -1) for space, call in packing.items() if space != PARAMETERS)

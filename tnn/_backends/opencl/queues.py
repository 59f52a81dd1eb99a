"""A network's queue, and the one beside it for launches that need not run in order."""

from collections.abc import Sequence
from typing import cast

import pyopencl as cl

from tnn._backends.opencl.launches import Launch

_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


class Queues:
    def __init__(self, context: cl.Context) -> None:
        self._main = cl.CommandQueue(context)
        self._side: cl.CommandQueue | None = None
        # Each flag is set before anything is queued, in case of an interrupt.
        self._main_is_busy = self._side_is_busy = False

    @property
    def is_busy(self) -> bool:
        return self._main_is_busy or self._side_is_busy

    def in_order(self) -> cl.CommandQueue:
        """What is put on it runs after all that has been started."""
        self._main_is_busy = True
        if self._side and self._side_is_busy:
            cl.enqueue_barrier(self._main, [cl.enqueue_marker(self._side)])
            self._side.flush()
            self._side_is_busy = False
        return self._main

    def launch(self, launches: Sequence[Launch]) -> None:
        queue = self.in_order()
        for bound, size, lanes, span in launches:
            bound.start(queue, size, lanes, span, None)
        queue.flush()

    def launch_side_by_side(self, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> None:
        """Each waits for those at the places that it names."""
        if not self._side:
            supported = cast(cl.command_queue_properties, self._main.device.queue_properties & _OUT_OF_ORDER)
            self._side = cl.CommandQueue(self._main.context, properties=supported)
        first, events = [cl.enqueue_marker(self.in_order())] if self.is_busy else None, list[cl.Event]()
        self._main.flush()
        self._side_is_busy = True
        for (bound, size, lanes, span), places in zip(launches, waits, strict=True):
            events.append(bound.start(self._side, size, lanes, span, [events[n] for n in places] or first))
        self._side.flush()

    def finish(self) -> None:
        self.drain()
        self._main_is_busy = self._side_is_busy = False

    def drain(self) -> None:
        """Wait for what is queued so far. A finalizer may call this at any moment, even amid a pass's launches."""
        if self._side:
            self._side.finish()
        self._main.finish()

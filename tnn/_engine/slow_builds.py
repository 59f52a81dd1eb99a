"""Says what a build is doing, once it has taken long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from tnn._log import Log

PATIENCE = 10.0  # seconds

WIRING = "tracing the network's layers"
PLANNING = "planning the network"
COMPILING = "compiling the network's kernels"


class BuildClock:
    """Adds up the parts of one build, so that several short waits count as the long one that they are."""

    def __init__(self) -> None:
        self._waited = 0.0  # Since the last line.

    @contextmanager
    def watching(self, doing: str) -> Iterator[None]:
        """A thread speaks, since this one may be inside the driver. It ends with the block."""
        busy, said, started = threading.Lock(), [], monotonic()

        def speak() -> None:
            if not busy.acquire(timeout=max(PATIENCE - self._waited, 0)):
                said.append(doing)
                Log(sys.stderr).write(f"TNN is still {doing}, after {PATIENCE:g} s.\n")

        watcher = threading.Thread(target=speak, name="tnn build clock", daemon=True)
        busy.acquire()
        try:
            with suppress(RuntimeError):  # The process may have no thread to spare, or be exiting.
                watcher.start()
            yield
        finally:
            busy.release()
            if watcher.is_alive():
                watcher.join()
            self._waited = 0.0 if said else self._waited + monotonic() - started

"""Putting off Ctrl-C and SIGTERM until the step is over and the checkpoint is written."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_REPEAT_SECONDS = 1.0  # launchers pass a signal on, so one key press can arrive twice


class StopSignal:
    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0

    def receive(self, number: int, _frame: object) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _REPEAT_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def deferred_signals() -> Iterator[StopSignal]:
    """Note a signal and carry on. A second Ctrl-C stops at once."""
    stop = StopSignal()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                earlier = signal.signal(number, stop.receive)
                stack.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
        yield stop


def exception_for(number: int) -> BaseException:
    """What ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

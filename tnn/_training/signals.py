"""Putting off Ctrl-C, SIGTERM and a hang-up until the step is over and the checkpoint is written."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
            for number, handler in _handlers(stop).items():
                earlier = signal.signal(number, handler)
                stack.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
        yield stop


def _handlers(stop: StopSignal) -> dict[int, Any]:
    handlers: dict[int, Any] = {signal.SIGINT: stop.receive, signal.SIGTERM: stop.receive}
    if sys.platform != "win32":
        # Only where they would kill the process: nohup, or the caller's own handler, has the last word.
        fatal = {signal.SIGHUP: stop.receive, signal.SIGXCPU: stop.receive, signal.SIGPIPE: signal.SIG_IGN}
        handlers |= {number: new for number, new in fatal.items() if signal.getsignal(number) == signal.SIG_DFL}
    return handlers


def exception_for(number: int) -> BaseException:
    """What ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

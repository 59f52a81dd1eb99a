"""Lets Ctrl-C through a long job. Python handles signals only between its own lines, and a launch may be long."""

import threading
from collections.abc import Callable
from time import perf_counter

import numpy as np

from tnn._runtimes.compiled import Recording
from tnn._runtimes.interface import Buffers
from tnn._runtimes.native.pool import Job

_QUICK = 0.25  # seconds


class Interruptible:
    """Another thread runs the job while the caller's waits, unless it was quick the last time.

    After an interrupt that thread goes on to the end of the launch that it is in, with the runtime's lock held.
    """

    def __init__(self, run: Recording, job: Job, lock: Callable[[], threading.RLock]) -> None:
        self._run, self._job, self._lock = run, job, lock
        self._was_quick = False

    def __call__(self, buffers: Buffers, arrays: list[np.ndarray]) -> None:
        run, self._was_quick, started = self._run if self._was_quick else self._apart, False, perf_counter()
        run(buffers, arrays)
        self._was_quick = perf_counter() - started < _QUICK

    def _apart(self, buffers: Buffers, arrays: list[np.ndarray]) -> None:
        failures: list[Exception] = []
        ended, given_up = threading.Event(), threading.Event()

        def work() -> None:
            try:
                with self._lock(), self._job.in_another_thread():
                    if not given_up.is_set():
                        self._run(buffers, arrays)
            except Exception as error:
                failures.append(error)
            ended.set()

        try:
            try:
                threading.Thread(target=work, name="tnn long call", daemon=True).start()
            except RuntimeError:  # The process has no thread to spare, or is exiting.
                work()
            while not ended.wait(0.1):  # On Windows nothing interrupts a wait.
                pass
        except BaseException:
            given_up.set()
            self._job.cancel()
            raise
        if failures:
            raise failures[0]

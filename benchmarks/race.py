"""Timing several engines fairly: each in its own process, taking turns, with the others stopped so that none spins."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
from dataclasses import dataclass, field

import numpy as np

CHECKED_STEPS = 3  # later results depend on the gradients, the update and the carried state
TOLERANCE = 1e-4  # of the largest value


@dataclass
class Result:
    description: str
    first_results: np.ndarray
    turns: list[list[float]] = field(default_factory=list)  # The times of each turn's steps.
    peak_bytes: int = 0

    @property
    def seconds(self):
        return statistics.median(seconds for turn in self.turns for seconds in turn)


def race(task, entries, *, rounds, seconds, gpu=False):
    """Time `task` for each entry, {label: (engine, workload, folders to import from first...)}.

    An engine that is not installed is left out.
    """
    results, workers = {}, {}
    with contextlib.ExitStack() as stack:
        for label, (engine, work, *folders) in entries.items():
            process, pipe = stack.enter_context(_worker(engine, _serve, engine, task, work, gpu, folders))
            answer = _take_turn(process, pipe, None)
            if isinstance(answer, str):
                print(f"{engine} is left out: {answer}", file=sys.stderr)
            else:
                results[label], workers[label] = answer, (process, pipe)
        order = list(workers)
        for _ in range(rounds):
            for label in order:
                times, results[label].peak_bytes = _take_turn(*workers[label], seconds)
                results[label].turns.append(times)
            order = order[1:] + order[:1]
    return results


def race_to_the_end(runs, turn=1.0):
    """The seconds and the result of each long run, {label: (generator function, arguments...)}.

    A run yields before and after the part to time, and then yields its result.
    """
    with contextlib.ExitStack() as stack:
        workers = {label: stack.enter_context(_worker(label, _serve_in_parts, *run)) for label, run in runs.items()}
        for process, pipe in workers.values():
            _take_turn(process, pipe, None)
            pipe.send("start")
        seconds, running = dict.fromkeys(runs, 0.0), list(runs)
        while running:
            process, pipe = workers[label := running.pop(0)]
            start = time.perf_counter()
            os.kill(process.pid, signal.SIGCONT)
            running += [] if pipe.poll(turn) else [label]
            os.kill(process.pid, signal.SIGSTOP)
            seconds[label] += time.perf_counter() - start
        for worker in workers.values():
            _take_turn(*worker, None)
        return {label: (seconds[label], _take_turn(*worker, "go on")) for label, worker in workers.items()}


def check_agreement(name, results):
    """Refuse to compare engines that did not compute the same thing."""
    (first, expected), *others = ((label, result.first_results) for label, result in results.items())
    for label, found in others:
        error = np.abs(found - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE:
            sys.exit(f"{name}: {label} and {first} differ by {error:.1e} of the largest value")


@contextlib.contextmanager
def _worker(name, serve, *arguments):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, *arguments), name=name)
    process.start()
    theirs.close()
    try:
        yield process, ours
    finally:
        ours.close()
        if process.is_alive():
            os.kill(process.pid, signal.SIGCONT)
        process.join(30)  # a clean exit lets TNN keep its kernels for the next run
        process.kill()


def _take_turn(process, pipe, request):
    os.kill(process.pid, signal.SIGCONT)
    try:
        if request is not None:
            pipe.send(request)
        answer = pipe.recv()
    except (EOFError, OSError):
        process.join(5)
        sys.exit(f"{process.name} failed with status {process.exitcode}: see any error above")
    os.kill(process.pid, signal.SIGSTOP)
    return answer


def _serve_in_parts(pipe, run, *arguments):
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        for result in run(*arguments):
            pipe.send(result)
            pipe.recv()


def _serve(pipe, engine, task, work, gpu, folders):
    importlib.import_module("benchmarks.engines")  # This checkout's, whatever the folders hold.
    assert "tnn" not in sys.modules, "it would not come from the folders"
    sys.path[:0] = folders
    try:
        step, description = getattr(importlib.import_module(f"benchmarks.engines.with_{engine}"), task)(work, gpu)
    except ImportError as error:
        if engine.startswith("tnn"):
            raise
        pipe.send(str(error))
    else:
        pipe.send(Result(description, np.array([step() for _ in range(CHECKED_STEPS)])))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            seconds = pipe.recv()
            step()  # untimed: wakes the threads and refills the caches
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or not times:
                step()
                times.append(time.perf_counter() - start)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            pipe.send((times, peak if sys.platform == "darwin" else peak * 1024))

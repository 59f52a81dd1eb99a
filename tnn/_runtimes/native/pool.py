"""The Python side of kernels/native: it starts the pool, and lays a list of launches out as the pool reads it."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from tnn._codegen.calls import Launch, ceil_div
from tnn._codegen.sources import read_source
from tnn._plan.stores import Place
from tnn._runtimes.native.building import Unit

_THREADING = "PyThread_allocate_lock", "PyThread_acquire_lock", "PyThread_release_lock", "PyThread_start_new_thread"
_INTERPRETER = "PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release", "PyEval_SaveThread", "PyEval_RestoreThread"
_VIEW = [0] * 14  # The numbers of a Move that a call sets.
_IS_CANCELLED, _IN_PARALLEL = 5, 7  # Their places in a Job.
_CACHE_LINE = 128  # bytes
_WORTH_A_THREAD = 16_384  # floats to move


def unit() -> Unit:
    source = read_source("native/pool.c") + read_source("native/views.c")
    return Unit(source, "c", ("begin_pool", "begin_views", "enter_moves", "replay"), is_shared=True)


class Pool:
    """A process has one."""

    def __init__(self, library: ctypes.PyDLL) -> None:
        def begin() -> None:
            library.begin_pool(_table_of(_THREADING))

        begin()
        library.begin_views(_table_of(_INTERPRETER))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=begin)
        self.enter_moves = address_of(library.enter_moves)
        self.replay = library.replay
        self.replay.argtypes, self.replay.restype = (ctypes.c_void_p, ctypes.py_object), ctypes.c_longlong


def address_of(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _table_of(names: Sequence[str]) -> ctypes.Array:
    return (ctypes.c_void_p * len(names))(*(address_of(ctypes.pythonapi[name]) for name in names))


class Linked(NamedTuple):
    """The addresses of a call's entry and of its slots."""

    entry: int
    slots: int


class Threading(NamedTuple):
    """As a `Job` of pool.c has them."""

    threads: int
    is_brief: bool
    openmp: tuple[int, int]


def openmp_in(path: str | None) -> tuple[int, int]:
    """The functions that lend the threads of the OpenMP that a loaded library uses. Zeros if it has none."""
    with suppress(OSError, AttributeError):
        if path:
            library = ctypes.CDLL(path)
            return address_of(library.GOMP_parallel), address_of(library.omp_get_thread_num)
    return 0, 0


class _Row(NamedTuple):
    linked: Linked
    span: range
    across: int
    work_groups: int
    home: int = 0
    after: tuple[int, ...] | None = None


class Job:
    """A `Recording` of views.c, with all that it points to but the calls and the spaces."""

    def __init__(
        self,
        pool: Pool,
        launches: Sequence[tuple[Launch, Linked]],
        reads: Sequence[Place],
        writes: Sequence[Place],
        cell_of: Callable[[str], int],  # Where a space's address is kept.
        threading: Threading,
    ) -> None:
        self._head = np.zeros(12, np.int64)
        self.address = self._head.ctypes.data
        moves = [[cell_of(p.space), p.origin, *p.shape, *p.strides, p.is_whole, *_VIEW] for p in (*reads, *writes)]

        def moving(places: Sequence[Place], first: int) -> list[_Row]:
            work_groups = min(
                threading.threads, 1 + sum(place.end - place.origin for place in places) // _WORTH_A_THREAD
            )
            row = _Row(Linked(pool.enter_moves, self.address), range(first, first + len(places)), 1, work_groups)
            return [row] if places else []

        rows = [
            _Row(linked, own.span, own.grid.across, own.grid.work_groups, own.home, own.after)
            for own, linked in launches
        ]
        rows = [*moving(reads, 0), *rows, *moving(writes, len(reads))]
        threads = min(threading.threads, max((row.home + row.work_groups for row in rows), default=1))

        waits = list(_waits(rows))
        each = _CACHE_LINE * ceil_div(4 + max((row.work_groups for row in rows), default=0), _CACHE_LINE)
        progress = np.zeros((each * len(rows) + _CACHE_LINE) // 8, np.int64)
        after = np.array([place for own in waits for place in own], np.int64)
        table = np.array(
            [(*r.linked, r.span.start, len(r.span), r.across, r.work_groups, r.home, 0, 0, 0) for r in rows], np.int64
        ).reshape(-1, 10)
        start = progress.ctypes.data + -progress.ctypes.data % _CACHE_LINE
        table[:, 7], table[:, 9] = start + each * np.arange(len(rows)), list(map(len, waits))
        table[:, 8] = after.ctypes.data + 8 * (np.cumsum(table[:, 9]) - table[:, 9])
        self._kept = table, after, progress, (views := np.array(moves, np.int64))
        job = table.ctypes.data, len(rows), threads, start, each * len(rows) // 8, False
        self._head[:] = *job, threading.is_brief, *threading.openmp, views.ctypes.data, len(reads), len(writes)

    @contextmanager
    def in_another_thread(self) -> Iterator[None]:
        """There it can be cancelled, and cannot borrow OpenMP's threads, which belong to the caller's."""
        lent = self._head[_IN_PARALLEL]
        self._head[[_IS_CANCELLED, _IN_PARALLEL]] = 0
        try:
            yield
        finally:
            self._head[_IN_PARALLEL] = lent

    def cancel(self) -> None:
        """Until it is next in another thread. The work-groups that have begun go on to their end."""
        self._head[_IS_CANCELLED] = True


def _waits(rows: Sequence[_Row]) -> Iterator[list[int]]:
    """For each launch, the places of those that it waits for."""
    loose: set[int] = set()  # None waits for these so far.
    barrier: list[int] = []  # The last that waited for all.
    for place, row in enumerate(rows):
        own = sorted(loose) if row.after is None else [place - back for back in row.after] or barrier
        barrier = [place] if row.after is None else barrier
        loose = loose.difference(own) | {place}
        yield own

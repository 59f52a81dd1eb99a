"""Native buffers between pages that cannot be touched, so that a stray read or write ends the process."""

import ctypes
import itertools
import mmap

import numpy as np

_turns = itertools.count()


def guarded(size, *, zeroed=True):
    """Floats that touch the page before them or, every other time, the one after. Garbage is NaN."""
    size, page = 4 * max(int(size), 1), mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    for start in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    first = page + (room - size) * (next(_turns).bit_count() % 2)
    floats = memory[first : first + size].view(np.float32)
    floats[:] = 0 if zeroed else np.nan
    return floats

"""One process at a time. The system holds a lock for its process, so it ends with that, however it dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Gives False on a file system that has no locks. Without `wait`, raises TimeoutError if another has this one."""
    from filelock import FileLock

    lock = FileLock(path, timeout=-1 if wait else 0, thread_local=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
            raise
    made = path.stat()
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):
            if path.stat().st_ino == made.st_ino:  # Or else its folder was deleted, and this one is another's.
                path.unlink()
        lock.release()

"""Standard error, for work that must go on when nobody is reading it."""

import os
from contextlib import suppress
from typing import Any, TextIO


class Log:
    """Stands in for a text stream, and drops what a closed pipe, a lost terminal or a full disk does not take."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process was started with it closed

    def write(self, text: str) -> int:
        if self._stream is not None:
            with suppress(OSError, ValueError):
                self._stream.write(text)
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._stream is not None:
            flush_or_drop(self._stream)

    def isatty(self) -> bool:
        with suppress(OSError, ValueError):
            return self._stream is not None and self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def flush_or_drop(stream: TextIO) -> None:
    """Leave nothing in the buffer. Python flushes it again as it exits, and a failure there sets the exit status."""
    with suppress(OSError, ValueError):
        stream.flush()
        return
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        descriptor = stream.fileno()
        original = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(original, descriptor)
            os.close(original)

"""Using a network for other work, between a caller's chunks."""

from collections.abc import Iterator
from contextlib import contextmanager

from tnn._engine.engine import Engine


@contextmanager
def borrowed(net: Engine, batch_size: int, chunk_size: int) -> Iterator[None]:
    """Lend a network at these sizes and from a clean state, then put its own sizes and state back."""
    sizes, state = (net.batch_size, net.chunk_size), net.get_state()
    net.resize(batch_size, chunk_size)
    try:
        net.reset()
        yield
    finally:
        net.resize(*sizes)
        net.set_state(state)
        net._runner.last = None  # Or backpropagate would work on the borrower's chunk.

"""Sequences without flags: packing them into chunks, running them, and streaming."""

from tnn._sequences.packing import batches
from tnn._sequences.running import run
from tnn._sequences.stream import Stream

__all__ = ["Stream", "batches", "run"]

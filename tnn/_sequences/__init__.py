"""Sequences without flags: packing them into chunks, running them, and streaming."""

from tnn._sequences.arrays import checked_sequence, steps_of
from tnn._sequences.packing import Chunk, Piece, batches, filled, lay_out
from tnn._sequences.running import run
from tnn._sequences.stream import Stream

__all__ = ["Chunk", "Piece", "Stream", "batches", "checked_sequence", "filled", "lay_out", "run", "steps_of"]

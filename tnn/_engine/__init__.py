"""Runs a network chunk by chunk."""

from tnn._engine.engine import Engine

__all__ = ["Engine"]

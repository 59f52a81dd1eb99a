"""Runs a network chunk by chunk."""

from tnn._engine.network import BaseNetwork, beside, model_of

__all__ = ["BaseNetwork", "beside", "model_of"]

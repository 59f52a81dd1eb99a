"""Runs a network chunk by chunk: a `Model` has a `Program` for each request, and each call is a `Frame`."""

from tnn._engine.follower import Bookmark, Follower
from tnn._engine.frame import Frame
from tnn._engine.model import Extras, Model
from tnn._engine.network import BaseNetwork, beside, frame_of, model_of, plan_for, take_noise
from tnn._primitives.time import COUNTED

__all__ = [
    "COUNTED",
    "BaseNetwork",
    "Bookmark",
    "Extras",
    "Follower",
    "Frame",
    "Model",
    "beside",
    "frame_of",
    "model_of",
    "plan_for",
    "take_noise",
]

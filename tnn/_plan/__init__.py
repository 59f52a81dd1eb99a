"""From primitives to a plan: stores, and an ordered list of commands."""

from tnn._plan.planner import PASSES, Planner, Request

__all__ = ["PASSES", "Planner", "Request"]

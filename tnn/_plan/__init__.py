"""From primitives to a plan: stores, and an ordered list of commands."""

from tnn._plan.planner import PASSES, GradientRequest, Planner, PlannerOptions, Request

__all__ = ["PASSES", "GradientRequest", "Planner", "PlannerOptions", "Request"]

"""Tests a user's own network."""

from tnn._check.checks import check
from tnn._check.report import CheckReport

__all__ = ["CheckReport", "check"]

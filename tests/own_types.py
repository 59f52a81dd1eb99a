"""Registering layer types for the length of one test."""

import pytest

from tnn.layers._registry import TYPES


@pytest.fixture(autouse=True)
def forget_own_types():
    before = dict(TYPES)
    yield
    TYPES.clear()
    TYPES.update(before)

"""How many random networks the kernels get."""

import os

import pytest

KERNEL_GRAPHS = int(os.environ.get("TNN_TEST_KERNEL_GRAPHS", 16))


def seeds_for_kernels(first, quick, one_in=1):
    """Gives a test its `seed`. All but the first `quick` are slow, and a dear test takes one in `one_in`."""
    numbers = range(max(KERNEL_GRAPHS // one_in, 1))
    marks = [[pytest.mark.random, pytest.mark.each_processor], [pytest.mark.random, pytest.mark.slow]]
    return pytest.mark.parametrize("seed", [pytest.param(first + n, marks=marks[n >= quick]) for n in numbers])

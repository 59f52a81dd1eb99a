"""Comparisons of arrays that never let a NaN pass."""

import numpy as np


def relative_error(actual, expected, floor=0.0):
    """The largest difference as a share of the largest expected value, or of `floor` if that is larger."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.inf
    difference = np.abs(actual - expected).max(initial=0.0)
    scale = np.abs(expected).max(initial=floor)
    if difference == 0:
        return 0.0
    return difference / scale if scale else np.inf


def assert_close(actual, expected, tolerance=1e-4, *, floor=0.0, name="array"):
    """Compare arrays, or mappings of them key by key. `floor` serves results that are zero but for rounding."""
    __tracebackhide__ = True
    if hasattr(expected, "keys"):
        assert set(actual) == set(expected), f"{name}: keys {list(actual)}, expected {list(expected)}"
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, floor=floor, name=f"{name}[{key!r}]")
        return
    assert np.shape(actual) == np.shape(expected), f"{name}: shape {np.shape(actual)}, expected {np.shape(expected)}"
    assert np.isfinite(expected).all(), f"{name}: the expected value is not finite"
    assert np.isfinite(actual).all(), f"{name} is not finite"
    error = relative_error(actual, expected, floor)
    assert error <= tolerance, f"{name} is off by {error:.3g} of the largest value; {tolerance:g} is allowed"

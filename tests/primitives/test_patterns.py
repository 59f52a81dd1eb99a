"""Patterns against NumPy's own views of a row of column numbers."""

import numpy as np

from tnn._primitives import shapes
from tnn._primitives.pattern import Dim, Pattern


def random_view(rng, width):
    """A pattern over a row of this width, and the columns that NumPy shows for it."""
    first = rng.choice([n for n in range(1, width + 1) if width % n == 0])
    second = rng.choice([n for n in range(1, width // first + 1) if width // first % n == 0])
    array = np.arange(width).reshape(first, second, -1)
    if rng.random() < 0.4:
        order = rng.permutation(3)
        return shapes.transposed(array.shape, order)[1], array.transpose(order).ravel()
    if rng.random() < 0.3:
        whole = (first, 2, second, array.shape[2])
        pattern = Pattern.strided(whole, shapes.strides_within(array[:, None].shape, whole))
        return pattern, np.broadcast_to(array[:, None], whole).ravel()
    index = tuple(
        [slice(None), int(rng.integers(-n, n)), slice(rng.integers(n), None, rng.choice([1, 2, -1, -2]))][
            rng.integers(3)
        ]
        for n in array.shape
    )
    return shapes.indexed(array.shape, index)[1], array[index].ravel()


def test_a_pattern_and_one_through_another_show_what_numpy_does():
    rng, composed = np.random.default_rng(0), 0
    for _ in range(2000):
        inner, shown = random_view(rng, rng.choice([12, 24, 36, 60]))
        outer, chosen = random_view(rng, inner.width)
        assert inner.table()[0].tolist() == shown.tolist()
        if (both := outer.through(inner)) is not None:
            assert both.table()[0].tolist() == shown[chosen].tolist()
            composed += 1
    assert composed > 1000


def test_parts_are_kept_only_if_no_run_reads_another():
    rng, kept = np.random.default_rng(0), 0
    for _ in range(2000):
        pattern, shown = random_view(rng, 24)
        if pattern.keeps_parts(parts := rng.choice([2, 3, 4]), 24):
            assert (shown.reshape(parts, -1) // (24 // parts) == np.arange(parts)[:, None]).all()
            kept += 1
    assert kept > 100


def test_a_window_knows_its_steps():
    window = Pattern.of([Dim(3, 0, -2), Dim(2, 1)], 0, 2)
    assert window.table()[1].tolist() == [2, 2, 0, 0, -2, -2]
    assert list(window.offsets) == [-2, 0, 2]
    assert window.mirrored().through(window).in_one_step() == window.mirrored().through(window)

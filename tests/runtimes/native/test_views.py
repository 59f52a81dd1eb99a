"""The caller's arrays are read where they lie, whatever their type and strides, and never beyond their ends."""

import numpy as np
import pytest
from guard_pages import guarded
from tables import table

import tnn
from tnn._codegen.translation import Schedule
from tnn._plan.stores import Place
from tnn._runtimes.native.runtime import NativeRuntime

pytestmark = pytest.mark.each_processor

COPY = table({"x": 37, "ids": "index"}, {}, ("<input>.x", "<output>.y"), ("<input>.ids", "<output>.ids"))


def unaligned(array):
    moved = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, array.size, 1).reshape(array.shape)
    moved[:] = array
    return moved


LAYOUTS = {
    "plain": np.array,
    "fortran": np.asfortranarray,
    "backwards": lambda array: np.flip(np.flip(array).copy()),
    "every other": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "unaligned": unaligned,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
@pytest.mark.parametrize(("steps", "rows"), [(1, 1), (3, 2), (300, 7)])
def test_any_array_of_numbers_is_read_right(backend, steps, rows):
    net = tnn.Network(COPY, rows, steps, backend=backend, **{"threads": 3} if backend == "native" else {})
    numbers = np.random.default_rng(0).integers(100, size=(steps, rows, 37))
    for dtype in "fdeglqiBhQ?":
        for name, lay_out in LAYOUTS.items():
            x, ids = lay_out(numbers.astype(dtype)), lay_out(numbers[..., 0].astype(dtype))
            outputs = net.propagate({"x": x, "ids": ids})
            assert (outputs["y"].dtype, outputs["ids"].dtype) == (np.float32, np.int64)
            assert np.array_equal(outputs["y"], x) and np.array_equal(outputs["ids"], ids), (dtype, name)


def there_and_back(place, threads=3):
    runtime = NativeRuntime(threads)
    linker, buffers = runtime.linker(runtime.tiles[0], {}), {"own": guarded(place.end)}
    linker.add([])
    recording = linker.record(Schedule([], [], 0.0), False, [place], [place])
    return lambda *arrays: recording(buffers, list(arrays))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 15), (2, 3, 17), (1, 2, 50_001), (101, 13, 47), (40_000, 1, 1)])
def test_moves_stay_within_both_arrays(shape):
    for _ in range(8):
        move, (given, found) = there_and_back(Place.dense("own", 0, *shape)), (guarded(np.prod(shape)) for _ in "ab")
        given[:] = np.arange(len(given))
        move(given.reshape(shape), found.reshape(shape))
        assert np.array_equal(found, given)


@pytest.mark.parametrize("wrong", [np.ones((2, 2)), np.ones((3, 2)), np.ones((2, 3, 1, 1)), np.ones((2, 3), "f2")])
def test_an_array_that_does_not_fit_its_place_is_never_touched(wrong):
    move, right = there_and_back(Place.dense("own", 0, 2, 3)), np.zeros((2, 3))
    for arrays in (wrong, right), (right, wrong):
        with pytest.raises(TypeError, match="does not fit"):
            move(*arrays)
    assert wrong.all() and not right.any()
    with pytest.raises(ValueError, match="read-only"):
        move(right, np.broadcast_to(0.0, (2, 3)))

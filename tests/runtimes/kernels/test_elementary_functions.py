"""The kernels' own elementary functions against NumPy's in float64."""

import math

import numpy as np
import pytest
from own_types import forget_own_types  # noqa: F401
from tables import table

import tnn
from tnn import ops
from tnn._primitives.functions import Function

pytestmark = pytest.mark.each_processor

EXACT = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "expm1": np.expm1,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "arctan": np.arctan,
    "erf": np.vectorize(math.erf),
}
WIDTH = 200_003
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e4, -1e4, 3e38, -3e38, 88.7, 88.8, -1.0], np.float32)


@pytest.fixture
def apply(kernels):
    for name in filter(str.islower, EXACT):
        tnn.layer(name)(lambda step, x, *, function=name: getattr(ops, function)(x))
    wires = [wire for name in EXACT for wire in [("<input>.x", name), (name, f"<output>.{name}")]]
    net = tnn.Network(table({"x": WIDTH}, {name: {"type": name} for name in EXACT}, *wires), 1, 1, backend=kernels)
    return lambda x: {
        name: y.ravel()[: len(x)] for name, y in net.propagate({"x": np.resize(x, (1, 1, WIDTH))}).items()
    }


def test_every_function_that_is_no_instruction_is_here():
    names = {kind.__name__ for kind in Function.__subclasses__() if kind.__module__.startswith("tnn.")}
    assert names - set(map(str.capitalize, EXACT)) == {"Sqrt", "Abs"}


@np.errstate(all="ignore")
def test_errors_are_a_few_units_in_the_last_place(apply):
    tiny_to_huge = np.geomspace(1e-37, 1e38, WIDTH)
    for x in map(np.float32, [np.linspace(-85, 88, WIDTH), np.linspace(-2, 2, WIDTH), tiny_to_huge, -tiny_to_huge]):
        for name, found in apply(x).items():
            exact = EXACT[name](x.astype(np.float64))
            normal = (np.abs(exact) > 1e-37) & (np.abs(exact) < 3e38)
            units = np.abs(found - exact)[normal] / np.spacing(np.abs(exact[normal]).astype(np.float32))
            assert (units < 5).all(), f"{name} is off by {units.max():.1f} units"


@np.errstate(all="ignore")
def test_limits_and_nan(apply):
    for name, found in apply(SPECIAL).items():
        exact = EXACT[name](SPECIAL.astype(np.float64)).astype(np.float32)
        assert list(np.isnan(found)) == list(np.isnan(exact)), name
        numbers = ~np.isnan(exact)
        np.testing.assert_allclose(found[numbers], exact[numbers], 1e-6, 1e-37, equal_nan=False, err_msg=name)


@np.errstate(all="ignore")
def test_powers_of_any_numbers(kernels):
    tnn.layer("Raise")(lambda step, x, y: x**y)
    wires = ("<input>.x", "power[1]"), ("<input>.y", "power[2]"), ("power", "<output>.z")
    net = tnn.Network(table({"x": WIDTH, "y": WIDTH}, {"power": {"type": "Raise"}}, *wires), 1, 1, backend=kernels)
    rng, special = np.random.default_rng(0), [*SPECIAL, 1, 2, -2, 3, -3, 0.5, -0.5, 2**24 - 1, 2**24]
    sizes = np.exp(rng.uniform(-80, 80, WIDTH) * rng.choice([1, 1e-2, 1e-6], WIDTH))
    powers = rng.uniform(-80, 80, WIDTH) / np.log(sizes)
    pairs = [np.resize(own, WIDTH) for own in np.meshgrid(special, special)]
    for x, y in np.float32([(sizes, powers), (-sizes, powers.round()), pairs]):
        found = net.propagate({"x": x[None, None], "y": y[None, None]})["z"].ravel()
        exact = (np.float64(x) ** np.float64(y)).astype(np.float32)
        numbers = ~np.isnan(exact)
        assert (np.isnan(found) == ~numbers).all()
        assert (np.signbit(found) == np.signbit(exact))[numbers].all()
        np.testing.assert_allclose(found[numbers], exact[numbers], 2e-6, 1e-37, equal_nan=False)

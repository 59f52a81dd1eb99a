"""Random networks against the naive reference.

TNN_TEST_GRAPHS and TNN_TEST_KERNEL_GRAPHS say how many to try. A test's id is its graph's seed.
"""

import os

import pytest
from reference import check_case, random_case
from seeds import seeds_for_kernels

import tnn

GRAPHS = int(os.environ.get("TNN_TEST_GRAPHS", 40))


def network(case, seed, **options):
    """Every other one was made for larger sizes, so its plans have room to spare."""
    sizes = case.options["batch_size"], case.options["chunk_size"]
    usual = [size + seed % 2 * more for size, more in zip(sizes, (3, 2), strict=True)]
    net = tnn.Network(case.config, *usual, lookahead=case.options["lookahead"], **options)
    net.resize(*sizes)
    return net


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_numpy(seed):
    case = random_case(seed)
    for schedule, dtype, tolerance in [
        ("dfs", "float64", 1e-9),
        ("fused", "float64", 1e-9),
        ("fused", "float32", 1e-4),
    ]:
        net = network(case, seed, backend="numpy", schedule=schedule, dtype=dtype)
        check_case(net, case, tolerance)


@seeds_for_kernels(10_000, quick=3)
def test_kernels(seed, kernels):
    case = random_case(seed, steady=seed % 4 != 3)
    schedule = "dfs" if seed % 5 == 2 else "fused"
    check_case(network(case, seed, backend=kernels, schedule=schedule), case, 1e-4)

"""Every kernel and the pool, compiled and linked for each system and machine. Nothing is run."""

import struct

import pytest
from every_kernel import NETWORKS
from new_process import python

import tnn
from tnn._codegen.families import CpuFamily
from tnn._codegen.sources import modules_for
from tnn._codegen.translation import Translation
from tnn._engine import plan_for
from tnn._runtimes.native import building, linker, pool
from tnn._runtimes.native.targets import Target

pytestmark = pytest.mark.slow

# What opens a shared library, and the number that its header has for x86-64 and for ARM64.
HEADERS = {
    "linux": (b"\x7fELF", lambda data: struct.unpack_from("<H", data, 18), (0x3E, 0xB7)),
    "darwin": (b"\xcf\xfa\xed\xfe", lambda data: struct.unpack_from("<I", data, 4), (0x1000007, 0x100000C)),
    "win32": (b"MZ", lambda data: struct.unpack_from("<H", data, data[0x3C] + 4), (0x8664, 0xAA64)),
}


@pytest.mark.parametrize("system", HEADERS)
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_all_builds(system, machine):
    target, kernels = Target(system, machine, "x86-64-v3"), []
    for config, rows, steps in NETWORKS.values():
        plan = plan_for(tnn.Network(config, rows, steps, backend="numpy"), train=True)
        translation = Translation(plan, list(plan.phases), CpuFamily(target.tiles[0], 2, has_pool=True))
        kernels += (call.kernel for call in translation.calls(rows, plan.extent))
    units = [pool.unit(), *(linker.unit_of(module, target.tiles[0]) for module in modules_for(kernels))]
    assert len(units) == 6
    magic, machine_of, numbers = HEADERS[system]
    for unit, library in zip(units, building.libraries(target, units), strict=True):
        assert library.startswith(magic) and machine_of(library) == (numbers[machine == "aarch64"],)
        assert [name for name in unit.exports if name.encode() not in library] == []


def test_python_needs_nothing_that_only_linux_has():
    script = """
import concurrent.futures.thread, logging, mmap, os, random, subprocess, sys, numpy.random
of_os = "sched_getaffinity sysconf register_at_fork statvfs getuid memfd_create"
for module, names in (os, of_os), (mmap, "MADV_HUGEPAGE MAP_PRIVATE MAP_ANONYMOUS"):
    for name in names.split():
        delattr(module, name)
import tnn
from tnn._cli import self_test
tnn._runtimes.host.OWN_CGROUPS = tnn._runtimes.host.Path("absent")
self_test._ROWS = 1000
print(self_test.largest_error(self_test.results("native"), self_test.results("numpy")) < 1e-4)
"""
    result = python(script)
    assert result.stdout == "True\n", result.stderr

"""The GPU family, compiled for NVIDIA's and AMD's GPUs with none at hand."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from every_kernel import NETWORKS

import tnn
from tnn._codegen import sources, tiles
from tnn._codegen.families import GpuFamily
from tnn._codegen.kernels import LONG, WRITTEN, Kernel
from tnn._codegen.translation import Translation
from tnn._engine import plan_for

pytestmark = pytest.mark.slow

CLANG = ["clang-19", "-x", "cl", "-cl-std=CL1.2", "-cl-denorms-are-zero", "-O3", "-S", "-w"]
SHIPPED = {
    "ptb_small": {"vocab": 10_000},
    "lstm_lm": {"vocab": 65, "hidden": 48},
    **{name: {"vocab": 65} for name in ("gru_lm", "mamba_lm", "deltanet_lm", "mlstm_lm", "slstm")},
    "speech_recogniser": {},
}


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stderr


def for_nvidia(file):
    """For each kernel, the bytes that it spills."""
    library = "-Xclang", "-mlink-builtin-bitcode", "-Xclang", "/usr/lib/clc/nvptx64--nvidiacl.bc"
    target = "-target", "nvptx64--nvidiacl", "-march=sm_90", "-Xclang", "-target-feature", "-Xclang", "+ptx80"
    run(*CLANG, *target, *library, file, "-o", ptx := file.with_suffix(".ptx"))
    [folder] = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    report = run(Path(folder, "bin/ptxas"), "-v", "-arch=sm_90", ptx, "-o", file.with_suffix(".cubin"))
    return {name: int(size) for name, size in re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", report)}


def for_amd(file):
    """For each kernel, the vector registers that it spills. Scalar ones go into those, not to memory."""
    [libraries] = Path("/usr/lib").glob("**/amdgcn/bitcode")
    target = "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx90a", "-mcode-object-version=4"
    run(*CLANG, *target, f"--rocm-device-lib-path={libraries}", file, "-o", assembly := file.with_suffix(".s"))
    found = re.findall(r"\.symbol: +(\w+)\.kd.*?\.vgpr_spill_count: +(\d+)", assembly.read_text(), re.S)
    return {name: int(count) for name, count in found}


def spills(compiler, folder, sizes, kernels):
    found, modules = {}, sources.modules_for(kernels)
    for module in modules:
        (file := folder / "kernels.cl").write_text(module.source(sizes, sources.read_source("preludes/opencl.cl")))
        found |= compiler(file)
    assert found.keys() >= {name for module in modules for name in module.names.values()} != set()
    return {name: size for name, size in found.items() if size}


def kernels_for(config, sizes):
    """Loops as one kernel, and step by step on narrow tiles and on wide ones; and the libraries."""
    plan, calls = plan_for(tnn.Network(config, 4, 32, lookahead=1, backend="numpy"), train=True), []
    for cores, disabled in (132, []), (132, ["loop_kernels"]), (1, ["loop_kernels"]):
        family = GpuFamily(sizes, cores, 48 << 10)
        calls += Translation(plan, list(plan.phases), family, disabled).calls(4, plan.extent)
    return [call.kernel for call in calls]


@pytest.fixture(params=[for_nvidia, for_amd])
def compiler(request):
    return request.param


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_configs(compiler, tmp_path, name):
    sizes = tiles.GPU_TILES[0]
    assert spills(compiler, tmp_path, sizes, kernels_for(tnn.load_config(name, **SHIPPED[name]), sizes)) == {}


@pytest.mark.parametrize("name", ["vectors", "indices", "axes", "rates"])
def test_the_other_kernels(compiler, tmp_path, name):
    sizes = tiles.GPU_TILES[0]
    assert spills(compiler, tmp_path, sizes, kernels_for(NETWORKS[name][0], sizes)) == {}


@pytest.mark.parametrize("sizes", tiles.GPU_TILES[1:], ids=str)
def test_the_other_tiles(compiler, tmp_path, sizes):
    assert spills(compiler, tmp_path, sizes, kernels_for(tnn.load_config("ptb_small", vocab=100), sizes)) == {}


def test_a_spill_is_noticed(compiler, tmp_path):
    body = """{
    float own[600];
    _Pragma("unroll") for (int i = 0; i < 600; i++) own[i] = x[i * THREADS + THREAD];
    for (int turn = 0; turn < turns; turn++) {
        _Pragma("unroll") for (int i = 0; i < 600; i++) own[i] = own[i] * own[(i + 7) % 600] + 1.0f;
    }
    _Pragma("unroll") for (int i = 0; i < 600; i++) x[i * THREADS + THREAD] = own[i];
}
"""
    crowded = Kernel((("x", WRITTEN), ("turns", LONG)), body=body)
    assert list(spills(compiler, tmp_path, tiles.GPU_TILES[0], [crowded])) == ["generated0"]

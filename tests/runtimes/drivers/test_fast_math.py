"""A driver may be told to relax its arithmetic, by ways that TNN cannot take out."""

import numpy as np
import pyopencl as cl
import pytest
from compare import assert_close

from tnn._resources import KERNELS
from tnn._runtimes.opencl import devices, options, probe
from tnn._runtimes.opencl.compiler import compile_source

pytestmark = pytest.mark.opencl


@pytest.mark.parametrize("option", ["-cl-fast-relaxed-math", "-cl-unsafe-math-optimizations"])
def test_the_probe_then_refuses_it(option, monkeypatch, tmp_path):
    driver = devices.survey()[devices.select()[0]].driver
    monkeypatch.setenv("TNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(options, "_OWN", f"{options._OWN} {option}")
    assert "wrong results" in probe.probe(driver)[0].fault


def test_the_exponential_does_not_cancel(monkeypatch):
    queue = cl.CommandQueue(context := cl.Context([devices.choose_device()]))
    monkeypatch.setattr(options, "_OWN", f"{options._OWN} -cl-fast-relaxed-math")
    source = "#define V 1\n" + "".join((KERNELS / name).read_text() for name in ("vectors.cl", "math.cl"))
    source += "__kernel void apply(__global float *x) { x[get_global_id(0)] = fast_exp(x[get_global_id(0)]); }"
    x, y = np.linspace(-3, 3, 100, dtype=np.float32), np.zeros(100, np.float32)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
    cl.Kernel(compile_source(context, source), "apply")(queue, x.shape, None, buffer)
    cl.enqueue_copy(queue, y, buffer)
    assert_close(y, np.exp(x), 1e-6)

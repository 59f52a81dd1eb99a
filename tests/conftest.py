"""A test needs an OpenCL driver only if its id says `opencl`, which gives it that marker."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "opencl" in item.nodeid:
            item.add_marker(pytest.mark.opencl)


@pytest.fixture(params=["native", "opencl-cpu", "opencl-gpu"])
def kernels(request, monkeypatch):
    """A backend, with each kernel family that it has."""
    backend, _, family = request.param.partition("-")
    monkeypatch.setenv("TNN_KERNELS", family)
    return backend

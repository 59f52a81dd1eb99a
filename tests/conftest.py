"""A test needs an OpenCL driver only if its id says `opencl`, which gives it that marker."""

from dataclasses import replace

import pytest
from guard_pages import guarded

from tnn._runtimes.native import targets
from tnn._runtimes.native.runtime import NativeRuntime


def pytest_addoption(parser):
    parser.addoption("--processor", help="compile the native kernels for this one, such as x86-64-v3")


def pytest_configure(config):
    if processor := config.getoption("--processor"):
        target = replace(targets.this_machine(), processor=processor)
        targets.this_machine = lambda: target


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "opencl" in item.nodeid:
            item.add_marker(pytest.mark.opencl)


@pytest.fixture(params=["native", "opencl-cpu", "opencl-gpu"])
def kernels(request, monkeypatch):
    """A backend, with each kernel family that it has. Native buffers lie between guard pages."""
    backend, _, family = request.param.partition("-")
    monkeypatch.setenv("TNN_KERNELS", family)
    monkeypatch.setattr(NativeRuntime, "allocate", staticmethod(guarded))
    return backend

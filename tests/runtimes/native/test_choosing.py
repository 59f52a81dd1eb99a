"""What `backend` and `device` choose on a machine with no OpenCL driver, and what the commands say of it."""

import pytest
from new_process import python
from tables import one_layer

import tnn
from tnn._cli import main

CONFIG = one_layer({"type": "Tanh"})


def with_no_driver(script):
    hiding = "from tnn._runtimes.opencl import devices; devices.find_drivers = lambda: []\n"
    result = python(f"import warnings; warnings.simplefilter('error')\n{hiding}import tnn\n{script}", TNN_DEVICE="")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_auto_is_native_with_no_warning_and_the_other_backend_names_the_extra():
    script = f"""
print(tnn.Network({CONFIG}).backend)
for options in {{"backend": "opencl"}}, {{"device": "gpu"}}:
    try:
        tnn.Network({CONFIG}, **options)
    except tnn.DeviceError as error:
        print(error)
"""
    first, *refusals = with_no_driver(script).splitlines()
    assert first == "native"
    assert ["No OpenCL device works" in line and "extra `pocl`" in line for line in refusals] == [True, True]


def test_the_command_lists_the_processor_and_tests_it():
    printed = with_no_driver("from tnn._cli import main; assert main(['devices']) == 0")
    for expected in "* cpu: ", "(CPU, native, ", "The native runtime is chosen: no GPU works", "Self-test passed":
        assert expected in printed


def test_cpu_means_native_and_other_selectors_do_not_go_with_it(monkeypatch):
    monkeypatch.setenv("TNN_DEVICE", "gpu")
    assert tnn.Network(CONFIG, device=" CPU ").backend == tnn.Network(CONFIG, backend="native").backend == "native"
    with pytest.raises(tnn.TNNError, match='device="gpu" is for OpenCL'):
        tnn.Network(CONFIG, backend="native", device="gpu")
    with pytest.raises(tnn.TNNError, match="work in float32"):
        tnn.Network(CONFIG, backend="native", dtype="float64")


def test_a_float64_file_opens_in_float32(tmp_path):
    tnn.Network(CONFIG, dtype="float64").save(tmp_path / "model.safetensors")
    net = tnn.load(tmp_path / "model.safetensors", backend="native", threads=3)
    assert (net.dtype, net.device.endswith("(CPU, native, 3 threads)")) == ("float32", True)


def test_the_profile_names_the_runtime(capsys):
    assert (
        main(["explain", "gru_lm", "--profile", "--backend", "native", "--batch-size", "2", "--chunk-size", "3"]) == 0
    )
    printed = " ".join(capsys.readouterr().out.split())
    assert "(CPU, native, " in printed and "ages from the flags" in printed and "GFLOP/s" in printed

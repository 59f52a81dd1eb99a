"""Drivers and caches that misbehave. OpenCL starts once in a process, so most cases run in a new one."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from new_process import python

from tnn._cli import devices as devices_command
from tnn._cli import main
from tnn._errors import DeviceError
from tnn._runtimes import cache
from tnn._runtimes.opencl import devices, drivers, probe
from tnn._runtimes.selection import automatic

pytestmark = pytest.mark.opencl

USE_A_DEVICE = """
from tnn._runtimes.opencl.devices import choose_device
device = choose_device()

import numpy as np, pyopencl as cl
from tnn._runtimes.opencl.probe_worker import describe
from tnn._runtimes.opencl.compiler import compile_source

queue = cl.CommandQueue(cl.Context([device]))
program = compile_source(queue.context, "__kernel void fill(__global int *x) { x[0] = 6 * 7; }")
result, buffer = np.zeros(1, np.int32), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)
cl.Kernel(program, "fill")(queue, (1,), (1,), buffer)
cl.enqueue_copy(queue, result, buffer)
print(result[0], describe(device))
"""
NO_CHILD_PROCESSES = "import subprocess; subprocess.run = None\n"


def assert_works(result):
    assert (result.returncode, result.stdout[:3]) == (0, "42 "), result.stderr


def build_driver(library, fault):
    source = Path(__file__).with_name("faulty_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-DFAULT={fault}", "-o", library, source], check=True)
    return str(library)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TNN_DEVICE", raising=False)
    return tmp_path / "cache"


def test_drivers_that_abort_do_not_stop_one_that_works(tmp_path):
    faulty = [build_driver(tmp_path / f"{fault}.so", fault) for fault in ("ABORT_ON_LOAD", "ABORT_ON_USE")]
    for number, library in enumerate([*faulty, "libabsent.so", *drivers.find_drivers()]):
        (tmp_path / f"{number}.icd").write_text(library)
    assert python("import pyopencl; pyopencl.get_platforms()", OCL_ICD_VENDORS=tmp_path).returncode < 0

    assert_works(python(USE_A_DEVICE, OCL_ICD_VENDORS=tmp_path))
    assert_works(python(NO_CHILD_PROCESSES + USE_A_DEVICE, OCL_ICD_VENDORS=tmp_path))  # all is remembered


def test_each_device_of_a_driver_is_tried(tmp_path):
    findings = probe.probe(build_driver(tmp_path / "driver.so", "ABORT_ON_USE"))
    assert [finding.description for finding in findings] == ["Card A (GPU, Faulty 1.0)", "Card B (GPU, Faulty 1.0)"]
    for finding in findings:
        assert "unknown target CPU" in finding.fault
        assert "Install a newer PoCL" in finding.fault


def test_a_driver_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "STEP_SECONDS", 1)
    [finding] = probe.probe(build_driver(tmp_path / "driver.so", "HANG_ON_LOAD"))
    assert "It hung" in finding.fault


@pytest.mark.skipif("/.libs/" not in drivers.find_drivers()[-1], reason="a fault of the PoCL wheel")
def test_no_linker_is_explained_and_mending_it_is_noticed(monkeypatch):
    wheel = drivers.find_drivers()[-1]
    if "older than the processor" in (probe.probe(wheel)[0].fault or ""):
        pytest.skip("the wheel's compiler does not know this processor, so it never gets as far as linking")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nonexistent")
        assert "apt install binutils" in probe.probe(wheel)[0].fault
    assert probe.probe(wheel)[0].fault is None


@pytest.mark.parametrize(
    ("right", "wrong", "what"),
    [
        ("to_vec(as_ivec(bits - as_uint(rounder)))", "x * 1.44269504f", "elementary functions"),
        ("(a >= b) | (a != a)", "(a >= b)", "elementary functions"),
        ("turn < (thread ? 0 : turns)", "turn < 65535", "a long loop"),
        ("owed - (total - sum)", "0.0f", "a long loop"),
        ("numbers[i] * turns", "(int)numbers[i] * turns", "64-bit integers"),
        ("barrier(CLK_LOCAL_MEM_FENCE);", "", "local memory"),
    ],
)
def test_the_probe_notices_wrong_results(tmp_path, monkeypatch, right, wrong, what):
    """Each is what a faulty compiler would make of the source."""
    driver = devices.survey()[devices.select("cpu")[0]].driver
    source = "".join(file.read_text() for file in probe._SOURCES)
    (tmp_path / "wrong.cl").write_text(source.replace(right, wrong))
    monkeypatch.setattr(probe, "_SOURCES", [tmp_path / "wrong.cl"])
    assert f"wrong results for {what}" in probe.probe(driver)[0].fault


def test_every_device_that_passes_the_probe_passes_the_self_test(monkeypatch):
    monkeypatch.setattr(devices, "_findings", None)
    numbers = [number for number, finding in enumerate(devices.survey()) if not finding.fault]
    reports = [devices_command._self_test(number) for number in numbers]
    assert reports
    assert all(passed for passed, _ in reports), reports


def test_a_missing_library_is_reported_in_the_loaders_words():
    [finding] = probe.probe("libabsent.so")
    assert "libabsent.so: cannot open shared object file" in finding.fault


def test_a_driver_with_no_device_is_tried_again_at_once_and_then_less_often(tmp_path, monkeypatch):
    driver, now = build_driver(tmp_path / "driver.so", "HIDES"), time.time()
    monkeypatch.setenv("CARDS_ARE_BUSY", "1")

    def after(seconds):
        with monkeypatch.context() as patch:
            patch.setattr(probe.time, "time", lambda: now + seconds)
            return probe.probe(driver)[0]

    assert after(0).fault == probe.NO_DEVICE
    assert [after(seconds).remembered for seconds in (100, 199)] == [False, True]
    monkeypatch.delenv("CARDS_ARE_BUSY")
    assert after(201).description.startswith("Card A")


def test_a_device_remembered_from_another_machine_gives_way_to_this_ones():
    assert_works(python(USE_A_DEVICE))
    for driver in drivers.find_drivers():
        key = probe._circumstances(driver)
        when, since, rows = json.loads(cache.read_entry("devices", key)["findings"])
        elsewhere = [when, since, [row | {"description": "Another node's"} for row in rows]]
        cache.write_entry("devices", key, {"findings": json.dumps(elsewhere).encode()})
    assert probe.probe(driver)[0].description == "Another node's"
    assert_works(python(USE_A_DEVICE))


def test_unsafe_options_stop_short_of_the_compiler_and_others_are_in_the_caches_key():
    script = USE_A_DEVICE.replace('"__kernel', '"#ifdef __FAST_RELAXED_MATH__\\n#error\\n#endif\\n__kernel')
    for number in 42, 43:
        result = python(script.replace("6 * 7", "N"), PYOPENCL_BUILD_OPTIONS=f"-cl-fast-relaxed-math -DN={number}")
        assert (result.stdout[:2], result.stderr) == (str(number), "")


def test_a_device_that_failed_its_self_test_is_not_used_until_it_passes(monkeypatch):
    def chosen():
        monkeypatch.setattr(devices, "_findings", None)
        try:
            return devices.survey()[devices.select(number)[0]].description
        except DeviceError as refusal:
            return str(refusal)

    monkeypatch.setattr(devices, "probe", lambda driver, afresh: probe.probe(driver))
    description = devices.survey()[number := devices.select()[0]].description
    for fault, seconds, is_used in (
        ("No memory.", 0, False),
        ("No memory.", 4000, True),
        ("It is off by 1.", 4000, False),
    ):
        monkeypatch.setattr(devices_command, "_self_test", lambda number, fault=fault: (False, fault))
        assert main(["devices", "--device", str(number)]) == 2
        with monkeypatch.context() as later:
            later.setattr(probe.time, "time", partial(float, time.time() + seconds))
            assert (chosen() == description) == is_used
        monkeypatch.setattr(devices, "_findings", None)
        devices.survey(retesting=True)
    assert f"It failed its self-test, which `tnn devices` runs again. {fault}" in chosen()
    again = python("from tnn._cli import main; main(['devices', '--device', '0'])")
    assert "Self-test passed" in again.stdout, again.stderr
    assert chosen() == description


def test_drivers_that_the_loader_misses_are_found(tmp_path, monkeypatch):
    for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "OCL_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(drivers, "VENDOR_FOLDERS", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (tmp_path / "empty.icd").touch()
    (tmp_path / "other.icd").write_text("libother.so\r\n")
    (tmp_path / "libnvidia-opencl.so.1").touch()
    assert drivers.find_drivers()[:2] == ["libother.so", str(tmp_path / "libnvidia-opencl.so.1")]
    (tmp_path / "nvidia.icd").write_text("libnvidia-opencl.so.1")
    assert sum("nvidia-opencl" in driver for driver in drivers.find_drivers()) == 1


def test_a_cache_that_is_shared_and_then_damaged(cache_dir):
    with ThreadPoolExecutor() as pool:
        for result in pool.map(python, [USE_A_DEVICE] * 3):
            assert_works(result)
    entries = list(cache_dir.glob("*/*"))
    assert entries
    for entry in entries:
        data = entry.read_bytes()
        entry.write_bytes(data[:100] + bytes(len(data) // 2) + data[100 + len(data) // 2 :])
    assert_works(python(USE_A_DEVICE))


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    blocked = tmp_path / "file" / "cache"
    assert_works(python(USE_A_DEVICE, TNN_CACHE_DIR=blocked, POCL_CACHE_DIR=tmp_path, XDG_CACHE_HOME=blocked))


@pytest.fixture
def machine(monkeypatch):
    """Replaces the drivers by a dict of their findings."""
    installed = {}
    monkeypatch.setattr(devices, "_findings", None)
    monkeypatch.setattr(devices, "_started_by", None)
    monkeypatch.setattr(devices, "find_drivers", lambda: list(installed))
    monkeypatch.setattr(devices, "probe", lambda driver, afresh: installed[driver])
    return installed


def test_selection(machine, monkeypatch):
    machine["pocl"] = [probe.Finding("pocl", "Xeon (CPU, PoCL 3.0)", "CPU", [1, 1, 0], None)]
    machine["cards"] = [probe.Finding("cards", f"Card {size} GB", "GPU", [2, 1, size], None) for size in (8, 24)]
    chosen = {None: 0, "gpu": 0, "CPU": 2, 1: 1, " 2 ": 2, "card 8": 1, "pocl 3": 2}
    assert {selector: devices.select(selector)[0] for selector in chosen} == chosen
    assert devices.survey()[0].description == "Card 24 GB"
    for selector in (3, -1, True, 1.0, "Radeon"):
        with pytest.raises(DeviceError, match="device="):
            devices.select(selector)

    monkeypatch.setenv("TNN_DEVICE", "xeon")
    assert (devices.select()[0], devices.select(0)[0]) == (2, 0)
    monkeypatch.setenv("TNN_DEVICE", "Radeon")
    with pytest.raises(DeviceError, match=r'(?s)TNN_DEVICE="Radeon" matches no working.*2: Xeon'):
        devices.choose_device()


def test_a_broken_gpu_is_not_passed_over_in_silence(machine):
    machine["pocl"] = [probe.Finding("pocl", "Xeon", "CPU", [1, 1, 0], None)]
    machine["cards"] = [probe.Finding("cards", "Card", "GPU", [2, 1, 8], "It crashed.")]
    with pytest.warns(UserWarning, match="Not using Card. It crashed"):
        assert devices.select()[0] == 1
    with pytest.raises(DeviceError, match=r"Card\. It crashed"):
        devices.select("gpu")


def test_nor_is_a_gpus_driver_that_lists_nothing(machine, recwarn):
    machine["pocl"] = [probe.Finding("pocl", "Xeon", "CPU", [1, 1, 0], None)]
    for driver in "libMesaOpenCL.so.1", "libnvidia-opencl.so.1":
        machine[driver] = [probe.Finding(driver, driver, None, [-1], probe.NO_DEVICE)]
    assert devices.select("cpu")[0] == 0
    assert not recwarn
    with pytest.warns(UserWarning, match="Not using libnvidia-opencl.so.1. It offers no device"):
        assert devices.select()[0] == 0


def test_an_installed_cpu_driver_comes_before_the_wheel(machine, monkeypatch):
    monkeypatch.setattr(devices, "wheel_drivers", lambda: ["wheel"])
    for driver, is_pocl in ("wheel", 1), ("intel", 0), ("pocl", 1):
        machine[driver] = [probe.Finding(driver, "Xeon", "CPU", [1, is_pocl, 0], None)]
    assert [finding.driver for finding in devices.survey()] == ["pocl", "intel", "wheel"]


def test_a_remembered_fault_is_tried_again_before_refusing(machine, monkeypatch):
    busy = probe.Finding("cards", "Card", "GPU", [2], "It was busy.", remembered=True)
    free = probe.Finding("cards", "Card", "GPU", [2], None)
    machine["cards"] = None
    monkeypatch.setattr(devices, "probe", lambda driver, afresh: [free if afresh else busy])
    assert devices.select()[0] == 0


def test_no_driver(machine):
    with pytest.raises(DeviceError, match=r"No OpenCL device works.*extra `pocl`.*apt install pocl-opencl-icd"):
        devices.choose_device()


def test_the_default_is_a_gpu_that_works_or_else_native(machine, monkeypatch, recwarn):
    machine["pocl"] = [probe.Finding("pocl", "Xeon", "CPU", [1, 1, 0], None)]
    assert [automatic(device) for device in (None, " CPU", 0, "xeon", "gpu")] == ["native"] * 2 + ["opencl"] * 3
    machine["cards"] = [probe.Finding("cards", "Card", "GPU", [2, 1, 8], None)]
    assert [automatic(device) for device in (None, "cpu")] == ["opencl", "native"]
    assert not recwarn
    machine["cards"] = [probe.Finding("cards", "Card", "GPU", [2, 1, 8], "It crashed.")]
    with pytest.warns(UserWarning, match="Not using Card. It crashed"):
        assert automatic(None) == "native"
    monkeypatch.setenv("TNN_DEVICE", "xeon")
    assert [automatic(device) for device in (None, "cpu")] == ["opencl", "native"]

"""`tnn devices`: the OpenCL devices, which one is used, and whether it computes correctly."""

import argparse
import os
import re
import signal
import subprocess
import sys
from typing import TYPE_CHECKING

from tnn._errors import DeviceError, printable

if TYPE_CHECKING:
    import pyopencl as cl

HELP = "List the OpenCL devices, say which is chosen, and test it."
EXAMPLE = "tnn devices\ntnn devices --device gpu --tune"
_SELF_TEST_SECONDS = 300
_LASTING = re.compile(r"is off by|It crashed")  # Other faults may pass, as when a GPU's memory was full.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="test or tune this one: its number, gpu, cpu, or a part of its name")
    parser.add_argument("--tune", action="store_true", help="time the candidate tile sizes, and remember the fastest")


def run(args: argparse.Namespace) -> None:
    from tnn._backends.opencl import devices, probe  # not at the top: `tnn --help` should not wait for pyopencl

    findings = devices.survey(afresh=True, retesting=True)
    chosen, reason = devices.select(args.device)  # a refusal lists the devices itself
    for number, finding in enumerate(findings):
        print(f"{'*' if number == chosen else ' '} {number}: {printable(finding.description)}")
        fault = finding.fault if number == chosen else probe.after_self_test(finding).fault
        lines = [f"Not usable. {fault}"] if fault else _limits(devices.open_device(number))
        print("\n".join(f"     {line}" for line in lines))
    print(f"\nDevice {chosen} is chosen: {reason}. Set TNN_DEVICE or --device to choose another.")
    print(f"Cache: {printable(devices.cache_folder() or 'none; set TNN_CACHE_DIR')}", flush=True)
    if args.tune:
        _tune(devices.open_device(chosen))
    passed, report = _self_test(chosen)
    is_noted = probe.note_self_test(
        findings[chosen], None if passed else printable(report), not _LASTING.search(report)
    )
    if not passed:
        remedy = "Networks will not use it." if is_noted else "Choose another with TNN_DEVICE."
        raise DeviceError(f"Device {chosen} failed the self-test. {report}\n{remedy} Update its driver.")
    print(f"Self-test passed: {report}")


def _limits(device: "cl.Device") -> list[str]:
    return [
        f"{device.max_compute_units} compute units, vectors of {device.native_vector_width_float} floats, "
        f"work-groups of up to {device.max_work_group_size}, {printable(device.opencl_c_version.strip())}",
        f"{device.global_mem_size >> 20:,} MiB of memory, buffers of up to {device.max_mem_alloc_size >> 20:,} MiB, "
        f"{device.local_mem_size >> 10:,} KiB of local memory",
    ]


def _tune(device: "cl.Device") -> None:
    from tnn._backends.opencl.tuning import tune

    print("Timing the candidate tiles...", file=sys.stderr, flush=True)
    for trial in tune(device):
        speed = "does not fit, or is wrong" if trial.gflops is None else f"{trial.gflops:.1f} GFLOP/s"
        print(f"{'*' if trial.chosen else ' '} {trial}: {speed}")


def _self_test(number: int) -> tuple[bool, str]:
    """Whether it passed, and a report. A child process runs it, since real kernels can still crash a driver."""
    command = [sys.executable, "-P", "-m", "tnn._cli.self_test", str(number)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_SELF_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"It did not end in {_SELF_TEST_SECONDS} s."
    if child.returncode == 0:
        return True, child.stdout.strip()
    if -child.returncode in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL):
        return False, f"It crashed. {child.stderr.strip()[-1000:]}"
    return False, child.stderr.strip()[-1000:] or f"It ended with status {child.returncode}."

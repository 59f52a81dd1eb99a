"""`tnn devices`: this processor and the OpenCL devices, which one is used, and whether it computes correctly."""

import argparse
import os
import re
import signal
import subprocess
import sys
from typing import TYPE_CHECKING

from tnn._cli.tuning import tune
from tnn._errors import DeviceError, printable
from tnn._runtimes.cache import cache_folder
from tnn._runtimes.opencl import devices, probe
from tnn._runtimes.selection import automatic, open_runtime

if TYPE_CHECKING:
    import pyopencl as cl

HELP = "List this processor and the OpenCL devices, say which is chosen, and test it."
EXAMPLE = "tnn devices\ntnn devices --device gpu --tune"
_SELF_TEST_SECONDS = 300
_LASTING = re.compile(r"is off by|It crashed")  # Other faults may pass, as when a GPU's memory was full.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="test or tune this one: its number, gpu, cpu, or a part of its name")
    parser.add_argument("--tune", action="store_true", help="time the candidate tile sizes, and remember the fastest")


def run(args: argparse.Namespace) -> None:
    findings = devices.survey(afresh=True, retesting=True)
    backend, chosen = automatic(args.device), None
    if backend == "opencl":
        chosen, reason = devices.select(args.device)  # a refusal lists the devices itself
    else:
        reason = "it is asked for" if devices.wanted_by(args.device)[0] else "no GPU works"
    print(f"{'*' if chosen is None else ' '} cpu: {_native(is_needed=chosen is None)}")
    for number, finding in enumerate(findings):
        print(f"{'*' if number == chosen else ' '} {number}: {printable(finding.description)}")
        fault = finding.fault if number == chosen else probe.after_self_test(finding).fault
        lines = [f"Not usable. {fault}"] if fault else _limits(devices.open_device(number))
        print("\n".join(f"     {line}" for line in lines))
    called = "The native runtime" if chosen is None else f"Device {chosen}"
    print(f"\n{called} is chosen: {reason}. Set TNN_DEVICE or --device to choose another.")
    print(f"Cache: {printable(cache_folder() or 'none; set TNN_CACHE_DIR')}", flush=True)
    if args.tune:
        _tune(backend, chosen)
    passed, report = _self_test(chosen)
    fault, may_pass = None if passed else printable(report), not _LASTING.search(report)
    is_noted = chosen is not None and probe.note_self_test(findings[chosen], fault, may_pass)
    if not passed:
        remedy = "Networks will not use it." if is_noted else "Choose another with TNN_DEVICE."
        update = "" if chosen is None else " Update its driver."
        raise DeviceError(f"{called} failed the self-test. {report}\n{remedy}{update}")
    print(f"Self-test passed: {report}")


def _native(is_needed: bool) -> str:
    try:
        runtime = open_runtime("native", None)
    except DeviceError as error:
        if is_needed:
            raise
        return f"Not usable. {error}"
    return f"{runtime.description}\n     {runtime.memory >> 20:,} MiB of memory; it needs no driver"


def _limits(device: "cl.Device") -> list[str]:
    return [
        f"{device.max_compute_units} compute units, vectors of {device.native_vector_width_float} floats, "
        f"work-groups of up to {device.max_work_group_size}, {printable(device.opencl_c_version.strip())}",
        f"{device.global_mem_size >> 20:,} MiB of memory, buffers of up to {device.max_mem_alloc_size >> 20:,} MiB, "
        f"{device.local_mem_size >> 10:,} KiB of local memory",
    ]


def _tune(backend: str, number: int | None) -> None:
    print("Timing the candidate tiles...", file=sys.stderr, flush=True)
    for trial in tune(backend, number):
        speed = "does not fit, or is wrong" if trial.gflops is None else f"{trial.gflops:.1f} GFLOP/s"
        print(f"{'*' if trial.chosen else ' '} {trial}: {speed}")


def _self_test(number: int | None) -> tuple[bool, str]:
    """Of an OpenCL device, or else the native runtime: whether it passed, and a report.

    A child process runs it, since real kernels can still crash a driver.
    """
    command = [sys.executable, "-P", "-m", "tnn._cli.self_test", *([] if number is None else [str(number)])]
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

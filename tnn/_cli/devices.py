"""`tnn devices`: the OpenCL devices, which one is used, and whether it computes correctly."""

import argparse
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from tnn._errors import DeviceError, printable

if TYPE_CHECKING:
    import pyopencl as cl

HELP = "List the OpenCL devices, say which is chosen, and test it."
EXAMPLE = "tnn devices\ntnn devices --device gpu --tune"
_SELF_TEST_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="test or tune this one: its number, gpu, cpu, or a part of its name")
    parser.add_argument("--tune", action="store_true", help="time the candidate tile sizes, and remember the fastest")


def run(args: argparse.Namespace) -> None:
    from tnn._backends.opencl import devices  # not at the top: `tnn --help` should not wait for pyopencl

    findings = devices.survey(afresh=True)
    chosen, reason = devices.select(args.device)  # a refusal lists the devices itself
    for number, finding in enumerate(findings):
        print(f"{'*' if number == chosen else ' '} {number}: {printable(finding.description)}")
        lines = [f"Not usable. {finding.fault}"] if finding.fault else _limits(devices.open_device(number))
        print("\n".join(f"     {line}" for line in lines))
    print(f"\nDevice {chosen} is chosen: {reason}. Set TNN_DEVICE or --device to choose another.")
    print(f"Cache: {printable(devices.cache_folder() or 'none; set TNN_CACHE_DIR')}", flush=True)
    if args.tune:
        _tune(devices.open_device(chosen))
    print(f"Self-test passed: {_self_test(chosen)}")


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
        print(f"{'*' if trial.chosen else ' '} {trial.tiles}: {speed}")


def _self_test(number: int) -> str:
    """Run in a child process, since a driver that passed the small probe can still crash on real kernels."""
    command = [sys.executable, "-P", "-m", "tnn._cli.self_test", str(number)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        child = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_SELF_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        fault = f"It did not end in {_SELF_TEST_SECONDS} s."
    else:
        if child.returncode == 0:
            return child.stdout.strip()
        fault = child.stderr.strip()[-1000:] or f"It ended with status {child.returncode}."
    raise DeviceError(
        f"Device {number} failed the self-test. {fault}\nUpdate its driver, or choose another with TNN_DEVICE."
    )

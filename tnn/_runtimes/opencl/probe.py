"""Trying each driver's devices in a child process, where a crash or a hang does no harm, and remembering the answer."""

import contextlib
import glob
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tnn._errors import printable
from tnn._resources import KERNELS
from tnn._runtimes.cache import read_entry, write_entry
from tnn._runtimes.opencl.drivers import SYSTEM, loader_settings
from tnn._runtimes.opencl.options import build_options, compiler_settings

STEP_SECONDS = 30  # to list a driver's devices, or to build and run one small kernel
RETRY_SECONDS = 3600  # a fault may pass, as when a GPU was busy
TRUST_SECONDS = 7 * 24 * 3600
NO_DEVICE = "It offers no device: its hardware is missing, busy or hidden from this process."
_SOURCES = [KERNELS / name for name in ("vectors.cl", "math.cl", "probe.cl")]
_WORKER = str(Path(__file__).with_name("probe_worker.py"))  # Importing it would import pyopencl.
_HARDWARE = (
    "/sys/class/drm/render*/device/device",
    "/proc/driver/nvidia/version",
    "/proc/driver/nvidia/gpus/*/information",
)
_SETTINGS = re.compile(r"(POCL_|OCLGRIND_|RUSTICL_|LP_|LD_|GPU_|ZE_).*|.*_VISIBLE_DEVICES")
_ANOTHER_POCL = "Install a newer PoCL: apt install pocl-opencl-icd, or conda install -c conda-forge pocl-cpu."
_REMEDIES = {
    r"unknown target CPU|not a recognized processor": f"This driver is older than the processor. {_ANOTHER_POCL}",
    r"Final linking|\bld\b|[Ll]inker": "PoCL needs the linker ld on the PATH: apt install binutils.",
    r"library does not load": "Install what is missing, or remove the .icd file that names this driver.",
    r"wrong results": "Update this driver, or unset any variable that gives it compiler options.",
    r"No space left": "Make room in the temporary folder, or point TMPDIR at another.",
    r"": f"Update or reinstall this driver. For a CPU: {_ANOTHER_POCL}",
}


@dataclass(frozen=True)
class Finding:
    """What became of one device, or of a driver that never got as far as listing its devices."""

    driver: str
    description: str
    kind: str | None  # None for such a driver
    merit: list[int]
    fault: str | None
    remembered: bool = False


def probe(driver: str, *, afresh: bool = False) -> list[Finding]:
    """The findings for a driver: the remembered ones, if nothing that they depend on has changed."""
    key, now = _circumstances(driver), time.time()
    when, since, rows = json.loads(read_entry("devices", key).get("findings", "[0, 0, null]"))
    earlier = [Finding(**row | {"remembered": True}) for row in rows or ()]
    if not afresh and rows is not None and 0 <= now - when < _lifetime(earlier, when - since):
        return earlier
    findings = _try_driver(driver)
    is_the_same = rows is not None and [own.fault for own in earlier] == [own.fault for own in findings]
    entry = [now, since if is_the_same else now, list(map(asdict, findings))]
    write_entry("devices", key, {"findings": json.dumps(entry).encode()})
    return findings


def _lifetime(findings: list[Finding], lasted: float) -> float:
    """Finding no device is quick and often passes, so it is believed only for as long as it has lasted so far."""
    if any(finding.fault == NO_DEVICE for finding in findings):
        return min(lasted, RETRY_SECONDS)
    return RETRY_SECONDS if any(finding.fault for finding in findings) else TRUST_SECONDS


def note_self_test(finding: Finding, fault: str | None, may_pass: bool) -> bool:
    """False if the cache cannot be written."""
    verdict = [fault, time.time() + RETRY_SECONDS if may_pass else math.inf]
    return write_entry("devices", _self_test_key(finding), {"verdict": json.dumps(verdict).encode()})


def after_self_test(finding: Finding) -> Finding:
    """With the fault that its last self-test found, if any."""
    fault, until = json.loads(read_entry("devices", _self_test_key(finding)).get("verdict", "[null, 0]"))
    if finding.fault or not fault or time.time() > until:
        return finding
    return replace(finding, fault=f"It failed its self-test, which `tnn devices` runs again. {fault}")


def _self_test_key(finding: Finding) -> str:
    """It holds less than `_circumstances`, so that a change to the rest of the machine does not clear a fault."""
    settings = os.environ.get("TNN_KERNELS", ""), build_options(), compiler_settings()
    return repr(("self-test", finding.description, _stamps([finding.driver]), settings))


def _circumstances(driver: str) -> str:
    """All that decides whether a driver works. Machines that differ may share one home folder."""
    files = [driver, _WORKER, *map(str, _SOURCES), shutil.which("ld") or "", "/etc/ld.so.cache"]
    hardware = sorted(glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dri/render*"))
    for name in ["/proc/cpuinfo", *sorted(name for pattern in _HARDWARE for name in glob.glob(pattern))]:
        with contextlib.suppress(OSError), open(name, errors="replace") as file:
            hardware += re.findall(r"^(?:[Mm]odel|cpu family|CPU part|NVRM|0x).*", file.read(1024), re.MULTILINE)
    settings = sorted(item for item in os.environ.items() if _SETTINGS.fullmatch(item[0]))
    return repr((driver, _stamps(files), hardware, settings, compiler_settings(), build_options()))


def _stamps(files: list[str]) -> list[tuple[str, int, float]]:
    return [(file, os.path.getsize(file), os.path.getmtime(file)) for file in files if os.path.isfile(file)]


def _try_driver(driver: str) -> list[Finding]:
    findings: list[Finding] = []
    while True:  # each round ends at the first device that fails, and the next one starts after it
        facts, fault = _run_worker(driver, skip=len(findings))
        if len(facts) < 2 or not facts[1]:
            if not fault and driver == SYSTEM:
                return findings
            return [*findings, Finding(driver, printable(driver), None, [-1], fault or NO_DEVICE)]
        untried = facts[1][len(findings) :]
        outcomes = [None] * len(facts[2:]) + [fault or "It stopped early."]
        for (description, kind, merit), outcome in zip(untried, outcomes, strict=False):
            findings.append(Finding(driver, description, kind, merit, outcome))
        if len(findings) >= len(facts[1]):
            return findings


def _run_worker(driver: str, skip: int) -> tuple[list, str | None]:
    """What the worker reported, and why it ended if it did not end well."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, loader_settings([driver]) as loading:
        report, log, source = Path(name, "report"), Path(name, "log"), Path(name, "probe.cl")
        report.touch()
        source.write_bytes(b"#define V 1\n" + b"".join(file.read_bytes() for file in _SOURCES))
        path = os.pathsep.join(filter(None, sys.path))
        settings = {**os.environ, "PYTHONPATH": path, "PYOPENCL_NO_CACHE": "1", "OPENBLAS_NUM_THREADS": "1"}
        settings["POCL_KERNEL_CACHE"] = "0"  # Or it would not be seen whether the driver can still build.
        settings |= {"PYOPENCL_BUILD_OPTIONS": "", "PYTHONWARNINGS": "ignore"}
        environment = settings | loading
        library, home = None if driver == SYSTEM else driver, environment.get("PYOPENCL_HOME")
        errand = [str(report), STEP_SECONDS, skip, library, home, str(source), build_options()]  # An `Errand`.
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.run(
                    [sys.executable, "-P", _WORKER, json.dumps(errand)],
                    env={name: value for name, value in environment.items() if value is not None},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=4 * STEP_SECONDS,  # for a driver that keeps the worker's own alarm from ringing
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        facts = [json.loads(line) for line in report.read_text().split("\n")[:-1]]
        return facts, None if status == 0 else _explain(status, log.read_text(errors="replace"))


def _explain(status: int | None, log: str) -> str:
    if status is None or (sys.platform != "win32" and status == -signal.SIGALRM):
        what = f"It hung for {STEP_SECONDS} s"
    else:
        what = f"It crashed ({signal.strsignal(-status)})" if status < 0 else "It failed"
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith((" ", "Traceback"))]
    said = " ".join(lines)[-500:].rstrip(".")
    remedy = next(remedy for sign, remedy in _REMEDIES.items() if re.search(sign, " ".join(lines)))
    return printable(f"{what}: {said}. {remedy}" if said else f"{what}. {remedy}")

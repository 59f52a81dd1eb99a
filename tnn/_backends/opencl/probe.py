"""Trying each driver's devices in a child process, where a crash or a hang does no harm, and remembering the answer."""

import contextlib
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from tnn._backends.opencl import probe_worker
from tnn._backends.opencl.cache import read_entry, write_entry
from tnn._backends.opencl.drivers import SYSTEM, loader_settings, scratch_folder
from tnn._errors import printable

STEP_SECONDS = 30  # to list a driver's devices, or to build and run one small kernel
RETRY_SECONDS = 3600  # a fault may pass, as when a GPU was busy
_SETTINGS = re.compile(r"(POCL_(?!CACHE_DIR)|OCLGRIND_|RUSTICL_|LD_|GPU_|ZE_).*|.*_VISIBLE_DEVICES")
_ANOTHER_POCL = "Install a newer PoCL: apt install pocl-opencl-icd, or conda install -c conda-forge pocl-cpu."
_REMEDIES = {
    r"unknown target CPU|not a recognized processor": f"This driver is older than the processor. {_ANOTHER_POCL}",
    r"Final linking|\bld\b|[Ll]inker": "PoCL needs the linker ld on the PATH: apt install binutils.",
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
    key = _circumstances(driver)
    if not afresh and (stored := read_entry("devices", key)):
        when, rows = json.loads(stored["findings"])
        findings = [Finding(**row | {"remembered": True}) for row in rows]
        if 0 <= time.time() - when < RETRY_SECONDS or not any(finding.fault for finding in findings):
            return findings
    findings = _try_driver(driver)
    write_entry("devices", key, {"findings": json.dumps([time.time(), list(map(asdict, findings))]).encode()})
    return findings


def _circumstances(driver: str) -> str:
    """All that decides whether a driver works. Machines that differ may share one home folder."""
    files = [driver, probe_worker.__file__, shutil.which("ld") or "", "/etc/ld.so.cache"]
    stamps = [(file, os.path.getsize(file), os.path.getmtime(file)) for file in files if os.path.isfile(file)]
    processor: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        processor = re.findall(r"^(?:model|cpu family|CPU part).*", file.read(1024), re.MULTILINE)
    cards = sorted(glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dri/render*"))
    settings = sorted(item for item in os.environ.items() if _SETTINGS.fullmatch(item[0]))
    return repr((driver, stamps, processor, cards, settings))


def _try_driver(driver: str) -> list[Finding]:
    findings: list[Finding] = []
    while True:  # each round ends at the first device that fails, and the next one starts after it
        facts, fault = _run_worker(driver, skip=len(findings))
        if len(facts) < 2 or not facts[1]:
            absent = not fault or "PLATFORM_NOT_FOUND" in fault
            if absent and driver == SYSTEM:
                return findings
            fault = "It offers no device: its library or its hardware is missing." if absent else fault
            return [*findings, Finding(driver, printable(driver), None, [-1], fault)]
        untried = facts[1][len(findings) :]
        outcomes = [None] * len(facts[2:]) + [fault or "It stopped early."]
        for (description, kind, merit), outcome in zip(untried, outcomes, strict=False):
            findings.append(Finding(driver, description, kind, merit, outcome))
        if len(findings) >= len(facts[1]):
            return findings


def _run_worker(driver: str, skip: int) -> tuple[list, str | None]:
    """What the worker reported, and why it ended if it did not end well."""
    with tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True) as name:
        report, log = Path(name, "report"), Path(name, "log")
        report.touch()
        path = os.pathsep.join(filter(None, sys.path))
        settings = {**os.environ, "PYTHONPATH": path, "PYOPENCL_NO_CACHE": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment = settings | loader_settings([driver], Path(name))
        arguments = [str(report), str(STEP_SECONDS), str(skip), environment.get("PYOPENCL_HOME") or ""]
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.run(
                    [sys.executable, "-P", probe_worker.__file__, *arguments],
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

"""Choosing an OpenCL device. Every use of OpenCL in a process begins here."""

import os
import re
import threading
import warnings
from numbers import Integral
from typing import TYPE_CHECKING

from tnn._errors import DeviceError, printable, quoted
from tnn._runtimes import host
from tnn._runtimes.opencl.drivers import environment, find_drivers, host_settings_kept, loader_settings, wheel_drivers
from tnn._runtimes.opencl.probe import Finding, after_self_test, probe

if TYPE_CHECKING:
    import pyopencl as cl

_INSTALL = (
    "Install your GPU's OpenCL driver. A CPU needs none with backend=\"native\". For PoCL on it, install TNN's extra "
    "`pocl`, or run: apt install pocl-opencl-icd, or conda install -c conda-forge pocl-cpu."
)
_POCLS_THREADS = "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"  # The name changed in PoCL 4.
_OFTEN_WITHOUT_A_GPU = re.compile("pocl|intelocl|mesa|rusticl|oclgrind", re.IGNORECASE)  # Drivers' libraries.
_lock = threading.RLock()
_started_by: int | None = None  # the process that loaded the drivers
_findings: list[Finding] | None = None
_opened: "list[cl.Device]" = []


def guard_fork() -> None:
    """Refuse to go on in a process forked after OpenCL started: the driver's threads did not come along."""
    if _started_by is not None and _started_by != os.getpid():
        raise DeviceError(
            "This process was forked after its parent started OpenCL, and the driver would hang here. "
            'Start workers with multiprocessing.get_context("spawn"), fork before making the first network, '
            'or use backend="native".'
        )


def choose_device(selector: str | int | None = None) -> "cl.Device":
    """The device that `selector` names, or else TNN_DEVICE, or else the best one that works.

    A selector is a number in the list that `tnn devices` prints, "gpu", "cpu", or a part of a description.
    """
    guard_fork()
    with _lock:
        number = select(selector)[0]
        if survey()[number].remembered and _among_opened(number) is None:  # Another machine may have found it.
            _look(afresh=True)
            number = select(selector)[0]
        return open_device(number)


def has_gpu() -> bool:
    """Whether one works. One that does not is warned of. The PoCL wheel has none, so it is not tried for this."""
    with _lock:
        wheel = wheel_drivers()
        found = _findings or _tried([driver for driver in find_drivers() if driver not in wheel], afresh=False)
    if any(finding.kind == "GPU" and not after_self_test(finding).fault for finding in found):
        return True
    _warn_of_a_lost_gpu(list(map(after_self_test, found)))
    return False


def survey(*, afresh: bool = False, retesting: bool = False) -> list[Finding]:
    """Every device, the best first, and then the drivers that gave none. Nothing is loaded into this process.

    With `retesting`, a device that failed its self-test counts as working in this process.
    """
    guard_fork()
    with _lock:
        if _findings is None or (afresh and _started_by is None):
            return _look(afresh, retesting)
        return _findings


def _tried(drivers: list[str], afresh: bool) -> list[Finding]:
    try:
        return [finding for driver in drivers for finding in probe(driver, afresh=afresh)]
    except OSError as error:
        raise DeviceError(
            f"Cannot try the OpenCL drivers: {printable(error)}. Check that the temporary folder has room."
        ) from error


def _look(afresh: bool, retesting: bool = False) -> list[Finding]:
    global _findings
    found, wheel = _tried(find_drivers(), afresh), wheel_drivers()
    found.sort(key=lambda finding: (finding.merit[:1], finding.driver not in wheel, finding.merit), reverse=True)
    _findings = found if retesting else list(map(after_self_test, found))
    return _findings


def wanted_by(selector: str | int | None) -> tuple[str, str]:
    """The selector that holds, as text, and what gave it."""
    if selector is not None and (isinstance(selector, bool) or not isinstance(selector, str | Integral)):
        raise DeviceError(f"device={quoted(selector)} is neither a device's number nor a part of its name.")
    wanted, asker = ("" if selector is None else str(selector).strip()), "device"
    if not wanted:
        wanted, asker = os.environ.get("TNN_DEVICE", "").strip(), "TNN_DEVICE"
    return wanted, asker


def select(selector: str | int | None = None) -> tuple[int, str]:
    """The chosen device's number in the survey, and why it was chosen."""
    wanted, asker = wanted_by(selector)
    with _lock:
        findings = survey()
        if _only_old_faults(wanted, findings):  # the user may have just mended it
            findings = survey(afresh=True)
    working = [number for number in _matching(wanted, findings) if not findings[number].fault]
    if not working:
        listing = "".join(
            f"\n  {number}: {printable(finding.description)}{f'. {finding.fault}' if finding.fault else ''}"
            for number, finding in enumerate(findings)
        )
        if all(finding.fault for finding in findings):
            raise DeviceError(f"No OpenCL device works. {_INSTALL}{listing}")
        raise DeviceError(
            f"{asker}={quoted(wanted)} matches no working OpenCL device. "
            f"Give a number or a part of a name from this list, or leave {asker} unset:{listing}"
        )
    if wanted:
        return working[0], f"it matches {asker}={quoted(wanted)}"
    if findings[working[0]].kind != "GPU":
        _warn_of_a_lost_gpu(findings)
    if len(working) == 1:
        return working[0], "it is the only device that works"
    return working[0], "it is the best that works: GPUs come before CPUs, and installed drivers before the PoCL wheel"


def _warn_of_a_lost_gpu(findings: list[Finding]) -> None:
    if lost := next(filter(_is_a_lost_gpu, findings), None):
        warnings.warn(
            f"Not using {printable(lost.description)}. {lost.fault} Set TNN_DEVICE=cpu if the CPU will do.",
            stacklevel=2,
        )


def _is_a_lost_gpu(finding: Finding) -> bool:
    if finding.kind is not None or finding.fault is None:
        return finding.kind == "GPU"
    is_installed = "library does not load" not in finding.fault
    return is_installed and not _OFTEN_WITHOUT_A_GPU.search(os.path.basename(finding.driver))


def _matching(wanted: str, findings: list[Finding]) -> list[int]:
    if wanted.lstrip("-").isdigit():
        return [number for number in range(len(findings)) if str(number) == wanted]
    if wanted.upper() in ("CPU", "GPU"):
        return [number for number, finding in enumerate(findings) if finding.kind == wanted.upper()]
    return [number for number, finding in enumerate(findings) if wanted.lower() in finding.description.lower()]


def _only_old_faults(wanted: str, findings: list[Finding]) -> bool:
    matches = [findings[number] for number in _matching(wanted, findings)]
    return bool(matches) and all(finding.fault and finding.remembered for finding in matches)


def open_device(number: int) -> "cl.Device":
    """The working device with that number in the survey."""
    if (device := _among_opened(number)) is None:
        raise DeviceError(
            f"{printable(survey()[number].description)} worked when it was tried, but is not there now. "
            "Run `tnn devices` to try again. If this program uses OpenCL itself, make the first network before it does."
        )
    return device


def _among_opened(number: int) -> "cl.Device | None":
    """The first call loads the drivers that have a working device."""
    global _started_by, _opened
    findings = survey()
    usable = list(dict.fromkeys(finding.driver for finding in findings if not finding.fault))
    description = findings[number].description
    # pyopencl's own caches raise when their folder is damaged or read-only. `compiler` takes their place.
    with _lock, environment({"PYOPENCL_NO_CACHE": "1", "PYOPENCL_HOME": os.environ.get("PYOPENCL_HOME")}):
        from tnn._runtimes.opencl import probe_worker as worker

        if not _opened:
            _started_by = os.getpid()
            try:
                with (
                    loader_settings(usable) as loading,
                    environment(loading | _share_for_pocl()),
                    host_settings_kept(),
                ):
                    _opened = worker.visible_devices()
            except (worker.cl.Error, OSError) as error:
                raise DeviceError(f"OpenCL did not start: {printable(error)}. Run `tnn devices` to see why.") from error
    twins = [device for device in _opened if worker.describe(device) == description]
    place = sum(finding.description == description and finding.driver in usable for finding in findings[:number])
    return twins[place] if place < len(twins) else None


def _share_for_pocl() -> dict[str, str]:
    chosen = next((os.environ[name] for name in _POCLS_THREADS if name in os.environ), host.share_of_cores)
    return dict.fromkeys(_POCLS_THREADS, str(chosen)) if host.share_of_cores else {}

"""What clang compiles for: a system and a processor."""

import importlib.util
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tnn._codegen.tiles import CpuTiles, cpu_tiles
from tnn._errors import DeviceError, printable

_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "unknown-linux-gnu", "darwin": "apple-macos11", "win32": "pc-windows-msvc"}
_ELSEWHERE = 'Install an OpenCL driver and give backend="opencl", or use backend="numpy".'


@dataclass(frozen=True)
class Target:
    system: str  # As `sys.platform` has it.
    machine: str
    processor: str = "native"  # For x86-64, as clang's -march has it. All of ARM64 has the same vectors.

    @property
    def flags(self) -> list[str]:
        own = [f"-march={self.processor}", "-mprefer-vector-width=512"]
        own = own if self.machine == "x86_64" else ["-mno-outline-atomics"]
        return [f"--target={self.machine}-{_SYSTEMS[self.system]}", *own, *["-fPIC"] * (self.system != "win32")]

    @cached_property
    def features(self) -> list[str]:
        """The processor's name and all that it has and lacks, as the compiler sees them."""
        try:
            command = [str(zig()), "clang", *self.flags, "-###", "-c", "-x", "c", "-"]
            said = subprocess.run(command, capture_output=True, errors="replace", start_new_session=True).stderr
        except OSError as error:
            said = str(error)
        if not (found := re.findall(r'"-target-(?:cpu|feature)" "(.*?)"', said)):
            raise DeviceError(f"The compiler in the ziglang package does not run: {printable(said)}. Reinstall it.")
        return found

    @property
    def vectors(self) -> str:
        if self.machine == "aarch64":
            return "NEON"
        # A processor that is named implies features that are not listed.
        has = {*self.features, *{"x86-64-v3": ["+avx2"], "x86-64-v4": ["+avx512vl"]}.get(self.processor, [])}
        return "AVX-512" if "+avx512vl" in has else "AVX2" if "+avx2" in has else "SSE"

    @property
    def tiles(self) -> list[CpuTiles]:
        return cpu_tiles(*{"AVX-512": (16, 32), "AVX2": (8, 16), "NEON": (4, 32), "SSE": (4, 16)}[self.vectors])

    def __str__(self) -> str:
        return f"{self.machine} {self.features[0]} with {self.vectors}"


@cache
def this_machine() -> Target:
    machine = _MACHINES.get(platform.machine().lower())
    if sys.platform == "win32":  # There an emulated Python still names the hardware.
        machine = "aarch64" if "(ARM64)" in sys.version else "x86_64"
    if not machine or sys.platform not in _SYSTEMS or sys.maxsize < 2**32:
        raise DeviceError(
            "The native runtime needs a 64-bit Python on x86-64 or ARM, under Linux, macOS or Windows, not "
            f"{printable(platform.machine())} under {sys.platform}. {_ELSEWHERE}"
        )
    return Target(sys.platform, machine)


@cache
def zig() -> Path:
    if not ((spec := importlib.util.find_spec("ziglang")) and spec.origin):
        raise DeviceError(f"The native runtime needs its compiler: pip install ziglang. Or else: {_ELSEWHERE}")
    return Path(spec.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")


@cache
def compiler() -> str:
    """Which one it is, found without running it."""
    return " ".join(sorted(path.stem for path in zig().parents[1].glob("ziglang-*"))) + f" {zig().stat().st_size}"

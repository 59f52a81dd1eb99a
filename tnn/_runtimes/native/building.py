"""From source to shared libraries, by way of the cache, and from those into the process."""

import ctypes
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from tnn._errors import DeviceError, printable
from tnn._log import Log
from tnn._runtimes.cache import cache_folder, read_entry, trim, write_entry
from tnn._runtimes.native.targets import Target, compiler, zig

# Products and sums are contracted only within a statement: a value that is worked out twice must round alike.
_FLAGS = "-O3 -ffp-contract=on -ffreestanding -fno-math-errno -fno-stack-protector -fomit-frame-pointer -w"
_LANGUAGES = {"cl": "-cl-std=CL1.2 -cl-no-stdinc -Xclang -cl-ext=+cl_khr_fp64", "c": "-std=gnu11 -fno-strict-aliasing"}
_FROM_WINDOWS = "LIBRARY ntdll.dll\nEXPORTS\n__chkstk\nmemcpy\nmemmove\nmemset\n"  # What a compiler may call unasked.
_PREFIX = "tnn-kernels-"

Result = TypeVar("Result")


class Unit(NamedTuple):
    """The source of one library."""

    source: str
    language: str
    exports: tuple[str, ...]
    is_shared: bool  # Every network uses it, so it is built once on a machine.

    @property
    def flags(self) -> list[str]:
        return ["-x", self.language, *_LANGUAGES[self.language].split(), *_FLAGS.split()]


def libraries(target: Target, units: Sequence[Unit]) -> list[bytes]:
    """Those that the cache lacks are compiled side by side."""
    keys = {unit: repr((compiler(), target.flags, target.features, unit.flags)) + unit.source for unit in units}
    found = {unit: read_entry("kernels", key).get("library", b"") for unit, key in keys.items()}
    if lacking := [unit for unit, library in found.items() if not library]:
        built = _in_a_folder(lambda folder: _build(target, lacking, folder))
        for unit, library in built.items():
            write_entry("kernels", keys[unit], {"library": library})
        found |= built
        trim("kernels")
    return [found[unit] for unit in units]


def load(library: bytes) -> ctypes.PyDLL:
    """From a file of this process's own, so that nothing that happens to the cache can reach running code."""

    def from_file(folder: Path) -> ctypes.PyDLL:
        (path := folder / f"{folder.name}.dll").write_bytes(library)
        return ctypes.PyDLL(str(path))

    if sys.platform == "win32":  # There a library cannot be deleted until its process has ended.
        for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > 24 * 3600:
                    shutil.rmtree(old)
    return _in_a_folder(from_file)


def _in_a_folder(work: Callable[[Path], Result]) -> Result:
    """A new one in the temporary folder or, if that is full or mounted noexec, in the cache folder."""
    failures = []
    for parent in None, cache_folder():
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder:
                return work(Path(folder).absolute())
        except OSError as error:
            failures.append(printable(error))
    raise DeviceError(
        "TNN could not build or load its kernels. That needs free memory, and a folder that can be written, has room, "
        "and is not mounted noexec: point TMPDIR or TNN_CACHE_DIR at one. In those two:\n  " + "\n  ".join(failures)
    )


def _build(target: Target, units: Sequence[Unit], folder: Path) -> dict[Unit, bytes]:
    built, advance = {}, _progress(target, units)
    with ExitStack() as stack:
        compilers = []
        for number, unit in enumerate(units):
            (folder / f"{number}.source").write_text(unit.source, encoding="utf-8")
            arguments = ["clang", *target.flags, *unit.flags, "-c", f"{number}.source", "-o", f"{number}.o"]
            compilers.append(stack.enter_context(_started(arguments, folder)))
        for number, (unit, finish) in enumerate(zip(units, compilers, strict=True)):
            finish()
            for arguments in _linking(target, unit, f"{number}.o", f"{number}.library", folder):
                stack.enter_context(_started(arguments, folder))()
            built[unit] = (folder / f"{number}.library").read_bytes()
            advance()
    return built


def _linking(target: Target, unit: Unit, source: str, result: str, folder: Path) -> list[list[str]]:
    """The commands of zig's that make a library. They need nothing of the system's."""
    if target.system == "linux":
        return [["ld.lld", "-shared", "-Bsymbolic", "--no-mmap-output-file", source, "-o", result]]
    if target.system == "darwin":
        bare = [
            "-OReleaseFast",
            "-fstrip",
            "-fno-compiler-rt",
            "-fno-ubsan-rt",
            "--cache-dir",
            ".",
            "--global-cache-dir",
            ".",
        ]
        return [
            ["build-lib", "-dynamic", "-target", f"{target.machine}-macos.11.0", *bare, source, f"-femit-bin={result}"]
        ]
    (folder / "ntdll.def").write_text(_FROM_WINDOWS)
    machine = "-machine:x64" if target.machine == "x86_64" else "-machine:arm64"
    own = [*(f"-export:{name}" for name in unit.exports), f"-alternatename:_fltused={unit.exports[0]}"]
    return [
        ["lld-link", "-def:ntdll.def", machine, "-out:ntdll.lib"],
        ["lld-link", "-dll", "-noentry", "-nodefaultlib", machine, *own, source, "ntdll.lib", f"-out:{result}"],
    ]


@contextmanager
def _started(arguments: list[str], folder: Path) -> Iterator[Callable[[], None]]:
    """Gives what waits for it. A terminal's Ctrl-C does not reach it, since the program may want to finish its step."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([zig(), *arguments], cwd=folder, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]

        def finish() -> None:
            said = process.communicate()[0].decode(errors="replace").strip()
            if process.returncode:
                raise OSError(f"{arguments[0]} ended with status {process.returncode}: {said[:2000]}")

        try:
            yield finish
        finally:
            process.kill()


def _progress(target: Target, units: Sequence[Unit]) -> Callable[[], object]:
    """What to call as each is built. A network's own kernels are quick, so only the others are worth a word."""
    log = Log(sys.stderr if any(unit.is_shared for unit in units) else None)
    started, numbers = time.monotonic(), itertools.count(1)
    log.write(f"TNN is compiling kernels for {target}. Later runs will find them in its cache.\n")
    return lambda: log.write(f"  {next(numbers)} of {len(units)}, after {time.monotonic() - started:.1f} s\n")

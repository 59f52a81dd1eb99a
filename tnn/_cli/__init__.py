"""The `tnn` command. Each subcommand is a module with HELP, EXAMPLE, add_arguments(parser) and run(args)."""

import argparse
import importlib
import io
import os
import sys
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO, cast

from tnn._cli.plugins import import_plugins
from tnn._errors import TNNError, printable
from tnn._log import Log, flush_or_drop
from tnn._mpi import FailedElsewhere
from tnn._resources import __version__

COMMANDS = {
    "demo": "demo",
    "train": "train",
    "eval": "evaluate",
    "sample": "sample",
    "score": "score",
    "explain": "explain",
    "check": "check",
    "devices": "devices",
    "export": "export",
}
# The shell's statuses for a process that a signal ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141
_REFUSED = 2


class _Store(argparse.Action):
    """The last value counts, so that a script can override an earlier flag. Dropping a path is never silent."""

    def __call__(self, _parser: object, args: argparse.Namespace, value: object, flag: str | None = None) -> None:
        earlier = getattr(args, self.dest, None)
        if self.metavar in ("FILE", "DIR") and earlier not in (self.default, value):
            warnings.warn(f"{flag} was given more than once: {value} is used, and {earlier} is not.", stacklevel=1)
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        self.exit(_REFUSED, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


class _ClosedOutput(io.StringIO):
    """Python would print to a closed standard output as if all were well."""

    def write(self, text: str) -> NoReturn:
        raise TNNError("Standard output is closed, so the result cannot be printed. Send it to a file or a pipe.")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(f"tnn {__version__}")
        parser.exit()


def build_parser(commands: Iterable[str] = COMMANDS) -> argparse.ArgumentParser:
    """The parser, with these subcommands."""
    parser = _Parser(
        prog="tnn",
        description="Train and run networks unrolled in time.",
        epilog="example:\n  tnn demo\n  tnn train --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in commands:
        module = importlib.import_module(f"{__name__}.{COMMANDS[name]}")
        subparser = subparsers.add_parser(
            name,
            help=module.HELP,
            description=module.HELP,
            epilog="example:\n" + textwrap.indent(module.EXAMPLE, "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation that works today would stop working when a later option shares it.
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    _fill_closed_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A narrow locale must not crash a sample.
    with redirect_stdout(sys.stdout or _ClosedOutput()), redirect_stderr(cast(TextIO, Log(sys.stderr))):
        return _exit_status(list(sys.argv[1:] if argv is None else argv))


def _exit_status(argv: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            try:
                return _run(argv)
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        flush_or_drop(sys.stdout)
        return _BROKEN_PIPE
    except FailedElsewhere:
        pass
    except TNNError as error:
        _tell(str(error))
    except OSError as error:
        flush_or_drop(sys.stdout)
        _tell(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
    except MemoryError:
        _tell("out of memory. Use fewer rows, a shorter chunk or a smaller model.")
    return _REFUSED


def _run(argv: list[str]) -> int:
    # Only the command that runs is imported, which keeps its start quick.
    parser = build_parser(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS)
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return _REFUSED
    import_plugins(args)
    return args.run(args) or 0


def _tell(message: str) -> None:
    print("tnn:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _fill_closed_descriptors() -> None:
    """Otherwise a checkpoint could be opened as descriptor 2, and a driver's messages would land in it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

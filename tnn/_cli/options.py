"""Options that several commands share."""

import argparse
from contextlib import suppress

from tnn._cli.plugins import add_plugin_argument
from tnn._config.lua import Table
from tnn._config.vars import load_with_vars
from tnn._errors import TNNError
from tnn._made_up import VOCAB
from tnn._model_file.reading import is_model_path
from tnn._primitives.small_weights import BITS
from tnn._runtimes.selection import BACKENDS

_CONFIG_HELP = f"a .lua file, a shipped config's name or a .safetensors model; vars.vocab is {VOCAB} unless set"


def add_config_arguments(parser: argparse.ArgumentParser, help: str = _CONFIG_HELP) -> None:
    """Add CONFIG, --set and --plugin."""
    parser.add_argument("config", metavar="CONFIG", help=help)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=VALUE",
        help="give the config vars.NAME: a number, true, false or text (may be repeated)",
    )
    add_plugin_argument(parser)


def names_a_model(args: argparse.Namespace) -> bool:
    """Whether CONFIG does."""
    if (is_model := is_model_path(args.config)) and args.set:
        raise TNNError("--set gives a Lua config its variables, and a saved model has none. Leave it out.")
    return is_model


def config_from(args: argparse.Namespace) -> Table:
    """The table of CONFIG. It must read every --set name, and may read vars.vocab."""
    return load_with_vars(args.config, dict(args.set), {"vocab": VOCAB})


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --backend and --device."""
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="default: auto")
    parser.add_argument("--device", help="cpu, gpu, or a number or part of a name from `tnn devices`")


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    """Add --weights."""
    parser.add_argument("--weights", choices=BITS, default="float32", help="round the matrices (default: float32)")


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    """Add --encoding."""
    parser.add_argument("--encoding", help="of text with no byte-order mark, such as latin-1 (default: utf-8)")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Add MODEL and --plugin."""
    parser.add_argument("model", metavar="MODEL", help="a model file, such as DIR/best.safetensors")
    add_plugin_argument(parser)


def _assignment(text: str) -> tuple[str, object]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, such as hidden=256, not {text!r}")
    # As text, "False" would be true in Lua.
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            return name, number(value)
    return name, value

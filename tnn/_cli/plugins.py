"""--plugin: imports the Python code that registers a user's own layer types."""

import argparse
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path

from tnn._errors import TNNError, printable


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="import Python code that registers layer types with tnn.layer (may be repeated)",
    )


def import_plugins(args: argparse.Namespace) -> None:
    for name in getattr(args, "plugin", ()):
        is_file = name.endswith(".py") or Path(name).name != name
        if is_file and not (name.endswith(".py") and Path(name).is_file()):
            raise TNNError(f"The plugin {printable(name)} is not a .py file. Give the path of one, or a module's name.")
        try:
            if is_file:
                _import_file(Path(name).resolve())
            else:
                importlib.import_module(name)
        except Exception as error:
            raise TNNError(_explain(name, error)) from error


def _import_file(path: Path) -> None:
    # Under a name of its own, so that a plugin called random.py hides no other module.
    spec = importlib.util.spec_from_file_location(f"tnn_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import the files beside it.
    spec.loader.exec_module(module)


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"The plugin {printable(name)} is not an installed module. For a file, give its path, ending in .py."
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at line {lines[0]}" if lines else ""
    return printable(f"The plugin {name} failed{place} with {type(error).__name__}: {error}")

"""The exceptions that TNN raises, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class TNNError(Exception):
    """Every refusal by TNN. The message names the cause and the remedy."""


class ConfigError(TNNError):
    """A network's table cannot be read or does not describe a network."""


class DeviceError(TNNError):
    """No device can do what was asked."""


def printable(name: object) -> str:
    """A user's text with its control characters escaped, so that it cannot drive a terminal."""
    text = str(name)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(name: object) -> str:
    """A user's name or value as a message shows it."""
    text = f'"{name}"' if isinstance(name, str) else repr(name)
    return printable(text if len(text) <= 200 else text[:200] + "...")


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists the known ones."""
    names = {str(candidate).lower(): candidate for candidate in known}
    if nearest := difflib.get_close_matches(str(name).lower()[:200], names, n=1):
        return f"Did you mean {quoted(names[nearest[0]])}?"
    if not names:
        return "There are none to choose from."
    listed = [quoted(candidate) for candidate in names.values()]
    return f"Choose from {', '.join(listed[:50])}{', ...' if len(listed) > 50 else ''}."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise TNNError(
            f"{purpose} needs the package {package}. Install TNN's {extra} extra, or run: pip install {package}"
        ) from error

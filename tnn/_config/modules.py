"""The shipped Lua modules, which are all that a config's `require` can load."""

import re

from tnn._errors import quoted
from tnn._resources import LUA_MODULES

_NAMES_A_MODULE = re.compile(rb"""(["']|\[=*\[)tnn\.""")


def modules_for(source: bytes) -> dict[bytes, bytes]:
    """Each module's text by its name, so that the sandbox never opens a file.

    A config that names none gets none, and no `require`: it may define its own with `require = require or ...`.
    """
    if not _NAMES_A_MODULE.search(source):
        return {}
    return {f"tnn.{file.stem}".encode(): file.read_bytes() for file in LUA_MODULES.glob("*.lua")}


def what_can_be_required() -> str:
    names = sorted(quoted(f"tnn.{file.stem}") for file in LUA_MODULES.glob("[!_]*.lua"))
    return f"A config has no require for files or libraries. Name one of these modules, in quotes: {', '.join(names)}."

"""The child process that runs one Lua config and turns its table into Python data.

Lua's instruction hook does not fire inside a pattern match, `string.rep` or a finaliser, so only a process can be
stopped for certain. This file runs as a script and imports nothing of TNN's, so that it starts in milliseconds.
"""

import marshal
import os
import sys

MAX_INSTRUCTIONS = 100_000_000
MAX_SECONDS = 5  # of processor time, so a busy machine refuses nothing more
MAX_MEMORY = 128 << 20
MAX_VALUES = 2_000_000
MAX_DEPTH = 200


class Refusal(Exception):
    """The returned table is not plain data."""


class Converter:
    """Lua tables as lists and dicts. A shared table is converted once, so its expanded size is known at once."""

    def __init__(self, lua_type, entries, address):  # type: ignore[no-untyped-def]
        self.lua_type, self.entries, self.address = lua_type, entries, address
        self.done: dict[bytes, tuple[object, int, int] | None] = {}

    def convert(self, value: object, path: str, depth: int) -> tuple[object, int, int]:
        """The value, the number of values in it, and how many tables deep it is."""
        kind = self.lua_type(value)
        if kind is None:
            return (text(value, path), 1 + len(value) // 32, 0) if isinstance(value, bytes) else (value, 1, 0)
        if kind != "table":
            raise Refusal(f"{path} is a {kind}. A config holds only tables, strings, numbers and booleans.")
        address = self.address(value)
        if address not in self.done and depth <= MAX_DEPTH:
            self.done[address] = None
            self.done[address] = self.convert_table(value, path, depth)
        result = self.done.get(address, (None, 0, 1))
        if result is None:
            raise Refusal(f"{path} is a table that contains itself. Remove that reference.")
        if depth + result[2] > MAX_DEPTH:
            raise Refusal(f"{path[:80]} nests tables more than {MAX_DEPTH} deep. Nest fewer.")
        return result

    def convert_table(self, table: object, path: str, depth: int) -> tuple[object, int, int]:
        items: list[object] = []
        named: dict[str, object] = {}
        size, height = 1, 0
        flat = self.entries(table)
        for position in range(1, len(flat), 2):
            key = flat[position]
            if isinstance(key, bytes):
                name = text(key, f"a key of {path or 'the table'}")
                named[name], count, levels = self.convert(flat[position + 1], f"{path}.{name}".lstrip("."), depth + 1)
                count += len(key) // 32
            elif type(key) is not int or key < 1:
                shown = self.lua_type(key) or str(key).lower()
                raise Refusal(f"{path or 'the table'} has the key [{shown}]. Use names, or positions from 1.")
            elif key != len(items) + 1:
                raise Refusal(f"{path}[{len(items) + 1}] is nil, which leaves a hole in the list. Fill or remove it.")
            else:
                item, count, levels = self.convert(flat[position + 1], f"{path}[{key}]", depth + 1)
                items.append(item)
            size, height = size + count, max(height, levels)
            if size > MAX_VALUES:
                raise Refusal(f"{path or 'the table'} expands to more than {MAX_VALUES:,} values. Make it smaller.")
        return ([*items, named] if items and named else items or named), size, height + 1


def text(raw: bytes, path: str) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: {raw[:60]!r}. Save the file as UTF-8.") from None


def reply(**answer: object) -> None:
    """Hand the answer to the parent and end at once, without running the config's finalisers."""
    sys.stdout.buffer.write(marshal.dumps(answer, 2))  # version 2 writes a shared table as separate copies
    sys.stdout.buffer.flush()
    os._exit(0)


def give_up(line: int) -> None:
    reply(error=f"config:{line}: still running after {MAX_INSTRUCTIONS:,} instructions. Look for a loop with no end.")


def no_attributes(*_: object) -> str:
    raise AttributeError("Python is out of reach")


def main() -> None:
    if sys.platform != "win32":
        import _signal  # type: ignore[import-not-found]  # `signal` itself takes longer to import than a config to run

        _signal.signal(_signal.SIGPROF, _signal.SIG_DFL)
        _signal.setitimer(_signal.ITIMER_PROF, MAX_SECONDS)
    lupa_folder, source, given, modules = marshal.loads(sys.stdin.buffer.read())
    sys.path.append(lupa_folder)
    from lupa import lua54

    lua = lua54.LuaRuntime(
        encoding=None,
        register_eval=False,
        register_builtins=False,
        attribute_filter=no_attributes,
        max_memory=MAX_MEMORY,
    )
    with open(os.path.join(os.path.dirname(__file__), "sandbox.lua"), "rb") as file:
        sandbox = lua.compile(file.read(), name=b"=sandbox")
    given, modules = lua.table_from(given, recursive=True), lua.table_from(modules)
    run, entries, address, notes = sandbox(source, given, modules, MAX_INSTRUCTIONS, give_up)

    answer: dict[str, object] = {}
    try:
        ok, result = run()
        lua.set_max_memory(2 * MAX_MEMORY)  # room to read the result
        if not ok:
            raise Refusal(result.decode(errors="replace") if isinstance(result, bytes) else "an unprintable error")
        answer["value"] = Converter(lua54.lua_type, entries, address).convert(result, "", 0)[0]
    except (Refusal, lua54.LuaError) as error:
        answer["error"] = (str(error) or "not enough memory").partition("\nstack traceback")[0]
    reply(
        **answer,
        vars_read=[name.decode(errors="replace") for name in notes[b"vars_read"]],
        undefined=sorted((line, name.decode(errors="replace")) for name, line in notes[b"undefined"].items()),
        printed=[line.decode(errors="replace") for line in notes[b"printed"].values()],
    )


if __name__ == "__main__":
    main()

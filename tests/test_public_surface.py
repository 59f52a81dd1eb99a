"""Pins all that programs may rely on. Lines may be added to data/public_surface.txt, but never changed or removed.

`python tests/test_public_surface.py` prints today's surface.
"""

import argparse
import dataclasses
import inspect
import re
from importlib import metadata
from pathlib import Path

import pytest

import tnn
import tnn.torch
from tnn._cli import build_parser
from tnn._plan import PASSES
from tnn._resources import CONFIGS
from tnn.layers._registry import COMMON_OPTIONS, REQUIRED, TYPES

ROOT = Path(__file__).parents[1]
MODULES = tnn, tnn.ops, tnn.lm, tnn.interop, tnn.torch, tnn.decode


def call(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def python_names():
    for module in MODULES:
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from members(thing, path)
            else:
                yield path + (call(thing) if callable(thing) else "")


def members(cls, path):
    if issubclass(cls, Exception):
        yield f"{path} < {cls.__base__.__name__}"
    elif cls is tnn.Flag:
        yield from (f"{path}.{flag.name} = {flag.value}" for flag in cls)
    else:
        made_by_tnn = cls in (
            tnn.Step,
            tnn.Value,
            tnn.Stream,
            tnn.Optimizer,
            tnn.Ranks,
            tnn.CheckReport,
        ) or dataclasses.is_dataclass(cls)
        yield path + ("" if made_by_tnn else call(cls))
        own = [base for base in cls.__mro__ if base.__module__.startswith("tnn")]
        assigned = re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", "".join(map(inspect.getsource, own)))
        for name in sorted({*assigned, *getattr(cls, "__annotations__", ()), *(n for b in own for n in vars(b))}):
            if not name.startswith("_"):
                member = getattr(cls, name, None)
                yield f"{path}.{name}" + (call(member) if callable(member) else "")


def layer_types():
    yield "layer options " + " ".join(COMMON_OPTIONS)
    for name, kind in sorted(TYPES.items()):
        if kind.built_in:
            yield f"layer {name}: {kind.inputs or '1...'} -> {kind.outputs({'dims': [1, 1]})}"
            for option, (_, default) in kind.options.items():
                yield f"layer {name}.{option}" + ("" if default is REQUIRED else f" = {default!r}")


def command_line():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"command {name} {' '.join(action.option_strings) or action.dest.upper()}"


def others():
    source = "".join(path.read_text() for path in (ROOT / "tnn").rglob("*.py"))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r"\bTNN_[A-Z_]+", source))))
    yield from (f"pass {name}" for name in PASSES)
    for path in sorted(CONFIGS.glob("*.lua")):
        yield f"config {path.stem}"
        yield from (f"config {path.stem} --set {name}" for name in sorted(tnn.load_config(path, vocab=9).vars_read))


def surface():
    return [*python_names(), *layer_types(), *command_line(), *others()]


def test_the_surface_is_the_pinned_one():
    assert surface() == (ROOT / "tests/data/public_surface.txt").read_text().splitlines()


def test_the_manual_lists_every_name():
    listed = (ROOT / "docs/api.md").read_text()
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in python_names()}
    assert sorted(name for name in names if not re.search(rf"[`.]{name}\b", listed)) == []


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["--version"])
    assert capsys.readouterr().out == f"tnn {tnn.__version__}\n" == f"tnn {metadata.version('tnn')}\n"


if __name__ == "__main__":
    print("\n".join(surface()))

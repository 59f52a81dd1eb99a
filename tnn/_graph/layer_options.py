"""Reads one entry of a table's `layers`."""

from typing import Any

from tnn._errors import ConfigError, quoted
from tnn._graph.foreign_words import suggest_option, suggest_type, suggest_value
from tnn._graph.wiring import Layer
from tnn.layers._options import NotNegative, Size, convert, describe
from tnn.layers._registry import COMMON_OPTIONS, REQUIRED, TYPES


def read_layer(name: str, entry: dict[str, Any], inherited: dict[str, Any]) -> Layer:
    """`inherited` holds the options that enclosing Graphs set for all their layers."""
    type_name = entry.get("type")
    if not isinstance(type_name, str) or type_name not in TYPES:
        own = "(register one of your own with tnn.layer; on the command line, use --plugin)"
        problem = "has no type" if type_name is None else f"has the unknown type {quoted(type_name)} {own}"
        raise ConfigError(f"layer {quoted(name)} {problem}. {suggest_type(type_name, [*TYPES, 'Graph'])}")
    kind = TYPES[type_name]
    owner = f"layer {quoted(name)} ({type_name})"
    # Whether it reads other steps, and so takes `reverse`, shows only when its definition runs.
    known = [*kind.options, *(key for key in COMMON_OPTIONS if key != "reverse" or kind.loops)]
    refuse_unknown({key: value for key, value in entry.items() if key != "reverse"}, known, owner)
    entry = inherited | entry
    options = {key: option(entry, key, *declared, owner) for key, declared in kind.options.items()}
    ties = entry.get("params") or {}
    if not isinstance(ties, dict) or not all(isinstance(tie, str) for tie in ties.values()):
        raise ConfigError(
            f'{owner} has params = {quoted(ties)}. To tie one, write params = {{weight = "other.weight"}}.'
        )
    return Layer(
        name,
        kind,
        options,
        kind.inputs or (),
        kind.outputs(options),
        dim=option(entry, "dim", Size, None, owner),
        reverse=option(entry, "reverse", bool, None, owner),
        ties=ties,
        init=entry.get("init"),
        frozen=option(entry, "frozen", bool, False, owner),
        lr_scale=option(entry, "lr_scale", NotNegative, 1.0, owner),
    )


def refuse_unknown(entry: dict[str, Any], known: list[str], owner: str) -> None:
    for key in entry:
        if key not in known:
            raise ConfigError(f"{owner} has the unknown option {quoted(key)}. {suggest_option(key, known)}")


def option(entry: dict[str, Any], key: str, annotation: Any, default: Any, owner: str) -> Any:
    if entry.get(key) is None:
        if default is REQUIRED:
            raise ConfigError(f"{owner} needs the option {key}. Give it {describe(annotation)}.")
        return default
    try:
        return convert(entry[key], annotation)
    except ValueError:
        problem = f"{owner} has {key} = {quoted(entry[key])}. Give it {describe(annotation)}."
        raise ConfigError(problem + suggest_value(entry[key], annotation)) from None

"""Reads one entry of a table's `layers`."""

from typing import Any, NamedTuple

from tnn._errors import ConfigError, printable, quoted
from tnn._graph.foreign_words import suggest_option, suggest_value
from tnn._graph.type_choice import PinnedTable, choose_type
from tnn._graph.wiring import Layer
from tnn.layers._options import NotNegative, Size, convert, describe
from tnn.layers._registry import COMMON_OPTIONS, REQUIRED


class Inherited(NamedTuple):
    """An option that an enclosing Graph sets for all its layers."""

    value: Any
    graph: str


def read_layer(name: str, entry: dict[str, Any], inherited: dict[str, Inherited], pins: PinnedTable | None) -> Layer:
    kind = choose_type(name, entry.get("type"), pins)
    owner = f"layer {quoted(name)} ({kind.name})"
    # Whether it reads other steps, and so takes `reverse`, shows only when its definition runs.
    known = [*kind.options, *(key for key in COMMON_OPTIONS if key != "reverse" or kind.loops)]
    refuse_unknown({key: value for key, value in entry.items() if key != "reverse"}, known, owner)
    given_by = {key: setting.graph for key, setting in inherited.items() if key not in entry}
    entry = {key: setting.value for key, setting in inherited.items()} | entry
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
        frozen=_by_parameter(entry, "frozen", bool, False, owner),
        lr_scale=_by_parameter(entry, "lr_scale", NotNegative, 1.0, owner),
        weight_decay=_by_parameter(entry, "weight_decay", bool, None, owner),
        given_by=given_by,
    )


def _by_parameter(entry: dict[str, Any], key: str, annotation: Any, default: Any, owner: str) -> Any:
    """One value for all of a layer's parameters, or a table of values for those that it names."""
    given = entry.get(key)
    if isinstance(given, dict) or given == []:  # Lua has one empty table for both.
        named = {f"{key}.{printable(name)}": name for name in given}
        return {name: option({path: given[name]}, path, annotation, default, owner) for path, name in named.items()}
    try:
        return option(entry, key, annotation, default, owner)
    except ConfigError as error:
        example = {"frozen": "true", "weight_decay": "false"}.get(key, "0.1")
        raise ConfigError(f"{error} For single parameters, write {key} = {{weight = {example}}}.") from None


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

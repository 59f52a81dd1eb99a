"""Which definition a type's name means, where a user's own and a built-in one may share it."""

from collections.abc import Iterable, Mapping
from typing import Any

from tnn._config.migration import VERSION, as_version_1_meant
from tnn._errors import ConfigError, quoted
from tnn._graph.foreign_words import suggest_type
from tnn.layers._registry import BUILT_IN, TYPES, LayerType

_REGISTER = "with tnn.layer; on the command line, use --plugin"


class PinnedTable(dict[str, Any]):
    """The table of a network that exists, with the names that meant built-in types when it was made.

    In a saved one, any other name meant a user's type. An unsaved one may gain layers.
    `own` has types that are registered nowhere.
    """

    def __init__(
        self, table: Mapping[str, Any], built_in: Iterable[str], *, is_saved: bool, own: Iterable[LayerType] = ()
    ) -> None:
        super().__init__(table)
        self.built_in, self.is_saved = frozenset(built_in), is_saved
        self.own = {kind.name: kind for kind in own}
        self.version = VERSION

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if "version" not in attributes and "DeltaNet" in self.built_in:  # Release 1.1 pickled it.
            self.update(as_version_1_meant(self))


def pins_of(config: object) -> PinnedTable | None:
    return config if isinstance(config, PinnedTable) else None


def choose_type(layer: str, name: object, pins: PinnedTable | None) -> LayerType:
    if pins is not None and isinstance(name, str):
        has = f"layer {quoted(layer)} has the type {quoted(name)}"
        if name in pins.own:
            return pins.own[name]
        if name in pins.built_in:
            if name not in BUILT_IN:
                raise ConfigError(f"{has}, which is built into a later release than this one. Upgrade TNN.")
            return BUILT_IN[name]
        if pins.is_saved and name in TYPES and TYPES[name].built_in:
            raise ConfigError(
                f"{has}, which was a user's own when the network was saved, and not the built-in type of that name. "
                f"First register it as it was, {_REGISTER}."
            )
    if not isinstance(name, str) or name not in TYPES:
        own = f"(register one of your own {_REGISTER})"
        problem = "has no type" if name is None else f"has the unknown type {quoted(name)} {own}"
        raise ConfigError(f"layer {quoted(layer)} {problem}. {suggest_type(name, [*TYPES, 'Graph'])}")
    return TYPES[name]


def is_overridden(name: str) -> bool:
    """Whether a user's type has taken this built-in one's name."""
    return TYPES.get(name) is not BUILT_IN[name]

"""Names each parameter, and resolves ties."""

from functools import cache
from typing import TypeVar

from tnn._errors import ConfigError, quoted, suggest
from tnn._graph.initializers import choose_initializers
from tnn._graph.wiring import Layer, Owned, Wiring
from tnn._primitives.parameters import Parameter

Setting = TypeVar("Setting", bool, float)


def resolve_parameters(wiring: Wiring) -> None:
    declared = {
        f"{layer.name}.{name}": (layer, name) for layer in wiring.layers.values() for name in layer.declarations
    }
    _check_named_parameters(wiring)
    owned = {}
    for layer in wiring.layers.values():
        for name in layer.ties.keys() - layer.declarations.keys():
            raise ConfigError(f"{layer} ties the unknown parameter {quoted(name)}. {suggest(name, layer.declarations)}")
        try:
            initializers = choose_initializers(layer.init, layer.declarations)
        except ConfigError as error:
            raise ConfigError(f"{layer}: {error}") from None
        for name, declaration in layer.declarations.items():
            if name not in layer.ties:
                learned = declaration.role != "statistic" and not _setting(layer.frozen, name, False)
                parameter = Parameter(f"{layer.name}.{name}", declaration.shape, learned)
                lr_scale = _setting(layer.lr_scale, name, 1.0)
                decays = _setting(layer.weight_decay, name, bool(declaration.weight_decay))
                owned[parameter.name] = Owned(parameter, declaration, initializers[name], lr_scale, decays)
    wiring.parameters = dict(sorted(owned.items()))
    resolved = {name: own.parameter for name, own in owned.items()}
    for full_name, (layer, name) in declared.items():
        seen = set()
        while full_name not in resolved:
            if full_name in seen:
                raise ConfigError(f"{layer} ties {name} in a circle. Leave one of the tied layers without params.")
            seen.add(full_name)
            full_name = _follow(*declared[full_name], declared)
        layer.parameters[name] = resolved[full_name]
        resolved |= dict.fromkeys(seen, resolved[full_name])


def _setting(given: Setting | dict[str, Setting] | None, name: str, default: Setting) -> Setting:
    own = given.get(name) if isinstance(given, dict) else given
    return default if own is None else own


def _learned(layer: Layer) -> list[str]:
    return [name for name, declaration in layer.declarations.items() if declaration.role != "statistic"]


def _check_named_parameters(wiring: Wiring) -> None:
    """A layer's settings name parameters of its own, and a Graph's those of any layer in it."""

    @cache
    def within(graph: str) -> list[str]:
        layers = (layer for layer in wiring.layers.values() if layer.name.startswith(f"{graph}."))
        return sorted({name for layer in layers for name in _learned(layer)})

    for layer in wiring.layers.values():
        for key, given in ("frozen", layer.frozen), ("lr_scale", layer.lr_scale), ("weight_decay", layer.weight_decay):
            graph = layer.given_by.get(key)
            for name in given if isinstance(given, dict) else ():
                if name not in (known := within(graph) if graph else _learned(layer)):
                    owner = f"layer {quoted(graph)} (Graph)" if graph else layer
                    raise ConfigError(f"{owner}: {key} names the parameter {quoted(name)}. {suggest(name, known)}")
                if name in layer.ties and not graph:
                    raise ConfigError(
                        f"{layer}: {key} names {quoted(name)}, which is tied to {quoted(layer.ties[name])}. "
                        "Set it in the layer that owns that."
                    )


def _follow(layer: Layer, name: str, declared: dict[str, tuple[Layer, str]]) -> str:
    """The parameter that a tie names: at the layer's own level of nesting, or else at the nearest one above."""
    tie, levels = layer.ties[name], layer.name.split(".")[:-1]
    candidates = (".".join([*levels[:depth], tie]) for depth in range(len(levels), -1, -1))
    found = next((candidate for candidate in candidates if candidate in declared), None)
    if found is None:
        raise ConfigError(f"{layer} ties {name} to the unknown parameter {quoted(tie)}. {suggest(tie, declared)}")
    mine, theirs = layer.declarations[name], declared[found][0].declarations[declared[found][1]]
    if "statistic" in (mine.role, theirs.role):
        raise ConfigError(f"{layer} ties {name} to {quoted(tie)}. Running statistics cannot be tied: remove the tie.")
    if mine.shape != theirs.shape:
        remedy = "Switch the Affine layer's transpose option." if mine.shape == theirs.shape[::-1] else "Change a dim."
        raise ConfigError(
            f"{layer} needs {name} of shape {mine.shape}, but ties it to {quoted(tie)} of shape {theirs.shape}. "
            + remedy
        )
    return found

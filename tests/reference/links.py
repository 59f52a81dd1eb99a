"""Connections while a random table is being built, and moving some layers into a nested graph."""

from dataclasses import dataclass


@dataclass
class Link:
    source: str
    target: str
    width: int | str
    offset: int = 0
    fallback: str | None = None

    def written(self):
        extras = [{"fallback": self.fallback}] if self.fallback else []
        return (self.source, self.target, *([self.offset] if self.offset or extras else []), *extras)


def layer_of(port):
    return port.replace("[", ".").split(".")[0]


def _ties(spec):
    return spec.get("params", {})


def nest(rng, name, specs, links):
    """Move a random part of the layers into a Graph layer; return the outer level's layers and links."""
    inside = {layer for layer in specs if rng.random() < 0.5}
    inside = {layer for layer in inside if all(layer_of(owner) in inside for owner in _ties(specs[layer]).values())}
    inputs, inner, outer = {}, [], []

    def brought(port, width, inwards, offset):
        """The name of a port on the other side of the border, which it crosses with an offset."""
        key = f"p{len(inner) + len(outer)}"
        if inwards:
            inputs[key] = width
            outer.append(Link(port, f"{name}.{key}", width, offset))
            return f"<input>.{key}"
        inner.append(Link(port, f"<output>.{key}", width, offset))
        return f"{name}.{key}"

    for link in links:
        within = layer_of(link.target) in inside
        source, offset, fallback = link.source, link.offset, link.fallback
        if (layer_of(source) in inside) != within:
            early = rng.choice([0, 0, offset, offset, rng.randint(-2, 2)])
            if fallback and early == offset:
                early = 0  # A read with no offset never uses its fallback.
            source, offset = brought(source, link.width, within, early), offset - early
        if fallback and (layer_of(fallback) in inside) != within:
            fallback = brought(fallback, link.width, within, 0)
        (inner if within else outer).append(Link(source, link.target, link.width, offset, fallback))
    if not inputs or not any(layer_of(link.target) == "<output>" for link in inner):
        return specs, links
    rest = {layer: spec for layer, spec in specs.items() if layer not in inside}
    for layer, spec in rest.items():
        if any(layer_of(owner) in inside for owner in _ties(spec).values()):
            rest[layer] = spec | {"params": {own: f"{name}.{owner}" for own, owner in _ties(spec).items()}}
    graph = {
        "type": "Graph",
        "inputs": inputs,
        "layers": {layer: spec for layer, spec in specs.items() if layer in inside},
        "connections": [link.written() for link in inner],
    }
    return rest | {name: graph}, outer

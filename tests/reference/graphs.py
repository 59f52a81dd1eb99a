"""Seeded random tables that obey the loop rules."""

import math

from . import layers
from .links import Link, layer_of, nest
from .wiring import Wiring

OFFSETS = range(-3, 8)
WIDTHS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 15, 16, 17, 20, 31, 33, 40]
VOCAB = 5
SMOOTH = ["tanh", "sigmoid", "softplus", "identity"]
NEEDS_POSITIVE = ("Sqrt", "Log", "Reciprocal", "Divide")
KINDS = [
    *layers.UNARY,
    *layers.MANY_INPUTS,
    *layers.LOSSES * 2,
    *["RNN", "LSTM", "GRU", "Affine", "Affine", "Add", "Embedding", "BatchNorm", "Mean"] * 2,
    *["Scale", "Bias", "Parameter", "Constant", "Repeat", "Split", "Transpose", "LayerNorm", "Dropout"],
]


def random_table(rng):
    """Inputs named `target*` and `label*` go to losses only, so they may hold anything where there is no label."""
    builder = _Builder(rng)
    for _ in range(rng.randint(1, 7)):
        if builder.chance(0.2):
            builder.add_ring()
        else:
            builder.add_layer(rng.choice(KINDS))
    builder.add_outputs()
    for _ in range(rng.choice([0, 2, 4, 8])):
        builder.try_closing_a_loop()
    for _ in range(rng.choice([0, 1, 4])):
        builder.try_a_fallback()
    specs, links = builder.specs, builder.links
    for depth in range(rng.choice([0, 0, 0, 1, 2])):
        specs, links = nest(rng, f"nest{depth}", specs, links)
    rng.shuffle(links)
    specs = dict(rng.sample(list(specs.items()), len(specs)))
    return {"inputs": builder.inputs, "layers": specs, "connections": [link.written() for link in links]}


class _Builder:
    """Builds a graph without cycles, and then moves some of its connections so that they close loops."""

    def __init__(self, rng):
        self.rng = rng
        self.usual_widths = rng.sample(WIDTHS, 2)
        self.backward_share = rng.choice([0, 0, 0.4, 1])
        self.inputs, self.specs, self.links, self.ports, self.movable, self.matrices = {}, {}, [], {}, [], []
        self.ports[self.new_input("x", self.usual_widths[0])] = self.usual_widths[0]

    def chance(self, probability):
        return self.rng.random() < probability

    def offset(self):
        return self.rng.choice(OFFSETS if self.chance(0.3) else [0, 0, 0, 0, 0, 1, 1, -1])

    def new_input(self, stem, width):
        name = f"{stem}{len(self.inputs)}"
        self.inputs[name] = width
        return f"<input>.{name}"

    def source(self, width=None):
        """A port to read, more likely a recent one; of a given width, it is made if there is none."""
        fitting = [port for port, its in self.ports.items() if width in (None, its)]
        if fitting:
            return fitting[max(self.rng.randrange(len(fitting)) for _ in range(2))]
        if self.chance(0.3):
            self.ports[port := self.new_input("x", width)] = width
            return port
        return self.place({"type": "Affine", "dim": width}, [self.source()])

    def place(self, spec, sources, fixed=()):
        """Add a layer and return its first output. The inputs in `fixed` keep their source and have no offset."""
        kind, name = spec["type"], f"{spec['type'].lower()}{len(self.specs)}"
        self.specs[name] = spec
        widths = [self.width_of(source) for source in sources]
        for index, (source, width) in enumerate(zip(sources, widths, strict=True)):
            link = Link(source, self.spelled(name, layers.input_ports(kind), index), width)
            self.links.append(link)
            if index not in fixed:
                link.offset = self.offset()
                self.movable.append(link)
        outputs = {
            self.spelled(name, layers.output_ports(kind), index): width
            for index, width in enumerate(layers.output_widths(spec, widths))
        }
        self.ports |= outputs
        return next(iter(outputs))

    def width_of(self, source):
        return self.ports.get(source) or self.inputs[source.split(".")[1]]

    def spelled(self, name, ports, index):
        if ports and self.chance(0.6):
            return f"{name}.{ports[index]}"
        return name if index == 0 and self.chance(0.5) else f"{name}[{index + 1}]"

    def add_ring(self):
        """A loop through several layers, whose offsets may have both signs."""
        rng, source = self.rng, self.source()
        last = self.place({"type": "Add"}, [source, source])
        closing = self.links[-1]
        for _ in range(rng.randint(0, 3)):
            last = self.add_layer(rng.choice(KINDS), last)
        if self.ports[last] != closing.width or self.chance(0.5):
            last = self.place({"type": "Affine", "dim": closing.width}, [last])
        last = self.place({"type": "Tanh", "dim": closing.width}, [last])
        offsets = range(-3, 3) if self.chance(self.backward_share) else [-2, -1, 0, 1, 1, 2, 3, 4, 7]
        for _ in range(10):
            closing.source, closing.offset, self.links[-1].offset = last, rng.choice(offsets), rng.choice(offsets)
            if self.is_legal():
                return
        closing.source = source

    def add_layer(self, kind, source=None):
        rng, spec = self.rng, {"type": kind}
        sources = [source or self.source()]
        width = self.ports[sources[0]]
        dim = rng.choice(self.usual_widths if self.chance(0.8) else WIDTHS)
        fixed = []
        if kind in layers.IMPLICIT_LOOPS:
            return self.add_cell(spec | {"dim": dim}, sources[0])
        if kind == "Embedding":
            spec |= {"vocab": rng.choice([VOCAB, max(VOCAB, width)]), "dim": dim}
            reusable = [f"<input>.{name}" for name in self.inputs if name.startswith("ids")]
            sources = [rng.choice(reusable) if reusable and self.chance(0.5) else self.new_input("ids", "index")]
            self.matrices.append((f"embedding{len(self.specs)}.weight", (spec["vocab"], dim)))
        elif kind == "Affine":
            spec |= {"dim": dim, "bias": self.chance(0.7), "transpose": self.chance(0.3)}
            if self.matrices and self.chance(0.7):
                owner, shape = rng.choice(self.matrices)
                spec["dim"], width = shape[::-1] if spec["transpose"] else shape
                spec["params"], sources = {"weight": owner}, [self.source(width)]
            else:
                shape = (width, dim) if spec["transpose"] else (dim, width)
                self.matrices.append((f"affine{len(self.specs)}.weight", shape))
        elif kind in ("Parameter", "Constant"):
            spec |= {"dim": dim} | ({"value": rng.choice([-1.5, 0.25, 2])} if kind == "Constant" else {})
            sources = []
        elif kind == "Repeat":
            spec["dim"], sources = dim, [self.source(1)]
        elif kind in layers.MANY_INPUTS:
            more = 1 if kind in ("Subtract", "Divide") else rng.choice([1, 1, 2, 3])
            sources += [self.source(None if kind == "Concat" else width) for _ in range(more)]
            if kind == "Combiner":
                spec["weights"] = [rng.choice([-1, -0.5, 0.25, 1]) for _ in sources]
        elif kind == "Split":
            cuts = [0, *sorted(rng.sample(range(1, width), min(width - 1, rng.randint(1, 2)))), width]
            spec["dims"] = [cuts[index + 1] - cuts[index] for index in range(len(cuts) - 1)]
        elif kind == "Transpose" or (kind == "Mean" and self.chance(0.4)):
            spec["shape"] = self.factors(width)
            spec |= {"axis": rng.randint(1, len(spec["shape"]))} if kind == "Mean" else {}
        elif kind == "Mean" and self.chance(0.5):
            spec["axis"] = "batch"
        elif kind == "Dropout":
            spec["rate"] = 0
        elif kind in ("LayerNorm", "BatchNorm"):
            spec["eps"] = rng.choice([0.05, 0.5])
            spec |= {"over": "chunk"} if kind == "BatchNorm" and self.chance(0.4) else {}
        elif kind == "SoftmaxCE":
            sources = [sources[0] if width >= VOCAB else self.source(VOCAB), self.new_input("label", "index")]
        elif kind in layers.LOSSES:
            sources.append(self.new_input("target", width) if self.chance(0.7) else self.source(width))
        if kind in NEEDS_POSITIVE:
            sources[-1] = self.place({"type": rng.choice(["Sigmoid", "Softplus"])}, sources[-1:])
            fixed = [len(sources) - 1]
        return self.place(spec, sources, fixed)

    def factors(self, width):
        shape = []
        for _ in range(self.rng.choice([1, 1, 2])):
            left = width // math.prod(shape)
            shape.append(self.rng.choice([n for n in range(2, left) if left % n == 0] or [1, left]))
        return [*shape, width // math.prod(shape)]

    def add_cell(self, spec, source):
        rng, kind = self.rng, spec["type"]
        options = {
            "RNN": {"activation": rng.choice(list(layers.ACTIVATIONS))},
            "LSTM": {"peephole": True, "projection": rng.choice(self.usual_widths), "layer_norm": True},
            "GRU": {
                "reset_after": False,
                "activation": rng.choice(list(layers.ACTIVATIONS)),
                "recurrent_activation": rng.choice(SMOOTH),
                **rng.choice([{"bias": False}, {"integrate_bias": True}]),
            },
        }[kind]
        spec |= {option: value for option, value in options.items() if self.chance(0.4)}
        spec["reverse"] = self.chance(self.backward_share)
        name = f"{kind.lower()}{len(self.specs)}"
        first = self.place(spec, [source])
        for port, output in layers.IMPLICIT_LOOPS[kind].items():
            if self.chance(0.4):
                offset = -rng.choice([1, 1, 2, 3]) if spec["reverse"] else rng.choice([1, 1, 1, 2, 4, 7])
                width = layers.output_widths(spec, [])[output]
                self.links.append(Link(f"{name}[{output + 1}]", f"{name}[{port + 1}]", width, offset))
                self.movable.append(self.links[-1])
        return first

    def add_outputs(self):
        read = {link.source for link in self.links}
        shown = [port for port in self.ports if self.chance(0.2 if port in read else 0.85)] or [self.source()]
        for index, port in enumerate(shown):
            self.links.append(Link(port, f"<output>.y{index}", self.ports[port], self.offset() * self.chance(0.5)))
            self.movable.append(self.links[-1])

    def is_legal(self):
        table = {"inputs": self.inputs, "layers": self.specs, "connections": [link.written() for link in self.links]}
        return Wiring(table).is_legal()

    def try_closing_a_loop(self):
        link = self.rng.choice(self.movable)
        name, ports = layer_of(link.target), list(self.ports)
        own = [index for index, port in enumerate(ports) if layer_of(port) == name]
        later = [port for port in ports[own[0] :] if self.ports[port] == link.width] if own else []
        if not later or link.source.startswith("<input>"):
            return
        before = link.source, link.offset
        for _ in range(4):
            link.source = self.rng.choice(later)
            link.offset = self.rng.choice(
                range(-3, 0) if self.chance(self.backward_share) else [0, 1, 1, 1, 2, 3, 5, 7]
            )
            if self.is_legal():
                if self.specs[name]["type"] not in (*layers.LOSSES, "Split"):
                    self.specs[name].setdefault("dim", self.ports[ports[own[0]]])  # The loop may leave it open.
                return
        link.source, link.offset = before

    def try_a_fallback(self):
        link = self.rng.choice([link for link in self.movable if link.offset] or self.movable)
        if link.fallback or not link.offset:
            return
        if link.width == "index":
            link.fallback = self.new_input("label" if "label" in link.source else "ids", "index")
        elif self.chance(0.3):
            link.fallback = self.place({"type": "Parameter", "dim": link.width}, [])
        else:
            link.fallback = self.source(link.width)
        if not self.is_legal():
            link.fallback = None

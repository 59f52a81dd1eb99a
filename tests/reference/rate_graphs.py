"""Seeded random tables with rates and pools. Inputs named `units*` are CTC's labels."""

from . import layers
from .graphs import KINDS, VOCAB, _Builder
from .links import Link, layer_of, nest
from .rates import POOLED, RatedWiring

AT_ONE_STEP = [kind for kind in KINDS if kind not in layers.IMPLICIT_LOOPS]
SLOWEST = 6


def random_rated_table(rng):
    while True:
        builder = _RatedBuilder(rng)
        builder.build()
        specs, links = builder.specs, builder.links
        if not _is_legal(builder.inputs, specs, links):
            continue
        for depth in range(rng.choice([0, 0, 2, 4])):
            if _is_legal(builder.inputs, *(nested := nest(rng, f"nest{depth}", specs, links))):
                specs, links = nested
        return _table(builder.inputs, dict(rng.sample(list(specs.items()), len(specs))), rng.sample(links, len(links)))


def _table(inputs, specs, links):
    return {"inputs": inputs, "layers": specs, "connections": [link.written() for link in links]}


def _is_legal(inputs, specs, links):
    wiring = RatedWiring(_table(inputs, specs, links))
    labels = [wiring.wires[name, 1] for name in wiring.layers if wiring.kind(name) == "CTC"]
    are_fed = all(not wire.offset and wiring.is_input(wire.source) for wire in labels)
    return are_fed and wiring.is_legal() and wiring.rates() is not None


class _RatedBuilder(_Builder):
    """It builds at one rate at a time: `ports` and `movable` hold only that rate's."""

    def __init__(self, rng):
        self.rate = 1
        super().__init__(rng)
        self.by_rate = {1: (self.ports, self.movable)}
        self.fed = dict(self.ports)

    def build(self):
        rng = self.rng
        for _ in range(rng.randint(1, 4)):
            self.add_layers(rng.randint(0, 2))
            self.resample()
        self.add_layers(rng.randint(1, 2))
        rates = list(self.by_rate)
        if self.chance(0.5):
            self.share_a_source(rates)
        if self.chance(0.3):
            self.share_weights(rates)
        for _ in range(rng.choice([0, 0, 1, 2, 3])):
            self.go_to(rng.choice(rates))
            self.pool()
            self.add_layers(rng.randint(0, 2))
        for rate in self.by_rate:
            self.go_to(rate)
            self.add_outputs()
            for _ in range(rng.choice([0, 2]) * bool(self.movable and rate != POOLED)):
                self.try_closing_a_loop()
            for _ in range(rng.choice([0, 1, 3]) * bool(self.movable)):
                self.try_a_fallback()

    def go_to(self, rate):
        self.rate = rate
        self.ports, self.movable = self.by_rate.setdefault(rate, ({}, []))

    def move(self, port, rate):
        """Take a port that has just been placed to its own rate."""
        width = self.ports.pop(port)
        self.go_to(rate)
        self.ports[port] = width

    def offset(self):
        return 0 if self.rate == POOLED else self.rng.choice([-2, -1, 1, 1, 2, 3, 5] if self.chance(0.35) else [0])

    def new_input(self, stem, width):
        port = super().new_input(stem, width)
        if self.rate in (1, POOLED):
            return port
        name = f"subsample{len(self.specs)}"
        self.specs[name] = {"type": "Subsample", "every": self.rate}
        self.links.append(Link(port, name, width, 0 if stem == "target" else self.offset()))
        return name

    def width_of(self, source):
        fed = [link.width for link in self.links if link.target == source]
        return (self.fed | self.ports).get(source) or (fed[0] if fed else super().width_of(source))

    def add_layers(self, count):
        rng = self.rng
        for _ in range(count):
            if self.rate == POOLED:
                self.add_layer(rng.choice(AT_ONE_STEP if self.chance(0.6) else ["BatchNorm", "Affine", *layers.LOSSES]))
                self.meet_an_input()
            elif self.chance(0.2):
                self.add_ring()
            elif self.chance(0.15):
                spec = {"type": "Conv", "dim": rng.choice(self.usual_widths), "kernel": rng.randint(2, 3)}
                self.place(spec | {"dilation": rng.randint(1, 2), "ahead": rng.randint(0, 1)}, [self.source()])
            elif self.chance(0.12):
                spec = {"type": "DeltaNet", "dim": 16, "heads": 1, "gated": False}
                self.place(spec | {"reverse": self.chance(self.backward_share)}, [self.source()])
            else:
                self.add_layer(rng.choice(KINDS if self.chance(0.7) else ["BatchNorm", "Dropout", *layers.LOSSES]))

    def meet_an_input(self):
        if self.chance(0.4):
            self.place({"type": "Concat"}, [self.source(), self.rng.choice(list(self.fed))])
            self.links[-1].offset = self.rng.choice([0, 0, 1, 3, -1])

    def resample(self):
        ways = [("Subsample", k, self.rate * k) for k in (1, 2, 2, 3, 3, 4) if self.rate * k <= SLOWEST]
        ways += [("Upsample", k, self.rate // k) for k in (2, 2, 3, 3, 4, 6) if self.rate % k == 0]
        kind, every, rate = self.rng.choice(ways)
        self.move(self.place({"type": kind, "every": every}, [self.source()]), rate)

    def pool(self):
        if self.chance(0.7):
            port = self.place({"type": "Pool", "mode": self.rng.choice(["last", "mean", "max"])}, [self.source()])
        else:
            spec = {"type": "CTC", "blank": self.rng.randrange(VOCAB), "zero_infinity": self.chance(0.5)}
            logits = self.source(VOCAB)
            port = self.place(spec, [logits, _Builder.new_input(self, "units", "index")], [1])
        self.move(port, POOLED)

    def share_a_source(self, rates):
        """A port that depends on no input is read at one rate or, unless it counts steps, at several."""
        width = self.usual_widths[0]
        port = self.place({"type": "Parameter", "dim": width}, [])
        if self.chance(0.5):
            port = self.place({"type": self.rng.choice(["RNN", "Affine", "Affine"]), "dim": width}, [port])
        for rate in self.rng.sample(rates, self.rng.randint(1, len(rates))):
            self.go_to(rate)
            other = next(iter(self.ports))
            self.ports[port] = width
            self.place({"type": "Concat"}, [other, port])
            del self.ports[port]
        self.fed[port] = width

    def share_weights(self, rates):
        ties = {}
        for rate in self.rng.choices(rates, k=3):
            self.go_to(rate)
            port = self.place({"type": "Affine", "dim": 3} | ties, [self.source(self.usual_widths[0])])
            ties = ties or {"params": {own: f"{layer_of(port)}.{own}" for own in ("weight", "bias")}}

    def add_outputs(self):
        read = {link.source for link in self.links}
        for port in [port for port in self.ports if self.chance(0.2 if port in read else 0.9)] or [self.source()]:
            self.links.append(Link(port, f"<output>.y{len(self.links)}", self.ports[port], self.offset()))
            self.movable.append(self.links[-1])

    def is_legal(self):
        wiring = RatedWiring(_table(self.inputs, self.specs, self.links))
        return wiring.is_legal() and wiring.rates() is not None

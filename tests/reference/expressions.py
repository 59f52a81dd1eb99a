"""Random layer definitions, as Python source, so that a failing one can be read and pasted into a script."""

import math

import numpy as np

from . import signals

MOST_ELEMENTS = 1400
SHORT, LONG = [1, 2, 2, 3, 3, 4, 5, 6], [8, 16, 16, 17, 20, 32, 33]  # Round a vector width of 16.
UNARY = [
    *(f"ops.{name}({{}})" for name in ["tanh", "sigmoid", "sin", "cos", "erf", "silu", "gelu", "softplus", "relu"]),
    *["ops.expm1(ops.sin({}))", "ops.log1p(ops.abs({}))", "ops.sqrt(1 + {} ** 2)", "ops.log(2 + ops.cos({}))"],
    *["-{}", "0.5 - {}", "ops.tanh({}) ** 3", "(2 + ops.sin({})) ** -1.5", "1.5 ** ops.tanh({})"],
    *["ops.stop_gradient({0}) * ops.sin({0})", "({0} >= 0.37) * {0}", "({0} < -0.21) - {0}", "({0} != 0.37) * {0}"],
]
BINARY = [
    *["{} + {}", "{} - {}", "{} * {}"] * 3,
    *["{} / (2 + ops.sin({}))", "(2 + ops.cos({})) ** ops.tanh({})", "ops.maximum({}, {} + 0.13)"],
    *["ops.minimum({} - 0.13, {})", "ops.where({0} > 0.11, {1}, {0})", "ops.where({1} <= 0.11, {0}, 0.5)"],
]


class _Unfit(Exception):
    """This line would have too many axes or elements."""


class Writer:
    """Writes a definition line by line, and runs each on the stand-ins to learn its shape."""

    def __init__(self, choices, widths, looks_ahead):
        self.random, self.looks_ahead = choices, looks_ahead
        self.step = signals.Step()
        self.scope = {"np": np, "ops": signals.ops, "step": self.step}
        self.scope |= {name: signals.Signal((width,), None) for name, width in widths.items()}
        self.lines, self.values, self.unused = [], list(widths), list(widths)
        self.recurrent = set()  # What follows from a state that is not updated yet, and so must not be read ahead.
        self.lengths = choices.sample(SHORT, 3) + choices.sample(LONG, choices.choice([0, 1, 1, 2]))
        self.count = 0

    def pick(self, *options):
        return self.random.choice(options)

    def maybe(self, share=0.5):
        return self.random.random() < share

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def shape(self, value):
        return self.scope[value].shape

    def width(self, value):
        return self.scope[value].width

    def run(self, code):
        compiled = compile(code, "<definition>", "eval")
        signal = eval(compiled, self.scope)
        if signal is not None and (len(signal.shape) > 4 or signal.width > 3 * MOST_ELEMENTS):
            raise _Unfit
        self.unused = [value for value in self.unused if value not in compiled.co_names]
        return signal, not self.recurrent.isdisjoint(compiled.co_names)

    def let(self, code):
        if code in self.scope:
            return code
        name = self.name("v")
        self.scope[name], is_recurrent = self.run(code)
        self.lines.append(f"{name} = {code}")
        self.values.append(name)
        self.unused.append(name)
        self.recurrent.update([name] * is_recurrent)
        return name

    def any_value(self, most=MOST_ELEMENTS):
        """Mostly a recent one, so that expressions grow deep."""
        pool = self.pick(self.unused[-2:], self.values[-4:], self.values)
        return self.pick(*[value for value in pool if self.width(value) <= most] or ["x"])

    def any_shape(self, most=200):
        while math.prod(shape := tuple(self.random.choices(self.lengths, k=self.pick(1, 2, 2, 3, 3, 4)))) > most:
            pass
        return shape

    def thinned(self, shape):
        """One that broadcasts to it."""
        return tuple(self.pick(1, length, length) for length in shape)[self.pick(0, 0, len(shape) // 2) :]

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def axes(self, shape):
        some = tuple(self.random.sample(range(len(shape)), self.random.randint(1, len(shape))))
        return self.pick(self.axis(shape), self.axis(shape), some, some, None)

    def array(self, shape):
        return f"np.sin({self.random.randint(1, 9)} + np.arange({math.prod(shape)}) * 1.7).reshape({shape})"

    def parameter(self, shape):
        """Loop-invariant: a parameter, as it is or rearranged or computed, or a constant array."""
        name, order = repr(self.name("p")), self.random.sample(range(len(shape)), len(shape))
        forms = [
            *[f"step.parameter({name}, {shape})"] * 4,
            f"step.parameter({name}, {tuple(shape[axis] for axis in order)}).transpose({np.argsort(order).tolist()})",
            f"step.parameter({name}, {(shape[0] + 2, *shape[1:])})[1:-1]",
            f"step.parameter({name}, {(*shape[:-1], 2 * shape[-1])})[..., {self.pick('::2', '::-2', f':{shape[-1]}')}]",
            f"step.parameter({name}, ({math.prod(shape)},)).reshape{shape}",
            f"ops.tanh(step.parameter({name}, {shape}))",
            f"ops.softmax(step.parameter({name}, {shape}), axis={self.axis(shape)})",
            f"step.parameter({name}, {shape}) * step.parameter({self.name('p')!r}, {self.thinned(shape)})",
            f"step.constant({self.array(shape)} / {max(shape[-2:])})",
        ]
        if len(shape) > 1:
            left, right = (*shape[:-1], 2), (2, shape[-1])
            forms.append(f"step.parameter({name}, {left}) @ step.parameter({self.name('p')!r}, {right})")
        return self.let(self.pick(*forms))

    def shaped(self, shape, source=None):
        """A value of this shape, made from another."""
        alike = [value for value in self.values if self.width(value) == math.prod(shape)]
        source = source or (self.pick(*alike) if alike and self.maybe() else self.any_value(most=100))
        if self.shape(source) == shape:
            return source
        have, need = self.width(source), math.prod(shape)
        flat = source if len(self.shape(source)) == 1 else f"{source}.reshape(-1)"
        if have > need and self.maybe():
            start = self.random.randint(0, have - need)
            flat = f"{flat}[{start}:{start + need}]"
        elif have != need:
            flat = f"step.linear({flat}, {self.name('w')!r}, {need})"
        if len(shape) > 1 and self.maybe(0.15):
            return self.let(f"{flat}.reshape{shape[::-1]}.T")
        return self.let(f"{flat}.reshape{shape}")

    def operand(self, shape):
        if self.maybe(0.1):
            return self.array(shape) + f" / {max(shape[-2:])}"
        return self.parameter(shape) if self.maybe(0.4) else self.shaped(shape)

    def unary(self, x):
        return self.pick(*UNARY).format(x)

    def binary(self, x):
        shape = self.thinned(self.shape(x))
        if self.maybe(0.4):
            shape = tuple(self.pick(*self.lengths) if length == 1 else 1 for length in self.shape(x))
            shape = (self.pick(*self.lengths), *shape) if self.maybe(0.4) else shape
        if self.maybe(0.1):
            return self.pick("{} * {}", "{1} - {0}").format(x, self.array(shape))
        other = self.parameter(shape) if self.maybe(0.25) else self.shaped(shape)
        return self.pick(*BINARY).format(*self.random.sample([x, other], 2))

    def outer(self, x):
        other = self.shaped((self.pick(*self.lengths),))
        return self.pick(f"{x}[..., None] * {other}", f"{other}[:, None] + {x}[..., None, :]")

    def reshape(self, x):
        left, shape = self.width(x), []
        for _ in range(self.pick(0, 1, 1, 2, 3)):
            shape.append(self.pick(*[n for n in range(2, left) if left % n == 0] or [1]))
            left //= shape[-1]
        return f"{x}.reshape{self.pick((*shape, -1), (left, *shape), self.shape(x)[::-1])}"

    def transpose(self, x):
        axes = len(self.shape(x))
        return self.pick(f"{x}.T", f"{x}.transpose({self.random.sample(range(axes), axes)})")

    def index(self, x):
        def place(length):
            low, high = sorted(self.random.randrange(length) for _ in range(2))
            stride = self.pick(1, 1, 2, 3)
            return self.pick(
                ":", "::-1", f"{low}", f"{low - length}", f"{low}:{high + 1}:{stride}", f"{high}::-{stride}"
            )

        places = [place(length) for length in self.shape(x)]
        places.insert(self.random.randint(0, len(places)), self.pick("None", "..."))
        return f"{x}[{', '.join(places)}]"

    def product(self, x):
        shape, length = self.shape(x), self.pick(*self.lengths)
        batch = self.pick((), shape[:-2], shape[:-2], self.thinned(shape[:-2]))
        if len(shape) <= 2 and self.maybe(0.3):
            batch = (self.pick(*self.lengths),)
        if self.maybe():
            return f"{x} @ ({self.operand(self.pick(shape[-1:], *[(*batch, shape[-1], length)] * 3))})"
        depth = shape[-2:][0]
        return f"({self.operand(self.pick((depth,), *[(*batch, length, depth)] * 3))}) @ {x}"

    def linear(self, x):
        return f"step.linear({x}, {self.name('w')!r}, {self.pick(*self.lengths)}, transpose={self.maybe(0.3)})"

    def reduce(self, x):
        function, axes = self.pick("sum", "sum", "mean", "max", "min", "logsumexp"), self.axes(self.shape(x))
        return f"ops.{function}({x}, axis={axes}, keepdims={self.maybe()})"

    def along_axis(self, x):
        form = self.pick("softmax({}", "log_softmax({}", "normalize({}, 0.3", "cumsum({}", "cumsum({}")
        axis = self.axis(shape := self.shape(x))
        return f"ops.{form.format(x)}, axis={axis if shape[axis] > 1 else shape.index(max(shape))})"

    def take(self, x):
        length = self.shape(x)[axis := self.axis(self.shape(x))]
        indices = [self.random.randrange(-length, length) for _ in range(self.pick(*self.lengths))]
        return f"ops.take({x}, {self.pick(indices, indices, [indices, indices[::-1]])}, axis={axis})"

    def join(self, x):
        shape = list(self.shape(x))
        function, axis = self.pick("concat", "stack"), self.axis([*shape])
        if function == "concat":
            shape[axis] = self.pick(*self.lengths)
        parts = [x, self.operand(tuple(shape)), *[x] * self.maybe(0.3)]
        return f"ops.{function}({', '.join(self.random.sample(parts, len(parts)))}, axis={axis})"

    def split(self, x):
        length = self.shape(x)[axis := self.axis(self.shape(x))]
        if length % 2 == 0:
            return "ops.sin({0}[0]) * {0}[1]".format(f"ops.split({x}, 2, axis={axis})")
        cut = self.random.randint(1, length)
        parts = [cut, length - cut] if cut < length else [length]
        return f"ops.split({x}, {parts}, axis={axis})[{self.pick(0, -1)}]"

    def may_look_ahead(self, x):
        return self.looks_ahead and x not in self.recurrent and self.maybe(0.4)

    def delay(self, x):
        if self.maybe(0.1):
            return f"step.delay(ops.tanh(step.delay({x}, 2)), -1)"
        return f"step.delay({x}, {self.pick(-1, -1, -2) if self.may_look_ahead(x) else self.pick(1, 1, 2, 3, 18)})"

    def window(self, x):
        count = self.pick(2, 2, 2, 3, 3, 4, 17)
        ahead = self.random.randrange(min(count, 3)) if self.may_look_ahead(x) else 0
        window = self.let(f"step.window({x}, {count}, dilation={self.pick(1, 1, 2, 3)}, ahead={ahead})")
        return self.pick(self.unary, self.binary, self.product, self.reduce, self.index, self.reshape)(window)

    def attempt(self, rule, x):
        """The rule's result, or x if that does not fit."""
        try:
            return self.let(rule(x))
        except _Unfit:
            return x

    def grow(self, lines, start=None):
        rules = [self.unary, self.binary, self.binary, self.outer, self.reshape, self.reshape, self.transpose]
        rules += [self.index, self.product, self.product, self.linear, self.reduce, self.along_axis, self.take]
        rules += [self.join, self.split, self.delay, self.window]
        for _ in range(lines):
            start = self.attempt(self.pick(*rules), start if start and self.maybe(0.7) else self.any_value())
        return start

    def state(self, shape):
        """Its name, and the value that reads it."""
        name, initial = self.name("s"), ""
        if self.maybe(0.4):
            thin = self.thinned(shape)
            initial = f", {self.operand(thin) if self.maybe(0.8) else 0.5}"
        value = self.let(f"step.state({name!r}, {shape}{initial})")
        self.recurrent.add(value)
        return name, value

    def update(self, name, value):
        self.run(code := f"step.update({name!r}, {value})")
        self.lines.append(code)

    def vector_states(self):
        """One to three that feed each other through anything."""
        states = [self.state(self.any_shape(60)) for _ in range(self.pick(1, 1, 2, 3))]
        for name, old in states:
            if self.maybe(0.15):  # Itself, another state, a parameter or a mere broadcast.
                shape = self.shape(old)
                spread = f"{self.shaped(self.thinned(shape))} + np.zeros({shape})"
                self.update(name, self.let(self.pick(old, self.shaped(shape), self.parameter(shape), spread)))
                continue
            source = self.grow(self.pick(1, 2, 3), self.pick(*states)[1])
            new = self.shaped(self.shape(old), source if self.width(source) < 200 else self.small(source))
            given = self.shaped(self.thinned(self.shape(old)), "x")
            self.update(name, value := self.let(f"{self.pick(f'0.5 * {old} + ', '')}ops.tanh({new} + {given})"))
            self.unused.append(value)
        self.recurrent.clear()

    def small(self, x):
        shape = self.shape(x)
        return self.let(f"ops.mean(ops.sin({x}), axis={shape.index(max(shape))})")

    def readout(self, memory, is_plain):
        """Something far smaller than the memory."""
        *heads, keys, values = shape = self.shape(memory)
        axis = self.pick(-1, -2)
        forms = [
            lambda: f"{self.shaped((*heads, 1, keys))} @ {memory}",
            lambda: f"{memory} @ {self.shaped((*heads, values, 1))}",
            lambda: f"{memory} @ {self.shaped((values,))}",
            lambda: f"{self.shaped((keys,))} @ {memory}",
            lambda: f"ops.sum({memory} * {self.operand(self.thinned(shape))}, axis={self.axes(shape)}) / {keys}",
            lambda: f"ops.{self.pick('mean', 'max', 'logsumexp')}({self.let(self.unary(memory))}, axis={axis})",
        ]
        if not is_plain and self.maybe(0.4):
            rule = self.pick(self.along_axis, self.transpose, self.index, self.reshape, self.take, self.binary)
            rule = self.pick(rule, rule, rule, self.product, self.linear, self.delay, self.window, self.join)
            return self.small(self.attempt(rule, memory))
        return self.let(self.pick(*forms)())

    def decayed(self, memory):
        *heads, keys, values = shape = self.shape(memory)
        if self.maybe(0.2):
            rate = f"ops.softplus({self.shaped((*heads, keys, 1))})"
            return self.let(f"ops.exp(-{rate} * ops.exp({self.parameter(shape)})) * {memory}")
        gate = self.pick((*heads, 1, 1), (*heads, keys, 1), (*heads, 1, values), (values,), (1,))
        if self.maybe(0.2):
            return self.let(self.pick(f"0.9 * {memory}", f"ops.sigmoid({self.parameter(shape)}) * {memory}"))
        return self.let(f"ops.sigmoid({self.parameter(gate) if self.maybe(0.2) else self.shaped(gate)} + 1) * {memory}")

    def written(self, shape, source=None):
        """An outer product, or a sum of two."""
        *heads, keys, values = shape
        rank, operator = self.pick(*[(1, "*")] * 9, (1, "@"), (2, "@"))
        key = self.shaped((*heads, keys, rank))
        value = self.shaped(self.pick((*heads, rank, values), (*heads, rank, values), (rank, values)), source)
        return self.let(f"ops.tanh({key}) {operator} ops.sin({value})")

    def matrix_state(self):
        """A memory of outer products, as in linear attention, Mamba and the delta rule."""
        heads, sides = self.pick((), (), (2,), (2,), (3,), (4,), (2, 2)), [5, 6, 6, 8, 8, 9, 12, *LONG]
        while math.prod(shape := (*heads, self.pick(*sides), self.pick(*sides))) > MOST_ELEMENTS:
            pass
        earlier, is_plain = list(self.values), self.maybe()  # A plain one's heads or channels need never meet.
        name, old = self.state(shape)
        self.values = list(earlier)
        kept, fed_back = self.decayed(old), None
        self.values = list(earlier)
        if has_side_state := not is_plain and self.maybe(0.3):
            side_name, side = self.state((self.pick(*self.lengths),))
        if not is_plain and self.maybe(0.6):
            fed_back = self.readout(self.pick(old, kept), is_plain)
            self.values = list(earlier)
        elif self.maybe(0.3):
            key = self.let(f"ops.softmax({self.shaped((*heads, 1, shape[-2]))})")
            kept = self.let(f"{kept} - {key}.reshape{(*heads, -1, 1)} * ({key} @ {kept})")
        change = self.written(shape, fed_back or (side if has_side_state else None))
        if self.maybe(0.15):
            momentum_name, momentum = self.state(shape)
            self.update(momentum_name, change := self.let(f"0.5 * {momentum} + {change}"))
        new = self.let(
            self.pick(*["{} + {}"] * 6, "ops.tanh({} - {})", "ops.maximum({}, {} + 0.13)").format(kept, change)
        )
        if not is_plain and self.maybe(0.3):
            forms = ["{0}[..., ::-1]", "ops.normalize({0}, 0.3)", "{0}.T.reshape{1}", "ops.tanh({0} @ ({2}))"]
            forms += [
                "ops.sin(ops.cumsum({0}, axis=-2) / 3)",
                "{0} - 0.3 * step.delay({3}, 1)",
                "{0} * 0.5 + 0.3 * {3}[::-1]",
            ]
            form = self.pick(*forms)
            new = self.let(form.format(new, shape, "@" in form and self.parameter((shape[-1], shape[-1])), old))
        self.update(name, new)
        if not has_side_state:
            self.recurrent.clear()
        results = []
        for _ in range(self.pick(1, 1, 2)):
            self.values = earlier + results
            results.append(self.readout(self.pick(new, new, new, old, kept), is_plain))
        if has_side_state:
            self.update(side_name, self.let(f"ops.tanh({self.shaped(self.shape(side), results[0])} - {side})"))
        if self.maybe(0.25):
            results.append(self.attempt(self.window, results[0]))
        self.values = earlier + results + [new] * self.maybe(0.1)
        self.recurrent.clear()

    def results(self, fed_width):
        """Mostly, all that nothing has used yet is returned."""
        parts = list(self.unused)
        fed = self.let(f"ops.tanh({self.shaped((fed_width,), self.any_value(most=100))})")
        parts = [self.small(value) if self.width(value) > 150 else value for value in parts or [fed]]
        y = self.let(f"ops.concat({', '.join(f'{part}.reshape(-1)' for part in parts)})")
        if self.maybe(0.05):  # A bare view, state or parameter as the output, and dead lines.
            y = self.pick(*[value for value in self.scope if value.startswith("v")])
        self.lines.append(f"return {y}, {fed}")
        return self.width(y), fed_width


def random_definition(choices, name, widths, fed_width, looks_ahead, has_memory):
    """The source of a layer with the inputs x and z and the outputs y and fed, and those outputs' widths."""
    while True:
        writer = Writer(choices, widths, looks_ahead)
        try:
            writer.grow(writer.pick(0, 1, 2) if has_memory else writer.pick(1, 3, 6))
            if has_memory:
                for _ in range(writer.pick(1, 1, 1, 2)):
                    writer.matrix_state()
            if writer.maybe(0.15 if has_memory else 0.6):
                writer.vector_states()
            writer.grow(writer.pick(0, 0, 1) if has_memory else writer.pick(0, 2, 4))
            outputs = writer.results(fed_width)
        except _Unfit:
            continue
        return "\n    ".join([f"def {name}(step, x, z):", *writer.lines]) + "\n", outputs

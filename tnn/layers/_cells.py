"""The recurrent cells, each as one step."""

from tnn import ops
from tnn._errors import ConfigError
from tnn._primitives.arithmetic import compute
from tnn._primitives.parameters import MatMul, Matrix
from tnn._primitives.value import Value, node_of, value_of
from tnn.layers._arithmetic import ACTIVATIONS, Activation
from tnn.layers._options import Probability, Size
from tnn.layers._registry import Options, layer
from tnn.layers._step import Step


@layer("RNN", outputs=["h"])
def rnn(
    step: Step, x: Value, h_prev: Value, *, activation: Activation = "tanh", drop_connect: Probability = 0.0
) -> Value:
    from_x = step.linear(x, "weight_ih", step.dim)
    from_h = step.linear(h_prev, "weight_hh", step.dim, drop_connect=drop_connect)
    return ACTIVATIONS[activation](from_x + step.vector("bias", step.dim) + from_h)


def _lstm_widths(options: Options) -> tuple[int, int]:
    return options["projection"] or options["dim"], options["dim"]


@layer("LSTM", outputs=["h", "c"], widths=_lstm_widths)
def lstm(
    step: Step,
    x: Value,
    h_prev: Value,
    c_prev: Value,
    *,
    forget_bias: float = 1.0,
    peephole: bool = False,
    projection: Size | None = None,
    layer_norm: bool = False,
    activation: Activation = "tanh",
    recurrent_activation: Activation = "sigmoid",
    drop_connect: Probability = 0.0,
) -> tuple[Value, Value]:
    dim, squash = step.dim, ACTIVATIONS[activation]

    def norm(value: Value, name: str) -> Value:
        return ops.normalize(value) * step.vector(name, value.width, 1.0) if layer_norm else value

    def gate(total: Value, cell: Value, name: str) -> Value:
        return ACTIVATIONS[recurrent_activation](total + cell * step.vector(name, dim) if peephole else total)

    from_x = norm(step.linear(x, "weight_ih", 4 * dim), "norm_ih")
    from_h = norm(step.linear(h_prev, "weight_hh", 4 * dim, drop_connect=drop_connect), "norm_hh")
    i, f, g, o = ops.split(from_x + step._gate_bias("bias", 4 * dim, (0, forget_bias, 0, 0)) + from_h, 4)
    c = gate(f, c_prev, "peephole_f") * c_prev + gate(i, c_prev, "peephole_i") * squash(g)
    shown = norm(c, "norm_c") + step.vector("norm_c_bias", dim) if layer_norm else c
    h = gate(o, c, "peephole_o") * squash(shown)
    return step.linear(h, "weight_hr", projection) if projection else h, c


@layer("GRU", outputs=["h", "state"], loops={"h_prev": "state"})
def gru(
    step: Step,
    x: Value,
    h_prev: Value,
    *,
    reset_after: bool = True,
    bias: bool = True,
    integrate_bias: bool = False,
    activation: Activation = "tanh",
    recurrent_activation: Activation = "sigmoid",
    dropout: Probability = 0.0,
    drop_connect: Probability = 0.0,
) -> tuple[Value, Value]:
    dim, gate = step.dim, ACTIVATIONS[recurrent_activation]
    if integrate_bias and not bias:
        raise ConfigError("it has integrate_bias = true but bias = false. Drop one of them.")
    from_x = step.linear(x, "weight_ih", 3 * dim)
    if bias:
        from_x += step.vector("bias" if integrate_bias else "bias_ih", 3 * dim)
    product = step.linear(h_prev, "weight_hh", 3 * dim, drop_connect=drop_connect)

    def from_h(h: Value, start: int, stop: int) -> Value:
        y = product[start:stop] if reset_after else _some_rows(product, h, start, stop)
        return y + step.vector("bias_hh", 3 * dim)[start:stop] if bias and not integrate_bias else y

    r, z = map(gate, ops.split(from_x[: 2 * dim] + from_h(h_prev, 0, 2 * dim), 2))
    recalled = r * from_h(h_prev, 2 * dim, 3 * dim) if reset_after else from_h(r * h_prev, 2 * dim, 3 * dim)
    n = ACTIVATIONS[activation](from_x[2 * dim :] + recalled)
    state = n + z * (h_prev - n)
    return step.dropout(state, dropout), state


def _some_rows(product: Value, x: Value, start: int, stop: int) -> Value:
    """`x` times some rows of another product's weight."""
    whole = node_of(product).primitive
    assert isinstance(whole, MatMul)
    (band,) = whole.matrix.bands
    return value_of(compute(MatMul(Matrix((band._replace(start=start * band.width, rows=stop - start),))), node_of(x)))

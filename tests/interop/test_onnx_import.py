"""Initial states, nested graphs and activations in ONNX models, against onnxruntime's outputs."""

import io

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from compare import assert_close
from converting import X, assert_refused, cell, chain, output
from onnx import numpy_helper
from torch import nn

import tnn
from tnn.interop import from_onnx

pytestmark = pytest.mark.filterwarnings("ignore")


def runtime_output(model, **feed):
    """The first output, with zeros for each state that is an input."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for port in session.get_inputs():
        feed.setdefault(
            port.name, X if port.name == "x" else np.zeros([3 if n == "batch" else n for n in port.shape], "f")
        )
    return session.run(None, feed)[0].reshape(6, 3, -1)


def assert_converts(model, net, layers="a", **feed):
    from_onnx(net, model, layers)
    assert_close(output(net), runtime_output(model, **feed))


class Started(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.rnn, self.bridge, self.start = nn.LSTM(5, 7), nn.Linear(5, 7), start
        self.learned, self.zero = nn.Parameter(torch.randn(1, 1, 7)), nn.Parameter(torch.zeros(1, 1, 7))

    def forward(self, x, fed):
        return self.rnn(x, self.start(self, x, fed))[0]


def exported(start):
    file, axes = io.BytesIO(), {"x": {1: "batch"}, "fed": {1: "batch"}}
    arguments = torch.tensor(X), torch.zeros(2, 3, 7)
    torch.onnx.export(Started(start), arguments, file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def zeros(x):
    return x.new_zeros(1, x.shape[1], 7)


@pytest.mark.parametrize(
    "start",
    [
        lambda m, x, fed: None,
        lambda m, x, fed: (zeros(x), torch.zeros_like(fed[:1])),
        lambda m, x, fed: (m.zero.repeat(1, x.shape[1], 1), zeros(x) + m.zero),
        lambda m, x, fed: (0 * m.bridge(x[:1]), zeros(x) * m.learned),
        lambda m, x, fed: (fed[0][None], fed[1:]),
        lambda m, x, fed: fed.chunk(2),
        lambda m, x, fed: (fed[:1] + m.zero, torch.cat([zeros(x)[..., :3], fed[1:, :, 3:]], 2)),
    ],
)
def test_a_state_that_is_zero_or_fed(start):
    assert_converts(exported(start), chain(cell("LSTM")))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda m, x, fed: zeros(x) + m.learned, "stored"),
        (lambda m, x, fed: zeros(x) - m.learned, "stored"),
        (lambda m, x, fed: m.learned.expand(1, x.shape[1], 7), "stored"),
        (lambda m, x, fed: m.learned.repeat(1, x.shape[1], 1).tanh(), "stored"),
        (lambda m, x, fed: x.new_ones(1, x.shape[1], 7), "stored"),
        (lambda m, x, fed: x.new_ones(1, x.shape[1], 7) * m.learned, "stored"),
        (lambda m, x, fed: zeros(x).sigmoid(), "stored"),
        (lambda m, x, fed: torch.cat([zeros(x)[..., :6], zeros(x)[..., 6:] + 1], 2), "stored"),
        (lambda m, x, fed: torch.randn(1, 3, 7), "stored"),
        (lambda m, x, fed: fed[:1] + m.learned, "computes"),
        (lambda m, x, fed: 2 * fed[:1], "computes"),
        (lambda m, x, fed: m.bridge(x[:1]), "computes"),
        (lambda m, x, fed: torch.cat([x[:1], x[:1, :, :2]], 2), "computes"),
        (lambda m, x, fed: torch.where(fed[:1] > 0, fed[:1], m.learned), "computes"),
    ],
)
@pytest.mark.parametrize("role", ["h", "c"])
def test_any_other_state_is_refused(state, message, role):
    model = exported(lambda m, x, fed: (state(m, x, fed), zeros(x))[:: 1 if role == "h" else -1])
    assert_refused(f"{message}.* to {role}_prev", from_onnx, chain(cell("LSTM")), model, "a")


def test_a_computed_state_that_the_network_computes_too():
    model = exported(lambda m, x, fed: (torch.cat([x[:1], x[:1, :, :2]], 2), zeros(x)))
    layers = {"a": cell("LSTM"), "cut": {"type": "Split", "dims": [2, 3]}, "start": {"type": "Concat"}}
    connections = [("<input>.x", target) for target in ("a.x", "cut", "start[1]")]
    connections += [("cut[1]", "start[2]"), ("a.h", "a.h_prev", 1, {"fallback": "start.y"}), ("a.h", "<output>.y")]
    config = {"inputs": {"x": 5}, "layers": layers, "connections": connections}
    net = tnn.Network(config, batch_size=3, chunk_size=6, backend="numpy")
    assert_converts(model, net)
    assert_refused("stored", from_onnx, net, exported(lambda m, x, fed: (zeros(x) + m.learned, zeros(x))), "a")


def written(body, inputs="", gates=4, functions=""):
    """A model in ONNX's text form, with the weights W, V, R, B and P, and the states zero and learned."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        model (float[6, 3, 5] x {inputs}) => (float[6, 1, 3, 7] y) {{ {body} }} {functions}"""
    )
    rng, rows = np.random.default_rng(2), 7 * gates
    shapes = {"W": (rows, 5), "V": (rows, 5), "R": (rows, 7), "B": (2 * rows,), "P": (21,), "learned": (3, 7)}
    stored = {name: 0.4 * rng.standard_normal((1, *shape), "f") for name, shape in shapes.items()}
    stored["zero"] = np.zeros((1, 3, 7), "f")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    return model


def choice(first="W, R, B", second="W, R, B", names=("first", "second")):
    return written(
        f"""y = If(flag) <
            then_branch = yes () => (float[6, 1, 3, 7] p) {{ [{names[0]}] p = LSTM<hidden_size = 7>(x, {first}) }},
            else_branch = no () => (float[6, 1, 3, 7] q) {{
                copy = Identity(W)
                [{names[1]}] q = LSTM<hidden_size = 7>(x, {second})
            }}>""",
        ", bool flag, float[1, 3, 7] fed",
    )


@pytest.mark.parametrize("flag", [True, False])
def test_one_cell_in_two_branches_counts_once(flag):
    model = choice('W, R, B, "", fed, fed', 'copy, R, B, "", zero')
    assert_converts(model, chain(cell("LSTM")), flag=np.array(flag))


def test_different_cells_in_two_branches():
    model, net = choice(second="V, R, B"), chain(cell("LSTM"))
    assert_refused('2 layer.*"first".*"second"', from_onnx, net, model, "a")
    assert_converts(model, net, {"first": "a"}, flag=np.array(True))
    assert_converts(model, net, {"second": "a"}, flag=np.array(False))
    assert_refused("2 different", from_onnx, net, choice(second="V, R, B", names=["same"] * 2), {"same": "a"})


def test_the_state_is_checked_in_every_branch():
    net = chain(cell("LSTM"))
    assert_refused('"second" has a stored', from_onnx, net, choice(second='W, R, B, "", learned'), "a")
    body = """h = If(flag) <then_branch = yes () => (float[1, 3, 7] p) {{ p = Identity(zero) }},
                            else_branch = no () => (float[1, 3, 7] q) {{ q = Identity({}) }}>
              y = LSTM<hidden_size = 7>(x, W, R, B, "", h)"""
    assert_refused("initial_h", from_onnx, net, written(body.format("learned"), ", bool flag"), "a")
    assert_converts(written(body.format("zero"), ", bool flag"), net, flag=np.array(False))


def test_a_list_may_cover_only_the_main_graph():
    model = choice("V, R, B", "V, R, B")
    model.graph.node[0].output[0] = "unused"
    model.graph.node.append(onnx.parser.parse_node("y = LSTM<hidden_size = 7>(x, W, R, B)"))
    assert_converts(model, chain(cell("LSTM")), flag=np.array(True))


LOOPS = {
    "Scan": """last, y = Scan({start}, x) <num_scan_inputs = 1,
        body = step (float[1, 3, 7] h, float[3, 5] row) => (float[1, 3, 7] next, float[1, 3, 7] shown) {{ {step} }}>""",
    "Loop": """turns = Constant<value_int = 6>()
        last, y = Loop(turns, "", {start}) <
        body = step (int64 t, bool on, float[1, 3, 7] h) => (bool still, float[1, 3, 7] next, float[1, 3, 7] shown) {{
            still = Identity(on)
            row = Gather(x, t)
            {step} }}>""",
}
STEP = """axes = Constant<value_ints = [0]>()
    one = Unsqueeze(row, axes)
    all, new = GRU<hidden_size = 7, linear_before_reset = 1>(one, W, R, B, "", h)
    shown = Identity(new)
    next = """


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cell_that_a_loop_steps(loop):
    def model(start, carried):
        return written(LOOPS[loop].format(start=start, step=STEP + carried), gates=3)

    net = chain(cell("GRU"))
    assert_converts(model("zero", "Identity(new)"), net)
    for start, carried in ("learned", "Identity(new)"), ("zero", "Tanh(new)"), ("zero", "Add(new, h)"):
        assert_refused("initial_h", from_onnx, net, model(start, carried), "a")


def test_a_cell_inside_a_function():
    function = """<domain: "own", opset_import: ["": 18]>
        Cell (x, w, r, b) => (y) { y = LSTM<hidden_size = 7>(x, w, r, b) }"""
    assert_converts(written("y = own.Cell(x, W, R, B)", functions=function), chain(cell("LSTM")))


def test_damaged_and_foreign_graphs(tmp_path):
    net, node = chain(cell("LSTM")), 'y = LSTM<hidden_size = 7>(x, W, R, B, "", h)'
    assert_refused("initial_h", from_onnx, net, written(f"k = Add(h, x)\n h = Identity(k)\n {node}"), "a")
    assert_refused("initial_h", from_onnx, net, written(node), "a")
    assert_refused("no LSTM, GRU or RNN", from_onnx, net, written("y = own.LSTM(x, W, R, B)"), "a")
    model, path = written(node.replace("h)", "zero)")), tmp_path / "model.onnx"
    expected = runtime_output(model)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_refused("separate file", from_onnx, net, onnx.load(path, load_external_data=False), "a")
    from_onnx(net, path, "a")
    assert_close(output(net), expected)


def with_activations(kind, names, more=""):
    listed, peepholes = ", ".join(f'"{name}"' for name in names.split()), ', "", "", "", P' * (kind == "LSTM")
    node = f"y = {kind}<hidden_size = 7, activations = [{listed}] {more}>(x, W, R, B {peepholes})"
    return written(node, gates={"RNN": 1, "GRU": 3, "LSTM": 4}[kind])


HARD, SIXTH = {"recurrent_activation": "hard_sigmoid"}, ", activation_alpha = [0.16666667, 0.16666667]"


@pytest.mark.parametrize(
    ("kind", "names", "more", "options"),
    [
        ("LSTM", "Sigmoid Relu Relu", "", {"activation": "relu"}),
        ("LSTM", "HardSigmoid Tanh Tanh", "", HARD),
        ("LSTM", "HardSigmoid Tanh Tanh", ", activation_alpha = [0.4], activation_beta = [0.5]", HARD),
        ("LSTM", "Sigmoid HardSigmoid HardSigmoid", SIXTH, {"activation": "hard_sigmoid"}),
        ("GRU", "HardSigmoid Tanh", "", HARD),
        ("GRU", "HardSigmoid HardSigmoid", ", activation_alpha = [0.1, 0.3]", HARD | {"activation": "hard_sigmoid"}),
        ("GRU", "Sigmoid Affine", ", activation_alpha = [1.0], activation_beta = [0.0]", {"activation": "identity"}),
        ("RNN", "HardSigmoid", ", activation_alpha = [0.2], activation_beta = [0.5]", {"activation": "hard_sigmoid"}),
    ],
)
def test_activations(kind, names, more, options):
    plain = cell(kind, **{"LSTM": {"peephole": True}, "GRU": {"reset_after": False}, "RNN": {}}[kind])
    model = with_activations(kind, names, more)
    assert_converts(model, chain(plain | options))
    assert_refused("Set .*activation", from_onnx, chain(plain), model, "a")
    usual = with_activations(kind, {"LSTM": "Sigmoid Tanh Tanh", "GRU": "Sigmoid Tanh", "RNN": "Tanh"}[kind])
    assert_refused("Set .*activation", from_onnx, chain(plain | options), usual, "a")


@pytest.mark.parametrize(
    ("names", "more", "message"),
    [
        ("Sigmoid HardSigmoid HardSigmoid", "", "slope 0.2"),
        ("Sigmoid HardSigmoid HardSigmoid", ", activation_alpha = [0.16666667, 0.2]", "different one"),
        ("HardSigmoid Tanh Tanh", ", activation_beta = [0.4]", "beta = 0.4"),
        ("HardSigmoid Tanh Tanh", SIXTH, "ambiguous"),
        ("Sigmoid Affine Affine", "", "affine"),
        ("Sigmoid Softsign Softsign", "", "softsign"),
    ],
)
def test_activations_that_no_cell_has(names, more, message):
    assert_refused(message, from_onnx, chain(cell("LSTM", peephole=True)), with_activations("LSTM", names, more), "a")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("peephole", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"activation": "sigmoid", "recurrent_activation": "tanh"},
        {"recurrent_activation": "relu"},
        HARD,
        HARD | {"activation": "hard_sigmoid"},
        {"activation": "selu"},
        {"activation": "softplus"},
        {"activation": "identity"},
    ],
    ids=str,
)
def test_an_exported_lstm_keeps_its_activations(options, peephole, streaming, tmp_path):
    layer = cell("LSTM", peephole=peephole, **options)
    net, rng = chain(layer), np.random.default_rng(1)
    for key in net.params:
        net.params[key] = 0.3 * rng.normal(size=net.params[key].shape)
    tnn.export_onnx(net, tmp_path / "lstm.onnx", streaming=streaming)
    model = onnx.load(tmp_path / "lstm.onnx")
    assert_close(runtime_output(model), output(net))
    if set(options.values()) <= {"tanh", "sigmoid", "relu"}:  # Those become ONNX's own node, and so come back.
        assert_converts(model, chain(layer))

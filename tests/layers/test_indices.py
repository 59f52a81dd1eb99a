"""Indices that a network computes, against NumPy's argmax and a plain loop in PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from compare import assert_close
from from_outside import main
from own_types import forget_own_types  # noqa: F401
from tables import END, LIVE, START, exact, in_chunks, one_layer, ragged_flags, randomise, table

import tnn
import tnn.torch
from tnn import ops
from tnn._engine import plan_for

VOCAB = 19
ENGINES = [
    ("numpy", "fused", ""),
    ("numpy", "dfs", ""),
    ("native", "fused", ""),
    ("opencl", "fused", "cpu"),
    ("opencl", "fused", "gpu"),
]


@pytest.fixture(params=ENGINES, ids="-".join)
def engine(request, monkeypatch):
    backend, schedule, family = request.param
    monkeypatch.setenv("TNN_KERNELS", family)
    return {"backend": backend, "schedule": schedule}


def generator(pick="Argmax", rate=0.0, vocab=VOCAB, **options):
    """It reads the token that it is given or, where that is -1, the one that it picked a step before."""
    layers = {
        "select": {"type": "Select", "rate": rate},
        "embed": {"type": "Embedding", "vocab": vocab, "dim": 6},
        "cell": {"type": "RNN", "dim": 7},
        "out": {"type": "Affine", "dim": VOCAB},
        "pick": {"type": pick, **options},
        "ce": {"type": "SoftmaxCE"},
    }
    wires = [("<input>.tokens", "select.given"), ("pick", "select.own", 1), ("select", "embed"), ("embed", "cell")]
    wires += [("cell", "out"), ("out", "pick"), ("out", "ce"), ("<input>.targets", "ce.label")]
    wires += [("pick", "<output>.picked"), ("select", "<output>.read"), ("ce", "<output>.loss")]
    return table({"tokens": "index", "targets": "index"}, layers, *wires)


def made(config, *sizes, **options):
    net = tnn.Network(config, *sizes, **{"backend": "numpy"} | options)
    randomise(net, np.random.default_rng(0), 0.7)
    return net


def prompts(steps, rows, given=0.3):
    rng = np.random.default_rng(1)
    tokens, targets = rng.integers(VOCAB, size=(2, steps, rows))
    return {"tokens": np.where(rng.random(tokens.shape) < given, tokens, -1), "targets": targets}


def plain_loop(net, feed, flags=None):
    """The generator's outputs, and its parameters' gradients."""
    p = {name: torch.tensor(net.params[name], dtype=torch.float64, requires_grad=True) for name in net.params}
    shape, total = feed["tokens"].shape, 0
    flags = np.full(shape, LIVE) if flags is None else flags
    out = {"picked": np.full(shape, -1), "read": np.full(shape, -1), "loss": np.zeros((*shape, 1))}
    for row, t in np.ndindex(shape[::-1]):
        if t == 0 or flags[t, row] & START or not flags[t - 1, row]:
            h, own = torch.zeros(7, dtype=torch.float64), -1
        if flags[t, row]:
            read = own if feed["tokens"][t, row] < 0 else feed["tokens"][t, row]
            x = p["embed.weight"][read] * float(read >= 0)
            h = torch.tanh(p["cell.weight_ih"] @ x + p["cell.weight_hh"] @ h + p["cell.bias"])
            logits = p["out.weight"] @ h + p["out.bias"]
            own, loss = int(logits.argmax()), -logits.log_softmax(0)[feed["targets"][t, row]]
            out["picked"][t, row], out["read"][t, row], out["loss"][t, row] = own, read, loss.item()
            total += loss
    total.backward()
    return out, {name: tensor.grad.numpy() for name, tensor in p.items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        if array.dtype.kind == "f":
            assert_close(actual[key], array, name=key)
        else:
            np.testing.assert_array_equal(actual[key], array, key, strict=True)


def broken_flags(steps):
    flags = ragged_flags([steps, steps - 3, steps])
    flags[4, 0], flags[5, 2] = LIVE | START, 0
    return flags


def first_largest(x, axis):
    return np.where(np.isnan(x).any(axis) | (x == -np.inf).all(axis), -1, x.argmax(axis))


def awkward_rows(width):
    """Ties, infinities and NaN at each place."""
    x = np.random.default_rng(0).integers(-3, 3, (5, width, width)).astype(np.float32)
    x[3:] = -np.inf
    x[:4, range(width), range(width)] = np.array([3, np.inf, np.nan, -3e38])[:, None]
    x[1, :, -1] = np.inf
    x[0, ::2] = x[0, ::2].clip(max=2)
    return x


def with_every_axis():
    @tnn.layer("Axes", outputs=["all", "first", "middle", "last", "alone"])
    def axes(step, x):
        cube = x.reshape(2, 3, 6)
        along = ops.argmax(cube, 0), ops.argmax(cube, 1, keepdims=True), ops.argmax(cube, -1)
        assert [each.shape for each in along] == [(3, 6), (2, 1, 6), (2, 3)]
        return ops.argmax(cube), *along, ops.argmax(x[0])

    x = awkward_rows(36)
    cube = x.reshape(5, 36, 2, 3, 6)
    expected = {"all": first_largest(x, -1), "alone": first_largest(x[..., :1], -1)}
    for axis, name in enumerate(["first", "middle", "last"], 2):
        expected[name] = first_largest(cube, axis).reshape(5, 36, -1).astype(float)
    wires = [(f"axes.{name}", f"<output>.{name}") for name in expected]
    return table({"x": 36}, {"axes": {"type": "Axes"}}, ("<input>.x", "axes"), *wires), x, expected


def test_argmax_takes_the_first_of_the_largest_and_none_of_nan(engine):
    config, x, expected = with_every_axis()
    assert_same(tnn.Network(config, 36, 5, **engine).propagate({"x": x}), expected)


def test_argmax_reads_its_argument_from_memory():
    """Two fusions that each worked it out might round differently, and no column would then equal the maximum."""
    layers = {"tanh": {"type": "Tanh"}, "pick": {"type": "Argmax"}}
    net = exact(table({"x": 9}, layers, ("<input>.x", "tanh"), ("tanh", "pick"), ("pick", "<output>.y")))
    fusions = [fusion for stage in plan_for(net, False).forward for fusion in stage.fusions]
    assert sum(node.primitive.name == "tanh" for fusion in fusions for node in fusion.computed()) == 1


def test_scheduled_sampling_has_the_gradients_of_what_it_read(engine):
    feed, flags = prompts(12, 3, given=0.8), broken_flags(12)
    net = made(generator("Sample", rate=0.5, temperature=0.7), 3, 12, **engine)
    out = net.propagate(feed, flags, train=True)
    net.backpropagate({"loss": 1})
    assert ((out["read"] != feed["tokens"]) & (feed["tokens"] >= 0) & (flags > 0)).sum() > 5
    expected, grads = plain_loop(net, feed | {"tokens": out["read"]}, flags)
    assert_close(out["loss"], expected["loss"])
    assert_close(net.grads, grads)
    assert_same(out, made(net.config, 3, 12, dtype="float64").propagate(feed, flags, train=True))


@pytest.mark.parametrize("rate", [0.0, 0.25, 1.0])
def test_select_takes_its_own_at_the_rate_and_only_in_training(rate):
    wires = ("<input>.given", "select.given"), ("<input>.own", "select.own"), ("select", "<output>.y")
    net = exact(
        table({"given": "index", "own": "index"}, {"select": {"type": "Select", "rate": rate}}, *wires), 4, 4000
    )
    feed = {"given": np.tile([0, 0, -1, -1], (4000, 1)), "own": np.tile([1, -1, 1, -1], (4000, 1))}
    assert (net.propagate(feed)["y"] == [0, 0, 1, -1]).all()
    chosen = net.propagate(feed, train=True)["y"]
    assert (chosen[:, 1:] == [0, 1, -1]).all()
    assert abs(chosen[:, 0].mean() - rate) <= 4 * np.sqrt(rate * (1 - rate) / 4000)


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_sample_draws_from_the_softmax(temperature):
    logits, draws = np.array([1.0, -np.inf, 0.0, 2.0, -1.0]), 40_000
    net = exact(one_layer({"type": "Sample", "temperature": temperature}, 5), 200, 200)
    first, second = (net.propagate({"x": np.tile(logits, (200, 200, 1))})["y"] for _ in range(2))
    p = torch.softmax(torch.tensor(logits / temperature), 0).numpy()
    assert (abs(np.bincount(first.ravel()) - draws * p) <= 4 * np.sqrt(draws * p * (1 - p))).all()
    for one, other in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs((one == other).mean() - p @ p) < 0.01


@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_a_cold_sample_is_the_argmax(temperature):
    x = awkward_rows(9)[2:]
    x[0, 1:] = np.random.default_rng(0).normal(size=(8, 9))
    net = tnn.Network(one_layer({"type": "Sample", "temperature": temperature}, 9), 9, backend="numpy")
    assert_same(net.propagate({"x": x}), {"y": first_largest(x, -1)})


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
@pytest.mark.parametrize("chunk", [1, 5, 12])
def test_generating_goes_on_across_chunks(chunk, schedule):
    net, feed, flags = made(generator(), 3, chunk, schedule=schedule), prompts(12, 3), broken_flags(12)
    assert net.outputs == {"picked": "index", "read": "index", "loss": 1}
    assert_same(in_chunks(net, feed, flags), plain_loop(net, feed, flags)[0])


@pytest.mark.parametrize(
    ("pick", "kernels"), [("Argmax", "native"), ("Sample", "native"), ("Argmax", "opencl-gpu")], indirect=["kernels"]
)
def test_a_network_generates_inside_one_loop_kernel(pick, kernels):
    net, plain = (made(generator(pick), 3, 40, backend=backend) for backend in (kernels, "numpy"))
    counts = []
    for steps in 2, 2, 40:
        before, feed = net.launches, {"tokens": prompts(steps, 3, given=0.1)["tokens"]}
        assert_same(net.propagate(feed, outputs=["picked"]), plain.propagate(feed, outputs=["picked"]))
        counts.append(net.launches - before)
    assert counts[1] == counts[2] <= 6


def test_depth_first_on_kernels():
    net, feed = made(generator(), 2, 3, backend="native", schedule="dfs"), prompts(6, 2)
    assert_same(in_chunks(net, feed), plain_loop(net, feed)[0])


def test_run_and_streams_give_indices(tmp_path):
    made(generator(), 2, 4).save(tmp_path / "net.safetensors")
    net, feed = tnn.load(tmp_path / "net.safetensors", backend="numpy"), prompts(11, 2)
    expected, lengths = plain_loop(net, feed)[0], [11, 0, 3]
    results = net.run([{key: array[:length, 0] for key, array in feed.items()} for length in lengths])
    for result, length in zip(results, lengths, strict=True):
        assert_same(result, {key: array[:length, 0] for key, array in expected.items()})
    stream = net.stream()
    pieces = [stream.push({key: array[a:b] for key, array in feed.items()}) for a, b in [(0, 1), (1, 1), (1, 11)]]
    pieces.append(stream.flush())
    assert_same({key: np.concatenate([piece[key] for piece in pieces]) for key in expected}, expected)


def test_a_torch_module_gives_indices_and_gradients_through_its_state():
    net, feed = made(generator()), prompts(9, 3)
    module, state, pieces = tnn.torch.Module(net, backend="numpy"), None, []
    for steps, lengths in (slice(4), None), (slice(4, 9), [5, 2, 5]):
        out, state = module({key: torch.tensor(array[steps]) for key, array in feed.items()}, state, lengths)
        pieces.append(out)
    sum(piece["loss"].sum() for piece in pieces).backward()
    expected, grads = plain_loop(net, feed, ragged_flags([9, 6, 9]))
    assert_same({key: torch.cat([piece[key] for piece in pieces]).detach().numpy() for key in expected}, expected)
    assert_close({name: parameter.grad.numpy() for name, parameter in module.named_parameters()}, grads)


def test_a_computed_index_is_a_label(engine):
    """The teacher's choice a step before labels the student. A learned vector's choice is the same at every step."""
    layers = {"pick": {"type": "Argmax"}, "ce": {"type": "SoftmaxCE"}, "vector": {"type": "Parameter", "dim": 4}}
    layers |= {
        "fixed": {"type": "Argmax"},
        "embed": {"type": "Embedding", "vocab": 4, "dim": 4},
        "sum": {"type": "Add"},
    }
    wires = [("<input>.teacher", "pick"), ("pick", "ce.label", 1), ("vector", "fixed"), ("fixed", "embed")]
    wires += [("<input>.x", "sum[1]"), ("embed", "sum[2]"), ("sum", "ce"), ("ce", "<output>.loss")]
    net = made(table({"teacher": 3, "x": 4}, layers, *wires), 2, 5, **engine)
    teacher, x = (np.random.default_rng(width).normal(size=(5, 2, width)) for width in (3, 4))
    weight = torch.tensor(net.params["embed.weight"], requires_grad=True)
    logits = torch.tensor(x[1:]) + weight[net.params["vector.value"].argmax()]
    loss = -logits.log_softmax(-1).gather(-1, torch.tensor(teacher[:-1].argmax(-1, keepdims=True)))
    loss.sum().backward()
    found = net.propagate({"teacher": teacher, "x": x}, train=True)["loss"]
    assert_close(found, np.concatenate([np.zeros((1, 2, 1)), loss.detach().numpy()]))
    assert not net.backpropagate({"loss": 1}, wrt_inputs=True)["teacher"].any()
    assert_close(net.grads, {"embed.weight": weight.grad.numpy(), "vector.value": np.zeros(4)})


def test_indices_behind_subsample_and_pool(engine):
    layers = {"sub": {"type": "Subsample", "every": 3}, "pool": {"type": "Pool", "mode": "mean"}}
    layers |= {"slow": {"type": "Argmax"}, "once": {"type": "Argmax"}, "up": {"type": "Upsample", "every": 3}}
    layers |= {"embed": {"type": "Embedding", "vocab": 5, "dim": 2}, "cold": {"type": "Sample", "temperature": 1e-9}}
    wires = [("<input>.x", "sub"), ("<input>.x", "pool"), ("sub", "slow"), ("pool", "once"), ("slow", "up", 1)]
    wires += [("once", "embed"), ("pool", "cold")]
    wires += [(name, f"<output>.{name}") for name in ("slow", "once", "up", "embed", "cold")]
    net = made(table({"x": 5}, layers, *wires), 2, 12, **engine)
    xs = [np.random.default_rng(steps).normal(size=(steps, 5)) for steps in (7, 1, 11, 3)]
    for x, result in zip(xs, net.run([{"x": x} for x in xs]), strict=True):
        slow, once = x[::3].argmax(1), np.array(x.mean(0).argmax())
        expected = {"slow": slow, "up": np.append(-1, slow).repeat(3)[: len(x)], "once": once, "cold": once}
        assert_same(result, expected | {"embed": net.params["embed.weight"][once]})
    flags, x = ragged_flags([4, 7]), np.stack([xs[2][:7], xs[0]], 1)
    flags[[3, 6], [0, 1]] |= END
    out, once = net.propagate({"x": x}, flags), np.full((7, 2), -1)
    once[[3, 6], [0, 1]] = x[:4, 0].mean(0).argmax(), x[:, 1].mean(0).argmax()
    assert_same(out, out | {"once": once, "slow": np.where(flags[::3], x[::3].argmax(2), -1)})
    stream = net.stream(outputs=["slow"])
    pieces = [stream.push({"x": x[:2]}), stream.push({"x": x[2:]}), stream.flush()]
    assert np.array_equal(np.concatenate([piece["slow"] for piece in pieces]), x[::3].argmax(2))


def test_a_layer_of_your_own_feeds_its_index_back():
    @tnn.layer("Walk", outputs=["ids", "before", "number"], indices=["ids_prev"], widths=lambda _: ["index"] * 2 + [1])
    def walk(step, x, ids_prev):
        ids = ops.argmax(x + step.embed(ids_prev, "moves", x.width, x.width))
        return ids, step.delay(ids, 2), ids + 0

    wires = [(f"walk.{port}", f"<output>.{port}") for port in ("ids", "before", "number")]
    net = made(table({"x": 5}, {"walk": {"type": "Walk"}}, ("<input>.x", "walk"), *wires), 1, 3)
    x, path = np.random.default_rng(0).normal(size=(10, 1, 5)), [-1, -1]
    for scores in x:
        path.append((scores + net.params["walk.moves"][path[-1]] * (path[-1] >= 0)).argmax())
    path = np.array(path)[:, None]
    assert_same(in_chunks(net, {"x": x}), {"ids": path[2:], "before": path[:-2], "number": path[2:, None] * 1.0})


def test_a_label_that_is_also_an_output_is_kept_where_it_does_not_count():
    wires = ("<input>.x", "ce"), ("<input>.label", "ce.label"), ("ce", "<output>.loss"), ("<input>.label", "<output>.y")
    net = exact(table({"x": 3, "label": "index"}, {"ce": {"type": "SoftmaxCE"}}, *wires))
    out = net.propagate({"x": np.zeros((3, 1, 3)), "label": [[2], [1], [0]]}, [[LIVE], [tnn.Flag.HAS_INPUT], [0]])
    assert out["y"].tolist() == [[2], [1], [-1]]


def test_a_fed_index_is_checked_through_a_select():
    with pytest.raises(tnn.TNNError, match=r'holds 19 at step 0, row 0, but layer "embed"'):
        exact(generator()).propagate({"tokens": [[VOCAB]], "targets": [[0]]})


def test_an_index_takes_no_seed():
    net = exact(generator(), 2)
    net.propagate(prompts(3, 2), train=True)
    with pytest.raises(tnn.TNNError, match='"picked" is an index, which has no gradient'):
        net.backpropagate({"loss": 1, "picked": 1})


def test_an_index_that_may_not_fit_is_refused():
    with pytest.raises(tnn.ConfigError, match=r'"pick" \(Argmax\), which chooses among 19 .* "embed" .* only 18'):
        exact(generator(vocab=VOCAB - 1))
    layers, wires = {"pick": {"type": "Sample"}, "ce": {"type": "SoftmaxCE"}}, [("pick", "ce.label", -1)]
    with pytest.raises(tnn.ConfigError, match=r'among 4 columns, but the port "label" .* only 3'):
        exact(table({"x": 4, "z": 3}, layers, ("<input>.x", "pick"), ("<input>.z", "ce"), *wires))
    layers["ce"], wires = {"type": "CTC"}, [("pick", "ce.labels")]
    with pytest.raises(tnn.ConfigError, match=r'among 4 columns, but the port "labels" .* only 3'):
        exact(table({"x": 4, "z": 3}, layers, ("<input>.x", "pick"), ("<input>.z", "ce"), *wires))


@pytest.mark.parametrize(
    "choose",
    [
        lambda step, x, ids: ops.argmax(x),
        lambda step, x, ids: step.delay(ops.where(ids < 0, ops.argmax(x), ids), 1),
        lambda step, x, ids: ids if step.training else ops.argmax(x),
    ],
)
def test_an_index_that_may_not_fit_is_refused_inside_a_layer(choose):
    tnn.layer("Inside", indices=["ids"])(lambda step, x, ids: step.embed(choose(step, x, ids), "weight", 3, 2))
    wires = ("<input>.x", "own"), ("<input>.ids", "own.ids"), ("own", "<output>.y")
    config = table({"x": 4, "ids": "index"}, {"own": {"type": "Inside"}}, *wires)
    with pytest.raises(tnn.ConfigError, match=r'"own".* argmax of 4 columns among only 3'):
        exact(config).propagate({"x": np.ones((1, 1, 4)), "ids": [[0]]})


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_lua(item)}" for key, item in value.items()) + "}"
    return "{" + ", ".join(map(as_lua, value)) + "}" if isinstance(value, list | tuple) else repr(value)


@pytest.mark.parametrize(
    "config",
    [generator(), generator("Sample", rate=0.5), one_layer({"type": "Argmax"}, 3)],
    ids=["argmax", "sample", "only"],
)
def test_check_and_explain(config, tmp_path, capsys):
    report = tnn.check(config, backend="numpy", chunk_size=5)
    assert report.ok, report
    assert "too steep" not in str(report)
    (path := tmp_path / "net.lua").write_text(f"return {as_lua(config)}")
    for options in ["--plan"], ["--profile"], []:
        assert main(["explain", str(path), "--backend", "numpy", *options]) == 0
    assert "(index)" in capsys.readouterr().out.rpartition(" outputs ")[2].splitlines()[0]


def in_onnx(net, path, **options):
    tnn.export_onnx(net, path, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return lambda feed: dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))


def test_argmax_exports_to_onnx(tmp_path):
    config, x, expected = with_every_axis()
    assert_same(in_onnx(exact(config), tmp_path / "net.onnx")({"x": x}), expected)


@pytest.mark.parametrize("flagged", [False, True])
def test_a_generator_streams_in_onnx(flagged, tmp_path):
    net, feed, flags = made(generator(rate=0.5)), prompts(12, 3), broken_flags(12) if flagged else None
    call = in_onnx(net, tmp_path / "net.onnx", flags=flagged, streaming=True)
    expected = plain_loop(net, feed, flags)[0]
    state = {"state.cell.h": np.zeros((1, 3, 7), "f"), "state.pick.ids": np.zeros((1, 3, 1), "f")}
    state["state.flags"] = np.zeros((1, 3), np.int32)
    for steps in slice(7), slice(7, 12):
        marks = {"flags": flags[steps].astype(np.int32)} if flagged else {}
        out = call({"tokens": feed["tokens"][steps], **marks, **state})
        state = {name: out.pop(f"next_{name}") for name in state}
        assert_same(out, {key: expected[key][steps] for key in ("picked", "read")})


def test_sample_is_refused_in_onnx_by_name(tmp_path):
    with pytest.raises(tnn.TNNError, match=r'layer "pick" \(Sample\) draws at random'):
        tnn.export_onnx(exact(generator("Sample")), tmp_path / "net.onnx")

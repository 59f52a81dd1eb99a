"""Rates and pools, against the same model in PyTorch; and the feeds and tables that they refuse."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from compare import assert_close
from tables import END, LIVE, START, exact, randomise, table
from torch.nn import functional

import tnn
import tnn.torch
from tnn._engine import COUNTED, plan_for
from tnn._explain.commands import operations


def chain(*specs, width=3):
    layers = {f"l{number}": spec for number, spec in enumerate(specs)}
    return table({"x": width}, layers, *pairwise(["<input>.x", *layers, "<output>.y"]))


def every(kind, k):
    return {"type": kind, "every": k}


def pool(mode):
    return {"type": "Pool", "mode": mode}


def model(mode):
    """A slow loop with a learned first state, a read ahead at its rate, the way back up, and a classifier."""
    layers = {
        "down": every("Subsample", 6),
        "first": {"type": "Parameter", "dim": 4},
        "mix": {"type": "Affine", "dim": 4},
        "sum": {"type": "Add"},
        "state": {"type": "Tanh"},
        "up": every("Upsample", 3),
        "half": every("Subsample", 2),
        "join": {"type": "Concat"},
        "pool": pool(mode),
        "with": {"type": "Concat"},
        "out": {"type": "Affine", "dim": 5},
        "ce": {"type": "SoftmaxCE"},
    }
    return table(
        {"x": 3, "speaker": 2, "class": "index"},
        layers,
        *pairwise(["<input>.x", "down", "mix", "sum[1]"]),
        ("state", "sum[2]", 1, {"fallback": "first"}),
        ("sum", "state"),
        ("state", "up", -1),
        ("<input>.x", "half", 1),
        ("up", "join[1]"),
        ("half", "join[2]"),
        *pairwise(["join", "pool", "with[1]"]),
        ("<input>.speaker", "with[2]"),
        ("first", "with[3]"),
        *pairwise(["with", "out", "ce", "<output>.loss"]),
        ("<input>.class", "ce.label"),
        ("state", "<output>.slow"),
        ("join", "<output>.joined"),
    )


def in_pytorch(params, sequence, mode):
    x, states = torch.tensor(sequence["x"]), [params["first.value"]]
    for frame in x[::6]:
        states.append(torch.tanh(functional.linear(frame, params["mix.weight"], params["mix.bias"]) + states[-1]))
    slow, half = torch.stack(states[1:]), functional.pad(x, (0, 0, 1, -1))[::2]
    joined = torch.cat([functional.pad(slow, (0, 0, -1, 1)).repeat_interleave(3, 0)[: len(half)], half], 1)
    pooled = {"last": joined[-1], "mean": joined.mean(0), "max": joined.amax(0)}[mode]
    features = torch.cat([pooled, torch.tensor(sequence["speaker"]), params["first.value"]])
    logits = functional.linear(features, params["out.weight"], params["out.bias"])
    return {"slow": slow, "joined": joined, "loss": -logits.log_softmax(0)[sequence["class"], None]}


def made_up(lengths, rng):
    return [{"x": rng.normal(size=(n, 3)), "speaker": rng.normal(size=2), "class": n % 5} for n in lengths]


def parameters_of(net):
    return {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in net.params.items()}


def arrays(tensors):
    return {key: tensor.detach().numpy() for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("mode", "way"),
    [
        *((mode, way) for mode in ("last", "mean", "max") for way in ("fused", "dfs")),
        ("max", "native"),
        ("max", "opencl-cpu"),
        ("mean", "opencl-gpu"),
    ],
)
def test_outputs_and_gradients_are_those_of_each_sequence_alone(mode, way, monkeypatch):
    rng = np.random.default_rng(0)
    if way not in ("fused", "dfs"):
        backend, _, family = way.partition("-")
        monkeypatch.setenv("TNN_KERNELS", family)
        net, tolerance = tnn.Network(model(mode), 3, 35, backend=backend), 1e-4
    else:
        net, tolerance = exact(model(mode), 3, 35, schedule=way), 1e-10
    assert (net.period, net.chunk_size, net.lookahead) == (6, 36, 6)
    randomise(net, rng)
    sequences, params = made_up([7, 1, 36, 13, 2, 6, 25, 12, 3, 19], rng), parameters_of(net)
    expected = [in_pytorch(params, sequence, mode) for sequence in sequences]
    sum(own["loss"].sum() + 0.3 * own["slow"].sum() - 0.2 * own["joined"].sum() for own in expected).backward()

    counted = 0
    for number, (feed, flags) in enumerate(tnn.batches(net, sequences)):
        outputs = net.propagate(feed, flags, train=True, outputs=[*net.outputs, COUNTED])
        assert np.array_equal(outputs["loss"][:, :, 0] != 0, flags[:36] & END != 0)
        counted += outputs[COUNTED].sum()
        net.backpropagate({"loss": 1.0, "slow": 0.3, "joined": -0.2}, accumulate=number > 0)
    assert number and counted == len(sequences)
    assert_close(net.grads, {name: own.grad.numpy() for name, own in params.items()}, tolerance)
    for found, own in zip(net.run(sequences), expected, strict=True):
        assert_close(found, arrays(own), tolerance)


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_the_other_outputs_run_in_chunks_and_stream(chunk):
    rng, keys = np.random.default_rng(0), ["slow", "joined"]
    net = exact(model("last"), 1, chunk)
    randomise(net, rng)
    sequences = made_up([41, 5, 18], rng)
    stream = net.stream(outputs=keys)
    for sequence, found in zip(sequences, net.run(sequences, outputs=keys), strict=True):
        expected = {
            key: own for key, own in arrays(in_pytorch(parameters_of(net), sequence, "last")).items() if key in keys
        }
        assert_close(found, expected, 1e-10)
        pieces = [*(stream.push({"x": x}) for x in np.split(sequence["x"], [1, 2, 4, 12, 12, 13, 30])), stream.flush()]
        assert_close({key: np.concatenate([piece[key] for piece in pieces]) for key in keys}, expected, 1e-10)


def test_with_no_flags_each_row_is_one_sequence():
    net, x = exact(chain(pool("mean")), 2), np.random.default_rng(0).normal(size=(5, 2, 3))
    for _ in range(2):
        assert_close(net.propagate({"x": x})["y"], np.concatenate([np.zeros((4, 2, 3)), x.mean(0)[None]]), 1e-12)


def test_equal_maxima_share_their_gradient():
    net = exact(chain(pool("max"), width=1))
    net.propagate({"x": np.array([2.0, 1, 2]).reshape(3, 1, 1)}, train=True)
    assert net.backpropagate({"y": 1.0}, wrt_inputs=True)["x"].ravel().tolist() == [0.5, 0, 0.5]


def test_masks_after_a_subsample_do_not_depend_on_the_chunk():
    config, x = chain(every("Subsample", 3), {"type": "Dropout"}, width=20), np.ones((12, 1, 20))
    whole, cut = exact(config, 1, 12), exact(config, 1, 3)
    pieces = [cut.propagate({"x": part}, train=True)["y"] for part in np.split(x, 4)]
    assert np.array_equal(np.concatenate(pieces), whole.propagate({"x": x}, train=True)["y"])
    assert len({piece.tobytes() for piece in pieces}) == 4


def test_what_follows_a_subsample_by_three_is_a_third_of_the_work():
    def work(k):
        plan = plan_for(exact(chain(every("Subsample", k), {"type": "LSTM", "dim": 16}), 4, 30), True)
        products = sum(operations(command, 30, 4) for command in (*plan.forward, *plan.backward))
        return products, max(store.steps for store in plan.stores if store.owner == "l1")

    assert work(1) == tuple(3 * amount for amount in work(3))


def test_feeds_that_break_the_period_are_refused_and_change_nothing():
    net, x = exact(chain(every("Subsample", 3))), np.ones((4, 1, 3))
    with pytest.raises(tnn.TNNError, match="starts at step 1 of row 0, but the network's period is 3"):
        net.propagate({"x": x}, [[0], [LIVE], [LIVE], [LIVE]])
    assert len(net.propagate({"x": x})["y"]) == 2
    net.set_state(net.get_state())
    with pytest.raises(tnn.TNNError, match="Row 0 goes on from a feed that stopped part of the way"):
        net.propagate({"x": x})
    assert len(net.propagate({"x": x[:1]}, [[LIVE | START]])["y"]) == 1


def test_a_value_for_each_sequence_needs_whole_sequences():
    config = chain(pool("last"))
    config["connections"].append(("<input>.x", "<output>.x"))
    net, feed, sequence = exact(config, 1, 4), {"x": np.ones((2, 1, 3))}, {"x": np.ones((5, 3))}
    net.propagate(feed, [[LIVE], [LIVE]], outputs=["x"])
    for message, call in {
        "has no SEQ_END at step 1": lambda: net.backpropagate({"y": 1.0}),
        "began in an earlier feed": lambda: net.propagate(feed, [[LIVE], [LIVE | END]]),
        "has no SEQ_END at step 0": lambda: net.propagate(feed, [[LIVE | START], [LIVE | START | END]]),
        r"cannot stream.*outputs=\[.x.\]": net.stream,
        "which extend would change": lambda: net.run([sequence], extend=1),
        r"sequences\[0\] takes 5 steps.*chunk_size=5": lambda: tnn.batches(net, [sequence]),
        r"sequences\[1\] has no steps": lambda: net.run([sequence, {"x": np.ones((0, 3))}]),
    }.items():
        with pytest.raises(tnn.TNNError, match=message):
            call()
    assert len(list(tnn.batches(net, [sequence], whole=False))) == 2


def test_a_module_pools_each_row_and_never_drops_a_state():
    config = chain(every("Subsample", 2), {"type": "GRU", "dim": 2}, pool("mean"))
    config["connections"].append(("l1", "<output>.h"))
    module, x = tnn.torch.Module(config, backend="numpy"), torch.tensor(np.arange(54.0).reshape(6, 3, 3) / 50).float()
    with torch.no_grad():
        outputs, state = module({"x": x}, lengths=[4, 0, 3])
        steps, expected = module({"x": x}, lengths=[4, 0, 3], outputs=["h"])
        means = torch.zeros(6, 3, 2)
        means[[3, 2], [0, 2]] = steps["h"][:2, [0, 2]].mean(0)
        assert_close(arrays(outputs), arrays(steps | {"y": means}))
        assert_close(arrays(state), arrays(expected))
        with pytest.raises(tnn.TNNError, match=r'"y" has one value .* the state goes on from an earlier call'):
            module({"x": x}, state)
        with pytest.raises(tnn.TNNError, match="Row 2 goes on from a feed that stopped part of the way"):
            module({"x": x}, state, outputs=["h"])


def test_an_outputs_fallback_can_decide_its_rate():
    config = chain(pool("mean"))
    config["layers"] |= {"half": every("Subsample", 2), "one": {"type": "Constant", "dim": 3, "value": 1}}
    config["connections"][1:] = [
        ("<input>.x", "<output>.y", 1, {"fallback": "l0"}),
        ("<input>.x", "half"),
        ("one", "<output>.slow", 1, {"fallback": "half"}),
    ]
    x = np.arange(15.0).reshape(5, 3)
    found = exact(config).run([{"x": x}, {"x": x[2:3]}])
    assert_close(found[0], {"y": x[3], "slow": [x[0], np.ones(3), np.ones(3)]}, 0)
    assert_close(found[1], {"y": x[2], "slow": x[2:3]}, 0)


def read_at_two_rates(source):
    layers = {"one": {"type": "Constant", "dim": 1, "value": 1}, "source": source, "half": every("Subsample", 2)}
    connections = [*pairwise(["one", "source", "<output>.fast"]), *pairwise(["<input>.x", "half", "sum", "<output>.y"])]
    return table({"x": 1}, layers | {"sum": {"type": "Add"}}, *connections, ("source", "sum[2]", 2))


def test_what_depends_on_no_input_is_delayed_by_its_readers_steps():
    (found,) = exact(read_at_two_rates({"type": "Identity"}), 1, 2).run([{"x": np.zeros((7, 1))}])
    assert found["y"].ravel().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("schedule", ["fused", "dfs"])
@pytest.mark.parametrize("other_rate", [1, 2, 3])
def test_what_depends_on_no_input_is_upsampled_from_the_rate_that_it_is_read_at(schedule, other_rate):
    layers = {"one": {"type": "Constant", "dim": 1, "value": 1}, "up": every("Upsample", 2), "sum": {"type": "Add"}}
    layers |= {"slow": every("Subsample", 6), "other": every("Subsample", other_rate)}
    connections = *pairwise(["<input>.x", "other", "sum", "<output>.z"]), ("one", "sum[2]"), ("<input>.x", "slow")
    config = table({"x": 1}, layers, *connections, ("one", "up", -1, {"fallback": "slow"}), ("up", "<output>.y"))
    (found,) = exact(config, schedule=schedule).run([{"x": np.arange(13.0)[:, None]}])
    assert found["y"].ravel().tolist() == [1, 1, 1, 1, 12]


def test_memory_is_counted_at_each_ports_rate():
    wide = {"type": "Repeat", "dim": 10**7}
    assert exact(chain(every("Subsample", 10**6), wide, width=1)).chunk_size == 10**6
    with pytest.raises(tnn.TNNError, match=r"does not fit in memory.*lower the options `every`"):
        exact(chain(wide, every("Subsample", 10**6), width=1))
    config = chain(every("Subsample", 10**6), width=10**6)
    config["connections"][1] += (-5,)
    with pytest.raises(tnn.TNNError, match=r"does not fit in memory.*margin comes from connection 2"):
        exact(config)


def meeting(spec, offset=0):
    connections = ("<input>.x", "a"), ("a", "b"), ("b", "c[1]", offset), ("a", "c[2]"), ("c", "<output>.y")
    return table({"x": 3}, {"a": {"type": "Tanh"}, "b": spec, "c": {"type": "Add"}}, *connections)


def looped(*specs):
    config = chain({"type": "Add"}, *specs)
    config["connections"].append((f"l{len(specs)}", "l0[2]", 1))
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            meeting(every("Subsample", 2)),
            r"different rates meet.*\n.*a.y -> b.x -> b.y -> c\[1\]  \(rate 2\)\n.*rate 1",
        ),
        (meeting(pool("mean")), r"b.y -> c\[1\]  \(one value for each sequence\)\n.*\nPool both"),
        (meeting(pool("mean"), 1), r"b.y has one value for each sequence, but .* another step:\n  <input>.x -> a.x"),
        (
            chain(pool("max"), {"type": "GRU", "dim": 2}),
            r"l0.y has one value .*GRU\) works over steps:\n.*l0.y -> l1.x",
        ),
        (chain(pool("max"), {"type": "Conv", "dim": 2, "kernel": 2}), "works over steps"),
        (chain(pool("max"), pool("max")), "reads all its steps"),
        (chain(pool("max"), every("Upsample", 1)), "works over steps"),
        (
            looped(every("Subsample", 2), every("Upsample", 2)),
            r"in a loop, but changes the rate:\n.*-\(\+1\)-> l0\[2\]",
        ),
        (looped(pool("last")), "in a loop, but is known only when its sequence has ended"),
        (read_at_two_rates({"type": "RNN", "dim": 1}), r"several rates:\n.*fast  \(rate 1\)\n.*sum.2.  \(rate 2"),
        (chain(every("Subsample", 4), every("Upsample", 3)), "every = 3, but its input has rate 4"),
        (chain(every("Subsample", 10**6), every("Subsample", 11)), "repeat only every 11,000,000 steps"),
    ],
)
def test_rates_that_cannot_meet_are_refused_with_the_path(config, message):
    with pytest.raises(tnn.ConfigError, match=message):
        exact(config)

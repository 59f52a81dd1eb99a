"""What offsets, flags, chunks and look-ahead mean, on networks small enough to work out on paper."""

import functools
import random

import numpy as np
import pytest
from compare import assert_close
from reference import Reference, case_for
from reference.graphs import random_table
from reference.wiring import Wiring
from tables import END, LIVE, START, column, exact, flag_column, in_chunks, one_layer, running_sum, shift, table

import tnn

NAN = np.nan
UNLABELLED = tnn.Flag.HAS_INPUT


@pytest.fixture(params=["fused", "dfs"])
def make(request):
    return functools.partial(exact, schedule=request.param)


def y_of(net, *values, flags=None):
    return net.propagate({"x": column(*values)}, flags and flag_column(*flags))["y"].ravel().tolist()


def gradient_of(net, key="x", seed=1.0):
    return net.backpropagate(dict.fromkeys(net.outputs, seed), wrt_inputs=True)[key].ravel().tolist()


def test_a_positive_offset_delays_and_a_negative_one_looks_ahead(make):
    assert y_of(make(shift(2)), 1, 2, 3, 4) == [0, 0, 1, 2]
    assert y_of(make(shift(-1)), 1, 2, 3, 4) == [2, 3, 4, 0]


def ring(there, back):
    layers = {"sum": {"type": "Add"}, "echo": {"type": "Identity"}}
    wires = ("<input>.x", "sum[1]"), ("sum", "echo", there), ("echo", "sum[2]", back), ("sum", "<output>.y")
    return table({"x": 1}, layers, *wires)


def test_loops_run_in_either_direction_and_may_mix_signs(make):
    assert y_of(make(running_sum(1)), 1, 2, 4) == [1, 3, 7]
    assert y_of(make(running_sum(-1)), 1, 2, 4) == [7, 6, 4]
    # The last step's read of the echo lies past the end of the feed.
    assert y_of(make(ring(2, -1)), 1, 2, 4, 8) == [1, 3, 7, 8]


def test_loops_with_no_direction_are_refused():
    with pytest.raises(tnn.TNNError, match=r"(?s)echo.*sum|sum.*echo"):
        exact(ring(2, -2))
    both_ways = running_sum(1)
    both_ways["connections"].append(("sum", "sum[3]", -1))
    with pytest.raises(tnn.TNNError, match="sum"):
        exact(both_ways)


def test_a_margin_may_be_longer_than_the_chunk(make):
    x = column(*range(1, 13))
    assert in_chunks(make(shift(7), chunk_size=2), {"x": x})["y"].ravel().tolist() == [0] * 7 + [1, 2, 3, 4, 5]
    assert in_chunks(make(shift(-3), chunk_size=1), {"x": x})["y"].ravel().tolist() == [*range(4, 13), 0, 0, 0]


def test_a_sequence_begins_at_a_start_after_an_end_and_after_padding(make):
    flags = [LIVE, LIVE, LIVE | START, LIVE | END, LIVE, LIVE, 0, LIVE]
    x = 1, 1, 1, 1, 1, 1, NAN, 1
    assert y_of(forward := make(running_sum(1)), *x, flags=flags) == [1, 2, 1, 2, 1, 2, 0, 1]
    assert gradient_of(forward) == [2, 1, 2, 1, 2, 1, 0, 1]
    assert y_of(make(running_sum(-1)), *x, flags=flags) == [2, 1, 2, 1, 2, 1, 0, 1]


def test_a_read_cannot_jump_over_a_border(make):
    assert y_of(make(shift(2)), 1, NAN, 3, 4, 5, flags=[LIVE, 0, LIVE, LIVE, LIVE]) == [0, 0, 0, 0, 3]


def test_an_end_in_one_chunk_starts_a_sequence_in_the_next(make):
    net = make(running_sum(1))
    y_of(net, 1, 2, flags=[LIVE, LIVE | END])
    assert y_of(net, 4) == [4]


def test_a_fallback_stands_in_at_the_readers_own_step(make):
    wires = ("<input>.x", "sum[1]"), ("sum", "sum[2]", 1, {"fallback": "<input>.first"}), ("sum", "<output>.y")
    net = make(table({"x": 1, "first": 1}, {"sum": {"type": "Add"}}, *wires))
    feed = {"x": column(1, 1, 1), "first": column(10, 20, 30)}
    assert net.propagate(feed, flag_column(LIVE, LIVE, LIVE | START))["y"].ravel().tolist() == [11, 12, 31]
    assert gradient_of(net, "first") == [2, 0, 1]


def test_a_missing_index_embeds_to_zeros(make):
    net = make(one_layer({"type": "Embedding", "vocab": 3, "dim": 1}, "index", offset=1))
    net.params["layer.weight"] = [[5], [6], [7]]
    flags = flag_column(LIVE, LIVE, LIVE, LIVE, 0)
    assert net.propagate({"x": [[2], [-1], [0], [1], [99]]}, flags)["y"].ravel().tolist() == [0, 7, 0, 5, 0]
    net.backpropagate({"y": 1})
    assert net.grads["layer.weight"].ravel().tolist() == [1, 0, 1]


def test_a_loss_counts_where_its_reads_find_something_and_the_labels_own_step_is_labelled(make):
    wires = ("<input>.x", "mse.x", -1), ("<input>.target", "mse.target", 1), ("mse", "<output>.loss")
    net = make(table({"x": 1, "target": 1}, {"mse": {"type": "MSE"}}, *wires))
    feed = {"x": column(1, 2, 3, 4, 5), "target": column(0, NAN, 1, 0, 0)}
    loss = net.propagate(feed, flag_column(LIVE, UNLABELLED, LIVE, LIVE, LIVE))["loss"]
    assert loss.ravel().tolist() == [0, 9, 0, 16, 0]
    assert gradient_of(net) == [0, 0, 6, 0, 8]


@pytest.mark.parametrize(("outer", "inner", "expected"), [(2, -1, [0, 1, 0, 9, 0]), (-1, 2, [0, 0, 0, 9, 16])])
def test_a_loss_sees_through_the_border_of_a_nested_graph(make, outer, inner, expected):
    wires = ("<input>.x", "mse.x"), ("<input>.target", "mse.target", inner), ("mse", "<output>.loss")
    nested = table({"x": 1, "target": 1}, {"mse": {"type": "MSE"}}, *wires) | {"type": "Graph"}
    wires = ("<input>.x", "nested.x"), ("<input>.target", "nested.target", outer), ("nested.loss", "<output>.loss")
    net = make(table({"x": 1, "target": 1}, {"nested": nested}, *wires), chunk_size=2)
    feed = {"x": column(0, 1, 2, 3, 4), "target": column(0, NAN, 0, 0, 0)}
    assert in_chunks(net, feed, flag_column(LIVE, UNLABELLED, LIVE, LIVE, LIVE))["loss"].ravel().tolist() == expected


def test_values_cross_a_chunks_left_edge_and_gradients_do_not(make):
    net = make(one_layer({"type": "RNN", "dim": 1, "activation": "identity"}), chunk_size=2)
    for name, value in {"weight_ih": [[1]], "weight_hh": [[1]], "bias": [0]}.items():
        net.params[f"layer.{name}"] = value
    assert y_of(net, 1, 2) + y_of(net, 4) == [1, 3, 7]
    net.backpropagate({"y": 1})
    assert_close(net.grads, {"layer.weight_ih": [[4]], "layer.weight_hh": [[3]], "layer.bias": [1]}, 0)


def test_look_ahead_steps_are_computed_and_get_gradients_but_are_not_emitted(make):
    net = make(shift(-2), chunk_size=3)
    assert net.lookahead == 2
    assert y_of(net, 1, 2, 3, 4, 5) == [3, 4, 5]
    assert gradient_of(net) == [0, 0, 1, 1, 1]
    with pytest.raises(tnn.TNNError):
        y_of(net, 1, 2, 3, 4, 5, 6)


def test_look_ahead_covers_a_layer_that_only_reaches_the_output_late(make):
    config = table({"x": 1}, {"early": {"type": "Identity"}}, ("<input>.x", "early", -3), ("early", "<output>.y", 3))
    net = make(config, chunk_size=2)
    assert net.lookahead == 3
    assert in_chunks(net, {"x": column(1, 2, 3, 4, 5, 6)})["y"].ravel().tolist() == [0, 0, 0, 4, 5, 6]


def test_a_backward_loop_sees_as_far_as_it_is_told_to(make):
    assert make(running_sum(-1)).lookahead == 0
    net = make(running_sum(-1), chunk_size=2, lookahead=1)
    assert in_chunks(net, {"x": column(1, 1, 1, 1, 1)})["y"].ravel().tolist() == [3, 2, 3, 2, 1]


@pytest.mark.parametrize("seed", range(12))
def test_without_backward_loops_outputs_do_not_depend_on_the_chunk_size(seed):
    choices = random.Random(seed)
    while Wiring(config := random_table(choices)).has_backward_loop():
        pass
    case = case_for(config, batch_size=3, chunk_size=14, calls=1)
    call, whole = case.calls[0], Reference(config, 3, 100)
    whole.params = case.params
    expected = whole.propagate(call.feed, call.flags)
    for chunk_size in 1, 2, 5, 100:
        net = exact(config, 3, chunk_size)
        net.params.update(case.params)
        assert_close(in_chunks(net, call.feed, call.flags), expected, 1e-9, floor=0.1)


def test_backward_repeats_overwrites_and_accumulates(make):
    layers = {"used": {"type": "GRU", "dim": 3}, "other": {"type": "Affine", "dim": 2}}
    layers["loose"] = {"type": "Parameter", "dim": 2}
    wires = ("<input>.x", "used"), ("<input>.x", "other"), ("used", "<output>.y"), ("other", "<output>.z")
    net = make(table({"x": 1}, layers, *wires))
    net.propagate({"x": column(1, -2, 3)}, train=True)
    net.backpropagate({"y": 1, "z": 1})
    once = dict(net.grads)
    assert [name for name in once if not once[name].any()] == ["loose.value"]
    net.backpropagate({"y": 1, "z": 1})
    assert_close(net.grads, once, 0)
    net.backpropagate({"y": 1}, accumulate=True)
    assert_close(net.grads, {name: grad * (1 + name.startswith("used")) for name, grad in once.items()}, 1e-12)
    net.backpropagate({"y": 1})
    assert_close(net.grads, {name: grad * name.startswith("used") for name, grad in once.items()}, 1e-12)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_padding_and_unused_margin_steps_cause_no_nan(backend):
    """The log of the padding's 0 is infinite, and so is the log of the last step's read past the feed."""
    layers = {"scale": {"type": "Scale", "init": 1}, "log": {"type": "Log"}, "out": {"type": "Affine", "dim": 1}}
    wires = ("<input>.x", "scale"), ("scale", "log", -1), ("log", "out"), ("out", "<output>.y")
    net = tnn.Network(table({"x": 1}, layers, *wires), 1, 3, backend=backend)
    net.params["out.weight"], net.params["out.bias"] = [[1]], [0]
    y = net.propagate({"x": column(NAN, 1, 2, 4)}, flag_column(0, LIVE, LIVE, LIVE), train=True)["y"]
    assert_close(y, column(0, np.log(2), np.log(4)))
    assert_close(gradient_of(net), [0, 0, 1 / 2, 1 / 4])
    assert_close(net.grads, {"scale.weight": [2], "out.weight": [[np.log(8)]], "out.bias": [2]})


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_batch_norm_takes_each_steps_statistics_from_the_rows_with_input(backend):
    net = tnn.Network(one_layer({"type": "BatchNorm"}), 3, backend=backend)
    x = np.array([[1, 3, NAN], [NAN, 9, NAN], [0, 6, 12]])[..., None]
    y = net.propagate({"x": x}, np.where(np.isnan(x[..., 0]), 0, LIVE), train=True)["y"]
    assert_close(y[..., 0], [[-1, 1, 0], [0, 0, 0], [-(1.5**0.5), 0, 1.5**0.5]], 1e-5)
    mean, variance = 0.1 * (2 + 6) / 2, 0.9 + 0.1 * (2 + 36) / 2
    moved = {"layer.running_mean": [mean], "layer.running_var": [variance]}
    assert_close(net.statistics, moved, 1e-6)
    assert_close(net.propagate({"x": x[2:]})["y"], (x[2:] - mean) / variance**0.5, 1e-5)
    assert_close(net.statistics, moved, 1e-6)


def test_batch_norm_over_the_chunk_is_refused_in_a_loop():
    config = ring(1, 0)
    config["layers"]["echo"] = {"type": "BatchNorm", "over": "chunk"}
    with pytest.raises(tnn.TNNError, match="echo"):
        exact(config)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_a_chunk_of_padding_changes_nothing(backend):
    layers = {"pooled": {"type": "BatchNorm", "over": "chunk"}, "norm": {"type": "BatchNorm"}}
    layers |= {"rnn": {"type": "RNN", "dim": 4}, "ce": {"type": "SoftmaxCE"}}
    wires = ("<input>.x", "pooled"), ("pooled", "rnn"), ("rnn", "norm"), ("norm", "ce.logits")
    config = table({"x": 2, "label": "index"}, layers, *wires, ("<input>.label", "ce.label"), ("ce", "<output>.loss"))
    net = tnn.Network(config, 3, 4, backend=backend)
    net.propagate({"x": np.random.default_rng(0).normal(size=(4, 3, 2)), "label": np.ones((4, 3), int)}, train=True)
    net.backpropagate({"loss": 1})
    statistics = dict(net.statistics)
    feed = {"x": np.full((4, 3, 2), NAN), "label": np.full((4, 3), 99)}
    assert not net.propagate(feed, np.zeros((4, 3), int), train=True)["loss"].any()
    net.backpropagate({"loss": 1})
    assert not any(grad.any() for grad in net.grads.values())
    assert_close(net.statistics, statistics, 0)

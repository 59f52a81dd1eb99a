"""net.run, tnn.batches and net.stream, against each sequence propagated alone."""

import tracemalloc

import numpy as np
import pytest
from compare import assert_close
from tables import (
    END,
    LIVE,
    START,
    column,
    exact,
    in_chunks,
    one_layer,
    random_feed,
    running_sum,
    shift,
    table,
)

import tnn

TDNN = tnn.load_config("tdnn_lstm", features=3, hidden=6, classes=5)
TAGGER = tnn.load_config("bidirectional_tagger", features=3, hidden=6, classes=5)
LENGTHS = [5, 1, 23, 0, 8, 2, 11, 4]
NETS = {"look-ahead": (TDNN, None), "bidirectional": (TAGGER, None), "latency-controlled": (TAGGER, 3)}


def sequences_for(net, lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return [random_feed(net, rng, length) for length in lengths]


def alone(config, sequence, lookahead=None):
    """One row and one chunk; or chunks of 4 where the look-ahead is fixed."""
    net = exact(config, 1, 40 if lookahead is None else 4, lookahead=lookahead)
    if not len(sequence["tags"]):
        return {key: np.zeros((0, width)) for key, width in net.outputs.items()}
    outputs = in_chunks(net, {key: array[:, None] for key, array in sequence.items()})
    return {key: array[:, 0] for key, array in outputs.items()}


def joined(pieces):
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


@pytest.mark.parametrize("rows", [1, 3, 12])
@pytest.mark.parametrize("name", NETS)
def test_run_gives_what_each_sequence_gives_alone(name, rows):
    config, lookahead = NETS[name]
    net = exact(config, rows, 4, lookahead=lookahead)
    sequences = sequences_for(net)
    for outputs, sequence in zip(net.run(iter(sequences)), sequences, strict=True):
        assert_close(outputs, alone(config, sequence, lookahead), 1e-12)


def test_run_and_stream_on_kernels():
    net = tnn.Network(TAGGER, 3, 4, backend="native")
    sequences = sequences_for(net)
    for outputs, sequence in zip(net.run(sequences), sequences, strict=True):
        assert_close(outputs, alone(TAGGER, sequence))
    stream = tnn.Network(TDNN, 1, 4, backend="native").stream()
    pieces = [stream.push({key: array[t : t + 1] for key, array in sequences[2].items()}) for t in range(23)]
    assert_close(joined([*pieces, stream.flush()]), alone(TDNN, sequences[2]))


@pytest.mark.parametrize("config", [TDNN, TAGGER])
def test_run_and_stream_leave_the_network_as_they_found_it(config):
    used, untouched = exact(config, 2, 4), exact(config, 2, 4)
    feed = random_feed(used, np.random.default_rng(1), 4, 2)
    for net in used, untouched:
        net.propagate(feed, train=True)
    used.run(sequences_for(used))
    stream = used.stream()
    for _ in range(3):
        stream.push(feed)
    stream.flush()
    with pytest.raises(tnn.TNNError, match="tags"):
        used.run([{"features": np.zeros((9, 3))}])
    assert (used.chunk_size, used.train_steps) == (4, 4)
    assert_close(used.propagate(feed), untouched.propagate(feed), 0)


def test_run_needs_only_the_inputs_of_the_chosen_outputs():
    net = exact(TAGGER, 2)
    (sequence,) = sequences_for(net, [6])
    (outputs,) = net.run([{"features": sequence["features"].tolist()}], outputs=["logits"])
    assert_close(outputs, {"logits": alone(TAGGER, sequence)["logits"]}, 1e-12)


def test_nothing_in_gives_nothing_out():
    net = exact(shift(1))
    assert net.run([]) == list(tnn.batches(net, [])) == list(tnn.batches(net, [{"x": []}], extend=2)) == []
    assert net.run([{"x": []}])[0]["y"].shape == (0, 1)
    assert net.stream().flush()["y"].shape == net.stream().push({"x": column()})["y"].shape == (0, 1, 1)


def test_batches_overlap_by_the_look_ahead_and_mark_the_borders():
    sequences = [{"x": [[1], [2], [3], [4]]}, {"x": [[5]]}, {"x": [[6], [7]]}]
    (first, first_flags), (second, second_flags) = tnn.batches(exact(shift(-1), 2, 2), sequences)
    assert first["x"][..., 0].T.tolist() == [[1, 2, 3], [5, 6, 7]]
    assert first_flags.T.tolist() == [[LIVE | START, LIVE, LIVE], [LIVE | START | END, LIVE | START, LIVE | END]]
    assert second["x"][..., 0].T.tolist() == [[3, 4], [7, 0]]
    assert second_flags.T.tolist() == [[LIVE, LIVE | END], [LIVE | END, 0]]


@pytest.mark.parametrize("name", NETS)
def test_an_epoch_of_batches_scores_every_step_once(name):
    config, lookahead = NETS[name]
    net = exact(config, 3, 23 if name == "bidirectional" else 4, lookahead=lookahead)
    sequences = sequences_for(net)
    expected = np.concatenate([alone(config, sequence, lookahead)["loss"][:, 0] for sequence in sequences])
    for seed in range(3):
        epoch = tnn.batches(net, sequences, shuffle=True, seed=seed)
        losses = np.concatenate([net.propagate(feed, flags)["loss"].ravel() for feed, flags in epoch])
        assert_close(np.sort(losses[losses != 0]), np.sort(expected), 1e-12)


def test_the_seed_decides_the_order():
    def order(**options):
        ((feed, _),) = tnn.batches(exact(shift(0), 1, 20), [{"x": [[n]]} for n in range(20)], **options)
        return feed["x"].ravel().tolist()

    assert order() == sorted(order(shuffle=True)) == list(range(20))
    assert order() != order(shuffle=True, seed=1) == order(shuffle=True, seed=1) != order(shuffle=True, seed=2)


def test_extending_keeps_delayed_labels():
    wires = ("<input>.x", "mse.x", 2), ("<input>.target", "mse.target", 2), ("mse", "<output>.loss")
    net = exact(table({"x": 1, "target": 1}, {"mse": {"type": "MSE"}}, *wires), 2, 3)
    sequences = [{"x": np.ones((length, 1)), "target": np.zeros((length, 1))} for length in (5, 1, 4)]
    for extend, counted in (0, 5), (2, 10), (4, 10):
        epoch = tnn.batches(net, sequences, extend=extend)
        assert sum(net.propagate(feed, flags)["loss"].sum() for feed, flags in epoch) == counted
    assert net.run(sequences, extend=2)[1]["loss"].ravel().tolist() == [0, 0, 1]


def test_batches_refuse_to_cut_a_sequence_that_must_stay_whole():
    net = exact(TAGGER, 2, 10)
    with pytest.raises(tnn.TNNError, match=r"sequences\[2\].*chunk_size=24.*lookahead="):
        tnn.batches(net, sequences_for(net), extend=1)


def test_batches_and_streams_notice_a_resize():
    net = exact(shift(0), 1, 2)
    epoch, stream = tnn.batches(net, [{"x": np.ones((9, 1))}]), net.stream()
    next(epoch)
    net.resize(2, 3)
    for call in lambda: next(epoch), stream.flush:
        with pytest.raises(tnn.TNNError, match="resized"):
            call()


@pytest.mark.parametrize("sizes", [[1] * 23, [3, 0, 14, 1, 5], [23]])
@pytest.mark.parametrize("name", NETS)
def test_a_stream_gives_what_the_whole_sequence_gives_as_soon_as_it_is_final(name, sizes):
    config, lookahead = NETS[name]
    net = exact(config, 2, 4, lookahead=lookahead)
    feed, stream = random_feed(net, np.random.default_rng(0), 23, 2), net.stream()
    for _ in range(2):
        pieces, pushed = [], 0
        for size in sizes:
            pieces.append(stream.push({key: array[pushed : pushed + size] for key, array in feed.items()}))
            pushed += size
            final = {"look-ahead": pushed - 5, "bidirectional": 0, "latency-controlled": (pushed - 3) // 4 * 4}[name]
            assert len(joined(pieces)["loss"]) == max(final, 0)
        outputs = joined([*pieces, stream.flush()])
        for row in range(2):
            expected = alone(config, {key: array[:, row] for key, array in feed.items()}, lookahead)
            assert_close({key: array[:, row] for key, array in outputs.items()}, expected, 1e-12)


def test_streams_do_not_disturb_each_other():
    net = exact(running_sum())
    net.propagate({"x": column(1000)})
    ones, tens = net.stream(), net.stream()
    for count in 1, 2, 3:
        assert ones.push({"x": column(1)})["y"].tolist() == [[[count]]]
        assert tens.push({"x": [[10]]})["y"].tolist() == [[10 * count]]


def test_a_stream_copies_what_it_holds_and_survives_a_refused_push():
    net = exact(one_layer({"type": "Embedding", "vocab": 3, "dim": 1}, "index", offset=-2))
    net.params["layer.weight"] = [[5], [6], [7]]
    stream, buffer = net.stream(), np.array([0, 0, 1])
    with pytest.raises(tnn.TNNError, match="3"):
        stream.push({"x": [3]})
    pieces = [stream.push({"x": buffer})]
    buffer[:] = 2
    pieces += [stream.push({"x": buffer[:1]}), stream.flush()]
    assert joined(pieces)["y"].ravel().tolist() == [6, 7, 0, 0]


GOOD = {"features": np.zeros((2, 3)), "tags": [0, 1]}


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        (GOOD, r"write \[sequence\]"),
        ([GOOD, np.zeros((2, 3))], r"sequences\[1\] must be a dict"),
        ([GOOD | {"feature": 1}], 'Did you mean "features"'),
        ([GOOD, {"features": np.zeros((2, 3))}], "same inputs"),
        ([GOOD | {"features": np.zeros((2, 1, 3))}], r"\(2, 1, 3\).*\(steps, 3\)"),
        ([GOOD | {"features": [[1, 2, 3], [1]]}], "not a rectangular array"),
        ([GOOD | {"tags": ["a", "b"]}], "real numbers"),
        ([GOOD | {"tags": [0]}], '"features" has 2, "tags" has 1'),
        ([GOOD | {"tags": [0, 0.5]}], "0.5 at step 1"),
        ([GOOD, GOOD | {"tags": [0, 5]}], r"sequences\[1\].*5 at step 1"),
    ],
)
def test_bad_sequences_are_refused(sequences, message):
    net = exact(TAGGER)
    for call in net.run, lambda given: tnn.batches(net, given):
        with pytest.raises(tnn.TNNError, match=message):
            call(sequences)


def test_bad_arguments_are_refused():
    net = exact(TAGGER, 2)
    for call, message in [
        (lambda: net.run([GOOD], outputs=["logit"]), 'Did you mean "logits"'),
        (lambda: net.run([GOOD], extend=-1), "extend"),
        (lambda: tnn.batches(net, [GOOD], shuffle=3), "seed="),
        (lambda: tnn.batches(net, [GOOD], shuffle=True, seed=0.5), "seed"),
        (lambda: net.stream().push(GOOD), r"\(steps, 2, 3\)"),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            call()


def test_a_push_that_a_bidirectional_stream_only_holds_copies_none_of_the_earlier_ones():
    stream, frame = exact(running_sum(-1)).stream(), {"x": [[1.0]]}

    def most_bytes_in_a_push():
        tracemalloc.start()
        stream.push(frame)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    stream.push(frame)
    early = most_bytes_in_a_push()
    for _ in range(4997):
        stream.push(frame)
    assert most_bytes_in_a_push() < 2 * early
    assert stream.flush()["y"][:, 0].tolist() == list(range(5000, 0, -1))

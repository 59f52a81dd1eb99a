"""How `fit` reads, checks and batches its data."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from compare import assert_close
from fit_tools import CONFIGS, QUIET, SMALL, MadeUp, last, logged, network
from tables import table

import tnn
from tnn._engine import model_of
from tnn._fit import data_set
from tnn._fit.by_length import WholeBatches, steps_in
from tnn._sequences.arrays import checked_sequence

RNG = np.random.default_rng(0)
LENGTHS = {
    "words": 2 * RNG.binomial(28, 0.27, 6000).clip(1),
    "speech": RNG.lognormal(5, 0.6, 3000).astype(int) + 1,
    "over half a chunk": RNG.integers(26, 51, 3000),
    "equal": np.full(3000, 17),
}


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("kind", LENGTHS)
def test_whole_sequences_are_placed_once_and_leave_little_padding(kind, period):
    lengths, rows = LENGTHS[kind], 16
    batches = WholeBatches(lengths, rows, 51, period).lay_out(np.arange(len(lengths)))
    assert sorted(np.concatenate(batches)[:, 0]) == list(range(len(lengths)))
    for pieces in batches:
        taken = np.zeros((max(51, lengths[pieces[:, 0]].max()) + period - 1, rows), int)
        for number, row, at, start, steps in pieces:
            assert (at % period, start, steps) == (0, 0, lengths[number]) and at + steps <= len(taken)
            taken[at : at + steps, row] += 1
        assert taken.max() == 1
    assert all(len(set(pieces[:, 1])) == rows for pieces in batches[:-1])
    assert (-(-lengths // period) * period).sum() > 0.93 * rows * sum(map(steps_in, batches))


def test_sequences_far_shorter_than_a_chunk_are_not_sorted_by_length():
    lengths = LENGTHS["words"]
    means = [pieces[:, 4].mean() for pieces in WholeBatches(lengths, 8, 200, 1).lay_out(np.arange(len(lengths)))]
    assert np.std(means[:-1]) < 0.3 * np.std(lengths)


class Watched(MadeUp):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.reads = []

    def __getitem__(self, number):
        self.reads.append(number)
        return super().__getitem__(number)


@pytest.mark.parametrize("kind", ["tagger", "speech"])
def test_each_epoch_reads_each_sequence_once_in_an_order_of_its_own(kind):
    orders = []
    for seed in 0, 1:
        net = tnn.fit(CONFIGS[kind], data := Watched(kind, 20), str(seed), epochs=2, seed=seed, **SMALL)
        orders += [tuple(data.reads[20:40]), tuple(data.reads[40:])]
    assert len(set(orders)) == 4 and all(sorted(order) == list(range(20)) for order in orders)
    assert len(model_of(net).programs._by_last_use) == 1  # One plan serves every length.


@pytest.mark.parametrize(("middle", "count"), [([{"type": "Pool", "mode": "last"}], 100_000), ([], 5000)])
def test_a_large_data_set_is_not_held_in_memory(middle, count, monkeypatch):
    alive, most, copied = weakref.WeakValueDictionary(), [0, 0], data_set.DataSet._copied

    def watch(array):
        alive[most[1]] = array
        most[:] = max(most[0], len(alive)), most[1] + 1
        return array

    class Lazy:
        def __len__(self):
            return count

        def __getitem__(self, number):
            return {"x": watch(np.ones((1 + number % 3, 4), np.float32)), "y": np.zeros(1 + number % 3, int)}

    def watched_copy(data, given):
        watch((arrays := copied(data, given))["x"])  # fit's own copy
        return arrays

    monkeypatch.setattr(data_set.DataSet, "_copied", watched_copy)
    tnn.fit(network("SoftmaxCE", *middle), Lazy(), "run", batch_size=10, chunk_size=20, max_steps=40, **QUIET)
    assert most[1] > 2 * (count + 3000) and most[0] <= 10 * 20 + 2


def test_a_data_set_may_use_its_arrays_again():
    data, buffer = MadeUp("speech", 9), np.zeros((12, 4), np.float32)

    class Thrifty(MadeUp):
        def __getitem__(self, number):
            x = data[number]["x"]
            buffer[: len(x)] = x
            return data[number] | {"x": buffer[: len(x)]}

    for name, given in ("plain", data), ("thrifty", Thrifty("speech", 9)):
        tnn.fit(CONFIGS["speech"], given, name, epochs=1, **SMALL)
    assert last("plain") == last("thrifty")


def test_a_sequence_is_fed_the_same_whether_or_not_it_is_checked_again():
    config = network("CTC", {"type": "Add"})
    config["inputs"] |= {"speaker": 4}
    config["layers"]["loss"]["zero_infinity"] = True
    config["connections"][:1] = ("<input>.x", "layer0[1]"), ("<input>.speaker", "layer0[2]")
    labels = 2 * ([], [1], [1, 2, 3], [1, 2, -1, -1, -1], [1, 2, 3, 1, 2])
    data = [{"y": y, "x": torch.ones(3, 4), "speaker": np.arange(4)} for y in labels]
    net = tnn.Network(config, backend="numpy")
    read = data_set.DataSet("train", data, net, net.inputs).read
    for number, sequence in enumerate(data):
        assert_close(read(number), checked_sequence(net, sequence, ""), 0)


def test_sequences_of_no_steps_are_passed_over():
    data = [{"x": np.ones((steps, 4)), "y": np.ones(steps, int)} for steps in (0, 3, 0)]
    for kind in "tagger", "classifier":
        for name, given in ("with", data), ("without", data[1:2]):
            tnn.fit(CONFIGS[kind], given, kind + name, epochs=2, **SMALL)
        assert logged("train_loss", kind + "with") == logged("train_loss", kind + "without")


X = np.ones((6, 4))


def holding(value):
    x = X.copy()
    x[4, 1] = value
    return x


@pytest.mark.parametrize("name", ["train", "valid"])
@pytest.mark.parametrize(
    ("kind", "sequence", "message"),
    [
        ("tagger", {"x": X, "y": [0] * 5}, '"x" has 6, "y" has 5'),
        ("tagger", {"x": X[:, :3], "y": [0] * 6}, r'"x" has the shape \(6, 3\)'),
        ("tagger", {"x": X, "y": [0, 0, 4, 0, 0, 0]}, '"y" is 4 at step 2'),
        ("tagger", {"x": holding(np.nan), "y": [0] * 6}, '"x" is nan at step 4, column 1'),
        ("tagger", {"x": holding(-1e39), "y": [0] * 6}, '"x" is -inf at step 4.*finite as float32'),
        ("tagger", {"x": X}, 'lacks the input "y"'),
        ("tagger", {"x": X, "y": [0] * 6, "z": X}, '"z", which is not an input'),
        ("tagger", (X, [0] * 6), "must be a dict"),
        ("classifier", {"x": X, "y": 4}, '"y" is 4'),
        ("speech", {"x": X, "y": [1, 0]}, '"y".*the blank'),
        ("speech", {"x": X, "y": [1, 1, 2]}, '"y".*needs 4 frames'),
    ],
)
def test_a_bad_sequence_is_named_before_anything_is_written(name, kind, sequence, message):
    good = [MadeUp(kind, 3)[number] for number in range(3)]
    data = {"train": good, "valid": good} | {name: [*good, sequence]}
    with pytest.raises(tnn.TNNError, match=rf"{name}\[3\].*{message}"):
        tnn.fit(CONFIGS[kind], out="run", **data, **SMALL)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": []}, "train is empty"),
        ({"valid": []}, "valid is empty"),
        ({"train": [{"x": X[:0], "y": []}]}, "train is empty"),
        ({"train": {"x": X, "y": 1}}, "train is a dict. Give a list"),
        ({"train": iter([{"x": X, "y": 1}])}, "a length and an index"),
        ({"train": "train.txt"}, "tnn.lm.train"),
        ({"config": 3}, "config must be"),
        ({"config": table({"x": 4}, {}, ("<input>.x", "<output>.Loss"))}, 'output "loss".*Did you mean "Loss"'),
        ({"config": CONFIGS["classifier"] | {"train": {"unit": "word"}}}, 'no setting "unit" for tnn.fit'),
        ({"vars": {"hidden": 3}}, "reads no vars"),
        ({"metric": "accuracy"}, "Give a function"),
        ({"metadata": {"labels": {0: "a"}}}, "keys are strings"),
        ({"average": "rows"}, 'no training setting "average"'),
        ({"warmup": 0.1}, "^warmup must be a whole number"),
        ({"momentum": 0.5}, 'add optimizer="sgd"'),
        ({"decay": "plateau"}, "Give valid"),
        ({"extend": 1}, "Leave extend out"),
        ({"resume": True}, "Check out, or drop resume=True"),
    ],
)
def test_refusals_write_nothing(change, message):
    with pytest.raises(tnn.TNNError, match=message):
        tnn.fit(**{"config": CONFIGS["classifier"], "train": MadeUp("classifier", 3), "out": "run"} | SMALL | change)
    assert not Path("run").exists()


@pytest.mark.parametrize("place", [5, 299])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"x": holding(np.inf)}, "is inf"),
        ({"y": [1, 2, 4]}, "is 4"),
        ({"y": [1, 2, -2]}, "is -2"),
        ({"y": [1, 0, 2]}, "the blank"),
        ({"y": [1, -1, 2]}, "after a -1"),
        ({"y": [1, 2, 2]}, "needs 4 frames"),
        ({"y": [1, 2.5]}, "is 2.5"),
    ],
)
def test_a_bad_value_is_found_among_sequences_of_the_same_shapes(place, fault, message):
    data = [{"x": X, "y": [1, 2, 3] if number % 3 else [1.0, 2.0]} for number in range(300)]
    data[place] = data[place] | fault
    with pytest.raises(tnn.TNNError, match=rf"train\[{place}\].*{message}"):
        tnn.fit(CONFIGS["speech"], data, "run", **SMALL)
    assert not Path("run").exists()


def test_a_sequence_too_long_for_memory_is_named():
    config, data = (
        network("SoftmaxCE", {"type": "Pool", "mode": "max"}),
        [{"x": np.ones((n, 4)), "y": 1} for n in (2, 10**6)],
    )
    with pytest.raises(tnn.TNNError, match=r"train\[1\] has 1,000,000 steps.*does not fit in memory"):
        tnn.fit(config, data, "run", batch_size=10**6, chunk_size=1, **QUIET)


class Spoiling(Watched):
    def __getitem__(self, number):
        return super().__getitem__(number) | {"x": holding(np.nan if len(self.reads) > 2 else len(self.reads))}


class Growing(Watched):
    def __getitem__(self, number):
        return super().__getitem__(number) | {"x": np.ones((len(self.reads), 4))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": Spoiling("classifier", 1)}, r'train\[0\]: "x" is nan'),
        ({"train": Growing("classifier", 1)}, r"train\[0\] has 2 steps, but had 1"),
        ({"train": [{"x": X, "y": -1}]}, "counted nowhere in a whole epoch"),
        ({"valid": [{"x": X, "y": -1}]}, "counts nowhere in valid"),
        ({"metric": lambda net: None}, "metric returned None"),
        ({"metric": lambda net: np.nan}, "metric returned nan"),
        ({"metric": lambda net: np.ones(2)}, "one finite number"),
    ],
)
def test_what_shows_only_later_ends_the_run_with_its_cause(change, message):
    with pytest.raises(tnn.TNNError, match=message):
        tnn.fit(CONFIGS["classifier"], **{"train": MadeUp("classifier", 3), "out": "run"} | SMALL | change)
    assert tnn.load("run/last.safetensors", backend="numpy").params


def test_a_data_set_that_raises_says_where():
    with pytest.raises(KeyError) as caught:
        tnn.fit(CONFIGS["classifier"], {0: {"x": X, "y": 1}, 2: {"x": X, "y": 1}}, "run", **SMALL)
    assert caught.value.__notes__ == ["This was raised by train[1]."]

"""Other libraries' words for layers and options get a hint that works."""

import pytest
from tables import one_layer

import tnn
from tnn._graph import foreign_words
from tnn.layers._registry import COMMON_OPTIONS, TYPES


def refusal(config):
    with pytest.raises(tnn.ConfigError) as caught:
        tnn.Network(config, backend="numpy")
    return str(caught.value)


@pytest.mark.parametrize(
    ("layer", "hint"),
    [
        ({"type": "Linear"}, 'Did you mean "Affine"?'),
        ({"type": "fully_connected"}, 'Did you mean "Affine"?'),
        ({"type": "CrossEntropyLoss"}, 'Did you mean "SoftmaxCE"?'),
        ({"type": "Bidirectional"}, "second cell with reverse = true"),
        ({"type": "Conv1D"}, 'Did you mean "Conv"?'),
        ({"type": "TDNN"}, "several offsets"),
        ({"type": "LSTM", "bidirectional": True}, "second cell with reverse = true"),
        ({"type": "LSTM", "hidden_size": 4}, 'Did you mean "dim"?'),
        ({"type": "LSTM", "num_layers": 2}, "one for each level"),
        ({"type": "LSTM", "dropout": 0.5}, "Dropout layer"),
        ({"type": "RNN", "nonlinearity": "relu"}, 'Did you mean "activation"?'),
        ({"type": "RNN", "dim": 4, "activation": "linear"}, 'Did you mean "identity"?'),
        ({"type": "Embedding", "input_dim": 9}, 'Did you mean "vocab"?'),
        ({"type": "Affine", "input_dim": 9}, "Input widths follow"),
        ({"type": "Affine", "activation": "relu"}, "Follow it with a layer"),
        ({"type": "Dropout", "p": 0.1}, 'Did you mean "rate"?'),
    ],
)
def test_hints(layer, hint):
    assert hint in refusal(one_layer(layer))


@pytest.mark.parametrize(
    ("layer", "unfit"),
    [
        ({"type": "Affine", "bidirectional": True}, "reverse"),
        ({"type": "GRU", "proj_size": 3}, "projection"),
        ({"type": "Affine", "dim": "linear"}, "identity"),
        ({"type": 7}, "TNN's word"),
    ],
)
def test_no_hint_names_what_the_layer_lacks(layer, unfit):
    assert unfit not in refusal(one_layer(layer))


def test_a_type_of_ones_own_comes_before_a_hint():
    assert foreign_words.suggest_type("linear", ["Affine", "Linear"]) == 'Did you mean "Linear"?'


def test_hints_name_only_what_exists():
    options = {option for kind in TYPES.values() for option in kind.options} | set(COMMON_OPTIONS)
    assert set(foreign_words._TYPES) <= set(TYPES)
    assert {*foreign_words._OPTIONS, *(suits for suits, _, _ in foreign_words._OPTION_ADVICE)} <= options


def test_no_hint_is_about_a_type_that_exists():
    words = " ".join([*foreign_words._TYPES.values(), *foreign_words._TYPE_ADVICE.values()]).lower().split()
    assert [name for name, kind in TYPES.items() if kind.built_in and name.lower() in words] == []

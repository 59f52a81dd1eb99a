"""Hints for those who write a table in the words of PyTorch, Keras, ONNX or Kaldi."""

from collections.abc import Sequence
from typing import Any, get_args

from tnn._errors import quoted, suggest

_BOTH_WAYS = (
    "A cell runs one way. For both, add a second cell with reverse = true, and join their outputs with a Concat layer."
)

# Our type, and their names for it.
_TYPES = {
    "Affine": "Linear Dense FullyConnected FC InnerProduct Gemm AffineComponent",
    "Embedding": "Embed LookupTable",
    "RNN": "SimpleRNN RNNCell SimpleRNNCell Elman",
    "LSTM": "LSTMCell",
    "GRU": "GRUCell",
    "Conv": "Conv1d",
    "LayerNorm": "LayerNormalization",
    "BatchNorm": "BatchNorm1d BatchNormalization",
    "Concat": "Concatenate Cat Append JoinTable",
    "Add": "Sum CAddTable",
    "Multiply": "Mul CMulTable",
    "Split": "Chunk",
    "StopGradient": "Detach",
    "SoftmaxCE": "CrossEntropy CrossEntropyLoss SoftmaxCrossEntropy SparseCategoricalCrossentropy",
    "SigmoidCE": "BCEWithLogitsLoss",
    "MSE": "MSELoss MeanSquaredError",
}
# What to do about types that have no one counterpart.
_TYPE_ADVICE = {
    _BOTH_WAYS: "Bidirectional BiLSTM BLSTM BiGRU BiRNN",
    "Every layer runs at each step already, so write the inner layer alone.": "TimeDistributed",
    "List the layers and connect each to the next; a Graph layer groups them.": "Sequential ModuleList",
    "Read the input at several offsets into a Concat layer, and follow it with an Affine.": "TDNN",
    'Use "Dropout" with locked = true.': "LockedDropout VariationalDropout SpatialDropout1D",
    'Use "LSTM" with the option projection.': "LSTMP",
    'Use "SoftmaxCE", which takes logits and an index, with no softmax before it.': "NLLLoss CategoricalCrossentropy",
    'Use "SigmoidCE", which takes logits, with no sigmoid before it.': "BCELoss BinaryCrossentropy",
    'Name the function as the type, such as "Tanh" or "ReLU".': "Activation",
}
# Our option, and their names for it.
_OPTIONS = {
    "dim": "units hidden hidden_size hidden_dim out_features output_dim output_size embedding_dim num_features "
    "normalized_shape cell_dim",
    "vocab": "num_embeddings vocab_size input_dim",
    "bias": "use_bias",
    "activation": "nonlinearity",
    "recurrent_activation": "inner_activation gate_activation",
    "reverse": "go_backwards backward backwards",
    "projection": "proj_size num_proj",
    "peephole": "use_peepholes",
    "reset_after": "linear_before_reset",
    "drop_connect": "weight_drop weight_dropout wdrop",
    "rate": "p",
    "eps": "epsilon",
    "init": "kernel_initializer recurrent_initializer embeddings_initializer",
    "frozen": "freeze",
}
# What to do about options that have no counterpart: an option of the layers that it suits, the advice, their names.
_OPTION_ADVICE = [
    ("reverse", _BOTH_WAYS, "bidirectional"),
    ("reverse", f"Backwards is reverse = true. {_BOTH_WAYS}", "direction"),
    ("reverse", "A cell is one layer. List one for each level, and connect each to the next.", "num_layers"),
    ("reverse", "Arrays always have steps first: (steps, batch, width). Leave it out.", "batch_first time_major"),
    ("reverse", "A cell gives its outputs at every step. Leave it out.", "return_sequences return_state"),
    ("reverse", "State is always carried on, until flags or net.reset() end it. Leave it out.", "stateful"),
    ("reverse", "Put a Dropout layer on the connection that should have it.", "dropout recurrent_dropout"),
    ("forget_bias", "That is forget_bias = 1, the default.", "unit_forget_bias"),
    ("vocab", "The index -1 gives zeros, and flags mark padding. Leave it out.", "padding_idx mask_zero"),
    ("transpose", 'Follow it with a layer such as "Tanh" or "ReLU".', "activation"),
    ("frozen", "To keep a layer from learning, write frozen = true.", "trainable requires_grad"),
    ("dim", "Input widths follow from the connections. Leave it out.", "input_size in_features input_dim input_shape"),
]
_VALUES = {"identity": "linear none", "hard_sigmoid": "hardsigmoid"}


def suggest_type(name: object, known: Sequence[str]) -> str:
    """A sentence about an unknown type of layer."""
    if not _is_among(name, " ".join(known)):
        for ours, theirs in _TYPES.items():
            if _is_among(name, theirs):
                return _rename(ours)
        for advice, theirs in _TYPE_ADVICE.items():
            if _is_among(name, theirs):
                return advice
    return suggest(name, known)


def suggest_option(name: object, known: Sequence[str]) -> str:
    """A sentence about an unknown option, which names only options among the `known` ones."""
    if not _is_among(name, " ".join(known)):
        for ours, theirs in _OPTIONS.items():
            if ours in known and _is_among(name, theirs):
                return _rename(ours)
        for suits, advice, theirs in _OPTION_ADVICE:
            if suits in known and _is_among(name, theirs):
                return advice
    return suggest(name, known)


def suggest_value(value: object, annotation: Any) -> str:
    """A space and a sentence about a value that is none of an option's choices, or nothing."""
    for ours, theirs in _VALUES.items():
        if ours in get_args(annotation) and _is_among(value, theirs):
            return f" {_rename(ours)}"
    return ""


def _rename(ours: str) -> str:
    return f"Did you mean {quoted(ours)}? That is TNN's word for it."


def _is_among(word: object, words: str) -> bool:
    """Case, underscores and hyphens do not count."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    return isinstance(word, str) and plain(word) in plain(words).split()

"""`tnn.decode.beam_search`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tnn._engine import BaseNetwork, beside, checks, model_of, take_noise
from tnn._errors import TNNError, quoted
from tnn._primitives.types import INDEX, LARGEST_SIZE, Key
from tnn._search import Predictor, best_sequences


def beam_search(
    net: BaseNetwork,
    prompt: ArrayLike,
    length: int,
    beam: int = 8,
    *,
    end: int | None = None,
    length_penalty: float = 1.0,
    feed: Mapping[Any, ArrayLike] | None = None,
    state: Mapping[str, ArrayLike] | None = None,
    input: Key = "tokens",
    output: Key = "logits",
) -> list[tuple[list[int], float]]:
    """The best continuations of a prompt, as at most `beam` pairs of (tokens, score), best first.

    A score is the tokens' log-probability over their number to the power `length_penalty`.

    Args:
        net: It reads a token at each step and scores the next. Its size and carried state are left as they are.
        prompt: The tokens to read first: one or more, such as a start token.
        length: The most tokens to add.
        beam: How many hypotheses to keep at each step. 1 is greedy.
        end: A token that finishes a hypothesis, and is then its last.
        length_penalty: 0 finds the likeliest sequence, which tends to be short; 1 the likeliest per token.
        feed: The network's other inputs, with no axes for time or rows. They stand at every step.
        state: Where to start from, as `net.get_state(row)` gives it. By default, a new sequence.
        input: The index input that takes the tokens.
        output: The output with the next token's logits.
    """
    vocab = _vocab(net, input, output)
    length, beam = (checks.whole_number(*each, 1, LARGEST_SIZE) for each in (("length", length), ("beam", beam)))
    end = None if end is None else checks.whole_number("end", end, 0, vocab - 1)
    length_penalty = checks.number("length_penalty", length_penalty)
    tokens, fixed = checks.numbers("The prompt", prompt), _fixed_inputs(net, {} if feed is None else feed, input)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise TNNError(f"The prompt is {quoted(prompt)}. Give a list of one token's number or more, such as [start].")
    sizes = model_of(net).sizes(min(beam, vocab ** min(length, beam.bit_length())), 1)
    rows = beside(net, sizes.rows, sizes.chunk, take_noise(net))
    if state is not None:
        rows.set_state(state, 0)
    predictor = Predictor(rows, None, input, output, fixed)
    return best_sequences(predictor, tokens.tolist(), length, end=end, length_penalty=length_penalty)


def _vocab(net: BaseNetwork, input: Key, output: Key) -> int:
    """How many tokens the network scores, if it can be searched."""
    model, vocab = model_of(net), net.outputs[checks.choice("output", output, net.outputs)]
    if net.inputs[checks.choice("input", input, net.inputs)] != INDEX or not isinstance(vocab, int):
        raise TNNError(
            f"beam_search feeds tokens to {quoted(input)} and reads logits from {quoted(output)}. "
            "Name an index with input=, and an output of numbers with output=."
        )
    if model.rate_of(output) != 1:
        raise TNNError(
            f"The output {quoted(output)} does not have a step for each token. Upsample it, or name another."
        )
    limit, reader = model.needs.limits[input].always
    if vocab > limit:
        raise TNNError(f"{quoted(output)} scores {vocab} tokens, but {reader} takes only {limit}. Make them agree.")
    if model.wiring.lookahead or model.wiring.has_backward_loop:
        raise TNNError(
            "This network reads later steps, whose tokens a search has not chosen yet. Run the part that looks ahead "
            "as a network of its own, and give its result as feed= or state=."
        )
    return vocab


def _fixed_inputs(net: BaseNetwork, feed: Any, input: Key) -> dict[Key, np.ndarray]:
    if not isinstance(feed, Mapping) or input in feed:
        raise TNNError(f"feed is {quoted(feed)}. Give a dict of the inputs other than {quoted(input)}.")
    widths = {key: net.inputs[checks.choice("input", key, net.inputs)] for key in feed}
    return {
        key: checks.shaped(f"The input {quoted(key)}", feed[key], (width,) if isinstance(width, int) else ())
        for key, width in widths.items()
    }

"""Train a recogniser with CTC: strings of spoken digits, or a word's letters to its phones.

python examples/speech.py digits [digits.npz]
python examples/speech.py phones [cmudict.dict]

With no path, the data comes from a package: see data_sets.py. The models are saved in runs/digits or runs/phones.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
from data_sets import LETTERS, error_rate, pronunciations, spoken_digits

import tnn
from tnn import decode

RECIPE = {"optimizer": "adamw", "lr": 0.004, "warmup": 100, "decay": "cosine", "clip_norm": 5.0}


class Task(NamedTuple):
    variables: dict  # Of the config.
    training: list
    held_out: list
    recipe: dict
    metadata: dict | None = None  # Saved with the model.


def digits(path=None):
    """Each string joins one to four recordings. Label 0 is the blank, so digit d is d + 1."""
    rng = np.random.default_rng(0)

    def strings(recordings, count):
        chosen = ([recordings[n] for n in rng.integers(len(recordings), size=rng.integers(1, 5))] for _ in range(count))
        return [{"features": np.concatenate([x for x, _ in own]), "labels": [d + 1 for _, d in own]} for own in chosen]

    training, held_out, scaling = spoken_digits(path)
    recipe = RECIPE | {"epochs": 3, "batch_size": 16, "chunk_size": 120}
    return Task({"features": 13, "classes": 11}, strings(training, 10_000), strings(held_out, 1000), recipe, scaling)


def phones(path=None):
    """Each letter has two frames, since "box" has four phones. A few words need even more, and count as a loss of 0."""
    *parts, count = pronunciations(path)
    training, held_out = ([{"features": np.repeat(word, 2), "labels": own} for word, own in part] for part in parts)
    variables = {"symbols": len(LETTERS) + 1, "classes": count + 1, "zero_infinity": True}
    return Task(variables, training, held_out, RECIPE | {"epochs": 2, "batch_size": 32, "chunk_size": 40})


def label_error(net, sequences):
    outputs = net.run([{"features": sequence["features"]} for sequence in sequences], outputs=["logits"])
    return error_rate([decode.ctc_greedy(own["logits"]) for own in outputs], [own["labels"] for own in sequences])


def streamed_error(path, sequences):
    """Frames come one at a time. The backward layers start 12 frames beyond each chunk, not at the sequence's end."""
    stream = tnn.load(path, batch_size=1, chunk_size=12, lookahead=12).stream(outputs=["logits"])
    found = []
    for sequence in sequences:
        parts = [stream.push({"features": frame[None]}) for frame in sequence["features"]] + [stream.flush()]
        found.append(decode.ctc_greedy(np.concatenate([part["logits"] for part in parts])))
    return error_rate(found, [own["labels"] for own in sequences])


def train(task, folder):
    config = tnn.load_config("speech_recogniser", **task.variables)
    metric = partial(label_error, sequences=task.held_out)
    return tnn.fit(
        config, task.training, folder, valid=task.held_out, metric=metric, metadata=task.metadata, **task.recipe
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["digits", "phones"])
    parser.add_argument("path", nargs="?")
    args = parser.parse_args()
    task = {"digits": digits, "phones": phones}[args.task](args.path)
    print(f"held-out error {label_error(train(task, f'runs/{args.task}'), task.held_out):.2%}")
    if args.task == "digits":
        print(f"streamed frame by frame {streamed_error('runs/digits/last.safetensors', task.held_out):.2%}")

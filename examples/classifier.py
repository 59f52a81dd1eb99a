"""Give each recording of a spoken digit one label.

python examples/classifier.py [digits.npz]
"""

import sys

import numpy as np
from data_sets import spoken_digits

import tnn


def train(path=None, folder="runs/classifier", epochs=15):
    """Returns the share of held-out recordings that it gets wrong."""
    # A label has no time axis, and neither have the logits that `run` gives.
    training, held_out = ([{"features": x, "label": digit} for x, digit in part] for part in spoken_digits(path)[:2])

    def error(net):
        found = [own["logits"].argmax() for own in net.run(held_out, outputs=["logits"])]
        return np.mean(np.array(found) != [sequence["label"] for sequence in held_out])

    config = tnn.load_config("sequence_classifier", features=13, classes=10)
    recipe = {"epochs": epochs, "batch_size": 32, "optimizer": "adamw", "lr": 0.01, "decay": "cosine"}
    return error(tnn.fit(config, training, folder, valid=held_out, metric=error, **recipe))


if __name__ == "__main__":
    print(f"held-out error {train(*sys.argv[1:2]):.1%}")

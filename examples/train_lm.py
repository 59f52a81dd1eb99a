"""Train a character model by driving a Network chunk by chunk: python examples/train_lm.py TEXT [EPOCHS]"""

import sys
from pathlib import Path

import numpy as np

import tnn
from tnn import lm

ROWS, STEPS = 16, 32

path, epochs = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 3
vocabulary = lm.Vocabulary.from_file(path, "char")
ids = vocabulary.encode("\n" + path.read_text(encoding="utf-8"))  # "\n" is the start token

# Each row reads its own stretch of the text. Arrays are time-major: (steps, rows).
length = (len(ids) - 1) // ROWS
tokens = ids[: length * ROWS].reshape(ROWS, length).T
targets = ids[1 : length * ROWS + 1].reshape(ROWS, length).T

net = tnn.Network(tnn.load_config("lstm_lm", vocab=len(vocabulary)), batch_size=ROWS, chunk_size=STEPS)
optimizer = tnn.Adam(net, lr=0.005, clip_norm=5.0)

for epoch in range(1, epochs + 1):
    net.reset()
    losses = []
    for start in range(0, length, STEPS):  # The state carries over from chunk to chunk; gradients do not.
        feed = {"tokens": tokens[start : start + STEPS], "targets": targets[start : start + STEPS]}
        losses.append(net.propagate(feed, train=True, outputs=["loss"])["loss"])
        net.backpropagate({"loss": 1 / (ROWS * STEPS)})
        optimizer.step()
    print(f"epoch {epoch}: training loss {np.concatenate(losses).mean():.3f}")

print(lm.LanguageModel(net, vocabulary).sample(length=300, temperature=0.7, seed=0))

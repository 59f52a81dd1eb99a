"""Letters to phones with an attention encoder-decoder, in plain PyTorch. `--fuse` changes two lines.

python examples/attention_decoder.py [cmudict.dict] [--fuse] [--epochs 2]
"""

import argparse
import math
import time
from functools import partial

import torch
from data_sets import LETTERS, error_rate, pronunciations
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import tnn.torch

EDGE = 0  # Pads the letters, and starts and ends the phones.
IGNORED = -100


class DecoderCell(nn.Module):
    def __init__(self, phones, width):
        super().__init__()
        self.embed, self.gru = nn.Embedding(phones, width // 2), nn.GRUCell(width // 2 + width, width)
        self.query, self.score = nn.Linear(width, width), nn.Linear(width, 1, bias=False)
        self.out = nn.Linear(2 * width, phones)

    def forward(self, phone, state, keys, memory, is_padding):
        h, read = state
        h = self.gru(torch.cat([self.embed(phone), read], 1), h)
        scores = self.score(torch.tanh(keys + self.query(h)[:, None]))[:, :, 0]
        weights = scores.masked_fill(is_padding, -math.inf).softmax(1)
        read = torch.bmm(weights[:, None], memory)[:, 0]
        return self.out(torch.cat([h, read], 1)), (h, read)


def loop(cell, xs, state, *context):
    ys = []
    for x in xs:
        y, state = cell(x, state, *context)
        ys.append(y)
    return torch.stack(ys), state


class Model(nn.Module):
    def __init__(self, phones, fuse, width=128):
        super().__init__()
        self.embed, self.key = nn.Embedding(len(LETTERS) + 1, width // 2), nn.Linear(width, width, bias=False)
        encoder = nn.GRU(width // 2, width // 2, batch_first=True, bidirectional=True)
        self.cell = DecoderCell(phones + 1, width)
        self.encoder = tnn.torch.fuse(encoder) if fuse else encoder
        self.decoder = tnn.torch.fuse(self.cell) if fuse else partial(loop, self.cell)

    def encode(self, letters):
        """The decoder's first state, and its context."""
        memory = self.encoder(self.embed(letters))[0]
        return (memory[:, 0], torch.zeros_like(memory[:, 0])), self.key(memory), memory, letters == EDGE

    def loss(self, letters, phones):
        before = torch.cat([torch.full_like(phones[:1], EDGE), phones[:-1].clamp(min=0)])
        logits = self.decoder(before, *self.encode(letters))[0]
        return nn.functional.cross_entropy(logits.flatten(0, 1), phones.flatten(), ignore_index=IGNORED)

    @torch.no_grad()
    def transcribe(self, letters):
        (state, *context), phones = self.encode(letters), [torch.full([len(letters)], EDGE)]
        for _ in range(letters.shape[1] + 6):
            logits, state = self.cell(phones[-1], state, *context)
            phones.append(logits.argmax(1))
        return [row[: [*row, EDGE].index(EDGE)] for row in torch.stack(phones[1:], 1).tolist()]


def batches(pairs, rows=32):
    """Words of like length."""
    pairs = sorted(pairs, key=lambda pair: len(pair[0]))
    for start in range(0, len(pairs), rows):
        words, phones = zip(*pairs[start : start + rows], strict=True)
        letters = torch.tensor([word + [EDGE] * (len(words[-1]) - len(word)) for word in words])
        yield letters, pad_sequence([torch.tensor([*own, EDGE]) for own in phones], padding_value=IGNORED), phones


def train(training, phones, fuse, epochs=2):
    torch.manual_seed(0)
    model, training = Model(phones, fuse), list(batches(training))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, epochs * len(training), pct_start=0.1)
    start = time.perf_counter()
    for epoch in range(1, epochs + 1):
        for number in torch.randperm(len(training)):
            optimizer.zero_grad()
            model.loss(*training[number][:2]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch} ended after {time.perf_counter() - start:.0f} s")
    return model


def phone_error(model, pairs):
    found, expected = [], []
    for letters, _, own in batches(pairs, 512):
        found, expected = found + model.transcribe(letters), expected + list(own)
    return error_rate(found, expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?")
    parser.add_argument("--fuse", action="store_true")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    training, held_out, phones = pronunciations(args.path)
    print(f"held-out phone error {phone_error(train(training, phones, args.fuse, args.epochs), held_out):.2%}")

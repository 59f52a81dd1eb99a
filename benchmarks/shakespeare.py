"""Bits per character and training time, beside the same model and recipe in PyTorch.

    python -m benchmarks.shakespeare tiny_shakespeare.txt

Both train a 2 x 128 LSTM from the same weights on the same chunks, each in a process of its own. The last tenth of the
text is held out, and is scored as one row. Training time includes set-up, and for TNN compiling and checkpoints.
"""

import argparse
import math
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tnn import lm

HIDDEN, ROWS, STEPS, CLIP_NORM = 128, 50, 50, 5.0
RATE, EPOCHS_AT_FULL_RATE, DECAY = 0.005, 3, 0.5


def train_tnn(folder, name, **options):
    recipe = {"batch_size": ROWS, "chunk_size": STEPS, "optimizer": "adam", "lr": RATE, "clip_norm": CLIP_NORM}
    recipe |= {"decay": "fixed", "decay_after": EPOCHS_AT_FULL_RATE, "decay_factor": DECAY}
    return lm.train(
        "lstm_lm", folder / "train.txt", folder / name, vars={"hidden": HIDDEN}, progress=False, **recipe, **options
    )


def with_tnn(folder, epochs):
    started = time.perf_counter()
    model = train_tnn(folder, "run", epochs=epochs)
    seconds = time.perf_counter() - started
    return model.evaluate(folder / "valid.txt").bits_per_token, seconds, model.network.device


def with_torch(folder, epochs):
    import torch
    from torch import nn

    start = train_tnn(folder, "start", max_steps=0, backend="numpy")
    torch.set_flush_denormal(True)
    started, vocab = time.perf_counter(), len(start.vocabulary)
    embed, lstm, out = nn.Embedding(vocab, HIDDEN), nn.LSTM(HIDDEN, HIDDEN, 2), nn.Linear(HIDDEN, vocab)
    params = {"embed.weight": embed.weight, "out.weight": out.weight, "out.bias": out.bias}
    for layer in range(2):
        for ours, theirs in (("weight_ih", "weight_ih"), ("weight_hh", "weight_hh"), ("bias", "bias_ih")):
            params[f"lstm{layer + 1}.{ours}"] = getattr(lstm, f"{theirs}_l{layer}")
        getattr(lstm, f"bias_hh_l{layer}").requires_grad_(False).zero_()  # TNN's LSTM has one bias
    for name, param in params.items():
        param.data.copy_(torch.from_numpy(start.network.params[name]))

    def summed_losses(name, rows, steps):
        ids = torch.from_numpy(start.vocabulary.encode("\n" + (folder / name).read_text(encoding="utf-8"))).long()
        parts = [ids[row * (len(ids) - 1) // rows : (row + 1) * (len(ids) - 1) // rows + 1] for row in range(rows)]
        tokens = nn.utils.rnn.pad_sequence([part[:-1] for part in parts])
        targets = nn.utils.rnn.pad_sequence([part[1:] for part in parts], padding_value=-100)
        state = None
        for x, y in zip(tokens.split(steps), targets.split(steps), strict=True):
            hidden, state = lstm(embed(x), state and tuple(part.detach() for part in state))
            yield nn.functional.cross_entropy(out(hidden).flatten(0, 1), y.flatten(), reduction="sum")

    optimizer = torch.optim.Adam(params.values(), RATE, fused=True)
    for epoch in range(1, epochs + 1):
        optimizer.param_groups[0]["lr"] = RATE * DECAY ** max(0, epoch - EPOCHS_AT_FULL_RATE)
        for loss in summed_losses("train.txt", ROWS, STEPS):
            optimizer.zero_grad()
            (loss / (ROWS * STEPS)).backward()
            nn.utils.clip_grad_norm_(params.values(), CLIP_NORM)
            optimizer.step()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        nats = sum(loss.item() for loss in summed_losses("valid.txt", 1, 1024))
    characters = len((folder / "valid.txt").read_text(encoding="utf-8"))
    return nats / characters / math.log(2), seconds, f"{torch.__version__}, {torch.get_num_threads()} threads"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")
    cut = len(text) * 9 // 10
    print(f"{args.epochs} epochs of {cut:,} characters; {len(text) - cut:,} held out\n")
    print("| Engine | Bits per character | Training time | On |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.txt").write_text(text[:cut], encoding="utf-8")
        Path(scratch, "valid.txt").write_text(text[cut:], encoding="utf-8")
        for name, engine in (("TNN", with_tnn), ("PyTorch", with_torch)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                bits, seconds, where = process.submit(engine, Path(scratch), args.epochs).result()
            print(f"| {name} | {bits:.3f} | {seconds:.1f} s | {where} |", flush=True)


if __name__ == "__main__":
    main()

"""The examples' training runs on real data, beside PyTorch. The two runs take turns of a second each.

    python -m benchmarks.whole_runs digits|phones|attention|liquid [PATH]

`digits` and `phones` are examples/speech.py, against the same weights, batches and recipe with packed sequences.
`attention` is examples/attention_decoder.py, with `fuse` and without. `liquid` classifies the spoken digits by the
`CfC` of the package ncps, with `fuse_loops` and without. Times include checking the data, and compiling as on a machine
that has run TNN but not this network.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tnn
from benchmarks.race import race_to_the_end
from tnn._fit.batching import Batches
from tnn._fit.data_set import DataSet
from tnn._fit.settings import FitSettings

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import speech
from data_sets import error_rate, spoken_digits


def with_tnn(name, path):
    task = getattr(speech, name)(path)
    with tempfile.TemporaryDirectory() as folder:
        yield
        config = tnn.load_config("speech_recogniser", **task.variables)
        net = tnn.fit(config, task.training, folder, progress=False, **task.recipe)
        yield
    yield speech.label_error(net, task.held_out)


def with_pytorch(name, path):
    import torch
    from torch import nn
    from torch.nn.utils import rnn

    torch.set_flush_denormal(True)
    task = getattr(speech, name)(path)
    settings = FitSettings.for_new_run({}, task.recipe)
    net = tnn.Network(tnn.load_config("speech_recogniser", **task.variables), backend="numpy")
    batches = Batches(DataSet("train", task.training, net, net.inputs), net, settings)
    steps = [pieces[:, 0].tolist() for epoch in range(settings.epochs) for pieces in batches.lay_out(epoch)]

    symbols = task.variables.get("symbols")
    front = nn.Embedding(symbols, 64) if symbols else nn.Conv1d(13, 64, 5, stride=3, padding=2)
    lstm, out = nn.LSTM(64, 128, 2, bidirectional=True), nn.Linear(256, task.variables["classes"])
    model = nn.ModuleDict({"front" if symbols else "conv": front, "out": out})
    model.load_state_dict({key: torch.tensor(net.params[key]) for key in model.state_dict()})
    for key, parameter in lstm.named_parameters():
        own, _, place = key.replace("bias_ih", "bias").partition("_l")
        layer = f"{'backward' if 'reverse' in place else 'forward'}{int(place[0]) + 1}"
        parameter.requires_grad_(own != "bias_hh")  # TNN's LSTM has one bias.
        parameter.data[:] = torch.tensor(net.params.get(f"{layer}.{own}", 0.0))
    parameters = [own for own in (*model.parameters(), *lstm.parameters()) if own.requires_grad]

    def logits_of(sequences):
        lengths = torch.tensor([len(own["features"]) for own in sequences])
        x = rnn.pad_sequence([torch.from_numpy(own["features"]) for own in sequences])
        x, lengths = (
            (front(x), lengths) if symbols else (front(x.permute(1, 2, 0)).relu().permute(2, 0, 1), (lengths + 2) // 3)
        )
        packed = lstm(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(packed._replace(data=out(packed.data).log_softmax(1)))

    optimizer, warmup = torch.optim.AdamW(parameters, fused=True), settings.warmup
    yield
    for step, numbers in enumerate(steps):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (len(steps) - warmup))) / 2
        optimizer.param_groups[0]["lr"] = settings.lr * ((step + 1) / warmup if step < warmup else cosine)
        sequences = [task.training[number] for number in numbers]
        (scores, lengths), labels = logits_of(sequences), [own["labels"] for own in sequences]
        joined, counts = torch.tensor([label for own in labels for label in own]), torch.tensor([*map(len, labels)])
        optimizer.zero_grad()
        loss = nn.functional.ctc_loss(scores, joined, lengths, counts, reduction="sum", zero_infinity=True)
        (loss / len(numbers)).backward()
        nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
        optimizer.step()
    yield
    with torch.no_grad():
        scores, lengths = logits_of(task.held_out)
    found = [tnn.decode.ctc_greedy(scores[:length, row].numpy()) for row, length in enumerate(lengths)]
    yield error_rate(found, [own["labels"] for own in task.held_out])


def with_attention(fuse, path):
    import attention_decoder
    import torch

    torch.set_flush_denormal(True)
    training, held_out, phones = attention_decoder.pronunciations(path)
    yield
    model = attention_decoder.train(training, phones, fuse)
    yield
    yield attention_decoder.phone_error(model, held_out)


def with_a_liquid_network(fuse, path, epochs=30):
    import torch
    from ncps.torch import CfC
    from torch import nn

    import tnn.torch

    def logits_of(pairs):
        lengths = torch.tensor([[len(frames)] for frames, _ in pairs])
        x = nn.utils.rnn.pad_sequence([torch.from_numpy(frames) for frames, _ in pairs], batch_first=True)
        shares = (torch.arange(x.shape[1]) < lengths) / lengths
        return out((liquid(x)[0] * shares[..., None]).sum(1)), torch.tensor([digit for _, digit in pairs])

    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    (training, held_out, _), liquid, out = spoken_digits(path), CfC(13, 64), nn.Linear(64, 10)
    steps = [own.tolist() for _ in range(epochs) for own in torch.randperm(len(training)).split(32)]
    optimizer = torch.optim.AdamW([*liquid.parameters(), *out.parameters()], lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
    yield
    liquid = tnn.torch.fuse_loops(liquid, strict=True) if fuse else liquid
    for numbers in steps:
        optimizer.zero_grad()
        nn.functional.cross_entropy(*logits_of([training[number] for number in numbers])).backward()
        optimizer.step()
        schedule.step()
    yield
    with torch.no_grad():
        logits, digits = logits_of(held_out)
    yield (logits.argmax(1) != digits).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["digits", "phones", "attention", "liquid"])
    parser.add_argument("path", nargs="?")
    args = parser.parse_args()
    runs = {"TNN": (with_tnn, args.task, args.path), "PyTorch": (with_pytorch, args.task, args.path)}
    if run := {"attention": with_attention, "liquid": with_a_liquid_network}.get(args.task):
        runs = {"Fused": (run, True, args.path), "Plain loop": (run, False, args.path)}
    with tempfile.TemporaryDirectory() as os.environ["TNN_CACHE_DIR"]:
        subprocess.run([sys.executable, "-m", "tnn", "devices"], capture_output=True, check=True)
        results = race_to_the_end(runs)
    print("| Run | Held-out error | Training time |\n|---|---|---|")
    for label, (seconds, error) in results.items():
        print(f"| {label} | {error:.2%} | {seconds:.0f} s |")


if __name__ == "__main__":
    main()

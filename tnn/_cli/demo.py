"""`tnn demo`."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

from tnn import lm
from tnn._cli.language_models import print_text
from tnn._cli.options import add_device_arguments
from tnn._errors import TNNError

HELP = "Train a two-layer LSTM on the Python language reference, and sample from it."
EXAMPLE = "tnn demo\ntnn demo --max-steps 100 --out runs/demo"

_RECIPE: dict[str, Any] = {"epochs": 5, "chunk_size": 32, "lr": 0.008, "decay": "fixed", "decay_after": 3}
_SHORT_RUN = 1000  # steps; about three epochs
_HELD_OUT = 20  # one paragraph in this many


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-steps", type=int, metavar="N", help="stop early, after this many updates")
    parser.add_argument("--out", metavar="DIR", help="keep the model in this folder")
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    print("Training configs/lstm_lm.lua on the Python language reference, one character at a time.", flush=True)
    with tempfile.TemporaryDirectory(prefix="tnn-demo-") as scratch:
        train, valid = Path(scratch, "train.txt"), Path(scratch, "valid.txt")
        for path, text in zip((train, valid), reference_text(), strict=True):
            path.write_text(text, encoding="utf-8")
        options = {"max_steps": args.max_steps, "backend": args.backend, "device": args.device}
        if args.max_steps is not None and args.max_steps < _SHORT_RUN:
            options["valid_every"] = max(1, math.ceil(args.max_steps / 3))  # so that a short run shows it falling too
        model = lm.train("lstm_lm", train, args.out or Path(scratch, "run"), valid=valid, **_RECIPE, **options)
    prompt = "The "
    print("\nA sample:\n")
    print_text(prompt + model.sample(prompt, 500, temperature=0.6, seed=0))
    print("\nOn your own text: tnn train lstm_lm --train train.txt --valid valid.txt --out runs/first")


def reference_text() -> tuple[str, str]:
    """Training and validation text, from the topics of Python's help()."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise TNNError(
            "This Python lacks pydoc_data, which holds the demo's text. Use `tnn train` on a file."
        ) from None
    # Topics quote one another, and a paragraph that was in both texts would flatter the model.
    paragraphs = dict.fromkeys(part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    numbered = list(enumerate((paragraph + "\n\n" for paragraph in paragraphs if paragraph.strip()), 1))
    return (
        "".join(paragraph for number, paragraph in numbered if number % _HELD_OUT),
        "".join(paragraph for number, paragraph in numbered if not number % _HELD_OUT),
    )

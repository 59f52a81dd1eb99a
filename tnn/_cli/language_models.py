"""What the commands for language models share: opening one, and printing its text."""

import argparse
import re
import sys

from tnn import lm
from tnn._errors import printable


def language_model_from(args: argparse.Namespace) -> lm.LanguageModel:
    """MODEL at the least sizes, since scoring and sampling choose their own."""
    return lm.load(
        args.model, batch_size=1, chunk_size=1, weights=args.weights, backend=args.backend, device=args.device
    )


def print_text(text: str | bytes) -> None:
    """Tokens and ids come from files, and must not drive a terminal. A file or a pipe gets them as they are."""
    if isinstance(text, bytes):
        if hasattr(sys.stdout, "buffer") and not sys.stdout.isatty():
            sys.stdout.buffer.write(text + b"\n")
            return
        text = text.decode(errors="backslashreplace")
    print(re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text) if sys.stdout.isatty() else text)

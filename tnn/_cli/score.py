"""`tnn score`."""

import argparse
import json
import sys
from dataclasses import asdict

from tnn import lm
from tnn._cli.options import add_device_arguments, add_encoding_argument, add_model_argument
from tnn.lm._text import read_lines

HELP = "Print each line's log-probability under a language model, in order."
EXAMPLE = "tnn score runs/first/best.safetensors nbest.txt | paste - nbest.txt | sort -gr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("file", metavar="FILE", help="one sentence a line; - for standard input")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with each line's counts of tokens")
    add_encoding_argument(parser)
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model = lm.load(args.model, batch_size=1, chunk_size=1, backend=args.backend, device=args.device)
    scores = model.score(read_lines(args.file, args.encoding))
    if unknown := sum(score.unknown for score in scores):
        tokens = sum(score.tokens for score in scores)
        print(f"{unknown:,} of {tokens:,} tokens were scored as the unknown token.", file=sys.stderr)
    if args.json:
        print(json.dumps([asdict(score) for score in scores]))
        return
    for score in scores:
        print(f"{score.log_probability:.6f}")

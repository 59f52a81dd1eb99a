"""`tnn eval`."""

import argparse
import json
import sys

from tnn._cli.language_models import language_model_from
from tnn._cli.options import add_device_arguments, add_encoding_argument, add_model_argument, add_weights_argument
from tnn.lm._corpus import Corpus
from tnn.lm._scoring import SENTENCE_ROWS
from tnn.lm._settings import RULES, UNIT_NAMES

HELP = "Measure a language model's perplexity on a text."
EXAMPLE = "tnn eval runs/first/best.safetensors test.txt --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "file", nargs="+", metavar="FILE", help="files, folders or archives, as one text; - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--batching", choices=RULES["batching"].choices, help="default: as the model was trained")
    parser.add_argument("--chunk-size", type=int, metavar="T", help="changes only speed and memory (default: long)")
    parser.add_argument("--batch-size", type=int, default=SENTENCE_ROWS, metavar="B", help="likewise; for sentences")
    add_encoding_argument(parser)
    add_weights_argument(parser)
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model = language_model_from(args)
    corpus = Corpus(args.file)
    score = model.evaluate(
        corpus,
        batching=args.batching,
        batch_size=args.batch_size,
        chunk_size=args.chunk_size,
        encoding=args.encoding,
    )
    result = {"tokens": score.tokens, "unknown": score.unknown, "loss": score.loss, "perplexity": score.perplexity}
    if model.vocabulary.unit != "word":
        result[f"bits_per_{UNIT_NAMES[model.vocabulary.unit]}"] = score.bits_per_token
    if origin := corpus.origin():
        print(f"Read {origin} as one text.", file=sys.stderr)
    if args.json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        print(f"{name.replace('_', ' '):20}{value:{',' if isinstance(value, int) else '.6g'}}")

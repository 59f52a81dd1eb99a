"""`tnn eval`."""

import argparse
import json

from tnn import lm
from tnn._cli.options import add_device_arguments, add_encoding_argument, add_model_argument
from tnn.lm._scoring import SENTENCE_ROWS
from tnn.lm._settings import RULES

HELP = "Measure a language model's perplexity on a text file."
EXAMPLE = "tnn eval runs/first/best.safetensors test.txt --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("file", metavar="FILE", help="the text; - for standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--batching", choices=RULES["batching"].choices, help="default: as the model was trained")
    parser.add_argument("--chunk-size", type=int, metavar="T", help="changes only speed and memory (default: long)")
    parser.add_argument("--batch-size", type=int, default=SENTENCE_ROWS, metavar="B", help="likewise; for sentences")
    add_encoding_argument(parser)
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model = lm.load(args.model, batch_size=1, chunk_size=1, backend=args.backend, device=args.device)
    score = model.evaluate(
        args.file,
        batching=args.batching,
        batch_size=args.batch_size,
        chunk_size=args.chunk_size,
        encoding=args.encoding,
    )
    result = {"tokens": score.tokens, "unknown": score.unknown, "loss": score.loss, "perplexity": score.perplexity}
    if model.vocabulary.unit == "char":
        result["bits_per_character"] = score.bits_per_token
    if args.json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        print(f"{name.replace('_', ' '):20}{value:{',' if isinstance(value, int) else '.6g'}}")

"""`tnn score`."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from tnn._cli.language_models import language_model_from, print_text
from tnn._cli.options import add_device_arguments, add_encoding_argument, add_model_argument, add_weights_argument
from tnn.lm._corpus import Corpus
from tnn.lm._text import read_lines

HELP = "Print each line's log-probability under a language model, in order."
EXAMPLE = """tnn score runs/first/best.safetensors nbest.txt | paste - nbest.txt | sort -gr
tnn score runs/first/best.safetensors nbest-with-ids.txt --ids --per-token"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("file", metavar="FILE", help="one sentence a line; - for standard input")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with each line's counts of tokens")
    parser.add_argument("--ids", action="store_true", help="each line starts with an id: print it, and score the rest")
    parser.add_argument("--per-token", action="store_true", help="add each token's log-probability, the end token last")
    add_encoding_argument(parser)
    add_weights_argument(parser)
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model = language_model_from(args)
    is_bytes = model.vocabulary.unit == "byte"
    lines: list[Any] = read_lines(Corpus(args.file), model.vocabulary.unit, args.encoding)
    if is_bytes:
        lines = [line.encode("latin-1") for line in lines]
    else:
        _note_carriage_returns(lines)
    results: list[dict[str, Any]] = [{} for _ in lines]
    if args.ids:
        for number, line in enumerate(lines):
            results[number]["id"], lines[number] = _split_id(line)
    for result, (score, by_token) in zip(results, model._score_lines(lines), strict=True):
        result |= asdict(score) | ({"token_log_probabilities": by_token.tolist()} if args.per_token else {})
    if unknown := sum(result["unknown"] for result in results):
        tokens = sum(result["tokens"] for result in results)
        print(f"{unknown:,} of {tokens:,} tokens were scored as the unknown token.", file=sys.stderr)
    if args.json:
        print(json.dumps(results))
        return
    for columns in map(_columns, results):
        print_text(columns.encode(errors="surrogateescape") if is_bytes else columns)


def _split_id(line: str | bytes) -> tuple[str, str | bytes]:
    """The first field, and what follows the white space after it. Either may be empty."""
    fields: list[Any] = [*line.split(maxsplit=1), line[:0], line[:0]]
    return fields[0].decode(errors="surrogateescape") if isinstance(line, bytes) else fields[0], fields[1]


def _columns(result: dict[str, Any]) -> str:
    columns = [result["id"]] if "id" in result else []
    columns.append(f"{result['log_probability']:.6f}")
    if "token_log_probabilities" in result:
        columns.append(" ".join(f"{value:.6f}" for value in result["token_log_probabilities"]))
    return "\t".join(columns)


def _note_carriage_returns(lines: list[str]) -> None:
    if numbers := [number for number, line in enumerate(lines, 1) if "\r" in line.strip("\r")]:
        others = f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
        print(
            f"Carriage returns within line {numbers[0]}{others} were read as spaces. "
            "If they are line ends, convert them first: tr '\\r' '\\n'",
            file=sys.stderr,
        )

"""`tnn sample`."""

import argparse
import os
import sys

from tnn._cli.language_models import language_model_from, print_text
from tnn._cli.options import add_device_arguments, add_model_argument, add_weights_argument

HELP = "Generate text from a language model."
EXAMPLE = 'tnn sample runs/first/best.safetensors --prompt "It is a truth" --temperature 0.8 --seed 1'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to go on from")
    parser.add_argument("--length", type=int, default=200, metavar="N", help="tokens to generate (default: 200)")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="X", help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw only from the K likeliest tokens")
    parser.add_argument("--beam", type=int, metavar="N", help="search for the likeliest text with N hypotheses")
    parser.add_argument("--seed", type=int, metavar="S", help="to repeat a sample (default: a new one each time)")
    add_weights_argument(parser)
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model = language_model_from(args)
    prompt = os.fsencode(args.prompt) if model.vocabulary.unit == "byte" else args.prompt
    text = model.sample(
        prompt, args.length, temperature=args.temperature, top_k=args.top_k, seed=args.seed, beam=args.beam
    )
    ids = model.vocabulary.encode(prompt)
    if unknown := (ids == model.vocabulary._unknown_id).sum():
        print(f"{unknown} of the prompt's {len(ids)} tokens were read as the unknown token.", file=sys.stderr)
    print_text(prompt + text)

"""`tnn check`: test a config's network."""

import argparse

from tnn._check import check
from tnn._cli.options import add_config_arguments, add_device_arguments, config_from, names_a_model
from tnn._load import load

HELP = "Test a config's gradients, schedules, kernels and chunking. The exit status is 1 if a check fails."
EXAMPLE = "tnn check slstm --set hidden=32\ntnn check mine.lua --plugin my_layers.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--batch-size", type=int, metavar="B", help="rows of made-up data (default: 4)")
    parser.add_argument(
        "--chunk-size", type=int, metavar="T", help="its steps (default: 16, and more for long offsets)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="for the data and parameters (default: 0)")
    add_device_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("batch_size", "chunk_size", "seed", "backend", "device")}
    report = check(load(args.config, backend="numpy") if names_a_model(args) else config_from(args), **options)
    print(report)
    return 0 if report.ok else 1

"""`tnn train`."""

import argparse
from itertools import chain

from tnn import lm
from tnn._cli.options import add_config_arguments, add_device_arguments, add_encoding_argument
from tnn._training.wording import flag
from tnn.lm._settings import RULES, TextSettings

HELP = "Train a language model on text."
EXAMPLE = """tnn train lstm_lm --train train.txt --valid valid.txt --out runs/first --set hidden=256 --epochs 5
tnn train lstm_lm --train books/ extra.txt.gz --out runs/bytes --unit byte
mpiexec -n 2 tnn train ptb_small --train train.txt --valid valid.txt --out runs/ptb"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "a .lua file, a shipped config's name, or a .safetensors model to train further")
    for name, purpose in (("--train", "learn from"), ("--valid", "validate on")):
        help = f"the text to {purpose}: files, folders or archives, read in this order (may be repeated)"
        parser.add_argument(name, required=name == "--train", action="append", nargs="+", metavar="FILE", help=help)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for checkpoints and metrics")
    parser.add_argument("--resume", action="store_true", help="go on with the run in DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    add_encoding_argument(parser)
    add_device_arguments(parser)
    group = parser.add_argument_group(
        "settings", "Each overrides the config's train table, which overrides the default."
    )
    for name, rule in RULES.items():
        default = getattr(TextSettings, name)
        group.add_argument(
            flag(name),
            type=rule.kind,
            choices=rule.choices or None,
            metavar={int: "N", float: "X"}.get(rule.kind),
            help=rule.help + ("" if default is None else f" (default: {default})"),
        )


def run(args: argparse.Namespace) -> None:
    train, valid = list(chain(*args.train)), args.valid and list(chain(*args.valid))
    options = {name: getattr(args, name) for name in ("resume", "overwrite", "encoding", "backend", "device", *RULES)}
    lm.train(args.config, train, args.out, valid=valid, vars=dict(args.set), **options)

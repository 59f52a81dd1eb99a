"""`tnn train`."""

import argparse

from tnn import lm
from tnn._cli.options import add_config_arguments, add_device_arguments, add_encoding_argument
from tnn.lm._settings import RULES, Settings, flag

HELP = "Train a language model on a text file."
EXAMPLE = """tnn train lstm_lm --train train.txt --valid valid.txt --out runs/first --set hidden=256 --epochs 5
mpiexec -n 2 tnn train ptb_small --train train.txt --valid valid.txt --out runs/ptb"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "a .lua file, a shipped config's name, or a .safetensors model to train further")
    parser.add_argument("--train", required=True, metavar="FILE", help="the text to learn from; it may be gzipped")
    parser.add_argument("--valid", metavar="FILE", help="the text to validate on")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for checkpoints and metrics")
    parser.add_argument("--resume", action="store_true", help="go on with the run in DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    add_encoding_argument(parser)
    add_device_arguments(parser)
    group = parser.add_argument_group(
        "settings", "Each overrides the config's train table, which overrides the default."
    )
    for name, rule in RULES.items():
        default = getattr(Settings, name)
        group.add_argument(
            flag(name),
            type=rule.kind,
            choices=rule.choices or None,
            metavar={int: "N", float: "X"}.get(rule.kind),
            help=rule.help + ("" if default is None else f" (default: {default})"),
        )


def run(args: argparse.Namespace) -> None:
    options = ("valid", "resume", "overwrite", "encoding", "backend", "device", *RULES)
    lm.train(args.config, args.train, args.out, vars=dict(args.set), **{name: getattr(args, name) for name in options})

"""`tnn explain`: show what TNN makes of a config."""

import argparse
import sys
from pathlib import Path
from typing import Any

from tnn._cli.options import add_config_arguments, add_device_arguments, config_from, names_a_model
from tnn._engine import BaseNetwork, model_of, plan_for
from tnn._errors import printable
from tnn._explain.pictures import CannotDraw, draw
from tnn._explain.profile import profile
from tnn._explain.text import describe, list_plan
from tnn._load import load
from tnn._made_up import VOCAB
from tnn._plan import PASSES
from tnn._training.wording import flag

HELP = "Show a config's widths, parameters, loops, margins, memory and schedule."
EXAMPLE = """tnn explain lstm_lm --set hidden=256 --pictures pictures
tnn explain wired_lstm --profile --batch-size 50 --chunk-size 50"""

_SIZES = {"batch_size": 32, "chunk_size": 50}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    for (name, size), letter in zip(_SIZES.items(), "BT", strict=True):
        parser.add_argument(
            flag(name), type=int, metavar=letter, help=f"default: a model's own, the config's train.{name}, or {size}"
        )
    parser.add_argument("--pictures", type=Path, metavar="DIR", help="draw graph.png and unrolled.png there")
    parser.add_argument("--plan", action="store_true", help="also print the whole plan: every store and command")
    parser.add_argument("--profile", action="store_true", help="also run the plan, and time each command")
    parser.add_argument("--inference", action="store_true", help="show the plan for inference, not for training")
    parser.add_argument("--schedule", choices=["fused", "dfs"], default="fused", help="default: fused")
    parser.add_argument(
        "--disable", action="append", default=[], metavar="PASS", help=f"switch a pass off: {', '.join(PASSES)}"
    )
    add_device_arguments(parser)


def _network(args: argparse.Namespace) -> tuple[BaseNetwork, str]:
    """With its title."""
    options = {
        name: getattr(args, name) for name in (*_SIZES, "schedule", "disable") if getattr(args, name) is not None
    }
    # Only a profile needs the device, which takes a while to open.
    options |= {"backend": args.backend, "device": args.device} if args.profile else {"backend": "numpy"}
    if names_a_model(args):
        return load(args.config, **options), args.config
    config = config_from(args)
    defaults = _SIZES | config["train"] if isinstance(config.get("train"), dict) else _SIZES
    assumed = "vocab" in config.vars_read and "vocab" not in dict(args.set)
    sizes: dict[str, Any] = {name: defaults[name] for name in _SIZES}
    return BaseNetwork(config, **sizes | options), config.origin + f" (vocab={VOCAB})" * assumed


def run(args: argparse.Namespace) -> None:
    (net, title), train = _network(args), not args.inference
    print(describe(net, title, train), flush=True)
    if args.plan:
        print("\n" + list_plan(plan_for(net, train)))
    if args.profile:
        print(f"\nOn {printable(net.device)}", flush=True)
        print(profile(net, train=train))
    if args.pictures:
        try:
            note = "Drew " + " and ".join(map(str, draw(model_of(net).wiring, args.pictures))) + "."
        except CannotDraw as error:
            note = str(error)
    else:
        note = "Add --pictures DIR to draw the graph."
    print("\n" + printable(note), file=sys.stderr)

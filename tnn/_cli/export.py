"""`tnn export`: write a model as ONNX, or as plain C."""

import argparse
import os
import sys

from tnn._cli.options import add_model_argument, add_weights_argument
from tnn._errors import TNNError, printable
from tnn._load import load
from tnn.interop._c_export import export_c
from tnn.interop._onnx_export import export_onnx

HELP = "Write a model as ONNX, or as plain C."
EXAMPLE = "tnn export run/best.safetensors model.onnx --streaming"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "out", metavar="OUT", help="the file to write: NAME.onnx, or NAME.c, which gets NAME.h beside it"
    )
    parser.add_argument("--flags", action="store_true", help="add the flags as an input, for padded or packed rows")
    parser.add_argument("--streaming", action="store_true", help="add the carried state as inputs and outputs")
    parser.add_argument(
        "--output",
        action="append",
        metavar="PORT",
        help="an output to export (may be repeated; default: all that depend on no loss)",
    )
    parser.add_argument(
        "--lookahead",
        type=int,
        metavar="R",
        help="with --streaming, the steps that a call sees ahead, for a backward loop. "
        "With fewer than the model reads ahead, its outputs change",
    )
    add_weights_argument(parser)


def run(args: argparse.Namespace) -> None:
    options = {} if args.lookahead is None else {"lookahead": args.lookahead}
    net = load(args.model, backend="numpy", batch_size=1, **options)
    if os.path.exists(args.out) and os.path.samefile(args.model, args.out):
        raise TNNError(f"{printable(args.out)} is the model itself. Give the export another name.")
    by_text = {str(key): key for key in net.outputs}
    outputs = args.output and [by_text.get(text, text) for text in args.output]
    if args.out.endswith((".c", ".h")):
        if args.flags:
            raise TNNError("--flags is for ONNX. In C, each sequence begins with a reset.")
        return export_c(net, args.out, outputs, args.weights)
    if args.weights != "float32":
        raise TNNError(f"--weights {args.weights} is for C. Name the file NAME.c, or leave that option out.")
    export_onnx(net, args.out, flags=args.flags, streaming=args.streaming, outputs=outputs)
    print(f"Wrote {printable(args.out)} ({os.path.getsize(args.out):,} bytes).", file=sys.stderr)

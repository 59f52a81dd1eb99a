"""Time TNN beside its peers, and print Markdown tables. With no suite named, all run, in about an hour."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys

from benchmarks import overheads, peak
from benchmarks.blocks import BLOCKS, LONG
from benchmarks.race import check_agreement, race
from benchmarks.workloads import APPLIED_CELLS, CELLS, INFERENCE, LARGE, MODELS, SWEEP, TRAINING

ENGINES = {"tnn": "TNN", "torch": "PyTorch", "jax": "JAX", "onnxruntime": "onnxruntime"}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def milliseconds(result):
    return f"{result.seconds * 1e3:.{1 if result.seconds > 0.01 else 3}f}"


def megabytes(result):
    return f"{result.peak_bytes / 1e6:.0f}"


def compare(args, title, task, workloads, engines, seconds):
    workloads = {name: work for name, work in workloads.items() if not args.only or name in args.only}
    engines = [engine for engine in engines if engine in args.engines]
    if not workloads or not engines:
        return
    names = [ENGINES[engine] for engine in engines]
    times, peaks = [f"{name} ms" for name in names], [f"{name} peak MB" for name in names]
    columns = map(str.title, next(iter(workloads.values()))._fields)
    best = peak.peak() if task == "train" and "tnn" in engines and not args.gpu else None
    heading(title, "Workload", *columns, *times, "Faster peer / TNN", *["Share of peak"] * bool(best), *peaks)
    for name, work in workloads.items():
        entries = {engine: (engine, work) for engine in engines}
        results = race(task, entries, rounds=args.rounds, seconds=args.seconds or seconds, gpu=args.gpu)
        if not results:
            return
        check_agreement(name, results)
        peers = [result.seconds for engine, result in results.items() if engine != "tnn"]
        ratio = f"{min(peers) / results['tnn'].seconds:.2f}" if peers and "tnn" in results else "-"
        times, peaks = (
            [show(results[engine]) if engine in results else "-" for engine in engines]
            for show in (milliseconds, megabytes)
        )
        share = [f"{peak.operations(work) / results['tnn'].seconds / best:.0%}"] if best else []
        row(name, *work, *times, ratio, *share, *peaks)
    print("\n" + "; ".join(f"{ENGINES[engine]}: {result.description}" for engine, result in results.items()))
    if best:
        print(f"Peak: {best / 1e9:.0f} GFLOP/s")


def train(args):
    compare(args, "One training step", "train", TRAINING, ["tnn", "torch", "jax"], seconds=0.4)


def sweep(args):
    compare(args, "Awkward sizes and other wirings", "train", SWEEP, ["tnn", "torch", "jax"], seconds=0.15)


def inference(args):
    compare(args, "Inference with two layers", "infer", INFERENCE, ["tnn", "onnxruntime"], seconds=0.2)


def small(args):
    heading("Small weights", "Rows", "Engine", "Weights", "ms", "Our float32 / it", "Largest difference")
    forms = {"tnn": ["float32", "bfloat16", "int8"], "onnxruntime": ["float32", "int8"]}
    for work in (work for name, work in LARGE.items() if name in (args.only or LARGE)):
        entries = {f"{own} {call}": (own, work._replace(call=call)) for own in forms for call in forms[own]}
        results = race("infer", entries, rounds=args.rounds, seconds=args.seconds or 0.4)
        whole = results["tnn float32"]
        for label, result in results.items():
            error = abs(result.first_results - whole.first_results).max() / abs(whole.first_results).max()
            ratio = whole.seconds / result.seconds
            row(work.rows, *label.split(), milliseconds(result), f"{ratio:.2f}", f"{error:.1e}")


def blocks(args):
    loops = {"PyTorch eager": ("torch", "loop"), "torch.compile": ("torch", "compiled"), "JAX": ("jax", "loop")}
    forms = {"TNN": ("tnn", "loop"), **loops, "Derived form": ("torch", "derived")}
    times, ratios = (f"{name} ms" for name in forms), ("Fastest loop / TNN", "Derived form / TNN")
    heading("Blocks with a matrix for their state", "Block", "Width", "Rows", "Steps", *times, *ratios)
    for name, work in BLOCKS.items():
        entries = {
            label: (f"{engine}_blocks", work._replace(form=form))
            for label, (engine, form) in forms.items()
            if engine in args.engines and (form, name) != ("derived", "delta") and name in (args.only or BLOCKS)
        }
        if results := race("train", entries, rounds=args.rounds, seconds=args.seconds or 0.5, gpu=args.gpu):
            check_agreement(name, results)
            peers = ([results[label].seconds for label in own if label in results] for own in (loops, ["Derived form"]))
            ratios = (f"{min(own) / results['TNN'].seconds:.2f}" if own and "TNN" in results else "-" for own in peers)
            row(*work[:4], *(milliseconds(results[label]) if label in results else "-" for label in forms), *ratios)


def fuse(args):
    forms = {"Fused": "fused", "Eager": "eager", "torch.compile": "compiled"}
    times, ratios = (f"{name} ms" for name in (*forms, "Hoisted")), ("Faster loop / fused", "Hoisted / fused")
    heading("PyTorch cells", "Cell", "Width", "Rows", "Steps", *times, *ratios)
    for name, work in (cells := CELLS | APPLIED_CELLS).items():
        if name in (args.only or cells):
            entries = {label: ("tnn_in_torch", work._replace(form=form)) for label, form in forms.items()}
            if name in BLOCKS:  # The fastest peer of the suite `blocks`, which has weights of its own.
                entries["Hoisted"] = "torch_blocks", BLOCKS[name]._replace(form="compiled")
            results = race("train", entries, rounds=args.rounds, seconds=args.seconds or 0.4)
            hoisted = results.pop("Hoisted", None)
            if name != "world_model":  # Each engine has its own draws.
                check_agreement(name, results)
            fused, *loops = (result.seconds for result in results.values())
            own = (milliseconds(hoisted), f"{hoisted.seconds / fused:.2f}") if hoisted else ("-", "-")
            row(name, *work[1:4], *map(milliseconds, results.values()), own[0], f"{min(loops) / fused:.2f}", own[1])


def loops(args):
    forms = {"Fused": "fused", "Plain": "plain"} | ({"torch.compile": "compiled"} if args.compile else {})
    columns = (f"{name} {unit}" for unit in ("ms", "first s", "peak MB") for name in forms)
    heading("Published models under fuse_loops", "Model", "Rows", "Steps", "Plain / fused", *columns)
    for name, work in MODELS.items():
        if name in (args.only or MODELS):
            entries = {label: ("published_models", work._replace(form=form)) for label, form in forms.items()}
            if results := race("train", entries, rounds=args.rounds, seconds=args.seconds or 0.5):
                check_agreement(name, {label: results[label] for label in ("Fused", "Plain")})
                shows = milliseconds, lambda result: result.description, megabytes
                ratio = f"{results['Plain'].seconds / results['Fused'].seconds:.2f}"
                row(*work[:3], ratio, *(show(result) for show in shows for result in results.values()))


def long(args):
    heading(f"One Mamba block, {LONG.width} wide", "Task", "Rows", "Steps", "ms", "Planned MB", "Peak MB")
    for task, times in itertools.product(("train", "infer"), (1, 10)):
        work = LONG._replace(steps=times * LONG.steps)
        (result,) = race(
            task, {task: ("tnn_blocks", work)}, rounds=min(args.rounds, 3), seconds=0, gpu=args.gpu
        ).values()
        planned = overheads.planned_bytes(work, task == "train")
        row(task, work.rows, work.steps, milliseconds(result), f"{planned / 1e6:.0f}", megabytes(result))


def length(args):
    heading("Ten times the steps", "Workload", "Steps", "ms", "Times as long", "Peak MB")
    for name in [name for name in args.only or ["char"] if name in TRAINING | SWEEP]:
        work = (TRAINING | SWEEP)[name]
        entries = {times * work.steps: ("tnn", work._replace(steps=times * work.steps)) for times in (1, 5, 10)}
        results = race("train", entries, rounds=args.rounds, seconds=args.seconds or 0.3, gpu=args.gpu)
        for steps, result in results.items():
            ratio = result.seconds / results[work.steps].seconds
            row(name, steps, milliseconds(result), f"{ratio:.1f}", megabytes(result))


def crowded(args):
    heading("Beside one other busy process", "Workload", "Alone ms", "Beside it ms", "Times as long")
    for name in [name for name in args.only or ["char", "single", "1x1"] if name in TRAINING | SWEEP | INFERENCE]:
        task, entries = "infer" if name in INFERENCE else "train", {name: ("tnn", (TRAINING | SWEEP | INFERENCE)[name])}
        means = []
        for script in "", "while True: pass":
            with subprocess.Popen([sys.executable, "-c", script]) as other:
                try:
                    (result,) = race(task, entries, rounds=args.rounds, seconds=args.seconds or 0.5).values()
                finally:
                    other.kill()
            means.append(statistics.mean(itertools.chain(*result.turns)))  # A median would hide the waits.
        row(name, *(f"{mean * 1e3:.3f}" for mean in means), f"{means[1] / means[0]:.2f}")


def startup(args):
    heading("From `import tnn` to the end of the first training step", "Case", "Seconds")
    for case, seconds in (overheads.start_up(args.rounds) | overheads.own_cells() | overheads.fused_cells()).items():
        row(case, f"{seconds:.2f}")


def planning(args):
    heading("From a table to its training plan", "Schedule", "Layers", "Steps", "Seconds")
    for case in overheads.PLANNING:
        row(*case, f"{statistics.median(overheads.planning(*case) for _ in range(min(args.rounds, 3))):.2f}")


SUITES = {
    suite.__name__: suite
    for suite in (train, sweep, inference, small, blocks, fuse, loops, long, length, crowded, startup, planning)
}


def main():
    workloads = list(TRAINING | SWEEP | INFERENCE | LARGE | BLOCKS | CELLS | APPLIED_CELLS | MODELS)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="example: python -m benchmarks train --only word,char --engines tnn,torch --rounds 3",
    )

    def names(text):
        return text.split(",")

    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--only", type=names, default=[], help=f"some of {', '.join(workloads)}")
    parser.add_argument("--engines", type=names, default=list(ENGINES), help=f"some of {', '.join(ENGINES)}")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each engine takes (default 5)")
    parser.add_argument("--seconds", type=float, help="the length of a turn (default 0.15 to 0.4)")
    parser.add_argument("--gpu", action="store_true", help="use the GPU, and leave out the peers that cannot")
    parser.add_argument("--compile", action="store_true", help="loops: torch.compile too, which takes hours")
    args = parser.parse_args()
    for given, known in ((args.suites, SUITES), (args.only, workloads), (args.engines, ENGINES)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"{os.cpu_count()} cores, float32, medians over {args.rounds} interleaved rounds.")
    for name, suite in SUITES.items():
        if name in (args.suites or SUITES):
            suite(args)


if __name__ == "__main__":
    main()

"""Exported C, one frame at a time, with nothing but -O3 -march=native.

    python -m benchmarks.plain_c cells PATH/TO/RTNeural    an LSTM or a GRU and a dense layer, beside RTNeural
    python -m benchmarks.plain_c vad                       Silero VAD, beside onnxruntime. It needs silero-vad

The programs take turns, and the median turn counts. Their outputs must agree.
"""

import argparse
import contextlib
import ctypes
import io
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

import tnn

# The last two make a library's inner calls as direct as a program's.
OPTIONS = "-O3", "-march=native", "-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-Bsymbolic"
BACKENDS = {
    "Eigen": ("-DRTNEURAL_USE_EIGEN=1", "modules/Eigen"),
    "xsimd": ("-DRTNEURAL_USE_XSIMD=1", "modules/xsimd/include"),
    "STL": ("-DRTNEURAL_USE_STL=1", "."),
}

OURS = """
#include "model.h"
static model_state state;
void stream(int frames, const float *x, float *y) {
    model_reset(&state);
    for (int t = 0; t < frames; t++) model_step(&state, x + t * MODEL_X_WIDTH, y + t);
}
void in_blocks(int frames, const float *x, float *y) {
    model_reset(&state);
    model_run(&state, frames, x, y);
}
"""
THEIRS = """
#define EIGEN_STACK_ALLOCATION_LIMIT 0
#define NDEBUG
#define RTNEURAL_AVX_ENABLED 1
#define RTNEURAL_NAMESPACE RTNeural
#include <RTNeural/RTNeural.h>
using Rows = std::vector<std::vector<float>>;
static RTNeural::ModelT<float, 1, 1, RTNeural::CELL<float, 1, UNITS>, RTNeural::DenseT<float, UNITS, 1>> model;
static Rows take(const float *&from, int rows, int columns) {
    Rows found;
    for (; rows--; from += columns) found.emplace_back(from, from + columns);
    return found;
}
extern "C" void set(const float *from) {
    model.get<0>().setWVals(take(from, 1, GATES * UNITS));
    model.get<0>().setUVals(take(from, UNITS, GATES * UNITS));
#if GATES == 4
    model.get<0>().setBVals(take(from, 1, GATES * UNITS)[0]);
#else
    model.get<0>().setBVals(take(from, 2, GATES * UNITS));
#endif
    model.get<1>().setWeights(take(from, 1, UNITS));
    model.get<1>().setBias(from);
}
extern "C" void stream(int frames, const float *x, float *y) {
    model.reset();
    for (int t = 0; t < frames; t++) {
        alignas(RTNEURAL_DEFAULT_ALIGNMENT) const float frame[16] = {x[t]};
        y[t] = model.forward(frame);
    }
}
"""


def built(folder, source, *command):
    library = Path(tempfile.mkdtemp(dir=folder)) / "library.so"
    subprocess.run([*command, *OPTIONS, "-o", library, "-"], input=source.encode(), check=True)
    return ctypes.CDLL(library)


def exported(net, folder, compiler):
    with contextlib.redirect_stdout(io.StringIO()):
        tnn.export_c(net, folder / "model")
    source = OURS.replace("_X_", f"_{next(iter(net.inputs)).upper()}_")
    return built(folder, source, compiler, f"-I{folder}", folder / "model.c", "-xc")


def over(function, x):
    y = np.empty(len(x), np.float32)
    return lambda: (function(len(x), x.ctypes, y.ctypes), y)[1]


def nanoseconds(runs, frames, rounds, tolerance):
    expected, times = next(iter(runs.values()))().copy(), {name: [] for name in runs}
    for name, run in runs.items():
        if not (error := np.abs(run() - expected).max()) <= tolerance:
            sys.exit(f"{name} differs by {error:.1e}")
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) / frames * 1e9)
    return {name: statistics.median(own) for name, own in times.items()}


def weights_for_rtneural(net, kind, units):
    params = dict(net.params)
    parts = [params["cell.weight_ih"].T, params["cell.weight_hh"].T]
    parts += [params[f"cell.{name}"][None] for name in (["bias"] if kind == "LSTM" else ["bias_ih", "bias_hh"])]
    gates = np.concatenate(parts).reshape(-1, len(parts[0].T) // units, units)
    gates = gates if kind == "LSTM" else gates[:, [1, 0, 2]]  # It has the update gate first.
    return np.concatenate([gates.ravel(), params["out.weight"].ravel(), params["out.bias"]])


def cells(args, folder):
    backends = {
        name: (option, args.path / part) for name, (option, part) in BACKENDS.items() if (args.path / part).is_dir()
    }
    print(f"| Cell | Units | TNN ns | {' | '.join(f'{name} ns' for name in backends)} | Fastest / TNN |")
    print("|---" * (4 + len(backends)) + "|")
    ratios, x = [], np.sin(np.arange(4000, dtype=np.float32) / 9)
    widest = 64 if "avx512f" in Path("/proc/cpuinfo").read_text() else 32
    for kind, units in ((kind, units) for kind in ("LSTM", "GRU") for units in (16, 40, 128)):
        layers = {"cell": {"type": kind, "dim": units}, "out": {"type": "Affine", "dim": 1}}
        config = {
            "inputs": {"x": 1},
            "layers": layers,
            "connections": [*pairwise(["<input>.x", *layers, "<output>.y"])],
        }
        net = tnn.Network(config, backend="numpy")
        runs = {"TNN": over(exported(net, folder, args.cc).stream, x)}
        defines = f"-DCELL={kind}LayerT", f"-DUNITS={units}", f"-DGATES={3 + (kind == 'LSTM')}"
        options = "-std=c++17", "-w", *defines, f"-I{args.path}"
        for name, (option, headers) in backends.items():
            alignment = f"-DRTNEURAL_DEFAULT_ALIGNMENT={32 if name == 'Eigen' else widest}"  # That one takes no more.
            library = built(folder, THEIRS, args.cxx, *options, option, alignment, f"-I{headers}", "-xc++")
            library.set(weights_for_rtneural(net, kind, units).ctypes)
            runs[name] = over(library.stream, x)
        ours, *theirs = times = nanoseconds(runs, len(x), args.rounds, 1e-4).values()
        ratios.append(min(theirs) / ours)
        print(f"| {kind} | {units} | {' | '.join(f'{own:,.0f}' for own in times)} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


def vad(args, folder):
    from benchmarks import voice_activity

    noise = np.random.default_rng(0).normal(size=(200, 512)) * np.linspace(0.01, 0.2, 200)[:, None]
    x = noise.astype(np.float32)
    library = exported(voice_activity.detector(voice_activity.silero_weights(), backend="numpy"), folder, args.cc)
    theirs = voice_activity.with_onnxruntime()

    def with_onnxruntime():
        theirs(None)
        return np.array([theirs(frame[None]) for frame in x])

    runs = {"TNN": over(library.stream, x), "TNN, by run": over(library.in_blocks, x), "onnxruntime": with_onnxruntime}
    times = nanoseconds(runs, len(x), args.rounds, 1e-4)
    print("| Engine | µs a frame | onnxruntime / it |\n|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {own / 1e3:.1f} | {times['onnxruntime'] / own:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["cells", "vad"])
    parser.add_argument("path", nargs="?", type=Path, help="a checkout of RTNeural")
    parser.add_argument("--cc", default="cc")
    parser.add_argument("--cxx", default="c++")
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()
    if args.work == "cells" and not (args.path and (args.path / "RTNeural").is_dir()):
        parser.error("give the path of a checkout of RTNeural")
    with tempfile.TemporaryDirectory() as folder:
        {"cells": cells, "vad": vad}[args.work](args, Path(folder))


if __name__ == "__main__":
    main()

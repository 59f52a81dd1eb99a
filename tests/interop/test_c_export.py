"""Networks as plain C, against their own streams. TNN_TEST_GRAPHS widens the random ones."""

import os
import random
import re
import subprocess
from itertools import pairwise

import every_kernel  # noqa: F401  It registers the layer Axes.
import numpy as np
import pytest
from compare import assert_close, relative_error
from compiled_c import GCC, STRICT, Compiled, assert_like_the_stream, random_frames, streamed
from random_layers import registered
from rate_tables import chain, classifier, every
from reference.graphs import random_table
from reference.rate_graphs import random_rated_table
from reference.tensor_cases import random_network
from tables import one_layer, running_sum, shift, table
from test_onnx_axes import BUILT_IN
from test_onnx_export import randomised

import tnn
from tnn import ops
from tnn._codegen.plain import constants, library
from tnn._codegen.sources import read_source
from tnn._engine import model_of
from tnn._graph.lowering import lower
from tnn._primitives.types import PER_SEQUENCE

pytestmark = pytest.mark.slow
CASES = int(os.environ.get("TNN_TEST_GRAPHS", 12))
CHECKED = *GCC, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def made(config, seed=0, **options):
    return randomised(config, np.random.default_rng(seed), **options)


RANDOM = {
    "wired": random_table,
    "rates": random_rated_table,
    "axes": lambda choices: registered(random_network(choices, has_memory=choices.random() < 0.4)),
}


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("kind", RANDOM)
def test_random_graphs(kind, seed, tmp_path):
    choices = random.Random(seed)
    for _ in range(200):
        config = RANDOM[kind](choices)
        net, exact = (made(config, seed, dtype=dtype) for dtype in ("float32", "float64"))
        model = model_of(net)
        flow = lower(model.wiring, False)
        outputs = [
            key
            for key, node in flow.outputs.items()
            if all(own.type.rate != PER_SEQUENCE for own in flow.ancestors([node]))
        ]
        if model.wiring.has_backward_loop or not outputs:
            continue
        single, double = (streamed(own, random_frames(net), outputs) for own in (net, exact))
        if all(relative_error(single[key], double[key], 1e-2) < 1e-5 for key in single):
            print(config)
            assert_like_the_stream(net, tmp_path, outputs, CHECKED)
            return
    pytest.fail("No table was fit to compare.")


LAYERS = [
    *(spec for spec in BUILT_IN if not spec.get("reverse") or spec["type"] == "Conv"),
    *({"type": kind, "dim": 21} for kind in ("LSTM", "GRU", "RNN", "Affine")),
    {"type": "LSTM", "dim": 40, "peephole": True, "layer_norm": True, "projection": 7},
    *({"type": kind} for kind in ("BatchNorm", "LayerNorm", "Softmax", "Argmax", "Sample")),
]


@pytest.mark.parametrize("spec", LAYERS, ids=[spec["type"] for spec in LAYERS])
def test_built_in_layers(spec, tmp_path):
    assert_like_the_stream(made(one_layer(spec, width=6)), tmp_path)


@tnn.layer("EveryFunction")
def every_function(step, x):
    size, masked = ops.abs(x) + 0.1, ops.where(np.arange(x.width) < 2, -np.inf, x)
    parts = [f(x) for f in (ops.sin, ops.cos, ops.erf, ops.expm1, ops.softplus)]
    parts += [ops.sigmoid(200 * x), ops.tanh(99 * x)]
    parts += [ops.sqrt(size), ops.log(size), ops.log1p(size), size**x / 9, ops.softmax(masked), ops.sin(1000 * x) / 99]
    return ops.concat(*parts)


@tnn.layer("EveryRoutine")
def every_routine(step, x):
    h = ops.tanh(step.linear(x, "in", 18) + step.state("h", 18))
    values, places = ops.topk(h.reshape(2, 9), 3)
    places = (places * 2**40 + 1) // 2**40
    a = ops.put_along_axis(h.reshape(2, 9), places, (ops.arctan(values) + 9) % 8).reshape(2, 3, 3) + 9 * np.eye(3)
    solved = ops.solve_triangular(ops.cholesky(a), ops.solve(a, values[:, :, None]), lower=True)
    step.update("h", (a * solved).reshape(-1))
    return ops.logdet(a) + ops.floor(h[0] / 4)


def everything():
    """Every kind of stage and most primitives, with look-ahead and two rates."""
    layers = {
        "embed": {"type": "Embedding", "vocab": 5, "dim": 3},
        "axes": {"type": "Axes"},
        "functions": {"type": "EveryFunction"},
        "lstm": {"type": "LSTM", "dim": 19},
        "fewer": every("Subsample", 3),
        "mamba": {"type": "Mamba", "state": 4, "conv": 3},
        "more": every("Upsample", 3),
        "attention": {"type": "Attention", "dim": 8, "heads": 2, "window": 5},
        "routines": {"type": "EveryRoutine"},
        "best": {"type": "Argmax"},
    }
    names = ["<input>.tokens", *list(layers)[:-2], "<output>.y"]
    others = ("<input>.x", "routines", -1), ("routines", "<output>.z"), ("mamba", "best"), ("best", "<output>.best")
    return made(table({"tokens": "index", "x": 4}, layers, *pairwise(names), *others))


def clang(*options):
    return "clang-19", *options


COMPILERS = {
    "gcc": [("gcc", "-std=c99", "-O3", "-march=native")],
    "g++": [("g++", "-x", "c++", "-std=c++11", "-O2")],
    "clang": [clang("-std=c99", "-O3", "-march=native")],
    "clang++": [clang("-x", "c++", "-std=c++11", "-O0")],
    "gcc fast": [("gcc", "-O3", "-march=native", "-ffast-math")],
    "clang fast": [clang("-O3", "-march=native", "-ffast-math")],
    "sanitized": [clang("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")],
    "no vectors": [(*GCC, "-DTNN_PLAIN")],
    "aarch64": [("aarch64-linux-gnu-gcc", "-O3", "-static"), ["qemu-aarch64"]],
    "arm": [("arm-linux-gnueabihf-gcc", "-O2", "-static"), ["qemu-arm"]],
}


@pytest.mark.parametrize("name", COMPILERS)
def test_compilers_and_processors(name, tmp_path):
    assert_like_the_stream(everything(), tmp_path, None, *COMPILERS[name])


@pytest.mark.parametrize("name", ["gcc", "clang", "no vectors"])
def test_the_gates_functions_over_all_floats(name, tmp_path):
    sizes = np.r_[0, np.geomspace(1e-30, 1e38, 500), np.linspace(0, 79, 20_000), np.inf, np.nan].astype("f4")
    x = np.r_[sizes, -sizes].astype(float)[:, None]
    for kind, expected, least in ("Tanh", np.tanh(x), 0), ("Sigmoid", np.exp(-np.logaddexp(0, -x)), 1e-34):
        tnn.export_c(made(one_layer({"type": kind})), tmp_path / "model")
        (y,) = Compiled(tmp_path / "model", *COMPILERS[name])([x], [len(x)])
        numbers = ~np.isnan(x)
        assert np.isnan(y[~numbers]).all() and np.abs(y[numbers]).max() == 1 and (np.abs(y[x > 20]) == 1).all()
        # Without a fused multiply-add, the sigmoid is that of a neighbouring float.
        allowed = least + np.abs(expected) * (4e-7 + 6e-8 * np.abs(x.clip(-80, 0)) * (kind == "Sigmoid"))
        assert (np.abs(y - expected) <= allowed)[numbers].all()


def test_it_builds_freestanding_with_no_library_no_variable_and_the_stack_that_it_states(tmp_path, capsys):
    tnn.export_c(everything(), tmp_path / "model", weights="int8")
    weights, state, _, step, run = (
        int(own.replace(",", "")) for own in re.findall(r" ([\d,]+)[ .]", capsys.readouterr().out)
    )
    (tmp_path / "size.c").write_text(f'#include "model.h"\ntypedef char fits[sizeof(model_state) == {state} ? 1 : -1];')
    cortex = "arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-ffreestanding", "-Os"
    for compiler in ("gcc", "-O3", "-march=native"), cortex:
        subprocess.run([*compiler, *STRICT, "-fstack-usage", "-c", "model.c", "size.c"], cwd=tmp_path, check=True)
        lines = (line.split("\t") for line in (tmp_path / "model.su").read_text().splitlines())
        used = {where.split(":")[-1].split(".")[0]: int(size) for where, size, _ in lines}
        leaves = max(used["exact"], used["float_remainder"])
        assert used["model_step"] + used["one_frame"] + leaves <= step
        assert used["model_run"] + used["some_frames"] + leaves <= run
    symbols = [line.split() for line in subprocess.getoutput(f"arm-none-eabi-nm -S {tmp_path}/model.o").splitlines()]
    assert {own[-1] for own in symbols if own[-2] == "T"} == {f"model_{n}" for n in ("reset", "step", "run", "flush")}
    assert {own[-2] for own in symbols} <= set("TtrU")
    assert all(re.fullmatch(r"__aeabi_\w+|mem(set|cpy|move)", own[-1]) for own in symbols if own[-2] == "U")
    assert 0.9 * weights <= sum(int(own[1], 16) for own in symbols if own[-2] == "r") <= weights


def test_two_models_link_into_one_program(tmp_path):
    for name, offset in ("first", 1), ("second-net", 2):
        tnn.export_c(made(running_sum(offset)), tmp_path / "new" / f"{name}.c")
    (tmp_path / "main.cpp").write_text("""
        #include "new/first.h"
        #include "new/second-net.h"
        int main() {
            first_state one; second_net_state two;
            float x[3] = {1, 2, 4}, y[3 * FIRST_Y_WIDTH], z[3];
            first_reset(&one), second_net_reset(&two);
            first_run(&one, 3, x, y), second_net_run(&two, 3, x, z);
            return (int)(10 * y[2] + z[2]) + SECOND_NET_LATENCY;
        }""")
    script = "cc -c new/*.c && c++ main.cpp *.o && ./a.out"
    assert subprocess.run(script, shell=True, cwd=tmp_path).returncode == 75


def test_a_long_stream_outlasts_the_clock(tmp_path):
    conv = {"type": "Conv", "dim": 2, "kernel": 5, "dilation": 3, "ahead": 1}
    net = made(chain(a=conv, b=every("Subsample", 3), c=conv, d={"type": "Sample"}), chunk_size=600)
    assert_like_the_stream(net, tmp_path, counts=[*[0] * 500, 2000, -1])


def test_a_state_too_large_for_the_stack(tmp_path):
    net = made(chain(a={"type": "Affine", "dim": 9000}, b={"type": "Softmax"}, c={"type": "GRU", "dim": 3}))
    assert_like_the_stream(net, tmp_path, compiler=CHECKED)
    assert "float work[" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize("weights", ["bfloat16", "int8"])
@pytest.mark.parametrize("compiler", [COMPILERS["gcc"][0], (*CHECKED, "-DTNN_PLAIN")])
def test_small_weights_give_what_a_network_that_is_loaded_with_them_does(weights, compiler, tmp_path, capsys):
    net = made(tnn.load_config("lstm_lm", vocab=70, hidden=67))
    net.save(tmp_path / "model.safetensors")
    small = tnn.load(tmp_path / "model.safetensors", weights=weights, backend="numpy")
    assert_like_the_stream(net, tmp_path, ["logits"], compiler, like=small, weights=weights)
    share = int(re.search(r"([\d,]+) bytes", capsys.readouterr().out)[1].replace(",", "")) / 4
    assert share < sum(own.size for own in net.params.values()) * {"bfloat16": 0.6, "int8": 0.35}[weights]


@tnn.layer("Chosen")
def chosen(step, x):
    return ops.take_along_axis(x, x[:1].astype(int), 0)


@pytest.mark.parametrize("compiler", [CHECKED, (*COMPILERS["sanitized"][0], "-ffast-math")])
def test_an_index_out_of_range_reads_nothing_and_is_told(compiler, tmp_path):
    tnn.export_c(
        made(
            table(
                {"x": "index"},
                {"e": {"type": "Embedding", "vocab": 5, "dim": 3}},
                ("<input>.x", "e"),
                ("e", "<output>.y"),
            )
        ),
        tmp_path / "embed",
    )
    compiled = Compiled(tmp_path / "embed", compiler)
    (y,) = compiled([np.array([4, -1, 5, 2**31 - 1, -(2**31)])], [0] * 5)
    assert compiled.failed == [False, False, True, True, True] and y[0].all() and not y[1:].any()
    tnn.export_c(made(one_layer({"type": "Chosen"}, 3)), tmp_path / "take")
    compiled = Compiled(tmp_path / "take", compiler)
    (y,) = compiled([np.array([[2, 0, 7], [3, 0, 0], [-1e9, 0, 0], [np.nan, 0, 0]])], [0] * 4)
    assert compiled.failed == [False, True, True, True] and y[0] == 7


def test_silence_ends_in_zeros_and_not_in_subnormal_numbers(tmp_path):
    net = made(one_layer({"type": "RNN", "dim": 1}))
    net.params.update({name: 0.9 * np.ones_like(own) * ("weight" in name) for name, own in net.params.items()})
    tnn.export_c(net, tmp_path / "model")
    for counts in [0] * 1200, [1200]:
        (y,) = Compiled(tmp_path / "model")([np.eye(1200, 1)], counts)
        assert y[100] > 0 and (not y[-100:].any() or os.uname().machine != "x86_64")


def test_names_stay_text(tmp_path):
    names = ["*/ #error", "int", "x\\", "X??/\n#error", "é\ud800", "x", "_"]
    connections = [(f"<input>.{name}", f"sum[{n}]") for n, name in enumerate(names, 1)]
    net = made(table(dict.fromkeys(names, 2), {"sum": {"type": "Add"}}, *connections, ("sum", "<output>.x")))
    net.metadata["note"] = "*/ #error"
    tnn.export_c(net, tmp_path / "model")
    (y,) = Compiled(tmp_path / "model")([np.full((1, 2), 2.0**n) for n in range(len(names))], [0])
    assert_close(y, np.full((1, 2), 127))


def test_what_is_refused_leaves_an_earlier_export_whole(tmp_path, monkeypatch):
    good, broken = made(shift(-2)), made(one_layer({"type": "Affine", "dim": 99}))
    tnn.export_c(good, tmp_path / "model")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(constants, "MOST_BYTES", 99)
    cases = [
        (made(running_sum(-1)), {}, '"sum" is in a loop that runs backwards'),
        (made(classifier("max")), {"outputs": ["loss"]}, "one value for each sequence"),
        (made(shift(-2), lookahead=1), {}, "lookahead of 1, but reads 2"),
        (broken, {}, "practical up to .*int8"),
        (good, {"weights": "int4"}, "int8"),
        (good, {"outputs": []}, "no output"),
        ("model.safetensors", {}, "tnn.load"),
    ]
    for net, options, message in cases:
        with pytest.raises(tnn.TNNError, match=message):
            tnn.export_c(net, tmp_path / "model", **options)
    broken.params[name := next(iter(broken.params))] *= np.nan
    with pytest.raises(tnn.TNNError, match=f'"{name}" holds NaN'):
        tnn.export_c(broken, tmp_path / "model")
    with pytest.raises(tnn.TNNError, match="named after the file"):
        tnn.export_c(good, tmp_path / '1"x')
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: os.write(-1, b"") if synced else synced.append(file))
    with pytest.raises(tnn.TNNError, match=r"Cannot write .*model\.c"):
        tnn.export_c(made(shift(1)), tmp_path / "model")
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".lock"} == before


def test_no_function_hides_another_of_its_name():
    """An export takes the first that it finds."""
    names = re.findall(r"^INLINE [^(]*?(\w+)\(", "".join(map(read_source, library._OWN)), re.MULTILINE)
    assert len(names) == len(set(names)) > 20

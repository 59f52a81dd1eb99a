"""Compiles an export with a small driver, runs it, and compares it with the network's own stream."""

import re
import subprocess

import numpy as np
from compare import assert_close

import tnn

STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
GCC = "cc", "-std=c99", "-O1"

# For each number on its input: that many frames by run, one by step for 0, or a flush for -1.
# It forks the state each time.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "{name}.h"
int main(void) {{
    {name}_state *state = ({name}_state *)malloc(sizeof *state);
    memset(state, 0xff, sizeof *state);
    {name}_reset(state);
    for (int32_t count; fread(&count, 4, 1, stdin);) {{
        const int frames = count < 0 ? {latency} : count ? count : 1;
        {arrays}
        if (count >= 0 && ({reads})) return 2;
        int32_t result[2];
        result[0] = count < 0 ? {name}_flush(state{outputs})
            : count ? {name}_run(state, count{all}) : {name}_step(state{all});
        result[1] = state->failed;
        fwrite(result, 4, 2, stdout);
        {writes}
        {name}_state *const fork = ({name}_state *)memcpy(malloc(sizeof *state), state, sizeof *state);
        free(state);
        state = fork;
    }}
    free(state);
    return 0;
}}
"""


class Compiled:
    def __init__(self, stem, compiler=GCC, emulator=()):
        header, self.command = stem.with_suffix(".h").read_text(), [*emulator, stem.with_suffix(".exe")]
        self.latency = int(re.search(r"_LATENCY (\d+)", header)[1])
        kinds = re.findall(r"(const )?(float|int32_t) \*", re.search(r"_step\((.*)\)", header)[1])
        ports = re.findall(r"(?:every (\d+) that are fed)?\.\n#define \w+_WIDTH (\d+)", header)
        self.ports = [
            (bool(const), np.dtype(kind[:5].replace("float", "float32")), int(width), int(rate or 1))
            for (const, kind), (rate, width) in zip(kinds, ports, strict=True)
        ]
        arrays, reads, writes, outputs = "", ["0"], "", ""
        for number, ((is_input, _, width, _), (_, kind)) in enumerate(zip(self.ports, kinds, strict=True)):
            arrays += f"{kind} *const p{number} = ({kind} *)calloc(frames * {width} + !frames, 4);"
            reads += [f"!fread(p{number}, 4 * {width} * frames, 1, stdin)"] * is_input
            writes += f"fwrite(p{number}, 4 * {width}, frames, stdout);" * (not is_input) + f"free(p{number});"
            outputs += f", p{number}" * (not is_input)
        parts = {"arrays": arrays, "reads": " || ".join(reads), "writes": writes, "outputs": outputs}
        every = "".join(f", p{number}" for number in range(len(kinds)))
        (driver := stem.with_name("driver.c")).write_text(
            DRIVER.format(name=stem.name, latency=self.latency, all=every, **parts)
        )
        built = subprocess.run(
            [*compiler, *STRICT, driver, stem.with_suffix(".c"), "-o", self.command[-1]], capture_output=True, text=True
        )
        assert not built.returncode and not built.stderr, built.stderr[:3000]

    def __call__(self, inputs, counts):
        """Each output's frames, over calls with these counts. `failed` then has that flag after each call."""
        data, start = b"", 0
        for count in counts:
            frames = max(count, 1) * (count >= 0)
            data += np.int32(count).tobytes()
            for array, (_, dtype, _, _) in zip(inputs, self.ports, strict=False):
                data += np.asarray(array[start : start + frames], dtype).tobytes()
            start += frames
        ran = subprocess.run(self.command, input=data, capture_output=True)
        assert not ran.returncode and not ran.stderr, ran.stderr.decode()[:3000]
        words, outputs = np.frombuffer(ran.stdout, np.int32), [port for port in self.ports if not port[0]]
        found, self.failed, fed, given = [[] for _ in outputs], [], 0, 0
        for count in counts:
            frames, (written, failed), words = self.latency if count < 0 else max(count, 1), words[:2], words[2:]
            fed += frames * (count >= 0)
            final = fed if count < 0 else max(fed - self.latency, 0)
            due = [len(range(0, final, rate)) - len(range(0, given, rate)) for *_, rate in outputs]
            assert written == due[np.argmin([rate for *_, rate in outputs])]
            for own, (_, dtype, width, _), length in zip(found, outputs, due, strict=True):
                own.append(words[: length * width].view(dtype).reshape(length, width))
                assert not words[length * width : frames * width].any()
                words = words[frames * width :]
            fed, given = (0, 0) if count < 0 else (fed, final)
            self.failed.append(bool(failed))
        return [np.concatenate(own) for own in found]


# Steps, runs longer than any block, a sequence shorter than a look-ahead, and an empty one.
COUNTS = 0, 0, 0, 5, 0, 19, 2, 0, -1, 0, -1, -1, 7, 0, 0, -1


def streamed(net, feed, outputs, counts=COUNTS):
    stream, start, pieces = net.stream(outputs=outputs), 0, []
    for count in counts:
        frames = max(count, 1) * (count >= 0)
        pieces.append(
            stream.push({key: own[start : start + frames, None] for key, own in feed.items()})
            if frames
            else stream.flush()
        )
        start += frames
    return {
        key: np.concatenate([piece[key].reshape(len(piece[key]), *piece[key].shape[2:] or [1]) for piece in pieces])
        for key in outputs
    }


def random_frames(net, counts=COUNTS, vocab=5):
    rng, frames = np.random.default_rng(0), sum(max(count, 1) for count in counts)
    return {
        key: rng.integers(vocab, size=frames) if width == "index" else rng.normal(size=(frames, width)).astype("f4")
        for key, width in net.inputs.items()
    }


def assert_like_the_stream(net, folder, outputs=None, compiler=GCC, emulator=(), counts=COUNTS, like=None, **options):
    outputs, feed = list(outputs or net.outputs), random_frames(net, counts)
    tnn.export_c(net, folder / "model", outputs, **options)
    compiled = Compiled(folder / "model", compiler, emulator)
    fed = re.findall(r'the input "(.*?)"', (folder / "model.h").read_text())
    found = dict(zip(outputs, compiled([own for key, own in feed.items() if str(key) in fed], counts), strict=True))
    assert_close(found, streamed(like or net, feed, outputs, counts), floor=1e-2)
    assert compiled.latency <= net.lookahead and not any(compiled.failed)
    return compiled

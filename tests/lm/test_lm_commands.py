"""The commands, as a user at a shell meets them."""

import contextlib
import json
import math
import os
import pty
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from lm_tools import ONE_THREAD, SMALL_FLAGS, TNN, records, run, untrained

from tnn import lm
from tnn._cli import COMMANDS, build_parser
from tnn._cli.demo import reference_text
from tnn._cli.options import config_from

TRAIN = ["train", "lstm_lm", "--train", "train.txt", "--out", "run", *SMALL_FLAGS]
NUMPY = ["--backend", "numpy"]


@pytest.fixture
def model(words):
    model = untrained(words)
    model.save("model.safetensors")
    return model


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example_that_parses(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0
    examples = re.findall(rf"\btnn ({command}\b[^|>#\n]*)", out.partition("example:")[2])
    assert examples
    for example in examples:
        build_parser([command]).parse_args(shlex.split(example))


def test_the_frame(cli):
    assert re.fullmatch(r"tnn \d+\.\d+\.\d+\n", cli("--version")[1])
    status, out, _ = cli("--help")
    assert status == 0
    assert all(command in out for command in COMMANDS)
    assert cli()[0] == cli("trian")[0] == 2


def test_set_gives_numbers_booleans_and_text():
    Path("echo.lua").write_text("return {train = {a = vars.a, b = vars.b, c = vars.c, d = vars.d}}")
    sets = ["--set", "a=3", "--set", "b=1e-3", "--set", "c=False", "--set", "d=x=y"]
    args = build_parser(["train"]).parse_args(["train", "echo.lua", "--train", "t", "--out", "o", *sets])
    assert json.dumps(config_from(args)["train"]) == '{"a": 3, "b": 0.001, "c": false, "d": "x=y"}'


def test_train_then_eval(cli):
    status, out, err = cli(*TRAIN, "--valid", "valid.txt", "--max-steps", 3)
    assert (status, out) == (0, "")
    assert "tokens/s" in err
    assert "\x1b" not in err
    status, out, _ = cli("eval", "run/best.safetensors", "valid.txt", "--json", "--chunk-size", 9, *NUMPY)
    loss = records(Path("run"))[-1]["valid_loss"]
    tokens = len(Path("valid.txt").read_text(encoding="utf-8"))
    expected = {"tokens": tokens, "unknown": 0, "loss": loss, "perplexity": math.exp(loss)}
    assert json.loads(out) == pytest.approx(expected | {"bits_per_character": loss / math.log(2)}, rel=1e-5)
    assert "bits per character" in cli("eval", "run/best.safetensors", "valid.txt", *NUMPY)[1]


def test_sample_and_score_count_unknown_tokens(cli, model):
    status, out, err = cli("sample", "model.safetensors", "--prompt", "the gnu", "--length", 9, "--seed", 4, *NUMPY)
    assert (status, out) == (0, "the gnu" + model.sample("the gnu", 9, seed=4) + "\n")
    assert "1 of the prompt's 2 tokens" in err
    Path("nbest.txt").write_bytes(b"the cat\r\n\r\nthe gnu")
    expected = [score.log_probability for score in model.score(["the cat", "", "the gnu"])]
    _, out, err = cli("score", "model.safetensors", "nbest.txt", *NUMPY)
    assert list(map(float, out.splitlines())) == pytest.approx(expected, abs=1e-6)
    assert "1 of 7 tokens" in err
    _, out, _ = cli("score", "model.safetensors", "nbest.txt", "--json", *NUMPY)
    assert json.loads(out)[2] == {"tokens": 3, "unknown": 1, "log_probability": expected[2]}


def test_each_refusal_is_one_message_and_status_2(cli, model):
    whole = Path("model.safetensors").read_bytes()
    Path("cut.safetensors").write_bytes(whole[:-50])
    Path("newer.safetensors").write_bytes(whole.replace(b'version\\":2', b'version\\":9'))
    safetensors.numpy.save_file({"weight": np.zeros(3)}, "foreign.safetensors")
    Path("latin.txt").write_bytes(b"caf\xe9\n")
    Path("empty.txt").touch()
    for argv, message in [
        (["eval", "cut.safetensors", "valid.txt"], "cut off"),
        (["sample", "newer.safetensors"], "newer"),
        (["score", "foreign.safetensors", "valid.txt"], "not a TNN model"),
        (["eval", "valid.txt", "model.safetensors"], "not a TNN model"),
        (["eval", "model.safetensors", "latin.txt", "--json"], "line 1 has the byte 0xe9"),
        (["eval", "model.safetensors", "empty.txt"], "is empty"),
        (["eval", "model.safetensors", "\x1b[2J"], "Cannot read \\x1b[2J"),
        (["eval", "model.safetensors", "valid.txt", "--chunk-size", 0], "at least 1"),
        ([*TRAIN, "--set", "hiden=3"], "never reads"),
    ]:
        status, out, err = cli(*argv, *NUMPY)
        assert (status, out, err.count("\n")) == (2, "", 1), argv
        assert message in err
    status, _, err = cli(*TRAIN, "--set", "hidden")
    assert status == 2
    assert "NAME=VALUE" in err
    assert cli("eval", "model.safetensors", "latin.txt", "--encoding", "latin-1", *NUMPY)[0] == 0


def test_pipes_in_and_out(model):
    command = [*TNN, "score", "model.safetensors", "-", *NUMPY]
    assert float(run(*command, input="the cat\n").stdout) == pytest.approx(model.score(["the cat"])[0].log_probability)
    reader, writer = os.pipe()
    os.close(reader)
    closed = subprocess.run(command, input=b"the cat\n", stdout=writer, stderr=subprocess.PIPE, env=ONE_THREAD)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")


def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()
    env = ONE_THREAD | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*TNN, *TRAIN, "--max-steps", "5", "--valid", "valid.txt"], stderr=terminal, env=env)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other side has closed
        while block := os.read(screen, 4096):
            shown += block
    os.close(screen)
    assert process.wait() == 0
    assert b"\x1b[" in shown
    assert re.search(rb"step 5/5 .* tokens/s  0:00:00 left", shown)


def test_a_sample_cannot_drive_a_terminal(cli, monkeypatch):
    untrained(lm.Vocabulary(["<unk>", "\n", "\x1b"], "char")).save("model.safetensors")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    out = cli("sample", "model.safetensors", "--seed", 0, *NUMPY)[1]
    assert "\\x1b" in out
    assert "\x1b" not in out


def test_the_demo(cli):
    train, valid = (set(text.split("\n\n")) - {""} for text in reference_text())
    assert len(valid) > 50
    assert not train & valid
    status, out, err = cli("demo", "--max-steps", 30, "--backend", "native", "--out", "demo")
    assert status == 0
    assert all(part in err for part in ("Device: ", "validation perplexity", "tokens/s"))
    assert len(out.partition("A sample:")[2]) > 500
    first, second, third = (line["valid_perplexity"] for line in records(Path("demo")))
    assert first > second > third
    assert third < 20  # character frequencies alone give about 25


def test_small_weights(cli, model):
    losses = [
        json.loads(cli("eval", "model.safetensors", "valid.txt", "--json", "--weights", weights, *NUMPY)[1])["loss"]
        for weights in ("float32", "bfloat16", "int8")
    ]
    assert len(set(losses)) == 3 and losses == pytest.approx([losses[0]] * 3, rel=1e-3)
    for command, *files in ["sample"], ["score", "valid.txt"], ["export", "out/model.c"]:
        assert cli(command, "model.safetensors", *files, "--weights", "int8")[0] == 0
    assert "const int8_t" in Path("out/model.c").read_text()
    status, _, err = cli("export", "model.safetensors", "model.onnx", "--weights", "int8")
    assert status == 2 and "is for C" in err

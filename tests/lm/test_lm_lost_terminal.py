"""Losing the terminal, the log or a standard stream costs no step and gives no traceback."""

import io
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lm_tools import ONE_THREAD, SMALL, SMALL_FLAGS, TNN, at_step, records, run, saved_step, untrained

from tnn import lm

RUN = Path("run")
TRAIN = [*TNN, "train", "lstm_lm", "--train", "train.txt", "--out", "run", *SMALL_FLAGS, "--log-every", "1"]
# Python's usual buffering, which keeps what could not be written and fails on it again at exit.
BUFFERED = {name: value for name, value in ONE_THREAD.items() if name != "PYTHONUNBUFFERED"}


@pytest.fixture
def handle():
    """Set a signal's handler for the length of a test."""
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGXCPU])
def test_a_signal_that_would_kill_saves_the_step_first(monkeypatch, handle, number):
    def send():
        assert signal.getsignal(number) != signal.SIG_DFL  # It would kill the tests.
        signal.raise_signal(number)

    handle(number, signal.SIG_DFL)
    at_step(monkeypatch, 3, send)
    with pytest.raises(SystemExit) as stop:
        lm.train("lstm_lm", "train.txt", RUN, **SMALL)
    assert (stop.value.code, saved_step(RUN), signal.getsignal(number)) == (128 + number, 3, signal.SIG_DFL)


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "the caller's own"])
def test_a_hang_up_that_was_provided_for_does_not_stop_the_run(monkeypatch, handle, handler):
    handle(signal.SIGHUP, handler)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGHUP))
    lm.train("lstm_lm", "train.txt", RUN, max_steps=5, **SMALL)
    assert saved_step(RUN) == 5


def test_closing_the_terminal_under_the_bar_saves_every_step(handle):
    handle(signal.SIGHUP, signal.SIG_DFL)  # Under nohup the command would inherit that it is ignored.
    screen, terminal = pty.openpty()
    process = subprocess.Popen([*TRAIN, "--epochs", "1000000"], stderr=terminal, env=BUFFERED | {"TERM": "xterm"})
    os.close(terminal)
    try:
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(screen, 4096)
        os.close(screen)
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert saved_step(RUN) >= records(RUN)[-1]["step"] > 0


def test_a_script_trains_to_the_end_with_nobody_reading_its_pipe():
    script = f"""
import signal, sys, tnn
sys.modules["matplotlib"] = None
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
tnn.lm.train("lstm_lm", "train.txt", "run", max_steps=3, **{SMALL | {"progress": True}})
"""
    reader, writer = os.pipe()
    os.close(reader)
    status = subprocess.run([sys.executable, "-c", script], stderr=writer, env=BUFFERED, timeout=120).returncode
    os.close(writer)
    assert (status, saved_step(RUN)) == (0, 3)


@pytest.mark.parametrize("is_missing", [True, False])
def test_python_without_a_standard_error_trains_and_prints_nothing(monkeypatch, capsys, is_missing):
    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None if is_missing else closed)
        lm.train("lstm_lm", "train.txt", RUN, max_steps=2, **SMALL | {"progress": True})
    assert (saved_step(RUN), capsys.readouterr().out) == (2, "")


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full"])
def test_the_command_trains_without_its_streams(redirection):
    result = run("sh", "-c", f'"$@" {redirection}', "sh", *TRAIN, "--max-steps", 3, env=BUFFERED)
    assert (result.returncode, saved_step(RUN)) == (0, 3)


def test_scoring_without_each_stream(cli, monkeypatch, words):
    untrained(words).save("model.safetensors")
    Path("nbest.txt").write_text("the gnu\n")

    def score_without(stream, file):
        with monkeypatch.context() as patch:
            patch.setattr(sys, stream, None)
            return cli("score", "model.safetensors", file, "--backend", "numpy")

    for stream, file, message in [("stdin", "-", "input is closed"), ("stdout", "nbest.txt", "output is closed")]:
        status, out, err = score_without(stream, file)
        assert (status, out) == (2, "")
        assert message in err
    status, out, _ = score_without("stderr", "nbest.txt")
    assert (status, len(out.split())) == (0, 1)  # The note on unknown tokens is not among the scores.
    assert score_without("stderr", "missing.txt")[:2] == (2, "")

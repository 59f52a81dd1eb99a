"""Stopping a run in every way there is, and going on from there."""

import errno
import gzip
import random
import resource
import signal
import time
from pathlib import Path

import pytest
from from_outside import description
from lm_tools import SMALL, SMALL_FLAGS, TNN, at_step, records, run, sentences, start, wait_for_step

from tnn import TNNError, lm
from tnn.lm import _task

pytestmark = pytest.mark.slow

RUN, WHOLE = Path("run"), Path("whole")
LAST = RUN / "last.safetensors"
OPTIONS = SMALL | {"valid": "valid.txt", "vars": {"hidden": 8, "dropout": 0.3}, "log_every": 1}
COMMAND = [*TNN, "train", "lstm_lm", "--train", "train.txt", "--valid", "valid.txt", "--out", RUN, *SMALL_FLAGS]
COMMAND += ["--set", "dropout=0.3", "--log-every", "1"]


def assert_ends_as_an_unbroken_run(**options):
    lm.train("lstm_lm", "train.txt", WHOLE, **OPTIONS | options)
    assert LAST.read_bytes() == (WHOLE / "last.safetensors").read_bytes()
    ours, theirs = ([line["train_loss"] for line in records(run) if "train_loss" in line] for run in (RUN, WHOLE))
    assert ours == theirs


def saved_step():
    return description(LAST)["extras"]["run"]["position"]["step"]


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_a_new_process_resumes_mid_epoch_bit_for_bit(backend):
    Path("train.txt").write_text(sentences(12), encoding="utf-8")
    lm.train("lstm_lm", "train.txt", RUN, epochs=2, max_steps=5, **OPTIONS | {"backend": backend})
    assert 0 < records(RUN)[-1]["epoch"] < 1
    result = run(*COMMAND, "--resume", "--backend", backend)
    assert result.returncode == 0, result.stderr
    assert_ends_as_an_unbroken_run(epochs=2, backend=backend)


@pytest.mark.parametrize(
    "options",
    [
        {"batching": "sentences", "optimizer": "sgd", "momentum": 0.9, "lr": 0.1, "decay": "fixed"},
        {"decay": "plateau", "valid_every": 3, "lr": 0.5},
    ],
)
def test_schedules_and_shuffling_resume_from_any_step(options):
    options = options | {"unit": "word"}
    Path("valid.txt").write_text("the cat sees unknown words\n")  # Learning soon makes this less likely.
    for limit in (0, 4, 6, 10, 11, 17, 25):
        lm.train("lstm_lm", "train.txt", RUN, max_steps=limit, resume=limit > 0, **OPTIONS | options)
    assert len({line["lr"] for line in records(RUN)}) > 2
    assert_ends_as_an_unbroken_run(max_steps=25, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint(number):
    process = start(*COMMAND, "--epochs", 10**6)
    try:
        wait_for_step(RUN, 3, process)
        process.send_signal(number)
        message = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number
    step = saved_step()
    assert step >= 3
    assert f"Stopped at step {step} " in message
    assert "Traceback" not in message
    lm.train("lstm_lm", "train.txt", RUN, resume=True, max_steps=step + 3, **OPTIONS)
    assert_ends_as_an_unbroken_run(max_steps=step + 3)


def test_a_validation_that_ctrl_c_cuts_short_is_done_on_resume(monkeypatch):
    evaluation_rows, handler = _task.evaluation_rows, signal.getsignal(signal.SIGINT)
    options = {"max_steps": 8, "valid_every": 3, "decay": "plateau", "lr": 0.5}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_task, "evaluation_rows", lambda *a: signal.raise_signal(signal.SIGINT) or evaluation_rows(*a))
        lm.train("lstm_lm", "train.txt", RUN, **OPTIONS | options)
    assert signal.getsignal(signal.SIGINT) == handler
    assert saved_step() == 3
    lm.train("lstm_lm", "train.txt", RUN, resume=True, **OPTIONS)
    assert_ends_as_an_unbroken_run(**options)


def test_adamw_with_warm_up_and_cosine_decay_resumes(cli, monkeypatch):
    flags = ["--optimizer", "adamw", "--warmup", 2, "--decay", "cosine", "--lr", 0.5, "--max-steps", 5]
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: signal.raise_signal(signal.SIGINT))
        assert cli(*COMMAND[len(TNN) :], *flags)[0] == 130
    lm.train("lstm_lm", "train.txt", RUN, resume=True, **OPTIONS)
    assert [line["lr"] for line in records(RUN)] == pytest.approx([0.25, 0.5, 0.5, 0.375, 0.125])
    assert description(LAST)["optimizer"]["type"] == "AdamW"
    assert_ends_as_an_unbroken_run(optimizer="adamw", warmup=2, decay="cosine", lr=0.5, max_steps=5)


def test_kill_9_at_random_moments_loses_nothing():
    rng, step = random.Random(0), 0
    for attempt in range(4):
        process = start(*COMMAND, "--epochs", 10**6, "--checkpoint-seconds", 0, *["--resume"] * (attempt > 0))
        try:
            wait_for_step(RUN, step + 3, process)
            time.sleep(rng.uniform(0, 0.05))
        finally:
            process.kill()
            process.communicate()
        assert saved_step() > step
        step = saved_step()
    with open(RUN / "metrics.jsonl", "a") as file:
        file.write('{"step": 1, "tra')
    lm.train("lstm_lm", "train.txt", RUN, resume=True, max_steps=step + 2, **OPTIONS)
    assert not list(RUN.glob(".last*"))
    assert_ends_as_an_unbroken_run(max_steps=step + 2, checkpoint_seconds=0)


def test_a_full_disk_leaves_the_last_checkpoint():
    lm.train("lstm_lm", "train.txt", RUN, max_steps=3, **OPTIONS)
    before = LAST.read_bytes()
    room = (len(before) - 100,) * 2
    result = run(*COMMAND, "--resume", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, room))
    assert result.returncode == 2
    assert f"tnn: Cannot write {LAST}" in result.stderr
    assert "Traceback" not in result.stderr
    assert LAST.read_bytes() == before
    lm.train("lstm_lm", "train.txt", RUN, resume=True, max_steps=6, **OPTIONS)
    assert_ends_as_an_unbroken_run(max_steps=6)


def test_a_disk_that_fills_between_checkpoints_is_reported(monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tnn._training.run_folder.open", full, raising=False)
    with pytest.raises(TNNError, match=r"metrics.jsonl: No space left.*--resume"):
        lm.train("lstm_lm", "train.txt", RUN, **OPTIONS)
    assert saved_step() == 0


def test_what_may_and_may_not_change_on_resume():
    lm.train("lstm_lm", "train.txt", RUN, max_steps=2, **OPTIONS)
    before = LAST.read_bytes()
    Path("changed.txt").write_text(sentences(40).replace("cat", "act", 1), encoding="utf-8")
    base = {"config": "lstm_lm", "train": "train.txt", "out": RUN, "resume": True, "max_steps": 2} | OPTIONS
    for change, message in [
        ({"train": "changed.txt"}, "data has changed: changed.txt is not the --train text"),
        ({"valid": "train.txt"}, "not the --valid text"),
        ({"valid": None}, "started with --valid"),
        ({"batch_size": 6}, "batch_size = 5"),
        ({"vars": {"hidden": 9}}, "layers differ.*--set hidden=8"),
        ({"config": "gru_lm"}, "layers differ"),
    ]:
        with pytest.raises(TNNError, match=message):
            lm.train(**base | change)
    lm.train(**base)  # It is finished already.
    assert LAST.read_bytes() == before

    Path("same.gz").write_bytes(gzip.compress(sentences(40).replace("\n", "\r\n").encode("utf-16")))
    lm.train("lstm_lm", "same.gz", RUN, valid="valid.txt", resume=True, max_steps=4, backend="numpy", progress=False)
    assert_ends_as_an_unbroken_run(max_steps=4)

    (RUN / "best.safetensors").replace(LAST)
    with pytest.raises(TNNError, match="not the checkpoint of a run"):
        lm.train(**base)

"""A run owns its folder, and replaces an earlier one without a moment at which both are lost."""

import errno
import fcntl
import os
import shutil
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from from_outside import description
from lm_tools import SMALL, SMALL_FLAGS, TNN, at_step, records, saved_step, sentences, start, wait_for_step

from tnn import TNNError, lm

pytestmark = pytest.mark.slow

RUN = Path("run")
BEST = RUN / "best.safetensors"


def train(config="lstm_lm", out=RUN, **options):
    return lm.train(config, "train.txt", out, **SMALL | {"max_steps": 3, "log_every": 1} | options)


def contents(folder=RUN):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_owns_its_folder_before_it_has_read_anything():
    os.mkfifo("slow")
    first = threading.Thread(target=lm.train, args=("lstm_lm", "slow", RUN), kwargs=SMALL | {"max_steps": 2})
    first.start()
    with open("slow", "w", encoding="utf-8") as pipe:
        Path("alias").symlink_to(RUN)
        for options in ({}, {"resume": True}, {"overwrite": True}, {"out": "alias"}):
            with pytest.raises(TNNError, match=rf"in use by another run \(process {os.getpid()} on .*another --out"):
                train(**options)
        pipe.write(sentences(40))
    first.join()
    assert saved_step(RUN) == 2
    assert sorted(contents()) == ["best.safetensors", "last.safetensors", "metrics.jsonl"]


def test_another_process_is_refused_until_the_owner_is_killed():
    command = ["train", "lstm_lm", "--train", "train.txt", "--out", RUN, "--log-every", 1, "--epochs", 10**6]
    owner = start(*TNN, *command, *SMALL_FLAGS)
    try:
        wait_for_step(RUN, 1, owner)
        with pytest.raises(TNNError, match=f"process {owner.pid} on"):
            train(overwrite=True)
    finally:
        owner.kill()
        owner.communicate()
    train(resume=True)
    assert saved_step(RUN) == 3
    assert not (RUN / ".lock").exists()


def test_a_refused_run_removes_only_the_folders_it_made():
    Path("mine").mkdir()
    with pytest.raises(TNNError, match="too short"):
        train(out="mine/new/run", batch_size=10**6)
    assert contents(Path("mine")) == {}


def test_a_file_system_without_locks_gets_a_warning(monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(UserWarning, match="cannot be locked"):
        train()
    assert saved_step(RUN) == 3


def test_a_deleted_folder_is_made_again(monkeypatch):
    at_step(monkeypatch, 2, lambda: shutil.rmtree(RUN))
    train()
    assert saved_step(RUN) == 3


def test_a_deleted_folder_that_another_run_has_taken_is_left_to_it(monkeypatch):
    other = FileLock(RUN / ".lock")
    at_step(monkeypatch, 2, lambda: shutil.rmtree(RUN) or RUN.mkdir() or other.acquire(timeout=0))
    with pytest.raises(TNNError, match="in use"):
        train()
    assert list(contents()) == [".lock"]
    other.release()


def test_an_overwrite_that_cannot_save_changes_nothing(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train()
    before = contents()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TNNError, match="No space left"):
        train(BEST, overwrite=True, vars=None)
    assert contents() == before


def test_the_model_being_tuned_outlives_a_run_that_diverges():
    train()
    before = BEST.read_bytes()
    with pytest.raises(TNNError, match="diverged"):
        train(BEST, overwrite=True, vars=None, optimizer="sgd", lr=1e18, weight_decay=1e18, checkpoint_seconds=0)
    assert BEST.read_bytes() == before


@pytest.mark.parametrize("where", ["tnn._training.run_folder.RunFolder.clear_earlier_run", "tnn.Adam.step"])
def test_an_overwrite_that_was_cut_short_resumes_with_nothing_of_the_earlier_run(monkeypatch, where):
    def die(_):
        raise KeyboardInterrupt

    train(valid="valid.txt", max_steps=0)
    train(valid="valid.txt", max_steps=6, resume=True)
    before, worse = BEST.read_bytes(), {"valid": "valid.txt", "lr": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(where, die)
        train(overwrite=True, **worse)
    assert BEST.read_bytes() == before
    train(resume=True, **worse)
    train(out="fresh", **worse)
    assert BEST.read_bytes() == Path("fresh/best.safetensors").read_bytes()
    assert [line["step"] for line in records(RUN)] == [1, 2, 3]


def test_overwriting_leaves_a_linked_model_alone():
    train(out="elsewhere", max_steps=1)
    before = contents(Path("elsewhere"))
    RUN.mkdir()
    BEST.symlink_to("../elsewhere/best.safetensors")
    train(BEST, overwrite=True, vars=None)
    assert contents(Path("elsewhere")) == before
    assert description(BEST)["extras"]["step"] == 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_damaged_metrics_stop_neither_the_run_nor_its_plot(plots):
    train()
    (RUN / "curves.png").unlink()
    damage = [
        b'{"step": 1, "seconds": 1000}',
        b'{"step": 2, "seconds": null, "lr": "fast", "train_loss": [1], "valid_loss": {}}',
        b'{"step": 3, "seconds": NaN, "lr": Infinity, "train_loss": 1' + b"0" * 400 + b"}",
        b'{"step": true}',
        b"[" * 100_000,
        b"\0\0\xff\xfe",
        b"null",
    ]
    (RUN / "metrics.jsonl").write_bytes(b"\r\n".join(damage))
    train(resume=True, max_steps=4)
    assert [line["step"] for line in records(RUN)] == [1, 2, 3, 4]
    assert records(RUN)[-1]["seconds"] >= 1000
    assert (RUN / "curves.png").exists()


@pytest.mark.parametrize("spoil", [Path.mkdir, lambda path: path.symlink_to("/dev/full")])
def test_metrics_that_cannot_be_written_cost_no_step(spoil):
    train()
    (RUN / "metrics.jsonl").unlink()
    spoil(RUN / "metrics.jsonl")
    with pytest.warns(UserWarning, match="metrics.jsonl is not kept up") as caught:
        train(resume=True, max_steps=6)
    assert (saved_step(RUN), len(caught)) == (6, 1)

"""Several ranks train the model that one does."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import mpi_job
import numpy as np
import pytest
from compare import assert_close
from from_outside import description
from lm_tools import ONE_THREAD, SMALL_FLAGS, TNN, records, run, weights

from tnn._training.run_folder import RunFolder
from tnn._training.wording import flag

pytestmark = pytest.mark.slow

MPIEXEC = Path(sys.executable).with_name("mpiexec")
JOB = [sys.executable, mpi_job.__file__]
TRAIN = ["train", "lstm_lm", "--train", "train.txt", "--out", "run", *SMALL_FLAGS]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_what_one_process_trains(ranks):
    mpi_job.train("one-", 14)
    mpi_job.train("moved-", 4)
    env = {name: value for name, value in ONE_THREAD.items() if not name.startswith(("TNN_THREADS", "TNN_DEVICE"))}
    result = run(MPIEXEC, "-n", ranks, *JOB, "train", env=env)
    assert result.returncode == 0, result.stderr
    mpi_job.train("handed-", 14, resume=True)

    for name in mpi_job.RUNS:
        expected = weights(f"one-{name}/last.safetensors")
        for prefix in ("many-", "moved-", "handed-"):  # all on MPI, resumed on MPI, and resumed from MPI
            for key, array in weights(f"{prefix}{name}/last.safetensors").items():
                assert_close(array, expected[key])
        for key in ("step", "lr", "train_loss", "valid_loss", "grad_norm"):
            one, many = ([line[key] for line in records(Path(prefix + name))] for prefix in ("one-", "many-"))
            assert many == pytest.approx(one, rel=1e-4)

    for rank in range(ranks):
        with np.load(f"driven{rank}.npz") as driven:
            for key, array in mpi_job.drive_a_network().items():
                assert_close(driven[key], array)

    shares = [json.loads(Path(f"share{rank}.json").read_text()) for rank in range(ranks)]
    assert [share["device"] for share in shares] == [1, 2, 1][:ranks]
    assert sum(share["threads"] for share in shares) == max(ranks, len(os.sched_getaffinity(0)))


def test_rank_0_alone_prints():
    result = run(MPIEXEC, "-n", 2, *TNN, *TRAIN, "--max-steps", 3)
    assert result.returncode == 0, result.stderr
    assert (result.stdout, result.stderr.count("Device: "), result.stderr.count("train loss")) == ("", 1, 1)
    refused = run(MPIEXEC, "-n", 2, *TNN, *TRAIN, "--batch-size", 1, "--overwrite")
    assert refused.returncode == 2
    assert refused.stderr.count("\n") == refused.stderr.count("cannot be shared among 2 ranks") == 1


def test_ranks_that_are_not_told_their_number_join_all_the_same():
    result = run(MPIEXEC, "-pmi-port", "-n", 2, *TNN, *TRAIN, "--batch-size", 1)
    assert result.stderr.count("cannot be shared among 2 ranks") == 1


def test_tasks_of_srun_with_no_mpi_are_refused(cli, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    status, _, err = cli(*TRAIN)
    assert (status, Path("run").exists()) == (2, False)
    assert "srun started 4 tasks with no MPI" in err
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert cli(*TRAIN, "--max-steps", 1)[0] == 0


def test_a_rank_whose_library_did_not_join_the_job_is_refused(cli, monkeypatch):
    alone = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", alone)
    monkeypatch.setenv("PMIX_RANK", "1")
    assert "MPI sees only this one" in cli(*TRAIN)[2]


def test_a_folder_in_use_is_refused_once_for_all_ranks():
    with RunFolder("run", flag).claimed(resume=False, overwrite=False):
        refused = run(MPIEXEC, "-n", 2, *TNN, *TRAIN)
    assert refused.returncode == 2
    assert refused.stderr.count("\n") == refused.stderr.count("in use by another run") == 1


@pytest.mark.parametrize(
    ("how", "message", "step"), [("refusal", "the device is gone", 3), ("SIGKILL", "", 3), ("SIGTERM", "Stopped at", 4)]
)
def test_one_rank_that_fails_ends_the_job(how, message, step):
    result = run(MPIEXEC, "-n", 2, *JOB, how, *TRAIN, "--epochs", 10**6, "--checkpoint-seconds", 0)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert description("run/last.safetensors")["extras"]["run"]["position"]["step"] == step


def test_without_mpi4py_the_command_says_what_to_install(cli, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    status, _, err = cli(*TRAIN)
    assert status == 2
    assert "mpi extra" in err
    assert not Path("run").exists()

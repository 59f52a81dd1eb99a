"""A run of `fit` is the same after a kill, and on several ranks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fit_tools
import pytest
from compare import assert_close
from fit_tools import CONFIGS, SMALL, MadeUp, fit, last, logged
from from_outside import description

import tnn
from tnn import lm

pytestmark = pytest.mark.slow

RECIPE = {"optimizer": "adamw", "warmup": 4, "decay": "cosine", "lr": 0.02, "epochs": 2, "log_every": 1}


def in_processes(*runs, launcher=()):
    paths = os.pathsep.join(str(Path(fit_tools.__file__).parents[up]) for up in (1, 2))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, fit_tools.__file__, json.dumps(runs)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("kind", "backend"), [("tagger", "numpy"), ("speech", "native")])
def test_a_killed_run_resumes_bit_for_bit(kind, backend):
    options = RECIPE | {"checkpoint_seconds": 0, "backend": backend, "metadata": {"name": kind}}
    result = in_processes(options | {"kind": kind, "die_in_step": 13})
    assert result.returncode == -signal.SIGKILL, result.stderr
    position = description("run/last.safetensors")["extras"]["run"]["position"]
    assert position["step"] == 12 and position["epoch"] and position["offset"]
    fit(kind, resume=True, backend=backend)
    fit(kind, "whole", **options)
    assert last() == last("whole")
    assert Path("run/best.safetensors").read_bytes() == Path("whole/best.safetensors").read_bytes()
    assert logged("train_loss") == logged("train_loss", "whole")


def test_ctrl_c_saves_and_the_best_metric_is_remembered():
    figures = iter([3, 1, None, 2, 2])

    def metric(net):
        return next(figures) or signal.raise_signal(signal.SIGINT) or 5

    options = {"valid_every": 2, "max_steps": 10, "decay": "plateau", "lr": 0.5}
    with pytest.raises(KeyboardInterrupt):
        fit("classifier", metric=metric, **options)
    fit("classifier", metric=metric, resume=True)
    fit("classifier", "whole", metric=lambda net: 0, **options)
    assert last() == last("whole") and len(set(logged("lr"))) > 1
    assert logged("metric") == [3, 1, 5, 2, 2]
    assert description("run/best.safetensors")["extras"]["step"] == 4


def test_two_ranks_train_what_one_process_trains():
    options = {"optimizer": "sgd", "momentum": 0.5, "lr": 0.1, "epochs": 2, "log_every": 1}
    runs = []
    for kind, count in {"tagger": 7, "classifier": 1, "speech": 11}.items():  # With 1, a rank has only padding.
        fit(kind, f"one-{kind}", count, **options)
        fit(kind, f"moved-{kind}", count, **options, max_steps=1)
        runs += [options | {"kind": kind, "count": count, "out": f"two-{kind}"}]
        runs += [{"kind": kind, "count": count, "out": f"moved-{kind}", "resume": True}]
    result = in_processes(*runs, launcher=[Path(sys.executable).with_name("mpiexec"), "-n", "2"])
    assert (result.returncode, result.stderr) == (0, "")
    for kind in CONFIGS:
        one = tnn.load(f"one-{kind}/last.safetensors", backend="numpy")
        for out in f"two-{kind}", f"moved-{kind}":
            two = tnn.load(f"{out}/last.safetensors", backend="numpy")
            assert_close(two.params, one.params)
            assert two.train_steps == one.train_steps
        for key in "train_loss", "valid_loss", "grad_norm":
            assert_close(logged(key, f"two-{kind}"), logged(key, f"one-{kind}"))


def test_data_that_fails_on_one_rank_costs_no_step():
    options = {"kind": "classifier", "data_fails": 23 + 5 + 4}
    result = in_processes(options, launcher=[Path(sys.executable).with_name("mpiexec"), "-n", "2"])
    assert result.returncode and "KeyError: 'gone'" in result.stderr
    assert tnn.load("run/last.safetensors", backend="numpy").train_steps > 0


def test_what_may_not_change_on_resume():
    fit("speech", max_steps=2)
    before, data = last(), MadeUp("speech", 23)
    base = {"config": CONFIGS["speech"], "train": data, "out": "run", "valid": MadeUp("speech", 5, 1), **SMALL}
    for change, message in [
        ({"resume": False}, "earlier run. Add resume=True"),
        ({"train": MadeUp("speech", 23, seed=2)}, "data has changed: train"),
        ({"valid": data}, "data has changed: valid"),
        ({"valid": None}, "started with valid"),
        ({"metric": len}, "started without metric"),
        ({"warmup": 5}, "warmup = 0, and cannot resume with warmup=5"),
        ({"config": CONFIGS["classifier"]}, "layers differ"),
        ({"config": tnn.Network(CONFIGS["classifier"], backend="numpy")}, "layers differ"),
    ]:
        with pytest.raises(tnn.TNNError, match=message):
            tnn.fit(**base | {"resume": True} | change)
    assert last() == before
    noisy = [data[number] | {"x": data[number]["x"] + 0.1} for number in range(23)]
    with pytest.warns(UserWarning, match="train have the same lengths but other values"):
        tnn.fit(**base | {"train": noisy, "resume": True, "max_steps": 3})


def test_fit_and_lm_train_leave_each_others_runs_alone():
    Path("text").write_text("abc" * 30)
    fit("speech", max_steps=0)
    lm.train("lstm_lm", "text", "words", max_steps=0, vars={"hidden": 4}, **SMALL)
    with pytest.raises(tnn.TNNError, match=r"from a run of lm\.train"):
        fit("speech", "words", resume=True)
    with pytest.raises(tnn.TNNError, match=r"from a run of tnn\.fit"):
        lm.train("lstm_lm", "text", "run", resume=True, **SMALL)

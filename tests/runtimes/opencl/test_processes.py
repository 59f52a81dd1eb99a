"""Whole networks on a device: forks, threads, and making and dropping many."""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from new_process import python

import tnn
from tnn._cli import main, self_test

CONFIG = {
    "inputs": {"x": 19},
    "layers": {"rnn": {"type": "RNN", "dim": 37}},
    "connections": [("<input>.x", "rnn"), ("rnn", "<output>.y")],
}
FEED = {"x": np.random.default_rng(0).standard_normal((7, 5, 19))}


def train(seed=0, steps=1, backend="opencl"):
    net = tnn.Network(CONFIG, 5, 7, seed=seed, backend=backend)
    optimizer = tnn.SGD(net, lr=0.01, clip_norm=1.0)
    for _ in range(steps):
        net.propagate(FEED, train=True)
        net.backpropagate({"y": 1.0})
        optimizer.step()
    return net, optimizer


def weights(seed, steps=50):
    return train(seed, steps)[0].params["rnn.weight_hh"]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_use_after_fork_is_refused_and_harms_nobody():
    net, optimizer = train()
    before = net.params["rnn.weight_hh"]
    uses = [
        train,
        lambda: net.propagate(FEED),
        lambda: net.backpropagate({"y": 1.0}),
        lambda: net.params["rnn.weight_hh"],
        lambda: optimizer.grad_norm,
        optimizer.step,
        net.get_state,
    ]

    def child():
        for use in uses:
            with pytest.raises(tnn.TNNError, match=r"forked.*spawn"):
                use()
        train(backend="numpy")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert np.array_equal(net.params["rnn.weight_hh"], before)


def test_two_networks_in_two_threads_give_what_each_gives_alone():
    alone = [weights(seed) for seed in (1, 2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(weights, (1, 2)))
    finally:
        sys.setswitchinterval(interval)
    assert not np.array_equal(*alone)
    assert np.array_equal(together, alone)


def memory_after(count):
    for seed in range(count):
        weights(seed, steps=1)
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_thousand_networks_leave_no_memory_behind():
    # In a new process, where no memory that other tests freed can hide a leak. A network's weights alone are 8 KB.
    script = "from test_processes import memory_after as used; before = used(20); print(used(1000) - before)"
    result = python(script, PYTHONPATH=os.pathsep.join(sys.path))
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 2_000_000


@pytest.mark.parametrize("backend", ["auto", "opencl"])
def test_a_device_that_matches_nothing_is_refused(backend, monkeypatch):
    monkeypatch.setenv("TNN_DEVICE", "abacus")
    with pytest.raises(tnn.TNNError, match='TNN_DEVICE="abacus" matches no working'):
        tnn.Network(CONFIG, backend=backend)


def test_the_command_lists_chooses_and_tests(capsys):
    assert main(["devices", "--device", "0"]) == 0
    printed = capsys.readouterr().out
    for expected in ("compute units", "local memory", "is chosen: it", "Self-test passed"):
        assert expected in printed
    assert main(["devices", "--device", "abacus"]) == 2
    assert "matches no working" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_self_test_can_fail(factor):
    expected = self_test.results("numpy")
    found = expected | {"the gradient of lstm.bias": expected["the gradient of lstm.bias"] * factor}
    with pytest.raises(tnn.TNNError, match=r"the gradient of lstm\.bias is off"):
        self_test.largest_error(found, expected)


def test_the_hosts_signal_handlers_environment_and_collector_stay(tmp_path):
    script = """
import ctypes, gc, itertools, signal
library = ctypes.CDLL(None)

def settings():
    actions = {number: ctypes.create_string_buffer(512) for number in signal.valid_signals()}
    for number, action in actions.items():
        library.sigaction(number, None, action)
    variables = ctypes.POINTER(ctypes.c_char_p).in_dll(library, "environ")
    variables = set(itertools.takewhile(bool, (variables[n] for n in itertools.count())))
    return {*((number, action.raw[:8]) for number, action in actions.items()), *variables, gc.isenabled()}

signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
from test_processes import train
before = settings()
train()[1].grad_norm
assert settings() == before, settings() ^ before
signal.raise_signal(signal.SIGUSR1)
"""
    for _ in "compiling", "cached":
        result = python(script, POCL_CACHE_DIR=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
        assert result.stdout == "heard\n", result.stderr

"""What the native runtime promises the process that it runs in."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from new_process import python
from own_kernels import GO_ON, recorded, until
from tables import one_layer, table

import tnn
from tnn._codegen.translation import Translation
from tnn._engine import model_of, plan_for
from tnn._runtimes import host
from tnn._runtimes.native import interrupts, linker

CONFIG = one_layer({"type": "LSTM", "dim": 64}, 19)
FEED = {"x": np.random.default_rng(0).standard_normal((20, 16, 19))}


def trained(seed=0, steps=3, net=None):
    net = net or tnn.Network(CONFIG, 16, 20, seed=seed, backend="native", threads=3)
    optimizer = tnn.SGD(net, lr=0.01, clip_norm=1.0)
    for _ in range(steps):
        net.propagate(FEED, train=True)
        net.backpropagate({"y": 1.0})
        optimizer.step()
    return net.params["layer.weight_hh"]


def in_a_new_process(script, **settings):
    result = python(script, PYTHONPATH=os.pathsep.join(sys.path), **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_leaves_its_host_as_it_was_and_loads_no_driver():
    script = r"""
import ctypes, gc, itertools, os, re, sys
import numpy as np

def settings():
    masks = re.findall(r"(Sig(?:Blk|Ign|Cgt)):\s*(\w+)", open("/proc/thread-self/status").read())
    variables = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    variables = list(itertools.takewhile(bool, (variables[n] for n in itertools.count())))
    cores = {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
    # The C library keeps signals 32 and 33 for its threads.
    return [(name, int(mask, 16) & ~(3 << 31)) for name, mask in masks], variables, cores, sys.getswitchinterval()

before = settings()
gc.disable = gc.enable = gc.freeze = gc.set_threshold = os.putenv = os.unsetenv = None
import tnn
net = tnn.Network(tnn.load_config("lstm_lm", vocab=5), 16, 20)
net.propagate({"tokens": np.ones((20, 16), int), "targets": np.ones((20, 16), int)}, train=True)
net.backpropagate({"loss": 1})
tnn.SGD(net, 0.1).step()
assert settings() == before
assert "pyopencl" not in sys.modules and not re.search("(?i)opencl|pocl", open("/proc/self/maps").read())
print(net.backend)
"""
    assert in_a_new_process(script, TNN_DEVICE="cpu") == "native\n"
    assert in_a_new_process(script, TNN_DEVICE="", OCL_ICD_VENDORS=Path(__file__).parent) == "native\n"


def test_the_hosts_floating_point_mode_stays_and_changes_no_result():
    script = """
import ctypes, platform, numpy as np, tnn
from test_quiet_guest import CONFIG, FEED
library, upwards = ctypes.CDLL("libm.so.6"), 0x800 if platform.machine() == "x86_64" else 0x400000
nets, tiny, one = [tnn.Network(CONFIG, 16, 20, backend="native", threads=2) for _ in range(2)], 1e-310, 1.0
usual = nets[0].propagate(FEED)["y"]
assert one + tiny == 1 and tiny / 2 > 0
assert library.fesetround(upwards) == 0
assert (nets[1].propagate(FEED)["y"] == usual).all()
assert one + tiny > 1 and tiny / 2 > 0
"""
    in_a_new_process(script)


def test_it_releases_the_gil():
    _, marks, run = recorded(1, [(0, 1, GO_ON)])

    def let_go_on():
        until(lambda: marks[0])
        marks[GO_ON] = 1

    with ThreadPoolExecutor() as pool:
        pool.submit(let_go_on)
        run()
    assert marks[0] == marks[GO_ON] == 1


@pytest.mark.parametrize("threads", [2, 5])
def test_work_groups_run_at_the_same_time(threads):
    """Each waits for all the others."""
    _, marks, run = recorded(threads, [(0, threads, -1), (threads, threads, -1)])
    run()
    assert marks.sum() == 2 * threads


def test_a_job_ends_while_all_helpers_are_held_by_another():
    _, marks, run = recorded(3, [(0, 3, GO_ON)])
    alone = trained()
    with ThreadPoolExecutor() as pool:
        pool.submit(run)
        until(lambda: marks[:3].all())
        beside = trained()
        marks[GO_ON] = 1
    assert np.array_equal(beside, alone)


def test_ctrl_c_comes_through_in_the_middle_of_a_launch_and_the_later_ones_never_run():
    runtime, marks, run = recorded(2, [(0, 2, GO_ON), (2, 2, GO_ON)], nanoseconds=1e10)
    threading.Thread(target=lambda: until(lambda: marks[:2].all()) or os.kill(os.getpid(), signal.SIGINT)).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run()
    finally:
        signal.signal(signal.SIGINT, before)
        marks[GO_ON] = 1
    runtime.wait()
    assert marks[:4].tolist() == [1, 1, 0, 0]
    run()
    assert marks[:4].all()


def test_a_process_can_exit_while_an_interrupted_launch_goes_on():
    script = """
import os, signal, threading
from own_kernels import GO_ON, recorded, until
signal.signal(signal.SIGINT, signal.default_int_handler)
_, marks, run = recorded(2, [(0, 2, GO_ON)], nanoseconds=1e10)
threading.Thread(target=lambda: until(lambda: marks[:2].all()) or os.kill(os.getpid(), signal.SIGINT)).start()
try:
    run()
except KeyboardInterrupt:
    print("stopped")
"""
    assert in_a_new_process(script) == "stopped\n"


CTC = table(
    {"x": 3, "ids": "index"},
    {"out": {"type": "Affine", "dim": 3}, "ctc": {"type": "CTC"}},
    *[("<input>.x", "out"), ("out", "ctc"), ("<input>.ids", "ctc.labels"), ("ctc", "<output>.y")],
)


@pytest.mark.parametrize(
    ("config", "rows", "steps"),
    [
        (one_layer({"type": "LSTM", "dim": 512}, 512), 32, 500),
        (one_layer({"type": "Mamba"}, 256), 8, 4000),
        (CTC, 1, 20_000),
    ],
)
def test_a_pass_that_may_take_a_second_counts_as_long(config, rows, steps):
    net = tnn.Network(config, rows, steps, backend="native")
    plan, runtime = plan_for(net, train=True), model_of(net).runtime
    translation = Translation(plan, list(plan.phases), runtime.family(runtime.tiles[0]))
    for commands in plan.forward, plan.backward:
        assert translation.schedule(commands, rows, plan.extent._replace(sequences=1)).nanoseconds > linker._LONG


def test_a_long_pass_gives_the_same_bits_even_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    usual = trained()
    monkeypatch.setattr(linker, "_LONG", 1)
    assert np.array_equal(trained(), usual)
    monkeypatch.setattr(interrupts, "_QUICK", 0)
    assert np.array_equal(trained(), usual)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert np.array_equal(trained(), usual)


def test_helpers_sleep_while_there_is_no_work():
    script = """
import os, time
from own_kernels import recorded, until
others = set(os.listdir("/proc/self/task"))
recorded(4, [(0, 4, -1)])[2]()
helpers = set(os.listdir("/proc/self/task")) - others

def lines(start):
    return [line for own in helpers for line in open(f"/proc/self/task/{own}/status") if start in line]

until(lambda: all("sleeping" in line for line in lines("State:")))
time.sleep(0.05)
switches = lines("ctxt_switches")
time.sleep(0.2)
print(len(helpers), lines("ctxt_switches") == switches and all("sleeping" in line for line in lines("State:")))
"""
    assert in_a_new_process(script) == "3 True\n"


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_goes_on_with_helpers_of_its_own_though_a_job_was_running():
    net, expected = tnn.Network(CONFIG, 16, 20, backend="native", threads=3), trained()
    net.propagate(FEED, train=True), net.reset()
    _, marks, run = recorded(3, [(0, 3, GO_ON), (3, 3, -1)])

    def child():
        assert np.array_equal(trained(net=net), expected) and np.array_equal(trained(), expected)
        marks[GO_ON] = 1
        run()  # Its second launch needs three threads at once.

    with ThreadPoolExecutor() as pool:
        pool.submit(run)
        until(lambda: marks[:3].all())
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        marks[GO_ON] = 1
    process.join(120)
    process.kill()
    assert process.exitcode == 0
    assert np.array_equal(trained(net=net), expected)


def test_networks_in_several_threads_give_what_each_gives_alone():
    alone = [trained(seed, 30) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(trained, range(4), [30] * 4))
    assert not np.array_equal(*alone[:2])
    assert np.array_equal(together, alone)


def threads_of(**options):
    return model_of(tnn.Network(CONFIG, backend="native", **options)).runtime.cores


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A process that may run on 16 cores. It takes its lines of /proc/self/cgroup, and the groups' files."""
    monkeypatch.delenv("TNN_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")

    def set_up(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return set_up


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "50000 100000"}, 1),
        (
            "3:memory:/\n2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_is_the_cores_that_affinity_and_quotas_leave(cgroups, own, files, threads):
    cgroups(own, files)
    assert threads_of() == threads


def test_the_argument_comes_before_the_variable_and_bad_ones_are_refused(cgroups, monkeypatch):
    monkeypatch.setenv("TNN_THREADS", " 5 ")
    assert (threads_of(), threads_of(threads=7)) == (5, 7)
    for bad in 0, -1, 2.0, True, "2", 10**6:
        with pytest.raises(tnn.TNNError, match=r"threads is .* from 1 to"):
            threads_of(threads=bad)
    for bad in "0", "-1", "two", "1.5":
        monkeypatch.setenv("TNN_THREADS", bad)
        with pytest.raises(tnn.TNNError, match="TNN_THREADS is"):
            threads_of()
    with pytest.raises(tnn.TNNError, match="threads= is for the native runtime"):
        tnn.Network(CONFIG, backend="numpy", threads=2)


def test_one_thread_starts_none():
    script = """
import os, tnn
from test_quiet_guest import CONFIG, trained
before = len(os.listdir("/proc/self/task"))
trained(net=tnn.Network(CONFIG, 16, 20, backend="native", threads=1))
from own_kernels import until
until(lambda: len(os.listdir("/proc/self/task")) == before)
"""
    in_a_new_process(script)


def test_a_fused_cell_runs_on_pytorchs_threads_and_on_its_own_after_a_fork():
    script = """
import os, torch, tnn.torch
torch.set_num_threads(3)
torch.ones(10**6).exp()
cell, xs = torch.nn.GRUCell(32, 32), torch.randn(20, 48, 32)
fused, alone = (tnn.torch.fuse(cell, backend="native", threads=threads) for threads in (None, 1))
with torch.no_grad():
    expected, before = alone(xs)[0].numpy(), len(os.listdir("/proc/self/task"))
    for _ in range(20):
        assert abs(fused(xs)[0].numpy() - expected).max() < 1e-6
    from own_kernels import until
    until(lambda: len(os.listdir("/proc/self/task")) <= before)
    assert (torch.full((10**6,), 1e-39) * 2).min() > 0  # No thread of PyTorch's is left flushing subnormal numbers.
    if not os.fork():
        torch.set_num_threads(1)  # PyTorch's own threads did not come along, and it would wait for them.
        torch.get_num_threads, before = lambda: 3, len(os.listdir("/proc/self/task"))
        is_right = abs(fused(xs)[0].numpy() - expected).max() < 1e-6
        os._exit(int(not is_right or len(os.listdir("/proc/self/task")) != before + 2))
print(os.wait()[1])
"""
    assert in_a_new_process(script, TNN_THREADS="") == "0\n"

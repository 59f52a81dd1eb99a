"""A long build says what it is doing. Here a build is held up until its line has come, so nothing is timed."""

import io
import os
import sys
import threading
import warnings

import numpy as np
import pytest
from tables import exact, one_layer

import tnn
from tnn._engine import slow_builds
from tnn._plan import Planner
from tnn._runtimes.native.linker import NativeLinker

CONFIG, FEED = one_layer({"type": "Affine", "dim": 2}), {"x": np.ones((2, 1, 1))}


class Listener(io.StringIO):
    def __init__(self):
        super().__init__()
        self.heard = threading.Semaphore(0)

    def write(self, text):
        super().write(text)
        self.heard.release()

    def wait(self):
        assert self.heard.acquire(timeout=60), "nothing was said while the build went on"

    def lines(self):
        return self.getvalue().splitlines()


def listen(monkeypatch, patience=0.0):
    monkeypatch.setattr(slow_builds, "PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", listener := Listener())
    return listener


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "tnn build clock"]


def test_slow_planning_says_so_once_while_it_goes_on(monkeypatch):
    net, begin = exact(CONFIG), Planner.__init__
    listener = listen(monkeypatch)
    monkeypatch.setattr(Planner, "__init__", lambda *arguments: listener.wait() or begin(*arguments))
    net.propagate(FEED)
    assert listener.lines() == ["TNN is still planning the network, after 0 s."] and not watchers()


def test_slow_compiling_says_so_and_later_calls_start_no_thread(monkeypatch):
    net, add = tnn.Network(CONFIG, 1, 2, backend="native"), NativeLinker.add
    listener = listen(monkeypatch)

    def slow_compiler(*arguments):
        while "still compiling" not in listener.getvalue():
            listener.wait()
        return add(*arguments)

    monkeypatch.setattr(NativeLinker, "add", slow_compiler)
    for work in lambda: net.propagate(FEED, train=True), lambda: net.backpropagate({"y": 1}):
        work()
        assert sum("still compiling" in line for line in listener.lines()) == 1 and not watchers()
        listener.seek(0), listener.truncate()
    monkeypatch.setattr(threading, "Thread", None)
    net.propagate(FEED, train=True)
    net.backpropagate({"y": 1})
    assert not listener.lines()


def test_a_quick_build_is_silent_and_a_failed_one_leaves_no_thread(monkeypatch):
    listener = listen(monkeypatch, patience=3600)
    exact(CONFIG).propagate(FEED)
    with pytest.raises(tnn.ConfigError):
        exact(one_layer({"type": "Nothing"}))
    assert not listener.lines() and not watchers()


def test_the_parts_of_a_build_add_up(monkeypatch):
    listener, clock, now = listen(monkeypatch, patience=3600), slow_builds.BuildClock(), [0]
    monkeypatch.setattr(slow_builds, "monotonic", lambda: now[0])
    for _ in range(2):
        with clock.watching("planning"):
            now[0] += 1800
    with clock.watching("compiling"):
        listener.wait()
    with clock.watching("compiling more"):
        pass
    assert listener.lines() == ["TNN is still compiling, after 3600 s."]


@pytest.mark.parametrize("lost", ["closed", "absent", "broken pipe"])
def test_a_lost_standard_error_stops_nothing(lost, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    failures = []
    with open(writer, "w") as stream:
        if lost == "closed":
            stream.close()
        listen(monkeypatch)
        monkeypatch.setattr(sys, "stderr", None if lost == "absent" else stream)
        monkeypatch.setattr(threading, "excepthook", failures.append)
        with slow_builds.BuildClock().watching("planning"):
            for watcher in watchers():
                watcher.join()
    assert not failures


def test_a_build_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert exact(CONFIG).propagate(FEED)["y"].shape == (2, 1, 2)


def test_a_child_that_is_forked_during_a_build_finishes_it_and_can_speak(monkeypatch):
    listen(monkeypatch, patience=3600)
    with warnings.catch_warnings(action="ignore"), slow_builds.BuildClock().watching("planning"):
        child = os.fork()
    if not child:
        try:
            listener = listen(monkeypatch)
            with slow_builds.BuildClock().watching("planning"):
                listener.wait()
            os._exit(len(watchers()))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

"""Damaged and foreign model files, and writes that are cut short."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from compare import assert_close
from safetensors import safe_open

import tnn
from tnn._model_file import read
from tnn._model_file.writing import encode

MODEL = Path(__file__).parents[1] / "data" / "model_v1.safetensors"


def load(path):
    return tnn.load(path, backend="numpy")


def parts():
    with safe_open(MODEL, "numpy") as file:
        names = file.keys()
        return json.loads(file.metadata()["tnn"]), {name: file.get_tensor(name) for name in names if name != "checksum"}


def test_each_kind_of_bad_file_has_its_message(tmp_path):
    whole, (description, tensors) = MODEL.read_bytes(), parts()
    for data, message in [
        (b"", "empty"),
        (whole[:100], "cut off"),
        (whole[:-1], "cut off"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (b"return {layers = {}}", "not a TNN model"),
        (b"PK\3\4" + bytes(100), "PyTorch"),
        (safetensors.numpy.save({"weight": np.ones(3)}), "not a TNN model"),
        (encode(description | {"version": 3}, {}), "version 3.*Upgrade"),
        (encode(description | {"batch_size": 10**9}, tensors), "rows"),
        (encode(description, tensors | {"params/out.bias": np.ones(1)}), "out.bias"),
    ]:
        (tmp_path / "model").write_bytes(data)
        with pytest.raises(tnn.TNNError, match=message):
            load(tmp_path / "model")
    for path, message in [(tmp_path / "absent", "No such file"), (tmp_path, "folder"), (None, "not a file name")]:
        with pytest.raises(tnn.TNNError, match=message):
            load(path)


def test_no_changed_byte_is_misread(tmp_path):
    whole, expected, rng, path = MODEL.read_bytes(), read(MODEL), random.Random(0), tmp_path / "model"
    refused = 0
    for _ in range(500):
        data, at = bytearray(whole), rng.randrange(len(whole))
        span = rng.choice([1, 1, 1, 8, len(whole)])
        data[at : at + span] = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), b"", rng.randbytes(span)])
        path.write_bytes(data)
        try:
            np.testing.assert_equal(vars(read(path)) | {"extras": 0}, vars(expected) | {"extras": 0})
            np.testing.assert_equal(vars(read(path).extras), vars(expected.extras))
        except tnn.TNNError:
            refused += 1
    assert refused > 475


ODD_VALUES = [None, True, -1, 0, 1, 2, 0.5, 10**6, 10**12, 10**400, float("nan"), "", "x", "\x1b[2J", [], [[]], {}]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutate(rng, description, tensors):
    if rng.random() < 0.7:
        everywhere = list(places({key: description[key] for key in ("config", "optimizer")}))[1:]
        parent, key = rng.choice(everywhere if rng.random() < 0.7 else [(description, key) for key in description])
        value = rng.choice(ODD_VALUES)
    else:
        parent, key = tensors, rng.choice(sorted(tensors))
        array = tensors[key]
        changes = [array[:0], array[:1], array[None], array.ravel(), array.astype(int), array * np.nan, np.array(1.0)]
        value = np.asarray(rng.choice(changes), order="C")
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = value


def fuzz_behind_the_checksum(folder, cases):
    """Each file has a true checksum and one wrong part. Runs in a process of its own, under a cap on memory."""
    refused, path = 0, Path(folder) / "model"
    for seed in range(cases):
        print("seed", seed, flush=True)
        description, tensors = parts()
        mutate(random.Random(seed), description, tensors)
        path.write_bytes(encode(description, tensors))
        try:
            net = tnn.load(path, backend="numpy", chunk_size=3)
            optimizer = tnn.Adam(net)
            optimizer.load(path)
            net.propagate({key: np.zeros((1, net.batch_size), int) for key in ("tokens", "targets")}, train=True)
            net.backpropagate({"loss": 1})
            optimizer.step()
        except tnn.TNNError as error:
            assert "\x1b" not in str(error)
            refused += 1
    assert cases / 2 < refused < cases


def run_python(script, *arguments, start=subprocess.run, **options):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    return start([sys.executable, "-c", script, *map(str, arguments)], env=environment, **options)


def test_wrong_contents_with_a_true_checksum_work_or_are_refused(tmp_path):
    script = """
import resource, sys
from test_model_file_faults import fuzz_behind_the_checksum
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
fuzz_behind_the_checksum(sys.argv[1], 400)
"""
    run_python(script, tmp_path, check=True)


def test_a_write_that_runs_out_of_room_keeps_the_old_file(tmp_path):
    (tmp_path / "model").write_bytes(MODEL.read_bytes())
    script = """
import resource, sys, tnn
net = tnn.load(sys.argv[1], backend="numpy")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    net.save(sys.argv[1])
except tnn.TNNError as error:
    print(error)
"""
    assert "free space" in run_python(script, tmp_path / "model", check=True, capture_output=True, text=True).stdout
    assert os.listdir(tmp_path) == ["model"]
    assert (tmp_path / "model").read_bytes() == MODEL.read_bytes()


def test_killed_writers_leave_a_whole_file_and_their_litter_is_swept(tmp_path):
    script = """
import sys, tnn
net = tnn.load(sys.argv[1], backend="numpy")
net.save(sys.argv[2])
print(flush=True)
while True:
    net.save(sys.argv[2])
"""
    path, net = tmp_path / "model", load(MODEL)
    writers = [run_python(script, MODEL, path, start=subprocess.Popen, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for writer in writers:
            time.sleep(0.05)
            assert writer.poll() is None, "writers must not disturb each other"
            writer.kill()
            assert_close(read(path).params, net.params, 0)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    (tmp_path / f".model.{'a' * 16}.partial").write_bytes(b"half a model")
    net.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_are_kept_and_odd_places_refused(tmp_path):
    net, real, link = load(MODEL), tmp_path / ("m" * 255), tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    net.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert_close(read(real).params, net.params, 0)
    os.mkfifo(tmp_path / "pipe")
    for path, message in [(tmp_path, "folder"), (tmp_path / "pipe", "device"), (tmp_path / "a" / "b", "not exist")]:
        with pytest.raises(tnn.TNNError, match=message):
            net.save(path)

"""Damaged tables and connection strings either work or are refused."""

import json
import os
import random
import subprocess
import sys

import fuzz_configs
from tables import table

import tnn


def test_damaged_tables_work_or_are_refused():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Threads take address space.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, fuzz_configs.__file__, "0", "200"]
    tally = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert tally["crashed"] == {}
    assert tally["worked"] >= 10 and tally["refused"] >= 100


def test_a_garbled_port_is_refused_unless_it_spells_a_real_one():
    rng, accepted = random.Random(0), set()
    for _ in range(2000):
        text = fuzz_configs.garble(rng.choice(["cell", "cell.h", "cell[2]", "<input>.x"]), rng)
        config = table({"x": 1}, {"cell": {"type": "LSTM", "dim": 1}}, ("<input>.x", "cell"), (text, "<output>.y"))
        try:
            tnn.Network(config, backend="numpy")
            accepted.add(text.replace("[0", "["))
        except tnn.ConfigError as error:
            assert "connection 2" in str(error) and str(error).isprintable()
    real = {"cell", "cell.h", "cell.c", "cell[1]", "cell[2]", "<input>", "<input>.x", "<input>[1]"}
    assert len(accepted) >= 5 and accepted <= real

"""What each rank runs in test_lm_mpi.py: python mpi_job.py TASK"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from lm_tools import SMALL, table

import tnn
from tnn import lm
from tnn._cli import main

RUNS = {
    "stream": {"vars": {"hidden": 8, "dropout": 0.3}, "optimizer": "sgd", "momentum": 0.5, "clip_norm": 0.2},
    "sentences": {"batching": "sentences", "optimizer": "sgd", "average": "rows", "decay": "plateau", "valid_every": 3},
}


def train(prefix, steps, resume=False):
    for name, options in RUNS.items():
        options = SMALL | options | {"valid": "valid.txt", "unit": "word", "max_steps": steps, "resume": resume}
        lm.train("lstm_lm", "train.txt", prefix + name, **options)


def drive_a_network():
    """One chunk's gradients and BatchNorm's running mean."""
    ids = np.random.default_rng(0).integers(0, 9, (5, 7))
    config = table(9, {"cell": {"type": "Dropout", "rate": 0.5}, "norm": {"type": "BatchNorm"}})
    config["connections"] += [("embed", "norm"), ("norm", "<output>.normed")]
    with tnn.data_parallel() as ranks:
        rows = ranks.rows(7)
        net = tnn.Network(config, rows.stop - rows.start, 4, backend="numpy")
        net.first_row = rows.start
        loss = net.propagate({"tokens": ids[:-1, rows], "targets": ids[1:, rows]}, train=True)["loss"]
        net.backpropagate({"loss": 1 / 7})
        ranks.sum_gradients(net)
        return {**net.grads, "mean": net.statistics["norm.running_mean"], "loss": ranks.sum(loss.sum())}


def share_a_host():
    from tnn._engine import model_of
    from tnn._runtimes.opencl import devices
    from tnn._runtimes.opencl.probe import Finding

    cards = [("a", "GPU", "broken"), ("a", "GPU", None), ("a", "GPU", None), ("b", "GPU", None), ("c", "CPU", None)]
    devices.survey = lambda: [Finding(driver, "a card", kind, [], fault) for driver, kind, fault in cards]
    with tnn.data_parallel() as ranks:
        share = {
            "device": ranks.device(),
            "threads": model_of(tnn.Network("bidirectional_tagger", backend="native")).runtime.cores,
        }
        Path(f"share{ranks.rank}.json").write_text(json.dumps(share))


def fail_at_step_4(how):
    step = tnn.Adam.step

    def failing_step(optimizer):
        if os.environ["PMI_RANK"] == "1" and optimizer.steps == 3:
            if how == "refusal":
                raise tnn.TNNError("the device is gone")
            os.kill(os.getpid(), getattr(signal, how))
        step(optimizer)

    tnn.Adam.step = failing_step
    sys.exit(main(sys.argv[2:]))


if __name__ == "__main__":
    tnn._training.metrics.plot_curves = lambda records, path: None
    if sys.argv[1] == "train":
        train("many-", 14)
        train("moved-", 14, resume=True)
        train("handed-", 6)
        np.savez(f"driven{os.environ['PMI_RANK']}.npz", **drive_a_network())
        share_a_host()
    else:
        fail_at_step_4(sys.argv[1])

"""examples/voice_activity.py beside Silero VAD's own files: the largest difference, and the time for a frame.

pip install --no-deps silero-vad
python -m benchmarks.voice_activity recording.wav
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from data_sets import packaged_file
from voice_activity import CONTEXT, RATE, detector, frames, silero_weights

TOLERANCE = 1e-5


def with_tnn():
    stream = detector(silero_weights()).stream()
    return lambda frame: stream.push({"samples": frame})["speech"].item()


def with_onnxruntime():
    """With one thread, as the package runs it."""
    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(packaged_file(None, "silero_vad", "data/silero_vad.onnx"), options)
    feed = {"input": np.zeros((1, CONTEXT), np.float32), "state": np.zeros((2, 1, 128), np.float32)}
    feed["sr"] = np.array(RATE)

    def step(frame):
        """None starts afresh."""
        if frame is None:
            return feed.update({key: np.zeros_like(feed[key]) for key in ("input", "state")})
        feed["input"] = np.concatenate([feed["input"][:, -CONTEXT:], frame], 1)
        chance, feed["state"] = session.run(None, feed)
        return chance.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    recording, engines = list(frames(args.wav)), {"TNN": with_tnn(), "onnxruntime": with_onnxruntime()}
    torch.set_num_threads(1)  # Others would spin while the engines are timed.
    own = torch.jit.load(packaged_file(None, "silero_vad", "data/silero_vad.jit"))
    expected = np.array([own(torch.from_numpy(frame), RATE).item() for frame in recording])
    errors = {name: np.abs([step(frame) for frame in recording] - expected).max() for name, step in engines.items()}
    times = {name: [] for name in engines}
    for _ in range(args.rounds):
        for name, step in engines.items():
            for frame in recording:
                start = time.perf_counter()
                step(frame)
                times[name].append(time.perf_counter() - start)
    print(f"{len(recording)} frames, of which {np.mean(expected > 0.5):.0%} are speech.\n")
    print("| Engine | Largest difference | Median µs | 99th percentile µs |\n|---|---|---|---|")
    for name, seconds in times.items():
        median, tail = np.percentile(seconds, [50, 99]) * 1e6
        print(f"| {name} | {errors[name]:.1e} | {median:.0f} | {tail:.0f} |")
    if not errors["TNN"] <= TOLERANCE:
        sys.exit(f"TNN differs from the package's model by more than {TOLERANCE:g}")


if __name__ == "__main__":
    main()

"""Times each command of a plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

from tnn._engine import BaseNetwork, frame_of, model_of
from tnn._errors import printable
from tnn._explain.commands import line_of, operations, rate_in_words, rate_of, slowest_last, summary
from tnn._flags import Flag
from tnn._made_up import made_up_feed, whole_sequences
from tnn._optimizers import SGD
from tnn._plan.commands import Command
from tnn._text_table import paragraph, table


@dataclass
class Timing:
    phase: str
    what: str
    operations: int = 0
    rate: int | None = None
    launches: int = 0
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(self.samples)


@dataclass
class Profile:
    commands: list[Timing]
    device: str
    whole: Timing  # The public calls, with the feed and the outputs, and no waits between commands.

    def __str__(self) -> str:
        total = Timing("", "sum of the above", self.whole.operations)
        total.launches = sum(timing.launches for timing in self.commands)
        total.samples = [sum(timing.seconds for timing in self.commands)]
        rows = [
            (
                timing.phase,
                f"{timing.seconds * 1e3:.3f}",
                f"{timing.seconds / total.seconds:.1%}" if total.seconds else "",
                timing.launches,
                f"{timing.operations / timing.seconds / 1e9:.1f}" if timing.operations else "",
                timing.what,
            )
            for timing in (*self.commands, total, self.whole)
        ]
        title = f"Profile on {printable(self.device)}: medians of {len(self.whole.samples)} runs on made-up data. "
        title += "GFLOP/s counts products only."
        header = ["", "ms", "share", "launches", "GFLOP/s", "command"]
        return "\n".join(paragraph(title) + table(header, rows, right=range(1, 5)) + self._by_rate())

    def _by_rate(self) -> list[str]:
        rows = []
        for rate in slowest_last(timing.rate for timing in self.commands if timing.rate):
            own = [timing for timing in self.commands if timing.rate == rate]
            seconds, count = sum(timing.seconds for timing in own), sum(timing.operations for timing in own)
            rows.append((rate_in_words(rate), f"{seconds * 1e3:.3f}", f"{count:,}"))
        return ["", "By rate", *table(["", "ms", "operations in products"], rows, right=[1, 2])] * (len(rows) > 1)


def profile(net: BaseNetwork, *, train: bool = True, repeats: int = 9) -> Profile:
    """Profile a training step, or one call of inference. This moves the network's state and running statistics on.

    Training asks for the losses and takes a clipped SGD step of size 0.
    """
    model, steps = model_of(net), net.chunk_size + net.lookahead
    live = np.full((steps, net.batch_size), int(Flag.HAS_INPUT | Flag.HAS_LABEL))
    flags = whole_sequences(live, net.chunk_size) if model.per_sequence else None
    feed = made_up_feed(net, steps, np.random.default_rng(0), flags)
    seeded = model.losses or model.seedable(net.outputs)
    wanted = seeded if train and seeded else list(net.outputs)
    optimizer = SGD(net, lr=0.0, clip_norm=1.0) if train else None

    def whole_step() -> None:
        net.propagate(feed, flags, train=train, outputs=wanted)
        if optimizer:
            net.backpropagate(dict.fromkeys(seeded, 1 / net.batch_size))
            optimizer.step()

    def run_alone(*commands: Command) -> None:
        frame_of(net).run_alone(*commands)

    whole_step()
    timings: dict[object, Timing] = {}
    work: list[tuple[Timing, Callable[[], None]]] = []
    if optimizer:  # Any pass begins with this, once the weights have changed.
        timings[None] = Timing("intake", "pack the weights")
        work.append((timings[None], run_alone))
    for phase, commands in frame_of(net).plan.phases.items():
        for command in commands:
            key = phase, line_of(command)
            timing = timings.setdefault(key, Timing(phase, summary(command), rate=rate_of(command)))
            timing.operations += operations(command, steps, net.batch_size)
            work.append((timing, partial(run_alone, command)))
    if optimizer:
        timings[optimizer] = Timing("update", type(optimizer).__name__)
        work.append((timings[optimizer], optimizer.step))
    parts = list(timings.values())
    whole = Timing("", "the whole step, as a program calls it", sum(timing.operations for timing in parts))
    work.append((whole, whole_step))

    model.runtime.wait()
    for _ in range(repeats):
        for timing in (*parts, whole):
            timing.launches = 0
            timing.samples.append(0.0)
        for timing, run in work:
            launches, start = net.launches, perf_counter()
            run()
            model.runtime.wait()
            timing.samples[-1] += perf_counter() - start
            timing.launches += net.launches - launches
    return Profile(parts, net.device, whole)

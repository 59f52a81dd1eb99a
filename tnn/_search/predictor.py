"""A network whose rows each read tokens of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tnn._engine import BaseNetwork
from tnn._flags import Flag
from tnn._primitives.types import Key


@dataclass
class Predictor:
    """Feeds tokens to a network's rows, and gives the logits of the token that follows in each."""

    net: BaseNetwork  # With the shortest chunk. Its logits must not depend on later tokens.
    restart_at: int | None = None  # A token that starts a new sequence.
    input: Key = "tokens"
    output: Key = "logits"
    fixed: Mapping[Key, np.ndarray] = field(default_factory=dict)  # Other inputs, which stand at every step and row.
    # A network with look-ahead cannot step past a token for good until the next ones are known.
    _waiting: dict[int, list[int]] = field(default_factory=dict, init=False)

    def logits_after(self, tokens: Mapping[int, Sequence[int]]) -> np.ndarray:
        """These rows each read one token or more. The result has a line for each, in that order."""
        net, logits = self.net, dict[int, np.ndarray]()
        waiting = {row: [*self._waiting.get(row, ()), *own] for row, own in tokens.items()}
        while ready := {row: own for row, own in waiting.items() if len(own) >= net.chunk_size + net.lookahead}:
            self._step(ready, logits)
        self._waiting |= waiting
        if trial := {row: list(own) for row, own in waiting.items() if own}:
            rows = list(trial)
            state, counter = net.get_state(rows), net.noise_counter
            while left := {row: own for row, own in trial.items() if own}:
                self._step(left, logits)
            net.set_state(state, rows)
            net.noise_counter = counter
        return np.array([logits[row] for row in tokens])

    def branch(self, parents: Sequence[int]) -> None:
        """Row i goes on from where row `parents[i]` stands."""
        if moved := {row: parent for row, parent in enumerate(parents) if row != parent}:
            sources = list(moved.values())
            self.net.set_state({name: part[:, sources] for name, part in self.net.get_state().items()}, list(moved))
            self._waiting |= {row: self._waiting[parent] for row, parent in moved.items()}

    def _step(self, unread: dict[int, list[int]], logits: dict[int, np.ndarray]) -> None:
        """Take a chunk off each row's list, and note the logits after its last token."""
        net = self.net
        tokens = np.full((net.chunk_size + net.lookahead, len(unread)), -1)
        for column, own in enumerate(unread.values()):
            tokens[: len(own), column] = own[: len(tokens)]
        flags = int(Flag.HAS_INPUT) + int(Flag.SEQ_START) * (tokens == self.restart_at)
        feed = {key: np.broadcast_to(value, tokens.shape + value.shape) for key, value in self.fixed.items()}
        rows = None if list(unread) == list(range(net.batch_size)) else list(unread)
        found = net.propagate(feed | {self.input: tokens}, flags, outputs=[self.output], rows=rows)[self.output]
        for column, (row, own) in enumerate(unread.items()):
            logits[row] = found[min(len(own), net.chunk_size) - 1, column]
            del own[: net.chunk_size]

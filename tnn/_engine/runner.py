"""Runs chunks of one batch and chunk size, making and keeping the plans that they ask for."""

from dataclasses import dataclass, replace

import numpy as np

from tnn._backends.interface import Backend, Buffer, Executable
from tnn._engine.feeds import Feed, region
from tnn._engine.memory import check_memory
from tnn._engine.state import CarriedState
from tnn._engine.weights import Weights
from tnn._plan import Planner, Request
from tnn._plan.commands import Plan
from tnn._plan.layout import Control
from tnn._plan.stores import FEED, GRADIENTS, PARAMETERS, SEEDS, STATE, View
from tnn._primitives.program import Key

_PLANS_KEPT = 4


@dataclass
class Loaded:
    request: Request
    plan: Plan
    buffers: dict[str, Buffer]
    executable: Executable


class Runner:
    def __init__(self, planner: Planner, weights: Weights, backend: Backend) -> None:
        self.planner = planner
        self.layout = planner.layout
        self.backend = backend
        self.state = CarriedState(self.layout, backend)
        feed = backend.allocate(self.layout.feed_size)
        self._shared = {FEED: feed, PARAMETERS: weights.values, GRADIENTS: weights.gradients, STATE: self.state.buffer}
        self._loaded: dict[Request, Loaded] = {}
        self._accumulating = False
        self.last: tuple[Loaded, Feed] | None = None

    def forward(self, request: Request, feed: Feed, control: dict[Control, int]) -> dict[Key, np.ndarray]:
        loaded = self._load(request)
        control |= {Control.STEPS: feed.steps, Control.EMITTED: feed.emitted, Control.STATE_HALF: self.state.half}
        control[Control.ROWS] = self.layout.rows
        feed.block.view(np.uint32)[list(control)] = [number & 0xFFFFFFFF for number in control.values()]
        self.last, self._accumulating = None, False
        self.backend.write(self._shared[FEED], 0, feed.block)
        loaded.executable.run([*loaded.plan.forward, *loaded.plan.commit], feed.steps)
        self.state.move_on(feed.next_ages, feed.rows)
        self.last = loaded, feed
        return self._read(loaded, loaded.plan.outputs, feed, feed.emitted)

    def backward(self, seeds: dict[Key, np.ndarray], request: Request, accumulate: bool) -> None:
        assert self.last and request.seeds is not None
        loaded, feed = self.last
        kept = loaded.request
        if kept.seeds is None or not set(seeds) <= set(kept.seeds) or request.wrt_inputs > kept.wrt_inputs:
            # The forward pass did not keep what this backward pass needs: run it again, with a plan that does.
            loaded = self._load(replace(request, train=kept.train, outputs=kept.outputs))
            loaded.executable.run(loaded.plan.forward, feed.steps)
            self.last = loaded, feed
        block = np.zeros(loaded.plan.spaces[SEEDS], self.backend.dtype)
        for key in seeds.keys() & loaded.plan.seeds.keys():
            seed = (
                seeds[key] if feed.padding is None else np.where(feed.padding[: feed.emitted, :, None], 0, seeds[key])
            )
            region(block, loaded.plan.seeds[key])[: feed.emitted, feed.rows] = seed
        self.backend.write(loaded.buffers[SEEDS], 0, block)
        if accumulate != self._accumulating:
            control = feed.block[: len(Control)].copy()
            control.view(np.uint32)[Control.ACCUMULATE] = self._accumulating = accumulate
            self.backend.write(self._shared[FEED], 0, control)
        loaded.executable.run(loaded.plan.backward, feed.steps)

    def input_gradients(self) -> dict[Key, np.ndarray]:
        """Those that the last backward pass reached."""
        assert self.last
        loaded, feed = self.last
        return self._read(loaded, loaded.plan.input_gradients, feed, feed.steps)

    def _load(self, request: Request) -> Loaded:
        loaded = self._loaded.pop(request, None)
        if loaded is None:
            plan = self.planner.plan(request)
            check_memory(self.planner.wiring, self.planner.parameters, self.layout, self.backend, plan)
            if len(self._loaded) >= _PLANS_KEPT:
                del self._loaded[next(iter(self._loaded))]
            own = {name: self.backend.allocate(size, zeroed=False) for name, size in plan.spaces.items()}
            buffers = self._shared | own
            executable = self.backend.load(plan, buffers, "loop_kernels" not in self.planner.disabled)
            loaded = Loaded(request, plan, buffers, executable)
        self._loaded[request] = loaded
        return loaded

    def _read(self, loaded: Loaded, views: dict[Key, View], feed: Feed, steps: int) -> dict[Key, np.ndarray]:
        parts = [
            (loaded.buffers[view.store.space], view.origin - view.column, steps * view.store.step_stride)
            for view in views.values()
        ]
        arrays = {}
        for (key, view), flat in zip(views.items(), self.backend.read(parts), strict=True):
            rows = flat.reshape(steps, self.layout.rows, -1)[:, feed.rows, view.column : view.column + view.width]
            arrays[key] = np.ascontiguousarray(rows)
            if feed.padding is not None:
                arrays[key][feed.padding[:steps]] = 0
        return arrays

"""SGD and Adam. Their state stays on the network's device."""

import math
import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tnn import _model_file
from tnn._backends.interface import Update
from tnn._engine import BaseNetwork
from tnn._engine.arrays import DeviceArrays
from tnn._engine.checks import number, shaped, whole_number
from tnn._errors import TNNError, printable, quoted


class Optimizer(ABC):
    """What SGD and Adam share: `lr`, `step`, `steps`, `grad_norm` and `load`."""

    def __init__(self, net: BaseNetwork, lr: float, weight_decay: float, clip_norm: float | None) -> None:
        if not isinstance(net, BaseNetwork):
            raise TNNError(f"An optimiser takes the network itself, not {quoted(net)}: tnn.SGD(net, lr=0.1).")
        self._net = net
        self.lr = lr
        self._weight_decay = number("weight_decay", weight_decay)
        self._clip_norm = None if clip_norm is None else number("clip_norm", clip_norm)
        if self._clip_norm == 0:
            raise TNNError("clip_norm is 0, which would stop all learning. For no clipping, give None.")
        self._steps = 0
        weights, backend = net._weights, net._backend
        shapes = {name: net._wiring.parameters[name].parameter.shape for name in weights.layout.learned}
        buffers = {slot: backend.allocate(weights.layout.size) for slot in self._slot_names()}
        self._slots = {
            slot: DeviceArrays(backend, buffer, weights.layout.values, shapes, {}, lambda _: None)
            for slot, buffer in buffers.items()
        }
        self._updater = backend.updater(weights.segments, weights.values, weights.gradients, list(buffers.values()))

    @property
    def lr(self) -> float:
        """The learning rate. Assign to change it."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = number("lr", lr)

    @property
    def steps(self) -> int:
        """How many updates it has made."""
        return self._steps

    @property
    def grad_norm(self) -> float:
        """The norm of the gradient that the last `step` used, before clipping. Reading it waits for the device."""
        return self._updater.gradient_norm()

    def step(self) -> None:
        """Update the parameters from `net.grads`."""
        self._steps += 1
        self._updater.step(self._update())
        self._net._backend.parameters_version += 1

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take the learning rate, step count and moments from a file that `net.save(path, optimizer)` wrote."""
        saved = _model_file.read(path).optimizer
        if saved is None:
            raise TNNError(f"{printable(path)} holds no optimiser. Save one with net.save(path, optimizer=opt).")
        self._restore(*saved)

    @abstractmethod
    def _slot_names(self) -> list[str]: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def _update(self) -> Update: ...

    def _snapshot(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        shared = {"lr": self.lr, "steps": self.steps, "weight_decay": self._weight_decay, "clip_norm": self._clip_norm}
        arrays = {f"{slot}/{name}": array for slot, own in self._slots.items() for name, array in own.items()}
        return self._settings() | shared, arrays

    def _restore(self, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        if settings.get("type") != (kind := self._settings()["type"]):
            raise TNNError(f"The saved optimiser is {quoted(settings.get('type'))}, not {kind}. Make one of that type.")
        places = {f"{slot}/{name}": (own, name) for slot, own in self._slots.items() for name in own}
        for key in sorted(places.keys() ^ arrays.keys()):
            raise TNNError(
                f"Only {'the saved' if key in arrays else 'this'} optimiser has {quoted(key)}. "
                f"Make it for the same network, and with the saved settings: {quoted(settings)}."
            )
        for key, (own, name) in places.items():
            shaped(f"The saved {quoted(key)}", arrays[key], own._shapes[name])
        steps = whole_number("The saved step count", settings.get("steps"), 0, 2**63)
        self.lr, self._steps = number("The saved lr", settings.get("lr")), steps
        for key, (own, name) in places.items():
            own[name] = arrays[key]


class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's momentum and weight decay, after clipping the global norm."""

    def __init__(
        self,
        net: BaseNetwork,
        lr: float,
        *,
        momentum: float = 0,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        self._momentum = number("momentum", momentum, below=1)
        super().__init__(net, lr, weight_decay, clip_norm)

    def _slot_names(self) -> list[str]:
        return ["momentum"] if self._momentum else []

    def _settings(self) -> dict[str, Any]:
        return {"type": "SGD", "momentum": self._momentum}

    def _update(self) -> Update:
        return Update(self.lr, self._weight_decay, self._clip_norm, self._momentum)


class Adam(Optimizer):
    """Adam with bias correction, as in PyTorch, after clipping the global norm."""

    def __init__(
        self,
        net: BaseNetwork,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TNNError(f"betas is {quoted(betas)}. Give two numbers, such as (0.9, 0.999).")
        self._betas = [number("A beta", beta, below=1) for beta in betas]
        self._eps = number("eps", eps)
        super().__init__(net, lr, weight_decay, clip_norm)

    def _slot_names(self) -> list[str]:
        return ["mean", "square"]

    def _settings(self) -> dict[str, Any]:
        return {"type": "Adam", "betas": list(self._betas), "eps": self._eps}

    def _update(self) -> Update:
        first, second = self._betas
        lr, correction = self.lr / (1 - first**self.steps), 1 / math.sqrt(1 - second**self.steps)
        return Update(lr, self._weight_decay, self._clip_norm, first, second, correction, self._eps)

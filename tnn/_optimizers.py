"""SGD, Adam and AdamW. Their state stays on the network's device."""

import math
import os
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from tnn import _model_file
from tnn._engine import BaseNetwork, model_of
from tnn._engine.checks import number, shaped, whole_number
from tnn._engine.weights import DeviceArrays
from tnn._errors import TNNError, printable, quoted
from tnn._runtimes.interface import Update


class Optimizer(ABC):
    """What the optimisers share: `lr`, `step`, `steps`, `grad_norm` and `load`."""

    _type: ClassVar[str]  # As a model file names it.
    _given: frozenset[str]
    _copied_norm: float | None = None  # A copy's `grad_norm`, until its own first step.

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer._given = frozenset(keywords)  # `load` leaves these settings alone, even if they are the defaults.
        return optimizer

    def __init__(self, net: BaseNetwork, lr: float, settings: dict[str, Any]) -> None:
        if not isinstance(net, BaseNetwork):
            raise TNNError(f"An optimiser takes the network itself, not {quoted(net)}: tnn.SGD(net, lr=0.1).")
        self._model = model_of(net)
        self._model.require_whole_weights("train")
        self.lr = lr
        self._steps = 0
        self._set_up(_checked(settings))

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
        return self._updater.gradient_norm() if self._copied_norm is None else self._copied_norm

    def step(self) -> None:
        """Update the parameters from `net.grads`."""
        self._steps, self._copied_norm = self._steps + 1, None
        self._model.weights.version.advance()
        self._updater.step(self._update())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a file that `net.save(path, optimizer)` wrote.

        The learning rate, step count and moments come from it, and so does each setting that was not given.
        """
        saved = _model_file.read(path).optimizer
        if saved is None:
            raise TNNError(f"{printable(path)} holds no optimiser. Save one with net.save(path, optimizer=opt).")
        self._restore(*saved)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle brings the weights with it, so take it together with the network."""
        moments = {slot: dict(arrays) for slot, arrays in self._slots.items()}
        attributes = {name: value for name, value in vars(self).items() if name != "_updater"}
        return attributes | {"_slots": moments, "_copied_norm": self.grad_norm}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._set_up(self._settings)
        for slot, arrays in attributes["_slots"].items():
            self._slots[slot].update(arrays)

    @staticmethod
    @abstractmethod
    def _slot_names(settings: dict[str, Any]) -> list[str]: ...

    @abstractmethod
    def _update(self) -> Update: ...

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        parameters = (owned.parameter for owned in self._model.wiring.parameters.values())
        return {parameter.name: parameter.shape for parameter in parameters if parameter.learned}

    def _set_up(self, settings: dict[str, Any]) -> None:
        """Take these settings, with moments of zero."""
        weights, runtime = self._model.weights, self._model.runtime
        buffers = {slot: runtime.allocate(weights.layout.size) for slot in self._slot_names(settings)}
        self._updater = runtime.updater(weights.learned, weights.values, weights.gradients, list(buffers.values()))
        self._settings = settings
        self._slots = {
            slot: DeviceArrays(runtime, buffer, weights.layout.values, self._shapes())
            for slot, buffer in buffers.items()
        }

    def _snapshot(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {f"{slot}/{name}": array for slot, own in self._slots.items() for name, array in own.items()}
        return {"type": self._type, "lr": self.lr, "steps": self.steps} | self._settings, arrays

    def _restore(self, saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        if saved.get("type") != self._type:
            raise TNNError(
                f"The saved optimiser is {quoted(saved.get('type'))}, not {self._type}. Make one of that type."
            )
        settings = _checked(
            {name: own if name in self._given else saved.get(name, own) for name, own in self._settings.items()}
        )
        shapes = self._shapes()
        places = {f"{slot}/{name}": (slot, name) for slot in self._slot_names(settings) for name in shapes}
        for key in sorted(places.keys() ^ arrays.keys()):
            raise TNNError(
                f"Only {'the saved' if key in arrays else 'this'} optimiser has {quoted(key)}. "
                f"Make it for the same network, and with the saved settings: {quoted(saved)}."
            )
        for key, (_, name) in places.items():
            shaped(f"The saved {quoted(key)}", arrays[key], shapes[name])
        steps = whole_number("The saved step count", saved.get("steps"), 0, 2**63)
        self.lr, self._steps = number("The saved lr", saved.get("lr")), steps
        if list(self._slots) != self._slot_names(settings):
            self._set_up(settings)
        self._settings = settings
        for key, (slot, name) in places.items():
            self._slots[slot][name] = arrays[key]


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for name, value in settings.items():
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TNNError(f"betas is {quoted(value)}. Give two numbers, such as (0.9, 0.999).")
            checked[name] = [number("A beta", beta, below=1) for beta in value]
        elif name == "clip_norm" and value is None:
            checked[name] = None
        else:
            checked[name] = number(name, value, below=1 if name == "momentum" else math.inf)
    if checked["clip_norm"] == 0:
        raise TNNError("clip_norm is 0, which would stop all learning. For no clipping, give None.")
    return checked


class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's momentum and weight decay, after clipping the global norm."""

    _type = "SGD"

    def __init__(
        self,
        net: BaseNetwork,
        lr: float,
        *,
        momentum: float = 0,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(net, lr, {"momentum": momentum, "weight_decay": weight_decay, "clip_norm": clip_norm})

    @staticmethod
    def _slot_names(settings: dict[str, Any]) -> list[str]:
        return ["momentum"] if settings["momentum"] else []

    def _update(self) -> Update:
        settings = self._settings
        return Update(self.lr, settings["weight_decay"], settings["clip_norm"], settings["momentum"])


class Adam(Optimizer):
    """Adam with bias correction, as in PyTorch, after clipping the global norm."""

    _type = "Adam"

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
        super().__init__(net, lr, {"betas": betas, "eps": eps, "weight_decay": weight_decay, "clip_norm": clip_norm})

    @staticmethod
    def _slot_names(settings: dict[str, Any]) -> list[str]:
        return ["mean", "square"]

    def _update(self) -> Update:
        settings = self._settings
        first, second = settings["betas"]
        lr, correction = self.lr / (1 - first**self.steps), 1 / math.sqrt(1 - second**self.steps)
        return Update(lr, settings["weight_decay"], settings["clip_norm"], first, second, correction, settings["eps"])


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters and stays out of the moments, as in PyTorch."""

    _type = "AdamW"

    def __init__(
        self,
        net: BaseNetwork,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(net, lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm)

    def _update(self) -> Update:
        update = super()._update()
        return replace(update, weight_decay=0.0, shrink=self.lr * update.weight_decay)

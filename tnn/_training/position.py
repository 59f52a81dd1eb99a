"""How far a run has come. It holds no times or paths, so a resumed run writes the same file as an unbroken one."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

from tnn._errors import TNNError, printable
from tnn._model_file import ModelFile
from tnn._model_file.reading import damaged
from tnn._training.settings import Rule, Settings

_Settings = TypeVar("_Settings", bound=Settings)


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    """Epochs finished."""
    offset: int = 0
    """How much of this epoch has been trained on, in the task's own measure."""
    validation_due: int = 0
    validated_step: int = -1
    rate_cuts: int = 0
    """How often the plateau schedule has cut the rate."""
    plateau_loss: float | None = None
    """The best validation loss that the plateau schedule has seen."""
    # Sums since the last line of metrics. `tokens` are the places where the loss counted.
    tokens: int = 0
    loss: float = 0.0
    penalty: float = 0.0

    def learning_rate(self, settings: Settings, total_steps: int) -> float:
        """For the next step."""
        warmup = settings.warmup
        cuts = max(0, self.epoch + 1 - settings.decay_after) if settings.decay == "fixed" else self.rate_cuts
        rate = settings.lr * settings.decay_factor**cuts
        if self.step < warmup:
            return rate * (self.step + 1) / warmup
        if settings.decay == "cosine":
            return rate * (1 + math.cos(math.pi * (self.step - warmup) / (total_steps - warmup))) / 2
        return rate

    def has_validated(self) -> bool:
        return self.validated_step >= 0

    def is_final(self, settings: Settings) -> bool:
        limits = ((self.epoch, settings.epochs), (self.step, settings.max_steps))
        return any(limit is not None and done >= limit for done, limit in limits)


@dataclass
class Run(Generic[_Settings]):
    """What a checkpoint keeps of a run, beside the network and the optimiser."""

    settings: _Settings
    vars: dict[str, Any]
    digests: dict[str, str | None]
    """What a resumed run knows its training and validation data by."""
    position: Position = field(default_factory=Position)
    encoding: str | None = None

    def to_json(self) -> dict[str, Any]:
        saved = {name: value for name, value in asdict(self).items() if value is not None}
        return saved | {"made_by": self.settings.made_by}


def read_run(file: ModelFile, path: object, kind: type[_Settings]) -> Run[_Settings]:
    saved = file.extras.metadata.get("run")
    if saved is None or file.optimizer is None:
        raise TNNError(
            f"{printable(path)} is a model, but not the checkpoint of a run, so it cannot be resumed. "
            "To train it further, give it as the config of a new run."
        )
    if isinstance(saved, dict) and (made_by := saved.get("made_by", "lm.train")) != kind.made_by:
        raise TNNError(f"{printable(path)} is from a run of {printable(made_by)}. Resume it with that.")
    try:
        settings = kind.from_json(saved["settings"])
        position = _read_position(saved["position"])
        return Run(settings, dict(saved["vars"]), dict(saved["digests"]), position, saved.get("encoding"))
    except (AttributeError, KeyError, TypeError, ValueError, TNNError) as error:
        raise damaged(path, f"its record of the run cannot be read ({printable(error)})") from error


def _read_position(saved: Mapping[str, Any]) -> Position:
    values: dict[str, Any] = {}
    for name, default in vars(Position()).items():
        rule = Rule("", int, least=default) if isinstance(default, int) else Rule("", float, least=-1e308, most=1e308)
        values[name] = None if saved[name] is default is None else rule.check(name, saved[name])
    return Position(**values)

"""How far a run has come. It holds no times or paths, so a resumed run writes the same file as an unbroken one."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tnn._errors import TNNError, printable
from tnn._model_file import ModelFile
from tnn._model_file.reading import damaged
from tnn.lm import _settings
from tnn.lm._settings import Rule, Settings


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    """Epochs finished."""
    offset: int = 0
    """Time steps of this epoch's rows that have been trained on."""
    validation_due: int = 0
    validated_step: int = -1
    rate_cuts: int = 0
    """How often the plateau schedule has cut the rate."""
    plateau_loss: float | None = None
    """The best validation loss that the plateau schedule has seen."""
    # Sums since the last line of metrics.
    tokens: int = 0
    loss: float = 0.0
    penalty: float = 0.0

    def learning_rate(self, settings: Settings) -> float:
        cuts = max(0, self.epoch + 1 - settings.decay_after) if settings.decay == "fixed" else self.rate_cuts
        return settings.lr * settings.decay_factor**cuts

    def has_validated(self) -> bool:
        return self.validated_step >= 0

    def is_final(self, settings: Settings) -> bool:
        limits = ((self.epoch, settings.epochs), (self.step, settings.max_steps))
        return any(limit is not None and done >= limit for done, limit in limits)


@dataclass
class Run:
    """What a checkpoint keeps of a run, beside the network and the optimiser."""

    settings: Settings
    vars: dict[str, Any]
    digests: dict[str, str | None]
    """The SHA-256 of the training and validation tokens."""
    position: Position = field(default_factory=Position)
    encoding: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def read_run(file: ModelFile, path: object) -> Run:
    saved = file.extras.metadata.get("run")
    if saved is None or file.optimizer is None:
        raise TNNError(
            f"{printable(path)} is a model, but not the checkpoint of a run, so it cannot be resumed. "
            "To train it further, give it as the CONFIG of a new run."
        )
    try:
        settings = _settings.from_json(saved["settings"])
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

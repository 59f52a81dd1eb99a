"""The settings of a training run. One list serves the config's `train` table, Python's keywords and the flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from tnn._errors import TNNError, printable, quoted, suggest

UNIT_NAMES = {"char": "character", "word": "word", "byte": "byte"}
_DEFAULT_RATES = {"adam": 0.002, "sgd": 1.0}


@dataclass(frozen=True)
class Rule:
    """What a setting is for, and the values it may take."""

    help: str
    kind: type = str
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = 2**63 - 1

    def describe(self) -> str:
        if self.choices:
            return " or ".join(map(quoted, self.choices))
        bounds = f"from {self.least} to {self.most}" if self.most < 2**63 - 1 else f"of at least {self.least}"
        return f"a {'whole ' if self.kind is int else ''}number {bounds}"

    def allows(self, value: Any) -> bool:
        if self.choices:
            return isinstance(value, str) and value in self.choices
        if isinstance(value, bool) or not isinstance(value, Real) or not self.least <= value <= self.most:  # type: ignore[operator]
            return False
        return self.kind is float or value == math.floor(value)

    def check(self, name: str, value: Any) -> Any:
        if not self.allows(value):
            raise TNNError(f"{name} must be {self.describe()}, not {quoted(value)}.")
        return self.kind(value)


def _choice(help: str, *choices: str) -> Any:
    return field(default=choices[0], metadata={"rule": Rule(help, str, choices)})


def _number(default: float | None, help: str, kind: type, **bounds: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(help, kind, **bounds)})


@dataclass(frozen=True)
class Settings:
    unit: str = _choice("what a token is", "char", "word", "byte")
    max_vocab: int | None = _number(None, "most tokens to keep, with the unknown and end tokens", int, least=3)
    min_count: int = _number(1, "rarer tokens become the unknown token", int, least=1)
    batching: str = _choice("one continuous text, or independent lines", "stream", "sentences")
    batch_size: int = _number(32, "rows, over all MPI ranks together", int, least=1)
    chunk_size: int = _number(50, "time steps that a gradient spans", int, least=1)
    seed: int = _number(0, "for initial weights, dropout and shuffling", int, most=2**32 - 1)
    epochs: int | None = _number(10, "passes over the text", int, least=1)
    max_steps: int | None = _number(None, "updates from the start of the whole run; alone, it lifts epochs", int)
    optimizer: str = _choice("the update rule", "adam", "sgd")
    lr: float = _number(None, "learning rate (default: 0.002 for adam, 1 for sgd)", float)
    momentum: float = _number(0.0, "for sgd", float, most=1)
    weight_decay: float = _number(0.0, "times a weight, added to its gradient", float)
    clip_norm: float = _number(5.0, "largest norm of the whole gradient; 0 for no clipping", float)
    average: str = _choice("average the loss over tokens, or over rows and sum it over steps", "tokens", "rows")
    decay: str = _choice("cut the rate each epoch (fixed), or when validation stalls", "none", "fixed", "plateau")
    decay_factor: float = _number(0.5, "what a cut multiplies the rate by", float, most=1)
    decay_after: int = _number(1, "epochs at the full rate, for fixed decay", int)
    valid_every: int | None = _number(None, "steps between validations (default: after each epoch)", int, least=1)
    log_every: int = _number(100, "steps between lines of metrics.jsonl", int, least=1)
    checkpoint_seconds: float = _number(60.0, "time between checkpoints", float)


RULES: dict[str, Rule] = {setting.name: setting.metadata["rule"] for setting in fields(Settings)}
_LIMITS = ("epochs", "max_steps")
_FREE_ON_RESUME = (*_LIMITS, "log_every", "checkpoint_seconds")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(name: str, value: object) -> Any:
    """The value of a setting, in its proper type."""
    return RULES[name].check(name, value)


def check_given(given: Mapping[str, object]) -> dict[str, Any]:
    """The caller's settings, less those that are None."""
    for name in given:
        if name not in RULES:
            raise TNNError(f"There is no training setting {quoted(name)}. {suggest(name, RULES)}")
    return {name: RULES[name].check(f"{name} ({flag(name)})", v) for name, v in given.items() if v is not None}


def for_new_run(config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The caller's settings, over the config's `train` table, over the defaults."""
    table = _train_table(config)
    if given.get("optimizer") not in (None, table.get("optimizer", Settings.optimizer)):
        # They were chosen for the other optimiser, whose scale is quite different.
        table = {name: value for name, value in table.items() if name not in ("lr", "momentum")}
    if given.get("unit") == "byte" != table.get("unit"):
        table = {name: value for name, value in table.items() if name not in ("max_vocab", "min_count")}
    values: dict[str, Any] = {}
    for source in (table, given):
        values |= ({"epochs": None} if "max_steps" in source else {}) | dict(source)
    values.setdefault("lr", _DEFAULT_RATES[values.get("optimizer", Settings.optimizer)])
    settings = Settings(**values)
    check_vocabulary_limits(settings.unit, settings.max_vocab, settings.min_count)
    if settings.momentum and settings.optimizer != "sgd":
        raise TNNError("momentum is a setting of SGD only. Drop it, or add --optimizer sgd.")
    for name, users in (("decay_factor", ("fixed", "plateau")), ("decay_after", ("fixed",))):
        if name in given and settings.decay not in users:
            raise TNNError(f"{flag(name)} changes nothing without a schedule that uses it. Add --decay {users[0]}.")
    return settings


def check_vocabulary_limits(unit: str, max_vocab: int | None, min_count: int) -> None:
    if unit == "byte" and (max_vocab is not None or min_count != 1):
        raise TNNError("A byte model keeps all 256 bytes, so --max-vocab and --min-count cannot apply. Drop them.")


def for_resumed_run(saved: Settings, step: int, config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The run's own settings. Only when it stops, and how often it writes, may change."""
    for name, value in given.items():
        if name not in _FREE_ON_RESUME and value != getattr(saved, name):
            raise TNNError(
                f"This run was started with {name} = {quoted(getattr(saved, name))}, and cannot resume with "
                f"{flag(name)} {value}. Drop the flag, or start a new run with the model file as its CONFIG."
            )
    values = vars(saved).copy()
    if any(name in given for name in _LIMITS):
        values |= dict.fromkeys(_LIMITS)
    elif saved.max_steps is not None and step >= saved.max_steps:
        # That limit did its job; resuming without one means going on to the last epoch.
        values |= {"max_steps": None, "epochs": saved.epochs or _train_table(config).get("epochs", Settings.epochs)}
    return Settings(**values | dict(given))


def from_json(saved: Mapping[str, Any]) -> Settings:
    optional = ("max_vocab", "valid_every", *_LIMITS)
    values: dict[str, Any] = {k: v if v is None and k in optional else checked(k, v) for k, v in saved.items()}
    return Settings(**values)


def _train_table(config: Mapping[str, Any]) -> dict[str, Any]:
    origin = printable(getattr(config, "origin", "config"))
    table = config.get("train") or {}
    if not isinstance(table, Mapping):
        raise TNNError(f"{origin}: train must be a table of settings, such as {{lr = 0.01}}, not {quoted(table)}.")
    for name in table:
        if name not in RULES:
            raise TNNError(f"{origin}: the train table has no setting {quoted(name)}. {suggest(name, RULES)}")
    return {name: RULES[name].check(f"{origin}: train.{name}", value) for name, value in table.items()}

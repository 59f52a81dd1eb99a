"""The settings of a training run. One list serves the config's `train` table, Python's keywords and the flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Self

from tnn._errors import TNNError, printable, quoted, suggest
from tnn._training.wording import keyword

_OPTIMIZER_DEFAULTS = {"adam": {"lr": 0.002}, "adamw": {"lr": 0.002, "weight_decay": 0.01}, "sgd": {"lr": 1.0}}
# These mean something else to one optimiser than to the others.
_OWN_SCALE = {"sgd": ("lr", "momentum"), "adamw": ("weight_decay",)}
_LIMITS = ("epochs", "max_steps")
_FREE_ON_RESUME = (*_LIMITS, "log_every", "checkpoint_seconds")
_MAY_BE_NONE = ("max_vocab", "valid_every", *_LIMITS)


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


def choice(help: str, *choices: str) -> Any:
    return field(default=choices[0], metadata={"rule": Rule(help, str, choices)})


def number(default: float | None, help: str, kind: type, **bounds: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(help, kind, **bounds)})


@dataclass(frozen=True)
class Settings:
    """Those of any run. A checkpoint that lacks one was written before it existed, and means its default."""

    made_by: ClassVar[str]
    spell = staticmethod(keyword)

    batch_size: int = number(32, "rows, over all MPI ranks together", int, least=1)
    chunk_size: int = number(50, "time steps that a gradient spans", int, least=1)
    seed: int = number(0, "for initial weights, dropout and shuffling", int, most=2**32 - 1)
    epochs: int | None = number(10, "passes over the data", int, least=1)
    max_steps: int | None = number(None, "updates from the start of the whole run; alone, it lifts epochs", int)
    optimizer: str = choice("the update rule", "adam", "adamw", "sgd")
    lr: float = number(None, "learning rate (default: 0.002, or 1 for sgd)", float)
    momentum: float = number(0.0, "for sgd", float, most=1)
    weight_decay: float = number(0.0, "as in PyTorch; adamw makes the default 0.01", float)
    clip_norm: float = number(5.0, "largest norm of the whole gradient; 0 for no clipping", float)
    warmup: int = number(0, "steps over which the rate rises to its full value", int)
    decay: str = choice(
        "cut the rate each epoch (fixed) or when validation stalls, or lower it to 0 over the run (cosine)",
        *("none", "fixed", "plateau", "cosine"),
    )
    decay_factor: float = number(0.5, "what a cut multiplies the rate by", float, most=1)
    decay_after: int = number(1, "epochs at the full rate, for fixed decay", int)
    valid_every: int | None = number(None, "steps between validations (default: after each epoch)", int, least=1)
    log_every: int = number(100, "steps between lines of metrics.jsonl", int, least=1)
    checkpoint_seconds: float = number(60.0, "time between checkpoints", float)

    @staticmethod
    def spell_vars(vars: Mapping[str, Any]) -> str:
        return keyword("vars", vars)

    @classmethod
    def rules(cls) -> dict[str, Rule]:
        return {setting.name: setting.metadata["rule"] for setting in fields(cls)}

    @classmethod
    def check_given(cls, given: Mapping[str, object]) -> dict[str, Any]:
        """The caller's settings, less those that are None."""
        rules = cls.rules()
        for name in given:
            if name not in rules:
                raise TNNError(f"There is no training setting {quoted(name)}. {suggest(name, rules)}")
        return {
            name: rules[name].check(name if cls.spell(name) == name else f"{name} ({cls.spell(name)})", value)
            for name, value in given.items()
            if value is not None
        }

    @classmethod
    def in_config(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config's `train` table, checked."""
        origin, rules = printable(getattr(config, "origin", "config")), cls.rules()
        table = config.get("train") or {}
        if not isinstance(table, Mapping):
            raise TNNError(f"{origin}: train must be a table of settings, such as {{lr = 0.01}}, not {quoted(table)}.")
        for name in table:
            if name not in rules:
                raise TNNError(
                    f"{origin}: the train table has no setting {quoted(name)} for {cls.made_by}. {suggest(name, rules)}"
                )
        return {name: rules[name].check(f"{origin}: train.{name}", value) for name, value in table.items()}

    @classmethod
    def for_new_run(cls, table: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The caller's settings, over the config's `train` table, over the defaults."""
        in_table = table.get("optimizer", cls.optimizer)
        optimizer = given.get("optimizer", in_table)
        unsuited = [name for kind in {in_table} ^ {optimizer} for name in _OWN_SCALE.get(kind, ())]
        values: dict[str, Any] = dict(_OPTIMIZER_DEFAULTS[optimizer])
        for source in ({name: value for name, value in table.items() if name not in unsuited}, given):
            values |= ({"epochs": None} if "max_steps" in source else {}) | dict(source)
        settings, spell = cls(**values), cls.spell
        if settings.momentum and optimizer != "sgd":
            raise TNNError(f"momentum is a setting of SGD only. Drop it, or add {spell('optimizer', 'sgd')}.")
        for name, users in (("decay_factor", ("fixed", "plateau")), ("decay_after", ("fixed",))):
            if name in given and settings.decay not in users:
                raise TNNError(
                    f"{spell(name)} changes nothing without a schedule that uses it. Add {spell('decay', users[0])}."
                )
        return settings

    def for_resumed_run(self, step: int, config: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The run's own settings. Only when it stops, and how often it writes, may change."""
        for name, value in given.items():
            if name not in _FREE_ON_RESUME and value != getattr(self, name):
                raise TNNError(
                    f"This run was started with {name} = {quoted(getattr(self, name))}, and cannot resume with "
                    f"{self.spell(name, value)}. Drop that, or start a new run with the model file as its config."
                )
        values = vars(self).copy()
        if any(name in given for name in _LIMITS):
            values |= dict.fromkeys(_LIMITS)
        elif self.max_steps is not None and step >= self.max_steps:
            # That limit did its job; resuming without one means going on to the last epoch.
            epochs = self.epochs or self.in_config(config).get("epochs", Settings.epochs)
            values |= {"max_steps": None, "epochs": epochs}
        return type(self)(**values | dict(given))

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        rules = cls.rules()
        values: dict[str, Any] = {
            name: None if value is None and name in _MAY_BE_NONE else rules[name].check(name, value)
            for name, value in saved.items()
        }
        return cls(**values)

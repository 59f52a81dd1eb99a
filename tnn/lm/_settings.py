"""The settings that a language model's run has besides those of any run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tnn._errors import TNNError
from tnn._training.settings import Settings, choice, number
from tnn._training.wording import flag

UNIT_NAMES = {"char": "character", "word": "word", "byte": "byte"}


@dataclass(frozen=True)
class TextSettings(Settings):
    made_by = "lm.train"
    spell = staticmethod(flag)

    unit: str = choice("what a token is", "char", "word", "byte")
    max_vocab: int | None = number(None, "most tokens to keep, with the unknown and end tokens", int, least=3)
    min_count: int = number(1, "rarer tokens become the unknown token", int, least=1)
    batching: str = choice("one continuous text, or independent lines", "stream", "sentences")
    average: str = choice("average the loss over tokens, or over rows and sum it over steps", "tokens", "rows")

    @staticmethod
    def spell_vars(vars: Mapping[str, Any]) -> str:
        return " ".join(f"--set {name}={value}" for name, value in vars.items())

    @classmethod
    def for_new_run(cls, table: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        if given.get("unit") == "byte" != table.get("unit"):
            table = {name: value for name, value in table.items() if name not in ("max_vocab", "min_count")}
        settings = super().for_new_run(table, given)
        check_vocabulary_limits(settings.unit, settings.max_vocab, settings.min_count)
        return settings


RULES = TextSettings.rules()


def checked(name: str, value: object) -> Any:
    """The value of a setting, in its proper type."""
    return RULES[name].check(name, value)


def check_vocabulary_limits(unit: str, max_vocab: int | None, min_count: int) -> None:
    if unit == "byte" and (max_vocab is not None or min_count != 1):
        raise TNNError("A byte model keeps all 256 bytes, so --max-vocab and --min-count cannot apply. Drop them.")

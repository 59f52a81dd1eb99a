"""Loading a config with variables that a user typed, where a misspelt name must not pass unnoticed."""

import os
from collections.abc import Mapping

from tnn._config.lua import Table, run_config
from tnn._errors import ConfigError, printable, quoted, suggest


def load_with_vars(path: str | os.PathLike[str], given: Mapping[str, object], offered: Mapping[str, object]) -> Table:
    """Load a config that must read every `given` variable, and may read the `offered` ones."""
    table = run_config(path, {**offered, **given})
    for name in given:
        if name not in table.vars_read:
            raise ConfigError(
                f"{printable(table.origin)} never reads the variable {quoted(name)}, so setting it would change "
                f"nothing. {suggest(name, sorted(table.vars_read))}"
            )
    return table

"""What a table that an earlier release saved means in today's terms."""

from typing import Any

VERSION = 2  # Of the model file, and so of the meaning of a table.


def as_version_1_meant(table: Any) -> Any:
    """There DeltaNet did not scale its query."""
    if not (isinstance(table, dict) and isinstance(table.get("layers"), dict)):
        return table
    return table | {
        "layers": {
            name: {"scale": 1} | layer
            if isinstance(layer, dict) and layer.get("type") == "DeltaNet"
            else as_version_1_meant(layer)
            for name, layer in table["layers"].items()
        }
    }

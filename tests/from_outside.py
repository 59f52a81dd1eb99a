"""The command line and the model file, reached as the manual shows them."""

import json
from importlib.metadata import entry_points

from safetensors import safe_open

main = entry_points(group="console_scripts")["tnn"].load()


def description(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["tnn"])

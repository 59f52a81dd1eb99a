"""Python in a process of its own, which looks for drivers and devices afresh."""

import os
import subprocess
import sys


def python(script, **settings):
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300)

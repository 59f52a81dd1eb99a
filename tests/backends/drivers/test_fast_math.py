"""A driver may be told to relax its arithmetic by ways that TNN cannot see. The kernels must stay right."""

import subprocess
import sys
from pathlib import Path

FORCED = """
import sys, pytest
from tnn._backends.opencl import options
options._OWN += " -cl-fast-relaxed-math"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def test_elementary_functions_and_long_sums_under_fast_math():
    backends = Path(__file__).parents[1]
    files = backends / "opencl/test_elementary_functions.py", backends / "test_long_sums.py"
    result = subprocess.run([sys.executable, "-c", FORCED, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]

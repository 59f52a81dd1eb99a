"""The version, and where the shipped kernels and configs are."""

from pathlib import Path

__version__ = "1.2.0"

_PACKAGE = Path(__file__).parent
# A wheel holds them inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
CONFIGS = _ROOT / "configs"
LUA_MODULES = CONFIGS / "tnn"

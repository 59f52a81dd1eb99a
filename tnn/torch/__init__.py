"""TNN inside PyTorch: `fuse` for a cell that is written in PyTorch, and `Module` for a TNN network."""

from tnn._errors import require as _require

_require("torch", "torch", "tnn.torch")

from tnn.torch._fuse import fuse  # noqa: E402
from tnn.torch._module import Module  # noqa: E402

__all__ = ["Module", "fuse"]

"""TNN inside PyTorch: `fuse_loops` for a model as it is, `fuse` for a cell, and `Module` for a TNN network."""

from tnn._errors import TNNError as _TNNError
from tnn._errors import require as _require

if (_version := _require("torch", "torch", "tnn.torch").__version__) < "2.8":  # It compares as a version.
    raise _TNNError(f"tnn.torch needs PyTorch 2.8 or later, but this is {_version}. Run: pip install --upgrade torch")

from tnn.torch._c_export import export_c
from tnn.torch._fuse import fuse
from tnn.torch._loops.model import fuse_loops, report
from tnn.torch._module import Module

__all__ = ["Module", "export_c", "fuse", "fuse_loops", "report"]

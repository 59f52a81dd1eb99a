"""A naive definition of what a network means, and random networks to hold TNN against it.

Nothing here imports tnn. Values are PyTorch float64 tensors memoised by (layer, step), and
gradients come from PyTorch's autograd.
"""

from .cases import Case, case_for, check_case, random_case
from .network import Reference

__all__ = ["Case", "Reference", "case_for", "check_case", "random_case"]

"""The built-in layer types. Importing a module registers its types; `tnn.layer` registers yours."""

from tnn.layers import _arithmetic, _cells, _linear, _losses, _regularizers, _shapes  # noqa: F401

__all__: list[str] = []

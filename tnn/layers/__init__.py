"""The built-in layer types. Importing a module registers its types; `tnn.layer` registers yours."""

from tnn.layers import (  # noqa: F401
    _arithmetic,
    _cells,
    _indices,
    _linear,
    _losses,
    _over_time,
    _regularizers,
    _shapes,
    _state_cells,
    _whole_sequences,
)

__all__: list[str] = []

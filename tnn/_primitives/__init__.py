"""The primitives that every layer is written in. Importing the package lists them all in `node.PRIMITIVES`."""

from tnn._primitives import (  # noqa: F401
    arithmetic,
    axes,
    by_row,
    factors,
    functions,
    indexing,
    parameters,
    rates,
    reductions,
    slicing,
    time,
    whole,
)

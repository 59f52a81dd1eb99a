"""The primitives that every layer is written in. Importing the package lists them all in `node.PRIMITIVES`."""

from tnn._primitives import arithmetic, axes, by_row, functions, parameters, rates, reductions, slicing, time  # noqa: F401

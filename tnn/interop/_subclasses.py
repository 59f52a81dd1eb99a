"""Which of a library's own classes a layer is, and whether it still computes what that class does."""

from collections.abc import Container

from tnn._errors import TNNError, printable


def library_class(layer: object, names: Container[str], packages: tuple[str, ...]) -> type | None:
    """The nearest class of `layer` that has one of these names and comes from one of these packages."""
    bases = type(layer).__mro__
    return next((base for base in bases if base.__name__ in names and base.__module__.startswith(packages)), None)


def check_not_overridden(layer: object, base: type, method: str, label: str, weights: str) -> None:
    """`method` is the one that computes the outputs, and `weights` says how to pass the weights alone."""
    if getattr(type(layer), method) is not getattr(base, method):
        raise TNNError(
            f"{label} is a {printable(type(layer).__name__)} with a {method}() of its own, which TNN does not follow. "
            f"If it computes what a plain {base.__name__} does, pass {weights} instead."
        )

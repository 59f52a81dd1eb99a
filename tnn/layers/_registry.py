"""Layer types, and the decorator that registers one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from tnn._errors import TNNError, quoted
from tnn._primitives.types import Key, Width

Options = Mapping[str, Any]
Definition = TypeVar("Definition", bound=Callable[..., Any])

REQUIRED = inspect.Parameter.empty
COMMON_OPTIONS = ("type", "dim", "params", "init", "frozen", "lr_scale", "weight_decay", "reverse")


@dataclass(frozen=True)
class LayerType:
    name: str
    define: Callable[..., Any]
    inputs: tuple[Key, ...] | None  # None: as many numbered ports as are wired.
    outputs: Callable[[Options], tuple[Key, ...]]
    options: dict[str, tuple[Any, Any]]  # annotation, default
    loops: dict[Key, Key]  # An input that, left unwired, reads this output at the step before.
    indices: tuple[str, ...]
    loss: bool
    same_width: bool
    widths: Callable[[Options], Sequence[Width]] | None

    @property
    def built_in(self) -> bool:
        return BUILT_IN.get(self.name) is self


TYPES: dict[str, LayerType] = {}  # What each name means in a new table.
BUILT_IN: dict[str, LayerType] = {}  # With those that a user's type hides.


def layer(
    name: str,
    *,
    outputs: Sequence[str] | Callable[[Options], int] | None = None,
    indices: Sequence[str] = (),
    loss: bool = False,
    loops: Mapping[str, str] | None = None,
    same_width: bool = False,
    widths: Callable[[Options], Sequence[Width]] | None = None,
) -> Callable[[Definition], Definition]:
    """Register a layer type, written as one step in `tnn.ops`.

    The function's first argument is a `tnn.Step`. Its other positional arguments are the input ports
    (`*xs` gives numbered ones), and its keyword-only arguments are the options, checked by their annotations.

        @tnn.layer("MyCell", outputs=["h"])
        def my_cell(step, x, h_prev):
            z, candidate = ops.split(step.linear(x, "weight", 2 * step.dim), 2)
            return h_prev + ops.sigmoid(z) * (candidate - h_prev)

    Args:
        name: The `type` in a table. Registering it again replaces it, even a built-in one, for later networks.
        outputs: The output ports' names (default "y", or "loss"), or a function from the options to a count
            of numbered ports.
        indices: The input ports that take an index.
        loss: The last input is a label, and the output counts only where that has `Flag.HAS_LABEL`.
        loops: Input ports that loop back from an output when unwired. Default: `NAME_prev` from `NAME`.
        same_width: All inputs have one width, and so has the output unless it is a loss.
        widths: From the options (with "dim") to the outputs' widths or "index", for loops. Default: `dim` for each.
    """
    if not isinstance(name, str):
        raise TNNError('tnn.layer needs the name of the type, as in @tnn.layer("MyCell").')
    if name == "Graph":
        raise TNNError('"Graph" is the type of a nested table. Give yours another name.')

    def register(define: Definition) -> Definition:
        is_ours = str(getattr(define, "__module__", "")).startswith("tnn.layers.") and name not in BUILT_IN
        inputs, options = _read_signature(name, define)
        named = () if callable(outputs) else _names(outputs or ["loss" if loss else "y"])
        if len(set(named)) < len(named) or not all(isinstance(port, str) and port.isidentifier() for port in named):
            raise TNNError(
                f"Layer type {quoted(name)} has the outputs {quoted(list(named))}. "
                "Give them distinct names of letters, digits and underscores."
            )
        looped = loops if loops is not None else {f"{port}_prev": port for port in named}
        own_loops: dict[Key, Key] = {port: source for port, source in looped.items() if port in (inputs or ())}
        unknown = set(_names(indices)).union(loops or ()) - set(inputs or ()) | set(looped.values()) - set(named)
        if unknown or (loss and not inputs):
            problem = f"has no port {quoted(min(unknown))}" if unknown else "is a loss, so it needs a named label port"
            raise TNNError(f"Layer type {quoted(name)} {problem}. Mend the function's arguments or tnn.layer's.")
        ports = (lambda given: tuple(range(1, outputs(given) + 1))) if callable(outputs) else (lambda _: named)
        kind = LayerType(name, define, inputs, ports, options, own_loops, _names(indices), loss, same_width, widths)
        if is_ours:
            BUILT_IN[name] = kind
        TYPES[name] = kind
        return define

    return register


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _read_signature(name: str, define: Callable[..., Any]) -> tuple[tuple[Key, ...] | None, dict[str, tuple[Any, Any]]]:
    arguments = list(inspect.signature(define).parameters.values()) if callable(define) else []
    if not arguments or arguments.pop(0).kind is inspect.Parameter.KEYWORD_ONLY:
        raise TNNError(f"Layer type {quoted(name)} must be a function whose first argument is the step: f(step, x).")
    try:
        hints = get_type_hints(define, include_extras=True)
    except (NameError, TypeError) as error:
        raise TNNError(f"The annotations of layer type {quoted(name)} cannot be read: {error}.") from error
    options = {a.name: (hints.get(a.name, Any), a.default) for a in arguments if a.kind is a.KEYWORD_ONLY}
    if clash := set(options).intersection(COMMON_OPTIONS):
        raise TNNError(
            f"Layer type {quoted(name)} declares the option {quoted(min(clash))}, which TNN handles itself. "
            "Rename it; read dim as step.dim."
        )
    ports = [a for a in arguments if a.kind is not a.KEYWORD_ONLY]
    if [a.kind for a in ports] == [inspect.Parameter.VAR_POSITIONAL]:
        return None, options
    if odd := [a for a in ports if a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) or a.default is not REQUIRED]:
        raise TNNError(
            f"Layer type {quoted(name)} has the argument {odd[0]}. Ports are plain arguments, or one *xs; "
            "put options after a bare *."
        )
    return tuple(n + 1 if a.kind is a.POSITIONAL_ONLY else a.name for n, a in enumerate(ports)), options

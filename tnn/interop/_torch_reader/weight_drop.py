"""Find the true weights of a module that was trained with weight dropout.

Such a module computes with a masked copy, which may be saved under the plain name. The true weight has the suffix
`_raw`, and lies either beside the copy or on the module that wraps it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tnn._errors import TNNError, quoted
from tnn.interop._torch_reader.names import CELL_TENSOR, RAW, is_weight_name

Path = tuple[str, ...]  # A dotted name, split.
Layers = Mapping[Path, Mapping[str, Any]]  # The tensors of each module that is a layer.


def raw_weights(path: Path, layers: Layers, entries: Layers) -> dict[str, Path]:
    """From the plain names of the module at `path` to where their true values lie. `entries` holds every tensor."""
    found = {name.removesuffix(RAW): (*path, name) for name in layers[path] if _is_raw(name)}
    for outer in (path[:depth] for depth in reversed(range(len(path)))):
        for name, value in entries.get(outer, {}).items():
            plain = _plain_name(name)
            if plain is None or plain in found or path not in (owners := _owners(outer, plain, value, layers)):
                continue
            # Any module may have a "weight" of its own, so only the usual wrapper's is known to be another's.
            telling = CELL_TENSOR.fullmatch(plain) or path == (*outer, "module") or plain not in layers[path]
            if len(owners) > 1 or name != plain + RAW or not telling:
                copy, raw = quoted(".".join((*path, plain))), quoted(".".join((*outer, name)))
                raise TNNError(
                    f"{copy} may be a masked copy of {raw}, but the names do not prove it. In the state dict, put "
                    "the true weight under the first name, and remove the second."
                )
            found[plain] = (*outer, name)
    return found


def _is_raw(name: str) -> bool:
    return name.endswith(RAW) and is_weight_name(name)


def _plain_name(name: str) -> str | None:
    """The weight of which this name may hold the true value, however its author spelled that."""
    if "raw" not in name.split("_"):
        return None
    plain = match[0] if (match := CELL_TENSOR.search(name)) else name.removesuffix(RAW).removeprefix("raw_")
    return plain if is_weight_name(plain) else None


def _owners(outer: Path, plain: str, raw: Any, layers: Layers) -> list[Path]:
    """The modules, `outer` or those inside it, whose weight `plain` could be `raw`."""

    def is_recurrent(names: Iterable[str]) -> bool:
        return any(map(CELL_TENSOR.fullmatch, names))

    def shape(tensor: Any) -> tuple[int, ...]:
        return tuple(getattr(tensor, "shape", ()))

    alike = [
        path for path in layers if path[: len(outer)] == outer and is_recurrent(layers[path]) == is_recurrent([plain])
    ]
    for usual in outer, (*outer, "module"):
        if usual in alike:
            return [usual]
    return [path for path in alike if shape(layers[path].get(plain, raw)) == shape(raw)]

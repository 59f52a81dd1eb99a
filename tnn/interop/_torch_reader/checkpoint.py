"""Find a module by its name, through the keys of a checkpoint and the prefixes of wrappers."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tnn._errors import TNNError, quoted, suggest
from tnn.interop._torch_reader.modules import is_module, is_parallel_wrapper
from tnn.interop._torch_reader.names import RAW, block_type, is_weight_name, remedy_for
from tnn.interop._torch_reader.safetensors_file import read_safetensors
from tnn.interop._torch_reader.weight_drop import Path, raw_weights

# Where torch.compile, activation checkpointing, FSDP and Lightning Fabric keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
_DEEPEST_NESTING = 8


@dataclass
class SavedModule:
    """One module's tensors, by its own plain names for them."""

    label: str
    tensors: dict[str, Any]
    keys: dict[str, list[str]]  # Where each is kept. After a masked copy comes the raw weight, which `tensors` holds.
    live: Any  # The module itself, or None if only weights were given.


class Checkpoint:
    """A module, a state dict, a safetensors file, or a dict that holds modules or state dicts."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, str | os.PathLike | bytes):
            source = read_safetensors(source)
        if not is_module(source) and not isinstance(source, Mapping):
            raise TNNError(
                f"Expected a PyTorch module, a state dict, a checkpoint or a safetensors file, not {quoted(source)}."
            )
        self._entries: dict[Path, dict[str, Any]] = defaultdict(dict)
        self._roots: dict[Path, Any] = {}  # Live modules.
        self._containers: set[Path] = set()  # The keys of nested dicts.
        self._weightless: set[Path] = set()
        self._add((), source, _DEEPEST_NESTING)
        self._layers = self._find_layers()

    def find(self, name: str) -> SavedModule:
        """The module of that name. The name may leave out checkpoint keys and wrappers, if only one module fits it."""
        wanted = _split(name)
        paths = [wanted] if wanted in self._layers else [path for path in self._layers if self._fits(path, wanted)]
        if not paths:
            raise TNNError(self._why_not_found(name))
        if len(paths) > 1:
            raise TNNError(
                f"The PyTorch weights have several modules that fit {quoted(name)}: {_listed(paths)}. "
                "Give the full name of one, or pass only that entry of the checkpoint."
            )
        (path,) = paths
        label = f"PyTorch's {quoted('.'.join(path))}" if path else "the PyTorch module"
        # These parts change what the module computes, though its own tensors may look whole.
        for inner in (inner[len(path) :] for inner in self._entries if inner[: len(path)] == path != inner):
            if inner[0] in ("parametrizations", "lora_A", "lora_embedding_A"):
                raise TNNError(f"The weights of {label} are not plain. {remedy_for([inner[0] + '.'])}")
        holders = [path]
        if block_type(self._layers[path]):
            holders = [inner for inner in self._entries if inner[: len(path)] == path]
        places = {
            ".".join((*holder[len(path) :], own)): [(*holder, own)]
            for holder in holders
            for own in self._entries.get(holder, {})
        }
        for own, raw in raw_weights(path, self._layers, self._entries).items():
            places.pop(own + RAW, None)
            places.setdefault(own, []).append(raw)
        return SavedModule(
            label,
            {own: self._entries[place[:-1]][place[-1]] for own, (*_, place) in places.items()},
            {own: [".".join(place) for place in kept] for own, kept in places.items()},
            self._live(path),
        )

    def _add(self, path: Path, source: Any, depth_left: int) -> None:
        if is_module(source):
            self._roots[path] = source
            for name, module in source.named_modules():
                if not any(True for _ in (*module.children(), *module.parameters(False), *module.buffers(False))):
                    self._weightless.add(path + _split(name))
            source = source.state_dict()
        for key, value in source.items():
            if not isinstance(key, str) or not key:  # An optimiser numbers its state.
                continue
            inner = path + _split(key)
            if depth_left and (is_module(value) or isinstance(value, Mapping)):
                self._containers.update(inner[: depth + 1] for depth in range(len(path), len(inner)))
                self._add(inner, value, depth_left - 1)
            else:
                self._entries[inner[:-1]][inner[-1]] = value

    def _find_layers(self) -> dict[Path, dict[str, Any]]:
        """Leaves out what merely holds modules, settings, or the raw weights of a module inside it."""
        weights = {
            path: [name for name, value in own.items() if is_weight_name(name) and _is_tensor(value)]
            for path, own in self._entries.items()
        }
        paths = [path for path in weights if weights[path]] + sorted(self._weightless)
        outer = {path[:depth] for path in paths for depth in range(len(path))}
        blocks = {path: own for path, own in self._entries.items() if block_type(own)}
        return blocks | {
            path: self._entries.get(path, {})
            for path in paths
            if path not in outer or not all(name.endswith(RAW) for name in weights.get(path, []))
        }

    def _fits(self, path: Path, wanted: Path, depth: int = 0) -> bool:
        if depth == len(path):
            return not wanted
        if wanted[:1] == path[depth : depth + 1] and self._fits(path, wanted[1:], depth + 1):
            return True
        optional = path[: depth + 1] in self._containers or path[depth] in _WRAPPED
        # Before the end of a name "module" is only a prefix. At the end, its holder may compute something too.
        optional |= path[depth] == "module" and (bool(wanted) or self._only_wraps(path[:depth]))
        return optional and self._fits(path, wanted, depth + 1)

    def _only_wraps(self, path: Path) -> bool:
        own = [name for name, value in self._entries.get(path, {}).items() if _is_tensor(value)]
        if not all(name.endswith(RAW) or name == "n_averaged" for name in own):
            return False
        live = self._live(path)
        drops_weights = any(name.endswith(RAW) for name in (*own, *self._entries.get((*path, "module"), {})))
        return live is None or drops_weights or is_parallel_wrapper(live)

    def _live(self, path: Path) -> Any:
        root = next((root for root in self._roots if path[: len(root)] == root), None)
        if root is None:
            return None
        module = self._roots[root]
        for part in path[len(root) :]:
            if not is_module(module := getattr(module, part, None)):
                raise TNNError(
                    f"The PyTorch module saves weights under {_listed([path])}, but has no such submodule. "
                    "Pass its state_dict() instead."
                )
        # Some wrappers hide their prefix from the state dict.
        while inner := [child for name, child in module.named_children() if name in _WRAPPED]:
            module = inner[0]
        return module

    def _why_not_found(self, name: str) -> str:
        wanted = _split(name)
        weighted = [path for path in self._layers if path not in self._weightless]
        within = [path for path in self._entries if any(self._fits(path[:n], wanted) for n in range(len(path) + 1))]
        keys = [".".join((*path, own)) for path in within for own in self._entries[path]]
        subject = f"PyTorch's {quoted(name)}" if name else "The PyTorch source"
        if inner := [path for path in within if path in weighted]:
            return (
                f"{subject} is not one layer: it holds {_listed(inner)}. "
                f'Map those names to layers, as in {{{_listed(inner[:1])}: "layer"}}.'
            )
        if keys or not name:
            remedy = remedy_for(keys) or "Pass a module that has parameters, or its state dict."
            return f"{subject} holds no plain weights, only {quoted(keys[:5])}. {remedy}"
        longer = [path for path in weighted if path[-len(wanted) :] == wanted]
        hint = f"Did you mean {_listed(longer)}?" if longer else suggest(name, map(".".join, weighted))
        if weighted == [()]:
            hint = "They are those of a single module, so give just the name of your layer, or a list."
        return f"The PyTorch weights have no module {quoted(name)}. {hint}"


def _split(name: str) -> Path:
    return tuple(name.split(".")) if name else ()


def _listed(paths: list[Path]) -> str:
    return ", ".join(quoted(".".join(path)) for path in paths[:20]) + (", ..." if len(paths) > 20 else "")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) or hasattr(type(value), "__array__")

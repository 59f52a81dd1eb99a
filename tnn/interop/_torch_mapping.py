"""Which layers of a network stand for which PyTorch modules."""

from collections.abc import Mapping
from itertools import count

from tnn._engine import BaseNetwork
from tnn._errors import TNNError, quoted
from tnn.interop._foreign import ForeignLayer
from tnn.interop._network_layers import LayerNames, NetworkLayer, at_one_rate, check_options, find, network_layers, pair
from tnn.interop._torch_reader.checkpoint import SavedModule
from tnn.interop._torch_reader.layers import read_layers
from tnn.interop._torch_reader.names import cell_names

Modules = Mapping[str, LayerNames] | LayerNames


def layers_by_module(net: BaseNetwork, layers: Modules) -> dict[str, list[NetworkLayer]]:
    known = network_layers(net)
    mapping = layers if isinstance(layers, Mapping) else {"": layers}
    if not mapping or not all(isinstance(name, str) for name in mapping):
        raise TNNError(f'layers must map names of modules to layers, like {{"rnn": "lstm"}}, not {quoted(layers)}.')
    modules = {}
    for module, names in mapping.items():
        prefix = f"{names}." if names else ""
        if isinstance(names, str) and f"{prefix}l0" in known:  # A table from config_from_torch.
            depth = next(level for level in count() if f"{prefix}l{level}" not in known)
            names = [prefix + cell for cell in cell_names(depth, f"{prefix}l0_reverse" in known)]
        elif names == "":
            raise TNNError('Say which layers match which modules, with a mapping like layers={"rnn": "lstm"}.')
        modules[module] = at_one_rate(find(known, names))
    return modules


def checked_pairs(saved: SavedModule, layers: list[NetworkLayer]) -> list[tuple[ForeignLayer, NetworkLayer]]:
    """Each part of the module with its layer, which must compute the same."""
    pairs = pair(read_layers(saved, layers[0].type), layers)
    for source, layer in pairs:
        _check_activations(layer)
        check_options(source, layer)
    return pairs


def _check_activations(layer: NetworkLayer) -> None:
    gated = {"activation": ["tanh"], "recurrent_activation": ["sigmoid"]}
    choices = {"RNN": {"activation": ["tanh", "relu"]}, "GRU": gated, "LSTM": gated}
    for option, allowed in choices.get(layer.type, {}).items():
        if layer.options[option] not in allowed:
            raise TNNError(
                f"The layer {quoted(layer.name)} has {option} = {quoted(layer.options[option])}, "
                f"which PyTorch's {layer.type} lacks. Use {' or '.join(map(quoted, allowed))}."
            )

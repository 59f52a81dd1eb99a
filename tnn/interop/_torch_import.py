"""Weights and tables from PyTorch."""

from typing import Any

from tnn._engine import BaseNetwork
from tnn._errors import TNNError
from tnn.interop._foreign import GATES
from tnn.interop._network_layers import assign
from tnn.interop._torch_mapping import Modules, checked_pairs, layers_by_module
from tnn.interop._torch_reader.checkpoint import Checkpoint
from tnn.interop._torch_reader.layers import read_layers
from tnn.interop._torch_reader.modules import read_settings
from tnn.interop._torch_reader.names import cell_names


def from_torch(net: BaseNetwork, source: Any, layers: Modules = "") -> None:
    """Copy PyTorch's weights into `net`. Nothing changes unless all of them fit.

    `source` is a module, a state dict, a checkpoint that holds one, or a safetensors file. `layers` maps PyTorch's
    module names to layers of `net`; the names may leave out a checkpoint's keys and the prefixes of wrappers.
    A stacked or bidirectional module maps to a list in PyTorch's order (l0, l0_reverse, l1, ...), or to a Graph made
    by `config_from_torch`. For a source that is a single module, give just the name or the list.

        from_torch(net, model, {"encoder": "embed", "rnn": ["lstm1", "lstm2"], "decoder": "out"})
    """
    modules, checkpoint = layers_by_module(net, layers), Checkpoint(source)
    assign(net, [pair for name, ours in modules.items() for pair in checked_pairs(checkpoint.find(name), ours)])


def config_from_torch(source: Any, module: str = "", *, nonlinearity: str | None = None) -> dict[str, Any]:
    """The table of a recurrent PyTorch module, with the input `x`, the output `y` and cells l0, l0_reverse, l1, ...

    Use it as a network, or as a layer: `{"type": "Graph", **table}`. The weights of an RNN do not show its
    `nonlinearity`, so give that unless `source` is a module.

        net = tnn.Network(config_from_torch(lstm))
        from_torch(net, lstm)
    """
    saved = Checkpoint(source).find(module)
    cells = read_layers(saved)
    if cells[0].type not in GATES:
        raise TNNError(f"{cells[0].label} is no LSTM, GRU or RNN. Write a layer for it in the table yourself.")
    activation = {}
    if cells[0].type == "RNN" and "activation" not in cells[0].options:
        if nonlinearity not in ("tanh", "relu"):
            raise TNNError('The weights of an RNN do not show its nonlinearity. Pass nonlinearity="tanh" or "relu".')
        activation = {"activation": nonlinearity}
    sides = 2 if cells[-1].options.get("reverse") else 1
    depth, dropout = len(cells) // sides, 0 if saved.live is None else read_settings(saved.live, saved.label).dropout
    layers: dict[str, Any] = {}
    for name, cell in zip(cell_names(depth, sides == 2), cells, strict=True):
        options = {option: value for option, value in cell.options.items() if value}
        unbiased = {"bias": False} if cell.type == "GRU" and "bias_ih" not in cell.params else {}
        layers[name] = {"type": cell.type, **options, **activation, **unbiased}
    connections, port = [], "<input>.x"
    for level in range(depth):
        if level and dropout:
            layers[f"dropout{level}"] = {"type": "Dropout", "rate": dropout}
            connections.append([port, f"dropout{level}.x"])
            port = f"dropout{level}.y"
        connections += [[port, f"l{level}{side}.x"] for side in ("", "_reverse")[:sides]]
        port = f"l{level}.h"
        if sides == 2:
            layers[f"both{level}"] = {"type": "Concat"}
            connections += [[port, f"both{level}[1]"], [f"l{level}_reverse.h", f"both{level}[2]"]]
            port = f"both{level}.y"
    connections.append([port, "<output>.y"])
    return {"inputs": {"x": cells[0].params["weight_ih"].shape[1]}, "layers": layers, "connections": connections}

"""Is this network a language model? It must have the right ports, and no way to see what it is to predict."""

import itertools
import warnings
from collections.abc import Iterator

import networkx as nx

from tnn._engine import BaseNetwork, model_of
from tnn._errors import ConfigError, printable, quoted
from tnn._graph.lowering import lower
from tnn._graph.wiring import Port
from tnn._primitives.node import Axis, Builder

_TOKENS, _TARGETS, _LOGITS, _LOSS = "<input>.tokens", "<input>.targets", "<output>.logits", "<output>.loss"
_ANY_LAYER = "<any>"


def check_language_model(net: BaseNetwork, vocab: int, batching: str, origin: object, new_run: bool = False) -> None:
    """Refuse a network whose perplexity would mean nothing.

    A saved model may hold a user's layer that reads other rows. So outside a new run, that is only a warning.
    """
    graph = _connections(net)
    problems = itertools.chain(_port_problems(net, vocab), _altered_losses(net, graph), _leaks(graph, batching))
    if problem := next(problems, None):
        raise ConfigError(f"{printable(origin)} is not a language model: {problem}")
    for layer, problem in _leaks_through_sums(net, graph).items():
        if new_run or model_of(net).wiring.layers[layer].type.built_in:
            raise ConfigError(f"{printable(origin)} is not a language model: {problem}")
        warnings.warn(f"{printable(origin)} gives scores that are too good: {problem}", stacklevel=3)


def _port_problems(net: BaseNetwork, vocab: int) -> Iterator[str]:
    wiring = model_of(net).wiring
    for name in (name for name, rate in wiring.rates.items() if rate != 1):
        yield (
            f"{wiring.layers[name]} does not run once for each token, as all its layers must. "
            "Do without Subsample, Pool and CTC, or train it with tnn.fit."
        )
    if dict(net.inputs) != {"tokens": "index", "targets": "index"}:
        yield f'its inputs are {quoted(dict(net.inputs))}. Give it inputs = {{tokens = "index", targets = "index"}}.'
    for port, source in (("loss", "a SoftmaxCE's loss"), ("logits", "the scores of the next token")):
        if port not in net.outputs:
            yield f'it has no output {quoted(port)}. Connect {source} to "<output>.{port}".'
    if net.outputs["loss"] != 1:
        yield f"its loss is {net.outputs['loss']} wide, not 1. Connect a SoftmaxCE's loss to {quoted(_LOSS)}."
    if net.outputs["logits"] != vocab:
        yield (
            f"its logits are {net.outputs['logits']} wide, but the vocabulary has {vocab} tokens. "
            "Size the embedding and the output layer by vars.vocab."
        )


def _altered_losses(net: BaseNetwork, graph: nx.DiGraph) -> Iterator[str]:
    behind = nx.ancestors(graph, _LOSS)
    for name, layer in model_of(net).wiring.layers.items():
        for option in ("label_smoothing", "weights") if layer.is_a("SoftmaxCE") and name in behind else ():
            if layer.options[option]:
                yield (
                    f"{layer} has {option}, so {_LOSS} is no log-probability. Take that from a plain SoftmaxCE, and "
                    'connect the difference between the two to "<output>.penalty".'
                )


def _connections(net: BaseNetwork) -> nx.DiGraph:
    """The layers and the network's own ports, with the connection that looks furthest ahead between each pair."""
    graph: nx.DiGraph = nx.DiGraph()
    graph.add_nodes_from([_TOKENS, _TARGETS, _LOGITS, _LOSS])
    # A layer that reads ahead by itself counts as if all its inputs did.
    layers = model_of(net).wiring.layers
    ahead = {name: sum(min(r.offsets[0], 0) for r in layer.own_reads or ()) for name, layer in layers.items()}
    for source, target, edge in sorted(net.graph.edges(data=True), key=lambda edge: -edge[2]["offset"]):
        ends = str(Port(source, edge["source_port"])), str(Port(target, edge["target_port"]))
        graph.add_edge(
            ends[0] if source == "<input>" else source,
            ends[1] if target == "<output>" else target,
            offset=edge["offset"] + ahead.get(target, 0),
            text=printable(" -> ".join(ends))
            + (f"  (offset {edge['offset']})" if edge["offset"] else "")
            + "  (a layer that reads later steps)" * bool(ahead.get(target)),
        )
    # A reversed state is a loop, so no delay makes up for it.
    for name, layer in layers.items():
        for read in layer.own_reads or ():
            if read.offsets[0] < 0 and read.is_state:
                graph.add_edge(name, name, offset=-1, text=printable(f"{read.tap}  (a state that runs backward)"))
    return graph


def _leaks(graph: nx.DiGraph, batching: str) -> Iterator[str]:
    remedy = "A prediction may use only the tokens up to its own step: remove the negative offset or the reverse."
    for source, output in ((_TOKENS, _LOGITS), (_TOKENS, _LOSS), (_TARGETS, _LOSS)):
        offset, route = _furthest_ahead(graph, source, output)
        if route and offset < 0:
            yield f"{output} can see later tokens, through\n{route}\n{remedy}"
    if route := _furthest_ahead(graph, _TARGETS, _LOGITS)[1]:
        yield (
            f"{_LOGITS} can see the targets, which are the later tokens, through\n{route}\n"
            f"Connect the targets only to the loss, and take earlier tokens from {_TOKENS}."
        )
    offset, route = _furthest_ahead(graph, _TARGETS, _LOSS)
    if not route or offset:
        yield f"{_LOSS} does not score each step's own target. Connect {_TARGETS} to its label with no offset."
    if batching == "sentences":
        # Even where offsets cancel out, a read of a later step finds nothing after the last word.
        graph = graph.copy()
        graph.add_edges_from([(_ANY_LAYER, layer) for layer in graph], offset=0, text="")
        offset, route = _furthest_ahead(graph, _ANY_LAYER, _LOSS)
        if offset < 0:
            yield f"{_LOSS} can see where a sentence ends, through\n{route}\n{remedy}"


def _furthest_ahead(graph: nx.DiGraph, source: str, output: str) -> tuple[int, str]:
    """The least sum of offsets on the way (negative if a backward loop lies on it), and that way, printed."""
    between = graph.subgraph(nx.ancestors(graph, output) | {output})
    if source not in between:
        return 0, ""
    try:
        path = nx.bellman_ford_path(between, source, output, weight="offset")
        offset = int(nx.path_weight(between, path, "offset"))
    except nx.NetworkXUnbounded:
        loop = nx.find_negative_cycle(between, source, weight="offset")
        offset = -1
        path = nx.shortest_path(between, source, loop[0])[:-1] + loop + nx.shortest_path(between, loop[0], output)[1:]
    steps = (graph.edges[pair]["text"] for pair in itertools.pairwise(path))
    return offset, "\n".join(f"  {step}" for step in steps if step)


def _leaks_through_sums(net: BaseNetwork, graph: nx.DiGraph) -> dict[str, str]:
    """By layer. A step's rows may meet in training alone, as in BatchNorm, since every score is taken outside it."""
    problems: dict[str, str] = {}
    for training in False, True:
        dataflow = lower(model_of(net).wiring, training, Builder(share=False))
        for key, output in ("logits", _LOGITS), ("loss", _LOSS):
            for node in dataflow.ancestors([dataflow.outputs[key]]):
                crosses = node.primitive.crosses
                if (Axis.ROWS | Axis.TIME) in crosses:
                    cause = 'pools the later steps of its chunk. Remove over = "chunk".'
                elif Axis.ROWS in crosses and not training:
                    cause = "reads the other rows, which hold later text. Use it only for the penalty."
                else:
                    continue
                route = _furthest_ahead(graph, node.owner, output)[1]
                problem = f"{output} can see later tokens, through\n{route}\nThe layer {quoted(node.owner)} {cause}"
                problems.setdefault(node.owner, problem)
    return problems

"""Gives each layer and port its rate, and refuses rates that cannot meet."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import ConfigError
from tnn._graph.cycles import find_groups, relax
from tnn._graph.loops import hops
from tnn._graph.wiring import Edge, Layer, Port, Wiring
from tnn._primitives.types import LARGEST_SIZE, PER_SEQUENCE

_POOLS = "Pool", "CTC"


def infer_rates(wiring: Wiring) -> None:
    if any(_changes_rate(layer) for layer in wiring.layers.values()):
        _Rates(wiring).infer()


def _changes_rate(layer: Layer) -> bool:
    return layer.is_a("Subsample", "Upsample", *_POOLS)


class _Rates:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.edges = wiring, list(wiring.edges())
        self.rates = wiring.rates = {INPUT: 1}
        self.arriving: dict[str, list[Edge]] = defaultdict(list)
        self.leaving: dict[str, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            self.arriving[edge.target.layer].append(edge)
            self.leaving[edge.source.layer].append(edge)
        self.set_by: dict[str, Edge] = {}  # For each layer, the read that gave it its rate.

    def infer(self) -> None:
        wiring, free = self.wiring, []
        inner = [(e.source.layer, e.target.layer, e.offset) for e in self.edges]
        for group in find_groups([INPUT, *wiring.layers, OUTPUT], inner):
            layers = [wiring.layers[name] for name in group.members if name in wiring.layers]
            if group.is_loop:
                self._refuse_changes_in_loop(layers)
            if layers and not self._follow_inputs(layers):
                free.append(layers)
        for key in wiring.outputs:
            reason = self._common(edge for edge in self.arriving[OUTPUT] if edge.target.key == key)
            if reason and (rate := self.rates[reason.source.layer]) != 1:
                wiring.slow_outputs[key] = rate
        counting: set[str] = set()
        for layers in free:
            reads = [edge for layer in layers for edge in self.arriving[layer.name]]
            if any(map(self._has_time, layers)) or any(e.offset or e.source.layer in counting for e in reads):
                counting.update(layer.name for layer in layers)
        for layers in reversed(free):
            self._follow_readers(layers, layers[0].name in counting)
        if wiring.period > LARGEST_SIZE:
            raise ConfigError(f"the rates repeat only every {wiring.period:,} steps. Lower the options `every`.")
        if not wiring.has_backward_loop:
            ahead = dict.fromkeys([INPUT, *wiring.layers, OUTPUT], 0)
            relax(ahead, [(e.source.layer, e.target.layer, e.offset * wiring.rate(e.source)) for e in wiring.edges()])
            wiring.lookahead = max(ahead.values())

    def _follow_inputs(self, layers: list[Layer]) -> bool:
        """For one layer, or one loop. False if they depend on no input."""
        first = layers[0]
        edges = [edge for layer in layers for edge in self.arriving[layer.name]]
        if first.is_a(*_POOLS):
            for edge in edges:
                if self.rates.get(edge.source.layer) == PER_SEQUENCE:
                    raise self._back_into_time(edge, f"{first} reads all its steps")
            self._common(edge for edge in edges if edge.target.key == "labels")
        reason = self._common(edge for edge in edges if not (first.is_a("CTC") and edge.target.key == "labels"))
        if reason is None and not _changes_rate(first):
            return False
        rate = self.rates[reason.source.layer] if reason else first.options["every"] if first.is_a("Upsample") else 1
        for layer in layers:
            if reason and rate == PER_SEQUENCE and (len(layers) > 1 or _changes_rate(layer) or self._has_time(layer)):
                raise self._back_into_time(reason, f"{layer} works over steps")
            layer.rate = self.rates[layer.name] = rate
            if reason:
                self.set_by[layer.name] = reason
        if first.is_a("Subsample", "Upsample"):
            first.rate = self.rates[first.name] = self._resampled(first, reason)
        elif first.is_a(*_POOLS):
            self.rates[first.name] = PER_SEQUENCE
        if first.is_a("CTC"):
            labels, logits = Port(first.name, "labels"), self.wiring.feeding(first)[0].source
            self.wiring.index_limits[labels] = int(self.wiring.widths[logits])
        return True

    def _resampled(self, layer: Layer, reason: Edge | None) -> int:
        every: int = layer.options["every"]
        if layer.is_a("Subsample"):
            return layer.rate * every
        if reason and layer.rate % every:
            raise ConfigError(
                f"{layer} has every = {every}, but its input has {_say(layer.rate)}:\n{self._path(reason)}\n"
                "Nothing runs faster than the inputs. Give it a number that divides that rate."
            )
        return layer.rate // every

    def _follow_readers(self, layers: list[Layer], counts_steps: bool) -> None:
        """What depends on no input takes its readers' rate. If they differ, it runs at the full one."""
        names = {layer.name for layer in layers}
        edges = [edge for layer in layers for edge in self.leaving[layer.name] if edge.target.layer not in names]
        wanted = {edge: self._read_at(edge) for edge in edges}
        wanted |= {edge: 1 for edge in edges if wanted[edge] == PER_SEQUENCE and (edge.offset or counts_steps)}
        readers = {rate: edge for edge, rate in wanted.items()}
        if counts_steps and len(readers) > 1:
            reads = "".join(f"{hops([edge])}  ({_say(rate)})\n" for rate, edge in sorted(readers.items()))
            raise ConfigError(
                f"{layers[0]} depends on no input and changes from step to step, but is read at several rates:\n"
                f"{reads}Give each rate a copy of it, and tie their parameters with `params`."
            )
        rate = next(iter(readers)) if len(readers) == 1 else 1
        for layer in layers:
            layer.rate = self.rates[layer.name] = rate
        for edge in (edge for edge in edges if edge.offset):  # Each reader counts its own steps.
            self.wiring.connections[edge.target] = replace(edge.connection, offset=edge.offset * wanted[edge] // rate)

    def _read_at(self, edge: Edge) -> int:
        reader = self.wiring.layers.get(edge.target.layer)
        if reader is None:
            return self.wiring.slow_outputs.get(edge.target.key, 1)
        if reader.is_a("Subsample"):
            return int(reader.rate // reader.options["every"])
        return int(reader.rate * reader.options["every"]) if reader.is_a("Upsample") else reader.rate

    def _has_time(self, layer: Layer) -> bool:
        return bool(layer.own_reads) or any(edge.source.layer == layer.name for edge in self.arriving[layer.name])

    def _common(self, edges: Iterable[Edge]) -> Edge | None:
        """A read that has the rate which they all share. The inputs can also be read once for each sequence."""
        known = [edge for edge in edges if edge.source.layer in self.rates]
        pooled = [edge for edge in known if self.rates[edge.source.layer] == PER_SEQUENCE]
        for edge in pooled:
            if edge.offset:
                raise self._back_into_time(edge, f"{edge.connection.written} reads it at another step")
        first = next(iter(pooled or known), None)
        for edge in known:
            assert first
            rates = self.rates[first.source.layer], self.rates[edge.source.layer]
            if rates[0] != rates[1] and not (pooled and edge.source.layer == INPUT):
                remedy = "Pool both, or neither." if pooled else "Put a Subsample or an Upsample on one of them."
                raise ConfigError(
                    f"ports of different rates meet at {self.wiring.layers.get(edge.target.layer, edge.target)}:\n"
                    f"{self._path(first)}  ({_say(rates[0])})\n{self._path(edge)}  ({_say(rates[1])})\n{remedy}"
                )
        return first

    def _path(self, edge: Edge) -> str:
        """From the input that its rate comes from."""
        path = [edge]
        while earlier := self.set_by.get(path[-1].source.layer):
            path.append(earlier)
        return hops(path[::-1])

    def _back_into_time(self, edge: Edge, problem: str) -> ConfigError:
        return ConfigError(
            f"{edge.source} has one value for each sequence, but {problem}:\n{self._path(edge)}\n"
            "Feed it only to layers that look at one step, or pass it to a second network."
        )

    def _refuse_changes_in_loop(self, layers: list[Layer]) -> None:
        for layer in filter(_changes_rate, layers):
            names = {each.name for each in layers}
            edges = {(e.source.layer, e.target.layer): e for name in sorted(names) for e in self.arriving[name]}
            reader = next(target for source, target in edges if source == layer.name and target in names)
            import networkx as nx

            cycle = [layer.name, *nx.shortest_path(nx.DiGraph(list(edges)), reader, layer.name)]
            problem = "is known only when its sequence has ended" if layer.is_a(*_POOLS) else "changes the rate"
            raise ConfigError(
                f"{layer} is in a loop, but {problem}:\n{hops([edges[pair] for pair in pairwise(cycle)])}\n"
                "A loop has one rate. Put the layer before or after it."
            )


def _say(rate: int) -> str:
    return "one value for each sequence" if rate == PER_SEQUENCE else f"rate {rate}"

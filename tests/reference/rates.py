"""Rates and pools, followed literally.

A slow step goes by the number of the first step that it stands for, and each row's nth sequence by -1 - n.
"""

import math
import sys

import networkx as nx
import numpy as np
import torch
from torch.nn import functional

from .network import HAS_LABEL, SEQ_END, Reference
from .wiring import INPUT, OUTPUT, Wire, Wiring

POOLED = "one for each sequence"
POOLS = "Pool", "CTC"
CHANGES = "Subsample", "Upsample", *POOLS


class RatedWiring(Wiring):
    """A window's steps and a cell's own state become ports. A node is a layer, or a port on a border."""

    def __init__(self, config):
        super().__init__(config)
        for name, spec in self.layers.items():
            if spec["type"] == "Conv":
                self.wires[f"{name}:x", 0], self.arity[name] = self.wires[name, 0], spec["kernel"]
                for tap in range(spec["kernel"]):
                    offset = (spec["kernel"] - 1 - spec["ahead"] - tap) * spec["dilation"]
                    self.wires[name, tap] = Wire((f"{name}:x", 0), offset)
            elif spec["type"] == "DeltaNet":
                self.wires[name, 1], self.arity[name] = Wire((name, 1), -1 if spec["reverse"] else 1), 2

    def widths(self):
        cells = {name: spec["dim"] for name, spec in self.layers.items() if spec["type"] == "DeltaNet"}
        return super().widths() | {(name, 1): dim * dim for name, dim in cells.items()}

    def node(self, port):
        return port[0] if port[0] in self.layers else port

    def kind(self, node):
        return self.layers.get(node, {}).get("type")

    def is_legal(self):
        return super().is_legal() and not any(
            self.kind(node) in CHANGES for members, _ in self.loops() for node in members
        )

    def is_input(self, port):
        """Also through the borders of nested graphs."""
        wire = None if port[0] in self.layers or ":" in port[0] else self.wires.get(port)
        return port[0] == INPUT or bool(wire and not wire.offset and self.is_input(wire.source))

    def rates(self):
        """For each node, the rate that it reads at and the one that it gives. None if they cannot meet."""
        graph = nx.DiGraph()
        graph.add_nodes_from([*self.layers, *((INPUT, key) for key in self.inputs)])
        graph.add_edges_from(edge[:2] for edge in self._edges())
        groups = nx.condensation(graph)
        order = [groups.nodes[number]["members"] for number in nx.topological_sort(groups)]
        reads, gives = {}, {}
        for members in order:
            node = next(iter(members))
            kind, known = self.kind(node), [read for read in self._reads_of(members) if self.node(read[0]) in gives]
            met = {gives[self.node(port)] for port, _ in known}
            if POOLED in met:
                met = {gives[self.node(port)] for port, _ in known if not self.is_input(port)}
                is_shifted = any(offset and not self.is_input(port) for port, offset in known)
                if is_shifted or kind in CHANGES or self._has_steps(members):
                    return None
            if len(met) > 1:
                return None
            every = self.layers[node].get("every") if kind else None
            if met or kind in CHANGES or node[0] in (INPUT, OUTPUT):
                rate = met.pop() if met else every if kind == "Upsample" else 1
                if kind == "Upsample" and rate % every:
                    return None
                reads |= dict.fromkeys(members, rate)
                given = rate * every if kind == "Subsample" else rate // every if every else rate
                gives |= dict.fromkeys(members, POOLED if kind in POOLS else given)
        free, counting = [members for members in order if not members & gives.keys()], set()
        for members in free:
            if any(offset or self.node(port) in counting for port, offset in self._reads_of(members)):
                counting |= members
        for members in reversed(free):
            counts = members <= counting
            edges = [(reads[b], offset) for a, b, offset in self._edges() if a in members and b not in members]
            wanted = {1 if rate == POOLED and (offset or counts) else rate for rate, offset in edges}
            if counts and len(wanted) > 1:
                return None
            for rates in reads, gives:
                rates |= dict.fromkeys(members, next(iter(wanted)) if len(wanted) == 1 else 1)
        return reads, gives

    def _reads_of(self, members):
        """The ports and offsets, less CTC's labels."""
        for port, wire in self.wires.items():
            if self.node(port) in members and (self.kind(port[0]), port[1]) != ("CTC", 1):
                yield wire.source, wire.offset
                yield from [(wire.fallback, 0)] if wire.fallback else []

    def _has_steps(self, members):
        is_window = any(self.kind(node) == "Conv" or ":" in node[0] for node in members)
        return is_window or any(self.node(port) in members for port, _ in self._reads_of(members))


class RatedReference(Reference):
    """`chunk_size` and `lookahead` must be whole periods. Inputs named `label*` are labels only."""

    Wiring = RatedWiring

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.reads, self.gives = self.wiring.rates()
        self.period = math.lcm(*{*self.reads.values(), *self.gives.values()} - {POOLED})
        self.output_rates = {key: self.gives[OUTPUT, key] for key in self.wiring.outputs}

    def propagate(self, feed, flags=None, train=False):
        """A feed that stopped off the period is followed by padding."""
        stop = self._emitted.stop
        if padding := -stop % self.period:
            self._flags = np.pad(self._flags[:stop], ((0, padding), (0, 0)))
            self._emitted = range(stop + padding)
        sys.setrecursionlimit(
            (usual := sys.getrecursionlimit()) + 10_000
        )  # A backward loop recurses through all steps.
        try:
            return super().propagate(feed, flags, train)
        finally:
            sys.setrecursionlimit(usual)

    def _take_flags(self, flags):
        super()._take_flags(flags)
        self._values = {key: value for key, value in self._values.items() if key[1] >= 0}
        self._live, self._spans = dict(enumerate(self._live)), {}
        for row in range(self.rows):
            ends = [t for t in self._emitted if self._live[t][row] and self._flags[t, row] & SEQ_END]
            spans = [range(np.argmax(self._sequence[:, row] == self._sequence[t, row]), t + 1) for t in ends]
            for number, span in enumerate(span for span in spans if span.start in self._emitted):
                self._spans.setdefault(-1 - number, {})[row] = span
        self._live |= {t: np.isin(range(self.rows), list(spans)) for t, spans in self._spans.items()}

    def _own(self, port, steps):
        rate = self.gives[self.wiring.node(port)]
        return list(self._spans) if rate == POOLED else steps[::rate]

    def _output(self, key):
        values = {t: self._read((OUTPUT, key), t)[0] for t in self._own((OUTPUT, key), self._emitted)}
        if self.output_rates[key] != POOLED:
            return torch.stack(list(values.values()))
        shown = torch.zeros(len(self._emitted), self.rows, self.widths[OUTPUT, key], dtype=self.dtype)
        for t, spans in self._spans.items():
            for row, span in spans.items():
                shown[span[-1] - self._emitted.start, row] = values[t][row]
        return shown

    def _read(self, reader, t):
        wire, wanting, rows = self.wiring.wires[reader], self._live[t], np.arange(self.rows)
        value, found, labelled = self._nothing(wire.source), np.zeros(self.rows, bool), np.zeros(self.rows, bool)
        stride = 1 if t < 0 else self.reads[self.wiring.node(reader)]
        now = self._now(t - t % stride)
        for port, offset in [(wire.source, wire.offset), *[(wire.fallback, 0)] * bool(wire.fallback)]:
            rate = self.gives[self.wiring.node(port)]
            if rate == POOLED:
                at, is_inside = self._sequence_at(now), True
            else:
                at = now - now % rate - offset * stride
                is_inside = (at >= 0) & (at < self._steps.stop)
                is_inside &= self._sequence[np.where(is_inside, at, 0), rows] == self._sequence[now, rows]
            for step in set(at[wanting & is_inside].tolist()):
                reached = wanting & is_inside & (at == step)
                offered, there, has_label = self._offered(port, step)
                if not offset and port[0] in self.wiring.layers:
                    has_label = self._has_label(t)
                value = torch.where(torch.tensor(reached)[:, None], offered, value)
                found, labelled = found | reached & there, labelled | reached & has_label
            wanting = wanting & np.logical_not(is_inside)
        return value, found, labelled

    def _now(self, t):
        """For each row, the step that the inputs and flags are read at."""
        return np.array([t if t >= 0 else self._spans[t].get(row, [0])[-1] for row in range(self.rows)])

    def _sequence_at(self, now):
        """A row that is not in a whole sequence gets step 0, which is of no account."""
        within = [[t for t, spans in self._spans.items() if at in spans.get(row, ())] for row, at in enumerate(now)]
        return np.array([found[0] if found else 0 for found in within])

    def _has_label(self, t):
        return self._flags[self._now(t), np.arange(self.rows)] & HAS_LABEL > 0

    def _value(self, port, t):
        if port[0] == INPUT and port[1].startswith("label"):
            return torch.where(torch.tensor(self._has_label(t))[:, None], self._values[port, t], -1)
        return super()._value(port, t)

    def _compute(self, name, t):
        spec = self.wiring.layers[name]
        if spec["type"] not in POOLS:
            return super()._compute(name, t)
        results = self._nothing((name, 0))
        for row, span in self._spans[t].items():
            x = torch.stack([self._read((name, 0), step)[0][row] for step in span[:: self.reads[name]]])
            if spec["type"] == "Pool":
                results[row] = {"last": x[-1], "mean": x.mean(0), "max": x.amax(0)}[spec["mode"]]
            elif self._has_label(t)[row]:
                ids = torch.cat([self._offered(self.wiring.wires[name, 1].source, step)[0][row] for step in span])
                labels, options = ids[ids >= 0], {key: spec[key] for key in ("blank", "zero_infinity")}
                sizes = [len(x)], [len(labels)]
                results[row] = functional.ctc_loss(x.log_softmax(1), labels, *sizes, reduction="sum", **options)
        self._values[(name, 0), t] = results

"""The header and the source of an export."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from tnn._codegen.operands import block
from tnn._codegen.plain.constants import Constants
from tnn._codegen.plain.functions import Port, Ticks
from tnn._codegen.plain.library import in_plain_c, used_by
from tnn._codegen.plain.memory import Memory
from tnn._codegen.sources import read_source
from tnn._plan.commands import Fusions, Product
from tnn._plan.stores import Store
from tnn._plan.ticks import TickPlan, rate_of
from tnn._primitives.arithmetic import Multiply

_MOST_ON_THE_STACK = 8 << 10  # floats. A larger work area lies in the state.
# Bytes of stack for an optimising compiler's own use: it may spill a vector for each node of a long fusion.
_FOR_CALLS, _FOR_A_NODE, _FOR_ALL_NODES = 1024, 64, 7168
_BLOCKS = 16, 8, 4  # Frames.
_NO_END = 2**30


class Footprint(NamedTuple):
    """In bytes, and the multiplications a frame."""

    weights: int
    state: int
    stack_of_step: int
    stack_of_run: int
    multiplications: int

    def __str__(self) -> str:
        return (
            f"{self.weights:,} bytes of weights, {self.state:,} bytes of state, and {self.multiplications:,} "
            f"multiplications a frame. Optimised, a step takes at most {self.stack_of_step:,} bytes of stack, "
            f"and a run {self.stack_of_run:,}."
        )


@dataclass
class Beginning:
    """What a sequence starts from, besides zeros."""

    seed: int
    drawn: int
    state: dict[Store, np.ndarray] = field(default_factory=dict)  # At the step before the first.


class Export:
    def __init__(
        self, stem: str, plan: TickPlan, inputs: list[Port], outputs: list[Port], constants: Constants, period: int
    ) -> None:
        self._stem, self._name = stem, re.sub(r"\W", "_", stem)
        self._plan, self._inputs, self._outputs = plan, inputs, outputs
        self._constants, self._period = constants, period
        fed = [port.view.store for port in inputs]
        memory = self._memory = Memory(plan, fed, 1)
        self._step = Ticks(plan, inputs, outputs, memory, constants, 1)  # Now the size of the weights is known.
        room = memory.work + memory.state + max(_MOST_ON_THE_STACK * 3 // 4, constants.size // 32)
        larger = ((most, Memory(plan, fed, most)) for most in _BLOCKS if any(plan.phases[1::2]))
        self._block, wide = next((own for own in larger if own[1].work + own[1].state <= room), (1, memory))
        memory.use_rings(wide.rings)
        self._step = Ticks(plan, inputs, outputs, memory, constants, 1)
        self._run = Ticks(plan, inputs, outputs, wide, constants, self._block) if self._block > 1 else self._step
        self._shared_work = max(
            (own.work for own in (self._step, self._run) if own.work > _MOST_ON_THE_STACK), default=0
        )

    @property
    def footprint(self) -> Footprint:
        stages = [stage for phase in self._plan.phases for stage in phase]
        counts = [
            own.depth * own.y.width / rate_of(own)
            if isinstance(own, Product)
            else sum(n.width for f in own.fusions for n in f.computed() if isinstance(n.primitive, Multiply)) / own.rate
            for own in stages
            if isinstance(own, Product | Fusions)
        ]
        nodes = sum(len(fusion.nodes) for own in stages if isinstance(own, Fusions) for fusion in own.fusions)
        spare = _FOR_CALLS + min(_FOR_A_NODE * nodes, _FOR_ALL_NODES)
        step, run = (spare + 4 * own.work * (own.work <= _MOST_ON_THE_STACK) for own in (self._step, self._run))
        state = 4 * (4 + max(self._memory.state, 1) + self._shared_work)
        return Footprint(self._constants.size, state, step, max(step, run), round(sum(counts)))

    def header(self) -> str:
        name, upper, names = self._name, self._name.upper(), self._argument_names()
        ports = [*self._inputs, *self._outputs]
        widths = []
        for number, (port, own) in enumerate(zip(ports, names, strict=True)):
            kind, rate = "input" if number < len(self._inputs) else "output", port.view.store.rate
            about = f'{own}: the {kind} "{quote(port.name, " ", errors="backslashreplace")[:60]}"'
            about += f", from {port.limits[0]} to {port.limits[1] - 1}" if port.limits else ""
            about += f", with a frame for every {rate} that are fed" * (rate > 1)
            widths += [f"// {about}.", f"#define {upper}_{own.partition('_')[2].upper()}_WIDTH {port.view.width}"]
        work = [f"    float work[{self._shared_work}];"] * bool(self._shared_work)
        step, run, flush = self._signatures(names)
        return _HEADER.format(
            name=name,
            upper=upper,
            footprint=str(self.footprint).replace(". ", ".\n// "),
            widths="\n".join(widths),
            latency=self._plan.latency,
            arrays="\n".join([f"    float past[{max(self._memory.state, 1)}];", *work]),
            step=step,
            run=run,
            flush=flush,
        )

    def source(self, beginning: Beginning) -> str:
        names = [f"in{n}" for n in range(len(self._inputs))] + [f"out{n}" for n in range(len(self._outputs))]
        members = [f"{self._pointer(number)}{own};" for number, own in enumerate(names)]
        functions = [*block("typedef struct", [*members, "int written;"])[:-1], "} Ports;", ""]
        functions += self._ticking("one_frame", self._step, "int frames", [])
        if self._block > 1:
            functions += self._ticking("some_frames", self._run, "int count", [f"const int frames = {_NO_END};"])
        body = in_plain_c("\n".join(functions)) + "\n" + self._entries(names, beginning)
        title = f"// Written by TNN. {self._stem}.h says how to use it.\n"
        prelude = "#define KEEPS_SUBNORMALS\n" * self._plan.keeps_subnormals + read_source("preludes/plain.c")
        return "\n".join(
            [title, prelude, f'#include "{self._stem}.h"\n', used_by(body), self._constants.source(), body]
        )

    def _ticking(self, function: str, ticks: Ticks, argument: str, opening: list[str]) -> list[str]:
        is_shared = ticks.work > _MOST_ON_THE_STACK
        work = "float *const work = state->work;" if is_shared else f"float work[{max(ticks.work, 1)}] ALIGNED;"
        lines = [*opening, work, "(void)work, (void)frames;", *ticks.lines]
        return [*block(f"OUT_OF_LINE void {function}({self._name}_state *state, Ports *ports, {argument})", lines), ""]

    def _entries(self, names: list[str], beginning: Beginning) -> str:
        memory, (step, run, flush) = self._memory, self._signatures(names)
        turn = self._period * max([64, *memory.rings.values()])
        starts = [
            f"\n    copy_floats({self._constants.array(store, values)}, "
            f"state->past + {memory.ring_offsets[store] + (memory.rings[store] - 1) * store.width}, {store.width});"
            for store, values in beginning.state.items()
            if store in memory.rings and values.any()
        ]
        blocks = "if (count > 1) some_frames(state, &ports, count);\n        else " * (self._block > 1)
        return _ENTRIES.format(
            name=self._name,
            turn=turn * (1 + max(memory.reach, self._plan.latency) // turn),
            past=max(memory.state, 1),
            seed=beginning.seed,
            drawn=beginning.drawn,
            starts="".join(starts),
            step=step,
            run=run,
            flush=flush,
            ports=", ".join([*names, "0"]),
            outputs=", ".join(["0"] * len(self._inputs) + [*names[len(self._inputs) :], "0"]),
            block=self._block,
            blocks=blocks,
            no_end=_NO_END,
            latency=self._plan.latency,
        )

    def _pointer(self, number: int) -> str:
        return f"{'const ' * (number < len(self._inputs))}{[*self._inputs, *self._outputs][number].type} *"

    def _signatures(self, names: list[str]) -> list[str]:
        pointers, name = [self._pointer(number) + own for number, own in enumerate(names)], self._name
        lists = {"step": pointers, "run": ["int frames", *pointers], "flush": pointers[len(self._inputs) :]}
        return [f"int {name}_{kind}({', '.join([f'{name}_state *state', *own])})" for kind, own in lists.items()]

    def _argument_names(self) -> list[str]:
        """Of letters, digits and single underscores, and apart even in capitals."""
        found: dict[str, str] = {}
        for number, port in enumerate([*self._inputs, *self._outputs]):
            way = "in" if number < len(self._inputs) else "out"
            own = "_".join(re.findall("[A-Za-z0-9]+", port.name))[:40]
            own = own if own[:1].isalpha() else f"{way}{own}"
            while own.upper() in found:
                own += f"_{way}"
            found[own.upper()] = f"{way}_{own}"
        return list(found.values())


_HEADER = """\
// A network as C99, written by TNN. It allocates nothing, and has no variable of its own.
// {footprint}
#ifndef {upper}_INCLUDED
#define {upper}_INCLUDED

#include <stdint.h>

// The numbers in one frame of each argument.
{widths}

// A frame's outputs are written once so many more frames have been fed.
#define {upper}_LATENCY {latency}

// One stream. Copy it to park or fork that.
typedef struct {{
{arrays}
    int32_t failed;  // Not 0 once an index was out of range or a check failed, up to the next reset.
    uint32_t seed;  // Of any random draws. Set it after a reset for others.
    uint32_t drawn;
    int32_t now;
}} {name}_state;

#ifdef __cplusplus
extern "C" {{
#endif

// A sequence begins.
void {name}_reset({name}_state *state);

// Feed one frame. It returns how many frames of the fastest output it wrote: 1, or 0 if none was due.
{step};

// The same for many frames, which lie one after another. Each output needs room for as many.
{run};

// The sequence ends. It writes the last frames, at most {upper}_LATENCY, and returns how many. Then a new one begins.
{flush};

#ifdef __cplusplus
}}
#endif
#endif
"""

_ENTRIES = """\
// The clock goes back by whole turns of every ring and rate, so that it never overflows.
INLINE void wind_back({name}_state *state) {{
    if (state->now >= 2 * {turn}) state->now -= {turn}, state->drawn += {turn};
}}

void {name}_reset({name}_state *state) {{
    state->failed = state->now = 0, state->seed = {seed}u, state->drawn = {drawn}u;
    fill(state->past, {past}, 0.0f);{starts}
}}

{step} {{
    Ports ports = {{{ports}}};
    const unsigned mode = GET_MODE();
    if (IS_SLOW(mode)) SET_MODE(mode | 0x8040u);
    wind_back(state);
    one_frame(state, &ports, {no_end});
    if (IS_SLOW(mode)) SET_MODE(mode);
    return ports.written;
}}

{run} {{
    Ports ports = {{{ports}}};
    const unsigned mode = GET_MODE();
    SET_MODE(mode | 0x8040u);
    for (int count; (count = smaller(frames, {block})) > 0; frames -= count) {{
        wind_back(state);
        {blocks}one_frame(state, &ports, {no_end});
    }}
    SET_MODE(mode);
    return ports.written;
}}

{flush} {{
    Ports ports = {{{outputs}}};
    for (const int frames = state->now; state->now < frames + {latency};) one_frame(state, &ports, frames);
    const int32_t failed = state->failed;
    const uint32_t seed = state->seed;
    {name}_reset(state);
    state->failed = failed, state->seed = (seed + 1) & 0x7fffffffu;
    return ports.written;
}}
"""

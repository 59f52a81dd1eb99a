"""A network described in text."""

from collections import defaultdict

from tnn._config.connections import INPUT
from tnn._engine import BaseNetwork, model_of, plan_for
from tnn._engine.memory import show_bytes
from tnn._explain.commands import line_of, rate_in_words, rate_mark, slowest_last, summary
from tnn._explain.order import reading_order
from tnn._graph.wiring import Layer, Port, Wiring
from tnn._plan.commands import Loop, Plan
from tnn._plan.stores import Store
from tnn._text_table import counted, listing, paragraph, table


def describe(net: BaseNetwork, origin: str, train: bool = True) -> str:
    wiring = model_of(net).wiring
    count = wiring.parameter_count
    sizes = f"{counted(net.batch_size, 'row')} x {counted(net.chunk_size, 'step')}"
    plans = {training: plan_for(net, training) for training in (True, False)}
    ports = [
        (kind, listing((f"{key} ({width})" for key, width in widths.items()), 50) or "none")
        for kind, widths in (("inputs", net.inputs), ("outputs", net.outputs))
    ]
    layers = [_layer(wiring, wiring.layers[name]) for name in reading_order(wiring)]
    sections = [
        paragraph(f"{origin}: {counted(len(wiring.layers), 'layer')}, {counted(count, 'parameter')}, {sizes}")
        + table([], ports),
        ["Layers", *table(["name", "type", "widths", "reads"], layers)],
        _parameters(wiring),
        _time(net, plans[train]),
        _memory(net, plans),
        _schedule(plans[train], net.schedule, train),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def list_plan(plan: Plan) -> str:
    """Every store and command."""
    stores = [
        (s.name, " x ".join(map(str, s.shape)), s.left or "", f"{s.space}+{s.offset}{_kind(s)}") for s in plan.stores
    ]
    lines = ["Plan", *table(["store", "steps x rows x width", "left margin", "place, in floats"], stores, [2])]
    for choice, nodes in ("stored", plan.stored), ("recomputed", plan.recomputed):
        if nodes:
            lines += paragraph(f"needed again, and {choice}: {', '.join(map(repr, nodes))}", " " * 2, " " * 8)
    for phase, commands in plan.phases.items():
        lines += [f"  {phase}"] * bool(commands)
        for command in commands:
            text = summary(command) if isinstance(command, Loop) else rate_mark(command) + str(command)
            lines += paragraph(text, " " * 4, " " * 8)
            for stage in command.stages if isinstance(command, Loop) else ():
                lines += paragraph(f"(lag {stage.lag}) " * bool(stage.lag) + str(stage), "    | ", "    |     ")
    return "\n".join(lines)


def _kind(store: Store) -> str:
    kind = ", one step" * store.transient + ", a ring" * store.rolls + ", invariant" * store.invariant
    return kind + f", {rate_in_words(store.rate)}" * (store.rate != 1)


def _layer(wiring: Wiring, layer: Layer) -> tuple[str, str, str, str]:
    feeding = wiring.feeding(layer)
    taken = [wiring.widths[connection.source] for connection in feeding]
    given = [wiring.widths[Port(layer.name, key)] for key in layer.outputs]
    widths = " -> ".join(
        f"{len(side)} x {side[0]}" if len(side) > 3 and len(set(side)) == 1 else ", ".join(map(str, side))
        for side in (taken, given)
    )
    reads = (
        f"{c.source}{f'(t{-c.offset:+})' if c.offset else ''}{f' or {c.fallback}' if c.fallback else ''}"
        for c in feeding
    )
    return layer.name, layer.type.name, widths.strip(), ", ".join(reads)


def _parameters(wiring: Wiring) -> list[str]:
    tied = defaultdict(list)
    for layer in wiring.layers.values():
        for name in layer.ties:
            tied[layer.parameters[name].name].append(f"{layer.name}.{name}")
    rows = []
    for name, owned in wiring.parameters.items():
        notes = [f"also {listing(tied[name])}"] if name in tied else []
        if not owned.parameter.learned:
            notes.append("running statistic" if owned.declaration.role == "statistic" else "frozen")
        else:
            notes += [f"lr_scale {owned.lr_scale:g}"] * (owned.lr_scale != 1)
            notes += ["no weight decay"] * (not owned.weight_decay)
        rows.append((name, " x ".join(map(str, owned.parameter.shape)), f"{owned.parameter.size:,}", "; ".join(notes)))
    return ["Parameters", *table(["name", "shape", "size", ""], rows, right=[2])] if rows else []


def _time(net: BaseNetwork, plan: Plan) -> list[str]:
    wiring = model_of(net).wiring
    rows = [
        ("loop", f"{'forward' if direction > 0 else 'backward'} in time through {listing(members, 30)}")
        for members, direction in wiring.loops
    ] or [("loops", "none")]
    delays = wiring.carried()
    margins = (f"{tap} {steps:,}" for tap, (steps, _, _) in delays.items())
    rows.append(("left margins", f"{listing(margins, 30)} (steps carried between chunks)" if delays else "none"))
    in_scans = {store.name for store in plan.stores if store.rolls}
    for tap, shape in {read.tap: read.shape for read in wiring.own_reads() if read.is_state}.items():
        kept = "a scan keeps its last steps" if tap in in_scans else "stored for every step"
        rows.append(("own state", f"{tap}, {' x '.join(map(str, shape))}: {kept}"))
    ahead = f"{counted(net.lookahead, 'step')}, the right margin of every store" if net.lookahead else "none"
    if wiring.has_backward_loop:
        ahead += ". A backward loop starts at the last step fed, so outputs depend on the chunk"
    rows.append(("look-ahead", ahead))
    for rate in slowest_last(set(wiring.rates.values()) - {1}):
        rows.append((rate_in_words(rate), listing((n for n in wiring.layers if wiring.rates[n] == rate), 30)))
    if net.period > 1:
        rows.append(("period", f"{counted(net.period, 'step')}: each sequence starts on a multiple of it"))
    read = {edge.source.layer for edge in wiring.edges()} - {INPUT}
    if unread := [name for name in wiring.layers if name not in read]:
        rows.append(("never read", listing(unread)))
    return ["Time", *table([], rows)]


def _memory(net: BaseNetwork, plans: dict[bool, Plan]) -> list[str]:
    layout, capacity = model_of(net).layout, plans[False].capacity
    parameters = layout.parameters
    feeds = sum(feed.size(capacity.rows, layout.extent(capacity.steps).at(rate)) for rate, feed in layout.feeds.items())
    floats = [
        ("parameters", parameters.size, "SGD with momentum adds as much again, Adam twice as much"),
        ("gradients", parameters.gradients_size, ""),
        ("feed and state", feeds + 2 * capacity.rows * layout.state.half_size, ""),
    ]
    for training, plan in plans.items():
        apart = show_bytes(sum(store.size for store in plan.stores) * net.dtype.itemsize)
        note = f"{counted(len(plan.stores), 'store')}; {apart} if none shared space"
        floats.append(("training" if training else "inference", sum(plan.spaces.values()), note))
    return ["Memory", *table([], ((name, show_bytes(n * net.dtype.itemsize), note) for name, n, note in floats), [1])]


def _schedule(plan: Plan, schedule: str, train: bool) -> list[str]:
    lines = paragraph(
        f"Schedule for {'training' if train else 'inference'} ({schedule}). Each command runs once a chunk"
        + ("; a loop's stages run at each step." if schedule == "fused" else ", and each layer once a step.")
    )
    for phase, commands in plan.phases.items():
        distinct = {line_of(command): command for command in commands}
        lines += [f"  {phase}"] * bool(commands)
        for command in distinct.values():
            lines += paragraph(summary(command, brief=True), " " * 4, " " * 8)
            for stage in command.stages if isinstance(command, Loop) else ():
                lag = f" ({counted(stage.lag, 'step')} behind)" if stage.lag else ""
                lines += paragraph(summary(stage) + lag, "    | ", "    |   ")
    return lines

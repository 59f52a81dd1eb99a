"""Pictures of the graph, and of the graph unrolled in time, drawn by Graphviz's `dot`.

Nodes are numbered. A user's names appear only in labels, through `_label`.
"""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

from tnn._config.connections import INPUT, OUTPUT
from tnn._errors import TNNError, printable, quoted
from tnn._explain.commands import rate_in_words
from tnn._explain.order import reading_order
from tnn._graph.wiring import Edge, Port, Wiring
from tnn._primitives.types import PER_SEQUENCE

MOST_NODES = 150
MOST_EDGES = 500
_SECONDS = 60
_LONGEST_LINE = 40
_MOST_STEPS = 8
_GAP = 48  # points between steps
_STYLE = """dpi=100 pad=0.15
node [fontname=Helvetica fontsize=11 color="#555555" height=0.3 width=0.5 margin="0.1,0.03"]
edge [fontname=Helvetica fontsize=10 arrowsize=0.7]"""
_AT_ONCE, _DELAY, _AHEAD = "#555555", "#1f5fbf", "#c2410c"
_LEARNED, _LOSS, _PLAIN = "#d6e6fb", "#fbdcd6", "#eeeeee"


class CannotDraw(TNNError):
    """There will be no pictures, but all else can go on."""


def draw(wiring: Wiring, folder: Path) -> list[Path]:
    """Write graph.png and unrolled.png."""
    if len(_nodes(wiring)) > MOST_NODES or len(wiring.connections) > MOST_EDGES:
        raise CannotDraw(
            f"No pictures: more than {MOST_NODES} layers and ports, or {MOST_EDGES} connections, would be illegible. "
            "Explain a shallower version of the network."
        )
    pictures = {
        folder / "graph.png": run_dot(graph_source(wiring), "-Tpng"),
        folder / "unrolled.png": run_dot(unrolled_source(wiring), "-Tpng", "-Kneato", "-n2"),  # -n2 keeps positions
    }
    folder.mkdir(parents=True, exist_ok=True)
    for path, picture in pictures.items():
        path.write_bytes(picture)
    return list(pictures)


def run_dot(source: str, *options: str) -> bytes:
    program = shutil.which("dot")
    if not program:
        raise CannotDraw("No pictures: they need Graphviz's dot. Install Graphviz, as with `apt install graphviz`.")
    try:
        done = subprocess.run([program, *options], input=source.encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise CannotDraw(f"No pictures: dot took over {_SECONDS} s. Explain a smaller network.") from None
    if done.returncode or not done.stdout:
        said = quoted(done.stderr.decode(errors="replace").strip())
        raise CannotDraw(f"No pictures: dot said {said}. Install all of Graphviz, with its layout plugins.")
    return done.stdout


def graph_source(wiring: Wiring) -> str:
    nodes = _nodes(wiring)
    lines = [f"digraph {{ ranksep=0.28 nodesep=0.4 {_STYLE}"]
    lines += [f"n{n} [{_look(wiring, node)} label={_label(*_caption(wiring, node))}]" for node, n in nodes.items()]
    for (source, target, offset, style), edges in _arrows(wiring, nodes).items():
        words = [" ".join([*_port_names(wiring, edge), *[f"{offset:+}"] * bool(offset)]) for edge in edges]
        label = _label(*(f" {text} " for text in words if text))
        lines.append(f"{_with_the_flow(source, target)} {style} label={label}]")
    return "\n".join([*lines, "}"])


def unrolled_source(wiring: Wiring) -> str:
    """One step is laid out alone, and copied side by side. The connections between steps are routed round it."""
    nodes = _nodes(wiring)
    arrows = _arrows(wiring, nodes)
    looks = [f"{_look(wiring, node)} label={_label(_caption(wiring, node)[0])}" for node in nodes]
    lines = [f"digraph {{ ranksep=0.3 nodesep=0.25 {_STYLE}", *(f"n{n} [{look}]" for n, look in enumerate(looks))]
    lines += [f"{_with_the_flow(a, b)} id=e{n}]" for n, (a, b, _, _) in enumerate(arrows) if a != b]
    layout = json.loads(run_dot("\n".join([*lines, "}"]), "-Tjson0"))
    paths = {edge["id"]: edge["pos"] for edge in layout.get("edges", ())}
    _, _, width, height = map(float, layout["bb"].split(","))

    def moved(points: str, step: int) -> str:
        return re.sub(r"(-?[\d.]+),", lambda x: f"{float(x[1]) + step * (width + _GAP):.2f},", points)

    rates = [_rate(wiring, node) for node in nodes]
    furthest = max((abs(offset * rates[source]) for source, _, offset, _ in arrows), default=0)
    steps = min(max(furthest + 1, wiring.period + 1, 3), _MOST_STEPS)
    drawn = [range(steps)[-1:] if rate == PER_SEQUENCE else range(0, steps, rate) for rate in rates]
    lines = [f'digraph {{ splines=true esep="+2" {_STYLE}']
    for step in range(steps):
        title, place = _label(f"t+{step}" if step else "t"), moved(f"{width / 2},{height + 20}", step)
        lines.append(f't{step} [shape=plain fontsize=14 label={title} pos="{place}"]')
        for n, (look, node) in enumerate(zip(looks, layout.get("objects", ()), strict=True)):
            lines += [f'n{n}_{step} [{look} pos="{moved(node["pos"], step)}"]'] * (step in drawn[n])
    for n, (source, target, offset, style) in enumerate(arrows):
        for step in drawn[target]:
            for read in _steps_read(wiring, list(nodes)[target], step, drawn[source], offset):
                path = "" if offset or read != step else f' pos="{moved(paths[f"e{n}"], step)}"'
                lines.append(f"n{source}_{read} -> n{target}_{step} [{style}{path}]")
    key = "grey: same step    blue: delay    orange: look-ahead"
    key += f"    offsets beyond {steps - 1} are not drawn" * (furthest >= steps)
    return "\n".join([*lines, f'fontname=Helvetica fontsize=10 label="\\n{key}"', "}"])


def _steps_read(wiring: Wiring, target: str | Port, step: int, source: range, offset: int) -> range:
    """Among the steps that its source is drawn at."""
    if isinstance(target, str) and wiring.layers[target].is_a("Pool", "CTC"):
        return source[max(-offset, 0) : max(len(source) - offset, 0)]
    place = (step - source.start) // source.step - offset
    return source[place : place + 1] if place >= 0 else range(0)


def _rate(wiring: Wiring, node: str | Port) -> int:
    if isinstance(node, str):
        return wiring.rates.get(node, 1)
    return 1 if node.layer == INPUT else wiring.output_rates[node.key]


def _arrows(wiring: Wiring, nodes: dict[str | Port, int]) -> dict[tuple[int, int, int, str], list[Edge]]:
    """The edges that can share an arrow: by source, target, offset and style."""
    arrows = defaultdict(list)
    for edge in wiring.edges():
        source, target = (nodes[port if port in nodes else port.layer] for port in (edge.source, edge.target))
        arrows[source, target, edge.offset, _edge_style(edge)].append(edge)
    return arrows


def _with_the_flow(source: int, target: int) -> str:
    """Opens an edge. One that closes a loop is laid out backwards, so that it does not decide the layers' order."""
    return f"n{target} -> n{source} [dir=back" if source > target else f"n{source} -> n{target} ["


def _label(*lines: str) -> str:
    """A quoted label in which no character means anything to dot."""
    shown = (printable(line) for line in lines)
    short = (line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..." for line in shown)
    return '"' + "\\n".join(x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in short) + '"'


def _nodes(wiring: Wiring) -> dict[str | Port, int]:
    inputs, outputs = (Port(INPUT, key) for key in wiring.inputs), (Port(OUTPUT, key) for key in wiring.outputs)
    nodes: list[str | Port] = [*inputs, *reading_order(wiring), *outputs]
    return {node: number for number, node in enumerate(nodes)}


def _caption(wiring: Wiring, node: str | Port) -> tuple[str, str]:
    rate = f", {rate_in_words(_rate(wiring, node))}" * (_rate(wiring, node) != 1)
    if isinstance(node, Port):
        width = wiring.inputs[node.key] if node.layer == INPUT else wiring.width_of_output(node.key)
        return str(node.key), f"{node.layer[1:-1]}, {width}{rate}"
    layer = wiring.layers[node]
    return node, f"{layer.type.name}, {wiring.widths[Port(node, layer.outputs[0])]}{rate}"


def _look(wiring: Wiring, node: str | Port) -> str:
    if isinstance(node, Port):
        return "shape=ellipse"
    layer = wiring.layers[node]
    fill = _LOSS if layer.type.loss else _LEARNED if layer.parameters else _PLAIN
    return f'shape=box style="rounded,filled" fillcolor="{fill}"'


def _port_names(wiring: Wiring, edge: Edge) -> list[str]:
    """Only the ports that a reader could not guess."""
    source, target = wiring.layers.get(edge.source.layer), wiring.layers.get(edge.target.layer)
    names = []
    if source and len(source.outputs) > 1:
        names.append(_key(edge.source))
    if target and len(target.inputs) > 1 and not target.is_a("Add", "Multiply", "Maximum"):
        names += ["→"] * len(names) + [_key(edge.target)]
    return names + ["(fallback)"] * edge.is_fallback


def _key(port: Port) -> str:
    return f"[{port.key}]" if isinstance(port.key, int) else port.key


def _edge_style(edge: Edge) -> str:
    color = _AT_ONCE if not edge.offset else _DELAY if edge.offset > 0 else _AHEAD
    return f'color="{color}" fontcolor="{color}"' + " style=dashed" * edge.is_fallback

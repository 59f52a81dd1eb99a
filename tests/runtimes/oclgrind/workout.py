"""Run under Oclgrind: trains networks that between them use every kernel, and compares them with NumPy."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from every_kernel import NETWORKS, assert_like_numpy

import tnn
from tnn._codegen import families, generator, runs, sources
from tnn._engine import model_of, plan_for
from tnn._plan import parts, scans
from tnn._plan.commands import Product, ScanLoop


def check_scans(plan):
    for phase, replays in (plan.forward, False), (plan.backward, True):
        loops = [command for command in phase if isinstance(command, ScanLoop)]
        kinds = {(loop.parts, any(isinstance(s, Product) for s in loop.stages), bool(loop.replay)) for loop in loops}
        assert kinds == {(2, False, replays), (1, True, replays)}, kinds


def main(mode, name):
    families._WORTH_A_CORE = 1  # Races between work-groups need several work-groups, however small the network.
    scans.SMALLEST_STATE, parts.SMALLEST_PART = 16, 32
    runs._SHORTEST_SEGMENT = 2
    if mode == "race":
        read = sources.read_source
        sources.read_source = lambda name: read(name).replace("barrier(CLK_LOCAL_MEM_FENCE);", "", 1)
    if mode == "overlap":
        block = generator.block
        generator.block = lambda opening, lines: block(opening.replace("int b = top;", "int b = 0;"), lines)
    if mode == "one part":
        block = generator.block
        generator.block = lambda opening, lines: block(opening, [line.replace("unit % 2", "0") for line in lines])
    if mode == "wide":
        families._LAUNCH_SITES = 10
    disable = ["loop_kernels"] if mode in ("stepped", "wide") else []
    config, rows, chunk = NETWORKS[name]
    net = tnn.Network(config, rows, chunk, lookahead=1, backend="opencl", disable=disable)
    if name == "scans":
        check_scans(plan_for(net, True))
    assert "Oclgrind" in net.device, net.device
    model_of(net).runtime.cores = 1 if mode == "wide" else 2
    if mode == "far weights":
        model_of(net).runtime.local_bytes = 0
    assert_like_numpy(name, net)
    print("agrees, with", model_of(net).runtime.tiles[0].threads, "threads")


main(*sys.argv[1:])

"""Run under Oclgrind: trains networks that between them use every kernel, and compares them with NumPy."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from compare import assert_close
from every_kernel import NETWORKS, whole_sequences
from tables import LIVE, START, random_feed

import tnn
from tnn._codegen import families, generator, runs, sources
from tnn._engine import Frame, feeds, model_of, plan_for
from tnn._engine.state import AGE
from tnn._plan import Request, parts, scans
from tnn._plan.commands import Product, ScanLoop, StepSums
from tnn._primitives.time import Carried


def call_as_pytorch_does(model, rows, steps):
    """Rows that stop early, contexts, a first state and a seed for the last one. Returns all results and gradients."""
    rng, sizes, state = np.random.default_rng(0), model.sizes(rows, steps), model.new_state(rows)

    def random(*shape):
        return rng.normal(size=shape).astype(np.float32)

    first = {key: random(*part.shape) for key, part in state.get(slice(None)).items() if key != AGE}
    state.set(first | {AGE: np.ones((1, rows, 1))}, slice(None))
    contexts = {key: random(rows, width) for key, width in model.wiring.contexts.items()}
    lengths = np.array([steps, 0, 2])
    feed = feeds.prepare(model, {"x": random(steps, rows, 3)}, None, sizes, state, lengths=lengths, contexts=contexts)
    request = Request(True, ("loss",), ("loss",), through_state=True, wrt_inputs=True, wrt_contexts=True)
    frame = Frame(model, model.programs.load(request, sizes), feed, state)
    outputs = frame.forward()
    seeds = {"loss": random(steps, rows, 4)} | {Carried(key): random(*part.shape) for key, part in first.items()}
    gradients = frame.backward(seeds, wrt_inputs=True, wrt_state=True, wrt_contexts=True)
    assert any(isinstance(command, StepSums) for command in frame.plan.backward)
    assert any(isinstance(command, ScanLoop) for command in frame.plan.backward)
    return {"outputs": outputs, "last": state.get(slice(None)), "weights": model.weights.grads, **gradients._asdict()}


def train(net, plain, rows, chunk):
    rng = np.random.default_rng(0)
    optimizers = [tnn.Adam(each, eps=1e-2, clip_norm=1.0) for each in (net, plain)]
    for steps in chunk + 1, 2:
        feed = random_feed(net, rng, steps, rows, vocab=11)
        flags = rng.choice([LIVE] * 8 + [LIVE | START, 0], (steps, rows))
        if "units" in feed:
            whole_sequences(feed, flags)
        assert_close(net.propagate(feed, flags, train=True), plain.propagate(feed, flags, train=True))
        for each, optimizer in zip((net, plain), optimizers, strict=True):
            each.backpropagate({"loss": 1.0})
            optimizer.step()
        assert_close(net.grads, plain.grads, floor=0.1)
    assert_close(net.params, plain.params, floor=0.1)
    assert_close(net.propagate(feed, flags), plain.propagate(feed, flags))


def check_scans(plan):
    for phase, replays in (plan.forward, False), (plan.backward, True):
        loops = [command for command in phase if isinstance(command, ScanLoop)]
        kinds = {(loop.parts, any(isinstance(s, Product) for s in loop.stages), bool(loop.replay)) for loop in loops}
        assert kinds == {(2, False, replays), (1, True, replays)}, kinds


def main(mode, name):
    families._WORTH_A_CORE = 1  # Races between teams need several teams, however small the network.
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
    plain = tnn.Network(config, rows, chunk, lookahead=1, backend="numpy")
    if name == "scans":
        check_scans(plan_for(net, True))
    assert "Oclgrind" in net.device, net.device
    model_of(net).runtime.cores = 1 if mode == "wide" else 2
    if mode == "far weights":
        model_of(net).runtime.local_bytes = 0
    if name == "contexts":
        assert_close(*(call_as_pytorch_does(model_of(each), rows, chunk) for each in (net, plain)))
    else:
        train(net, plain, rows, chunk)
    print("agrees, with", model_of(net).runtime.tiles[0].lanes, "lanes")


main(*sys.argv[1:])

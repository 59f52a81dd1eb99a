"""Damages good tables at random, under a cap on memory: `python fuzz_configs.py FIRST_SEED COUNT`.

Each case must work or raise a TNNError. It prints how many did which, or the seed that did neither.
"""

import copy
import json
import random
import resource
import signal
import sys
import traceback
import warnings

import numpy as np
from reference.graphs import random_table

import tnn
from tnn._made_up import made_up_feed
from tnn.layers._registry import COMMON_OPTIONS, TYPES

MEMORY = 3 << 30
CPU_SECONDS = 30  # For one case: a guard against hangs, far above what any takes.
NUMBERS = [0, 1, -1, 2, 3, 7, 0.5, -0.0, 2.0, 1e-320, 1e39, 10**7 + 1, 10**12, -(10**12), 2**64, 10**400, 10**5000]
ODDITIES = [None, True, False, float("nan"), float("inf"), "", "index", "batch", "chunk", "relu", "normal", "\x1b[2J"]
ODDITIES += [[], {}, [[]], [1, 2], [2, 1], ["x"], {"type": "normal"}, {"weight": "a.b"}, {1: 2}, {(): 1}, b"x", 1j]
KEYS = sorted({"inputs", "layers", "connections", "train", "fallback", *COMMON_OPTIONS})
KEYS += sorted({option for kind in TYPES.values() for option in kind.options})
PIECES = [*".[]<>-01 \n\0'\"\\é\ud800٣", "<input>", "<output>", "[1]", "[2]", "[0]", "[99999999999]", ".x", ".y", ".h"]


def places(node):
    for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def garble(text, rng):
    start = rng.randint(0, len(text))
    return text[:start] + "".join(rng.choices(PIECES, k=rng.randrange(3))) + text[start + rng.randrange(3) :]


def damage(config, rng):
    everywhere = list(places(config))
    if not everywhere:
        return
    parent, key = rng.choice(everywhere)
    value, odd = parent[key], copy.deepcopy(rng.choice(rng.choice([NUMBERS, ODDITIES])))
    match rng.randrange(7):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, dict):
            parent[rng.choice(KEYS)] = odd
        case 1:
            parent.append(odd)
        case 2 | 3 if isinstance(value, str):
            parent[key] = rng.choice([*TYPES, "Graph"]) if key == "type" else garble(value, rng)
        case 2 if isinstance(parent, dict) and isinstance(key, str):
            parent[garble(key, rng)] = parent.pop(key)
        case 3 | 4 | 5:  # Something of the same kind from elsewhere, which often gives another valid table.
            parent[key] = copy.deepcopy(rng.choice([p[k] for p, k in everywhere if type(p[k]) is type(value)]))
        case _:
            parent[key] = odd


def works(seed):
    rng = random.Random(seed)
    config = json.loads(json.dumps(random_table(rng)))
    for _ in range(rng.choice([1, 1, 2, 4])):
        damage(config, rng)
    try:
        net = tnn.Network(config, 2, 3, backend="numpy", schedule=rng.choice(["fused", "dfs"]))
        feed = made_up_feed(net, 3, np.random.default_rng(0))
        outputs = net.propagate(feed, train=True)
        net.backpropagate(dict.fromkeys(outputs, 1), wrt_inputs=True)
    except tnn.TNNError as error:
        assert all(line.isprintable() for line in str(error).split("\n")) and len(str(error)) < 5000
        return False
    json.dumps(net.config, allow_nan=False)
    return True


def main(first, count):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    warnings.simplefilter("error")
    tally = {"worked": 0, "refused": 0, "crashed": {}}
    for seed in range(first, first + count):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            tally["worked" if works(seed) else "refused"] += 1
        except (Exception, KeyboardInterrupt):
            tally["crashed"][seed] = traceback.format_exc(-2)
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

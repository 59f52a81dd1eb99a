"""Random loops in the usual spellings, with now and then something that kernels cannot do, against plain Python."""

import linecache
import random
import textwrap

import pytest
import torch
from plain_model import assert_like_the_plain

import tnn.torch

# With the input of the step, where the head has none.
HEADS = [
    ("t in range(T)", "x[t]"),
    ("t in range(1, T)", "x[t - 1]"),
    ("t in reversed(range(T))", "rows_first[:, t]"),
    ("t in range(T - 1, 0, -2)", "steps_last[..., t]"),
    ("t in range(T)", "rows_first[:, t : t + 1].squeeze(1)"),
    ("t in range(T)", "listed[t]"),
    ("t, u in enumerate(x)", "u"),
    ("t, u in enumerate(rows_first.unbind(1))", "u"),
    ("t, u in enumerate(rows_first.split(1, dim=1))", "u[:, 0]"),
    ("t, (u, v) in enumerate(zip(x, reversed(listed)))", "u * v"),
    ("u, t in zip(x, range(T))", "u + x[-1 - t]"),
]
# What stands before the loop, the old state, and how the new one is kept.
STATES = [
    ("h# = first", "h#", "h# = new"),
    ("h# = None", "(first if h# is None else h#)", "h# = new"),
    ("h# = 0", "(h# + first)", "h# = new"),
    ("h# = [first, -first]", "h#[1]", "h#[0], h#[1] = new, h#[0]"),
    ("h# = {'h': first}", "h#['h']", "h# = {'h': new}"),
    ("h# = types.SimpleNamespace(h=first)", "h#.h", "h#.h = new"),
    ("h# = [first]", "h#[-1]", "h#.append(new)"),
    ("h# = []", "(h#[-1] if h# else first)", "h#.append(new)"),
    ("h# = first * 1", "(h# * 1)", "h# *= 0.5; h# += new"),
    ("h# = first", "h#", "h# = torch.where((t < lengths)[:, None], new, h#)"),
    ("h# = first", "h#", "h# = mask[t] * new + (1 - mask[t]) * h#.detach()"),
]
RESULTS = [
    ("y# = []", "y#.append(new)", "torch.stack(y#, 1)"),
    ("y# = []", "y# += [new[:, None] * 2]", "torch.cat(y#, dim=1)"),
    ("y# = []", "y#.append((t, new.argmax(1), -given))", "y#"),
    ("y# = torch.zeros(len(first), T, 4)", "y#[:, t] = new", "y#"),
    ("y# = torch.ones(T, len(first), 4)", "y#[t, :, 1:] += new[:, :3]", "y#"),
    ("y# = [first] * T", "y#[t] = new", "torch.stack(y#)"),
    ("y# = 0", "y# = y# + new", "y#"),
    ("y# = 0.0", "y# += new.square().mean()", "y#"),
    ("pass", "y# = new.sum(1)", "y#"),
]
UPDATES = ["({} @ w + given).tanh()", "{} * given.sigmoid() + 0.1", "({} + given * (t / T)).sin()"]
HARMLESS = ["if t == 0: given = given * 2", "if t == T - 1: continue", "if t > T + 3: break"]
TROUBLE = [
    "if t % 2: given = -given",
    "if given.sum() > 0: continue",
    "if t == 9: break",
    "count += 1; given = given * count / 9",
    "given = given + x[: t + 1].mean(0)",
    "given = given + float(given[0, 0].detach())",
    "log.append(f'step {t}')",
]


def written(seed):
    """A function's source, and whether its loop must be fused."""
    draw, before, after = random.Random(seed), [], []
    head, given = draw.choice(HEADS)
    trouble = draw.choices(TROUBLE, k=draw.random() < 0.25)
    body = [f"given = {given}", *trouble]
    for number in range(draw.randint(1, 3)):
        (start, old, keep), (empty, put, result) = draw.choice(STATES), draw.choice(RESULTS)
        lines = start, empty, f"new = {draw.choice(UPDATES).format(old)}", keep, put, "given = new", result
        lines = [line.replace("#", str(number)) for line in lines]
        before, body = before + lines[:2], body + lines[2:6]
        after += [lines[6], f"getattr(h{number}, 'h', h{number})"]
    body += draw.choices(HARMLESS, k=draw.random() < 0.5)
    lines = [
        "T, rows_first, steps_last, listed = len(x), x.transpose(0, 1), x.permute(1, 2, 0), list(x)",
        "lengths, mask, count, log = T - 3 * torch.arange(len(first)), (x[..., :1] > -1).float(), 0, []",
        *before,
        f"for {head}:\n" + textwrap.indent("\n".join(body), "    "),
        f"return t, count, log, {', '.join(after)}",
    ]
    return "import torch, types\ndef function(x, first, w):\n" + textwrap.indent("\n".join(lines), "    "), not trouble


@pytest.mark.parametrize("seed", range(60))
def test_a_random_loop(seed, monkeypatch):
    (source, must_fuse), name, scope, fused = written(seed), f"<loop {seed}>", {}, None
    print(source)
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), scope)
    for steps, rows in (20, 3), (25, 1 + seed % 5):
        given = torch.randn(steps, rows, 4), torch.randn(rows, 4), torch.randn(4, 4) / 2
        fused, counts, warned = assert_like_the_plain(scope["function"], *given, fused=fused)
        assert not must_fuse or (counts and not warned), tnn.torch.report(fused)

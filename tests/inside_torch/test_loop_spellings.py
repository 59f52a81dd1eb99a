"""Loops as people write them. Each gives what Python does: fused, or with one warning that says why not."""

import collections
import dataclasses
import itertools
import math
import random
import re

import numpy as np
import pytest
import torch
from plain_model import assert_like_the_plain
from torch import nn

import tnn.torch

STEPS = 21
FUSED, KEPT_IN_PYTHON, NO_LOOPS = [], [], []


def fused(function):
    FUSED.append(function)
    return function


def in_python(cause):
    return lambda function: KEPT_IN_PYTHON.append(pytest.param(function, cause, id=function.__name__)) or function


def no_loop_over_time(function):
    NO_LOOPS.append(function)
    return function


def arguments(steps=STEPS):
    return torch.randn(steps, 3, 4), torch.randn(3, 4), torch.randn(4, 4) / 2


@fused
def variables_that_are_read_after_the_loop(x, h, w):
    for t in range(len(x)):
        before, half = h, t / 2
        gate = torch.distributions.Normal(h @ w, 1.0)
        h: torch.Tensor = gate.mean.tanh() + x[t]
    return t, half, before, gate.mean, h


@fused
def continue_and_else(x, h, w):
    for t, row in enumerate(x):
        if t < 2:
            continue
        h = (h @ w).tanh() + row
    else:
        h = h * 2
    return h


@fused
def break_at_a_step(x, h, w):
    for t in range(len(x) + 9):
        if t >= len(x) - 2:
            break
        h = (h @ w).tanh() + x[t]
    else:
        h = h * 2
    return t, h


@fused
def an_endless_range(x, h, w):
    for t in range(2**63 - 1):
        if t >= len(x):
            break
        h = (h @ w).tanh() + x[t]
    return h


@fused
def return_at_a_step(x, h, w):
    for _ in range(2):
        for t in range(len(x)):
            h = (h @ w).tanh() + x[t]
            if t == len(x) - 2:
                return t, h
    return None


@fused
def a_branch_that_holds_for_long(x, h, w):
    outs, x = [], torch.cat([x, x])
    for t in range(len(x)):
        if t < 18:
            warm = h = (h @ w).tanh() + x[t]
        else:
            h = (h @ w.T).sin()
            outs.append(h)
    return warm, outs


@fused
def the_step_as_a_number(x, h, w):
    rates, times, out = np.linspace(0, 1, len(x)), [], torch.zeros(len(x), 2)
    for t, scale in zip(range(1, len(x) + 1), [0.1 * n for n in range(len(x))], strict=True):
        clock = torch.full((3, 1), t * 0.1) + torch.tensor([float(t)]) / 9 + math.sin(t) * np.cos(t)
        h = (h @ w).tanh() * rates[t - 1] + clock / t + min(t, 5) * scale * x.select(0, t - 1) / 9
        out[t - 1, 0] = t
        times.append((t, isinstance(t, int)))
    return h, times, out


@fused
def a_mask_from_lengths(x, h, w):
    lengths = torch.tensor([len(x), 2, 9])
    for t in reversed(range(len(x))):
        h = torch.where((t < lengths)[:, None], (h @ w).tanh() + x.narrow(0, t, 1)[0], h)
    return h


@fused
def a_tensor_that_is_filled_and_read(x, h, w):
    out = torch.zeros(3, len(x) + 2, 4)
    out[:, 1] = h
    for t in range(2, len(x) + 2):
        out[:, t] = (out[:, t - 1].clone() @ w).tanh() - 0.5 * out[:, t - 2]
        out[:, t, :2] += x[t - 2, :, 2:]
    return out


@fused
def windows(x, h, w):
    outs, padded = [], nn.functional.pad(x.permute(1, 2, 0), (2, 0))
    for t in range(len(x)):
        h = (h @ w).tanh() + padded[..., t : t + 3].sum(2)
        outs += [h[:, None]]
    return torch.cat(outs, 1)


@fused
def a_list_that_is_aliased_and_read_from_its_end(x, h, w):
    outs = alias = [h, -h]
    for row in x.split(1):
        outs.append((alias[-1] @ w).tanh() + row[0] * outs[-2] / len(alias) + outs[0])
    return torch.stack(alias[::-1], -1), outs


@fused
def a_list_that_is_filled_by_place(x, h, w):
    rows, outs = list(x), [None] * len(x)
    for t in range(len(x) - 1, -1, -1):
        outs[t] = {"h": ((h if t == len(x) - 1 else outs[t + 1]["h"]) @ w).tanh() + rows[t]}
    return outs


@fused
def layers_within_a_step(x, h, w):
    states, outs = [None, None], collections.defaultdict(list)
    for row in x.unbind():
        for layer in range(2):
            states[layer] = row = row if states[layer] is None else (states[layer] @ w + row).tanh()
            outs["all"].append(row)
    return states, torch.stack(outs["all"])


@fused
def steps_within_layers(x, h, w):
    weights = torch.stack([w, w.T, -w, w * w])
    for layer in range(4):
        outs = []
        for row in x:
            outs.append(h := (h @ weights[layer]).tanh() + row)
        x = torch.stack(outs)
    return x


@fused
def a_running_sum_over_the_rows(x, h, w):
    loss, count = 0, torch.zeros(())
    for t in range(1, len(x)):
        h = (h @ w).tanh() + x[t - 1]
        loss += nn.functional.mse_loss(h, x[t]) + nn.functional.cross_entropy(h, x[t].argmax(1))
        count += 1
    return loss / count, count


@fused
def closures(x, h, w):
    def advance(row):
        nonlocal h
        h = (h @ w).tanh() + row
        return h

    def run():
        outs = []
        for t in range(len(x)):
            outs.append(advance(sum(part[t] for part in (x, x.flip(0)))))
        return outs

    return torch.stack(run()), h


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor


@fused
def objects_and_a_deque(x, h, w):
    beliefs, past = [Belief(h)], collections.deque([h] * 3, 3)
    for step in [{"x": row} for row in x]:
        past.append((past[0] @ w).tanh() + step["x"])
        beliefs.append(Belief(past[-1] + beliefs[-1].mean / 2))
    return [belief.mean for belief in beliefs], list(past)


@fused
def with_no_state(x, h, w):
    outs = []
    for t in range(len(x)):
        outs.append(x[t] @ w + h)
    outs[5].relu_()
    return torch.stack(outs, 1)


@fused
def a_weight_for_each_step(x, h, w):
    weights = w * torch.linspace(0.5, 1, len(x))[:, None, None]
    for t in range(len(x)):
        h = (h @ weights[t]).tanh() + x[t, 0]
    return h


@in_python("branches on the step's number")
def a_branch_that_keeps_changing(x, h, w):
    for t in range(len(x)):
        h = (h @ w).tanh() + (x[t] if t % 3 else 0)
    return h


@in_python("cannot branch on a tensor's value")
def a_break_on_a_tensor(x, h, w):
    for t in range(len(x)):
        h = (h @ w).tanh() + x[t]
        if x[t].max() == x[9:].max():
            break
    return t, h


@in_python('"count" keeps changing')
def a_counter(x, h, w):
    count = 0
    for row in x:
        count += 1
        h = (h @ w).tanh() + row / count
    return h, count


@in_python("Python's random numbers")
def pythons_draws(x, h, w):
    random.seed(0)
    for row in x:
        h = (h @ w).tanh() + (row if random.random() < 0.9 else 0)
    return h


@in_python("outs = torch.cat([outs, h[None]])")
def a_result_that_grows_by_cat(x, h, w):
    outs = None
    for row in x:
        h = (h @ w).tanh() + row
        if outs is None:
            outs = h[None]
            continue
        outs = torch.cat([outs, h[None]])
    return outs


@in_python("keeps changing")
def a_dict_by_step(x, h, w):
    states = {-1: h}
    for t in range(len(x)):
        states[t] = (states[t - 1] @ w).tanh() + x[t]
    return states, list(states)


@in_python("reads a list as a whole")
def a_list_that_is_read_while_it_grows(x, h, w):
    outs = [h]
    for row in x:
        outs.append((sum(outs) @ w).tanh() + row)
    return outs


@in_python("reads a list as a whole")
def a_slice_of_a_list_that_grows(x, h, w):
    outs = [h]
    for row in x:
        outs.append((sum(outs[:-1], h) @ w).tanh() + row)
    return outs


@in_python("reads one place of a list that it also fills")
def a_place_that_is_filled_later(x, h, w):
    outs = [h] * len(x)
    for t in range(len(x)):
        outs[t] = h = (outs[9] @ w + h).tanh() + x[t]
    return outs


@in_python("a slice whose length changes")
def a_growing_slice(x, h, w):
    for t in range(1, len(x)):
        h = (h @ w).tanh() + x[:t].mean(0)
    return h


@in_python("share memory")
def a_list_of_one_tensor_that_is_changed_in_place(x, h, w):
    outs = []
    for row in x:
        h += row
        outs.append(h)
    return torch.stack(outs) @ w


@in_python("a container that it goes on to change")
def a_list_of_one_list(x, h, w):
    outs, state = [], [h]
    for row in x:
        state[0] = (state[0] @ w).tanh() + row
        outs.append(state)
    return outs


@in_python("share memory")
def a_tensor_that_is_read_whole_while_it_is_filled(x, h, w):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = h = (out.sum(0) @ w + h).tanh() + x[t]
    return out


@in_python("one place more than once")
def a_ring(x, h, w):
    out = torch.zeros_like(x[:5])
    for t in range(len(x)):
        out[t % 5] = h = (h @ w).tanh() + x[t]
    return out


@in_python("changes with it too")
def a_moving_slice_of_the_state(x, h, w):
    for t in range(len(x)):
        x = (x @ w).tanh() + x[t]
    return x


@in_python("as a plain number")
def the_step_in_a_variable(x, h, w):
    before = 0
    for t in range(len(x)):
        h = (h @ w).tanh() + x[before]
        before = t
    return h, before


@in_python("cannot change xs in place")
def items_that_are_changed_in_place(x, h, w):
    rows = [row * 1 for row in x]
    for row in rows:
        h = (h @ w).tanh() + row.add_(h)
    return h, rows


@in_python("cannot look ahead in a chain")
def an_iterator_of_another_kind(x, h, w):
    for row in itertools.chain(x, x):
        h = (h @ w).tanh() + row
    return h


@in_python("it yields")
def a_generator(x, h, w):
    def states(h):
        for row in x:
            yield (h := (h @ w).tanh() + row)

    return list(states(h))


@in_python("dtype torch.float64")
def another_dtype(x, h, w):
    x, h, w = x.double(), h.double(), w.double()
    for t in range(len(x)):
        h = (h @ w).tanh() + x[t] * (t / 3)
    return h


@in_python("keeps changing")
def items_that_are_assigned_to(x, h, w):
    steps = [{"x": row} for row in x]
    for step in steps:
        step["x"] = h = (h @ w).tanh() + step["x"]
    return steps


@in_python("own attributes")
def an_attribute_of_the_state(x, h, w):
    h.gain = 2
    for row in x:
        gain, h = h.gain, (h @ w).tanh() + row * h.gain
        h.gain = gain
    return h


@in_python("lists views")
def listed_views_of_the_input(x, h, w):
    copy, outs = x.detach().clone(), []
    for t in range(len(x)):
        h = (h @ w).tanh() + x[t]
        outs.append(copy[t])
    outs[9].zero_()
    return copy, h


@in_python("while loop")
def a_while_loop(x, h, w):
    t = 0
    while t < len(x):
        h, t = (h @ w).tanh() + x[t], t + 1
    else:
        h = 2 * h
    return h


@fused
def while_loops_round_a_loop_over_time_and_within_it(x, h, w):
    passes = 0
    while (passes := passes + 1) < 18:
        for row in x:
            stages = 2
            while stages:
                h, stages = (h @ w).tanh() / 4 + row, stages - 1
    return h


@no_loop_over_time
def while_loops_that_are_short_or_carry_no_tensor(x, h, w):
    turns = 0
    while turns < 3:
        h, turns = h @ w, turns + 1
    while turns < 30:
        y, turns = h * turns, turns + 1
    return y


@no_loop_over_time
def layers(x, h, w):
    stack = nn.ModuleList(nn.Linear(4, 4) for _ in range(20))
    for number in range(len(stack)):
        h = stack[number](h) + torch.tensor(number)
    for layer in stack:
        h = layer(h)
    return h


@no_loop_over_time
def heads_and_plain_numbers(x, h, w):
    outs, total = [], 0
    for head in range(4):
        outs.append(x[..., head].softmax(0))
    for number in range(30):
        total += number
    return outs, total


@pytest.mark.parametrize("function", FUSED)
def test_it_is_fused(function):
    model = None
    for steps in STEPS, STEPS + 2:
        model, counts, warned = assert_like_the_plain(function, *arguments(steps), fused=model)
        assert counts and min(counts) >= STEPS - 7 and not warned, tnn.torch.report(model)
    assert any(record.fused and record.file == __file__ for record in tnn.torch.report(model))


@pytest.mark.parametrize(("function", "cause"), KEPT_IN_PYTHON)
def test_it_stays_in_python_and_says_so_once(function, cause):
    model, counts, (warning,) = assert_like_the_plain(function, *arguments())
    assert not counts and not assert_like_the_plain(function, *arguments(), fused=model)[2]
    (record,) = tnn.torch.report(model)
    assert not record.fused and cause in record.reason and record.reason in warning
    statement = "while" if function is a_while_loop else "for"
    assert re.search(rf"test_loop_spellings.py, line {record.line}: {statement} ", warning)
    with pytest.raises(tnn.TNNError, match=re.escape(cause)):
        tnn.torch.fuse_loops(function, strict=True, backend="numpy")(*arguments())


@pytest.mark.parametrize("function", NO_LOOPS)
def test_it_is_no_loop_over_time(function):
    assert assert_like_the_plain(function, *arguments())[1:] == ([], [])


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("function", [continue_and_else, a_tensor_that_is_filled_and_read, a_mask_from_lengths])
def test_few_steps(function, steps):
    assert not assert_like_the_plain(function, *arguments(steps))[2]


def test_each_step_prints(capsys):
    def function(x, h, w):
        for t in range(len(x)):
            h = (h @ w).tanh() + x[t]
            print(t)

    with pytest.warns(UserWarning, match="cannot call print"):
        tnn.torch.fuse_loops(function)(*arguments())
    assert capsys.readouterr().out.split() == [str(t) for t in range(STEPS)]


def before_and_after(x, h, w):
    before, after = [], []
    for row in x:
        before.append(h)
        after.append(h := (h @ w).tanh() + row)
    return before, after


def test_what_a_listed_step_cannot_give_is_an_error():
    x, h, w = arguments()
    before, after = tnn.torch.fuse_loops(before_and_after, backend="numpy")(x, h, w.requires_grad_())
    with pytest.raises(tnn.TNNError, match="stays in the kernels"):
        torch.autograd.grad(after[-1].sum(), after[9])
    after[-1].sum().backward(inputs=[after[9]])
    with pytest.raises(tnn.TNNError, match="stays in the kernels"):
        print(after[9].grad)
    with pytest.raises(tnn.TNNError, match="changed in place"):
        before[9].mul_(2)

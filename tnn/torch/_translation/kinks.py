"""Gradients at ties and kinks, which differ between versions of PyTorch. So the one that is installed is asked."""

from functools import cache, reduce
from itertools import combinations, product
from operator import add, and_
from typing import Any

import torch

from tnn import ops
from tnn._primitives.value import FLOAT, Value


@cache
def slopes(name: str, numbers: tuple[float, ...], tensors: int) -> tuple[float, ...]:
    """Of an operator at these arguments, of which the first few are tensors and have one."""
    with torch.inference_mode(False), torch.enable_grad():
        given = [torch.tensor([float(number)], requires_grad=True) for number in numbers[:tensors]]
        result = getattr(torch.ops.aten, name)(*given, *numbers[tensors:])
        return tuple(slope.item() for slope in torch.autograd.grad(result, given))


def limited(name: str, x: Value, limits: list[Any], raises: list[bool], are_tensors: bool) -> Value:
    """`x`, raised to each limit or lowered to it, in turn, with the gradient that this operator has where they tie."""
    args, y = [x, *limits], x
    for limit, is_raised in zip(limits, raises, strict=True):
        y = (ops.maximum if is_raised else ops.minimum)(y, limit)
    if y.dtype != FLOAT:
        return y
    plain, tensors = y, len(args) if are_tensors else 1
    for example in _ties(len(args)):
        chosen = 0  # Ours give the whole gradient to the first of two.
        for number, is_raised in enumerate(raises, 1):
            is_beyond = example[number] > example[chosen] if is_raised else example[number] < example[chosen]
            chosen = number if is_beyond else chosen
        if (theirs := slopes(name, example, tensors)) != tuple(number == chosen for number in range(tensors)):
            shares = [*zip(theirs, args, strict=False), (1 - sum(theirs), ops.stop_gradient(plain))]
            pairs = combinations(zip(example, args, strict=True), 2)
            holds = reduce(and_, (a == b if m == n else a < b if m < n else a > b for (m, a), (n, b) in pairs))
            y = ops.where(holds, reduce(add, (own if share == 1 else share * own for share, own in shares if share)), y)
    return y


def is_above(name: str, x: Value, kink: float, *more: float) -> Value:
    """Where an operator has the slope that it has above a kink."""
    below, at, above = (slopes(name, (kink + step, *more), 1)[0] for step in (-0.01, 0, 0.01))
    return x >= kink if abs(at - above) < abs(at - below) else x > kink


def _ties(count: int) -> list[tuple[int, ...]]:
    """One example of each way for so many numbers to be ordered, with some of them equal."""
    return [each for each in product(range(count - 1), repeat=count) if set(each) == set(range(max(each) + 1))]

"""A fused call leaves attributes, and tensors that are changed in place, as the loop would have."""

import copy
import dataclasses
import types

import pytest
import snntorch
import torch
from plain_loop import Cell, assert_like_the_loop, assert_same, leaves, results_and_gradients, steps_in_kernels
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

import tnn.torch
from benchmarks import applied_cells
from tnn.torch._translation.compiled import Compiled

STEPS, ROWS = 9, 3


def held(cell):
    """All tensors that a step may have left."""
    values = [own for module in cell.modules() for own in (module._buffers, vars(module).get("box"), vars(module))]
    values = [vars(own) if isinstance(own, types.SimpleNamespace) else own or {} for own in values]
    found = [dict(sorted((key, own[key]) for key in own if key[0] != "_")) for own in values]
    return [leaf for leaf in tree_leaves(found) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def assert_leaves_the_same(make, width=4, backend="numpy"):
    """Over two calls, of which the second goes on from the first."""
    given, found = torch.randn(2, STEPS, ROWS, width), []
    for is_fused in True, False:
        torch.manual_seed(1)
        cell, (xs,) = make(), leaves([given])
        fused = tnn.torch.fuse(cell, backend=backend)

        def loop(xs, cell=cell):
            return tree_map(lambda *y: torch.stack(y), *(tree_map(torch.clone, cell(x)) for x in xs))

        with steps_in_kernels() as counts:
            ys = [(fused if is_fused else loop)(half) for half in xs]
        assert not is_fused or (len(counts) == 2 and min(counts) >= STEPS - 3)
        found.append(
            results_and_gradients([ys, held(cell)], cell, xs)
            | {"learn": torch.tensor([own.requires_grad for own in held(cell)]).numpy()}
        )
    assert_same(*found)


def from_a_number(self, x):
    self.v = (self.linear(x) + 0.5 * self.v).tanh()
    return self.v


def from_none(self, x):
    if self.v is None:
        self.v, self.mask = (torch.zeros_like(x),) * 2, (x > 0).float()
    self.v = self.v[1] * self.mask, self.linear(self.v[0] + x).tanh()
    self.seen = self.v[0].detach() > 0
    return self.v[0]


def in_a_list(self, x):
    for layer, h in enumerate(self.v):
        x = self.v[layer] = self.linear(x + h).tanh()
    return x


def in_an_object(self, x):
    self.box.count = self.box.count + (x > 0).long() * 2**40
    self.box.h = self.linear(x) * (self.box.count % 3) + self.box.h / 2
    return self.box.h, self.box.count


def in_place(self, x):
    self.v += self.linear(x).tanh()
    self.v[:, :2].mul_(0.5)
    self.count.add_(1)
    return self.v / self.count.float()


def from_a_parameter(self, x):
    self.v = (self.linear.bias if self.v is None else self.v) * x.sigmoid() + self.linear.bias
    return self.v


def shared_by_the_rows(self, x):
    self.v = self.linear(self.v).tanh()
    return x @ self.v


def with_layers_first(self, x):
    y, self.v = self.lstm(x[None], self.v)
    return y[0]


def cell_of(step, **attributes):
    return lambda: Cell(step, linear=nn.Linear(4, 4), **copy.deepcopy(attributes))


KINDS = {
    "a number": cell_of(from_a_number, v=0.0),
    "None": cell_of(from_none, v=None),
    "a list": cell_of(in_a_list, v=[torch.zeros(ROWS, 4)] * 3),
    "an object": cell_of(in_an_object, box=types.SimpleNamespace(count=0, h=1)),
    "in place": cell_of(in_place, v=torch.zeros(ROWS, 4), count=torch.zeros((), dtype=torch.long)),
    "a parameter": cell_of(from_a_parameter, v=None),
    "no rows": cell_of(shared_by_the_rows, v=torch.eye(4)),
    "rows on axis 1": lambda: Cell(with_layers_first, v=None, lstm=nn.LSTM(4, 5, ROWS)),
    "spiking": lambda: applied_cells.Spiking(4),
}


@pytest.mark.parametrize("name", KINDS)
def test_state_in_attributes(name):
    assert_leaves_the_same(KINDS[name])


HIDDEN = {"init_hidden": True, "threshold": 0.3}
NEURONS = {
    "Leaky": lambda: snntorch.Leaky(0.9, learn_beta=True, learn_threshold=True, **HIDDEN),
    "reset to zero": lambda: snntorch.Leaky(0.9, reset_mechanism="zero", reset_delay=False, **HIDDEN),
    "Synaptic": lambda: snntorch.Synaptic(
        0.8, 0.9, spike_grad=snntorch.surrogate.fast_sigmoid(), output=True, **HIDDEN
    ),
    "Alpha": lambda: snntorch.Alpha(0.9, 0.8, **HIDDEN),
    "RLeaky": lambda: snntorch.RLeaky(0.9, linear_features=4, **HIDDEN),
    "two layers": lambda: nn.Sequential(
        nn.Linear(4, 20), snntorch.Leaky(0.9, **HIDDEN), nn.Linear(20, 3), snntorch.Leaky(0.8, output=True, **HIDDEN)
    ),
}


@pytest.mark.parametrize("name", NEURONS)
def test_snntorchs_neurons(name):
    assert_leaves_the_same(NEURONS[name], backend="native")


def test_state_in_a_closure_and_in_a_global():
    def counting(x):
        nonlocal total
        global LAST
        total, LAST = total + x * LAST, x
        return total

    total, xs = 0, torch.randn(STEPS, ROWS, 2)
    globals()["LAST"] = 0
    with steps_in_kernels() as counts:
        tnn.torch.fuse(counting, backend="numpy")(xs)
    torch.testing.assert_close((total, LAST), ((xs[1:] * xs[:-1]).sum(0), xs[-1]))
    assert counts


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("first", [0.0, torch.zeros(ROWS, 4)])
def test_each_row_leaves_the_state_of_its_own_end(first, reverse):
    cell, xs, lengths = cell_of(from_a_number, v=first)(), torch.randn(STEPS, ROWS, 4), [1, STEPS, 4]
    xs[1:, 0] = torch.nan
    ys = tnn.torch.fuse(cell, reverse=reverse, backend="numpy")(xs, lengths=lengths)
    last = cell.v
    for row, length in enumerate(lengths):
        cell.v, order = 0.0, list(range(length))[:: -1 if reverse else 1]
        torch.testing.assert_close(ys[order, row], torch.stack([cell(xs[step, row]) for step in order]))
        torch.testing.assert_close(last[row], cell.v)
        assert not ys[length:, row].any()


def test_state_arguments_that_are_changed_in_place():
    def step(x, state):
        total, spent = state
        total += x.tanh()
        spent *= 0.5
        return total + spent, (total, spent + x)

    found, given = [], (torch.randn(STEPS, ROWS, 4), torch.randn(2, ROWS, 4))
    for is_fused in True, False:
        xs, both = own = leaves(given)
        first = state = both[0] * 1, both[1] * 1
        if is_fused:
            state = tnn.torch.fuse(step, backend="numpy")(xs, state)[1]
        for x in () if is_fused else xs:
            state = step(x, state)[1]
        assert state[0] is first[0]
        found.append(results_and_gradients([first, state], nn.Module(), own))
    assert_same(*found)


@dataclasses.dataclass(frozen=True)
class Belief:
    mean: torch.Tensor
    name: str = "prior"


def test_a_function_a_method_and_a_dataclass():
    linear, xs, h = nn.Linear(4, 4), torch.randn(STEPS, ROWS, 4), torch.randn(ROWS, 4)
    cell = Cell(lambda self, x, h: self.linear(x + h).tanh(), linear=linear)
    method = assert_like_the_loop(cell, xs, h, fused=tnn.torch.fuse(cell.forward, backend="numpy"))
    assert list(method.state_dict()) == list(cell.state_dict())
    function = tnn.torch.fuse(lambda x, state: (None, Belief(linear(x + state.mean).tanh())), backend="numpy")
    nothing, last = function(xs, Belief(h))
    assert nothing is None and last.name == "prior"
    assert_same(*(results_and_gradients(own, linear, ()) for own in (last.mean, method(xs, h)[1])))


def test_a_mask_that_has_rows_may_be_new_at_each_call():
    cell, fused = applied_cells.LightGRU(6), None
    for rows in 6, 6, 4, 1:
        fused = assert_like_the_loop(cell, *cell.arguments(STEPS, rows), fused=fused, exact=False)


@pytest.fixture
def builds(monkeypatch):
    found, build = [], Compiled.__init__
    monkeypatch.setattr(Compiled, "__init__", lambda *own: found.append(1) or build(*own))
    return found


@pytest.mark.parametrize("rows", [1, 4])
def test_a_contexts_length_costs_no_build_within_a_capacity(rows, builds):
    cell, fused = applied_cells.SpeechDecoder(16), None
    for cell.length in 4, 16, 9, 17, 32, 20:
        fused = assert_like_the_loop(cell, *cell.arguments(4, rows), fused=fused)
    assert len(builds) == 2


def test_padding_counts_in_no_reduction_along_a_context(builds):
    def step(self, x, h, memory):
        scores = (memory * h[:, None]).sum(2) - 9
        found = scores.mean(1), scores.amax(1), scores.logsumexp(1), scores.max(1).values, (-scores).amin(1)
        whole = (
            scores.log_softmax(1),
            scores.cumsum(1),
            (scores < 0).all(1),
            (scores > -9).sum(1),
            scores.sigmoid().prod(1),
        )
        return whole, self.linear(x + torch.stack(found, 1)).tanh()

    cell, fused = Cell(step, linear=nn.Linear(5, 5)), None
    for length in 3, 5, 11:
        fused = assert_like_the_loop(
            cell, torch.randn(4, 3, 5), torch.randn(3, 5), torch.randn(3, length, 5), fused=fused
        )
    assert len(builds) == 1


def test_numbers_that_change_cost_no_build(builds):
    def step(self, x, h, scale):
        y = F.leaky_relu(x / self.tau, self.tau).clamp(max=self.tau) + F.dropout(x, self.rate) * 0
        return torch.lerp(h, y.abs().add(1) ** (self.tau + 0.01) * scale, 1 / (1 + self.tau)).tanh()

    cell, fused = Cell(step), None
    for number, (cell.tau, cell.rate) in enumerate([(2, 0.1), (0.9, 0.2), (0.3, 0.3)]):
        fused = assert_like_the_loop(cell, torch.randn(4, 3, 5), torch.randn(3, 5), number + 2, fused=fused)
    assert len(builds) == 1

"""`tnn.torch.export_c`, against the cell's own loop."""

import copy

import numpy as np
import pytest
import torch
from compiled_c import Compiled
from plain_loop import Cell, assert_same, plain_loop
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import tnn.torch
from benchmarks import applied_cells, torch_cells

pytestmark = pytest.mark.slow
STEPS = 9


def applied(cell, rows=1):
    return cell, *cell.arguments(STEPS, rows)


def with_tokens(self, x, state):
    h = (self.table(x["token"]) + x["gain"] * state[0]).tanh()
    return {"turned": h.view(-1, 2, 3).mT.softmax(2), "best": h.argmax(1) + state[1]}, (h, state[1] - 1000)


CASES = {
    "LSTMCell": lambda: (nn.LSTMCell(3, 20), torch.randn(STEPS, 1, 3), tuple(torch.randn(2, 1, 20))),
    "no rows": lambda: (nn.GRUCell(3, 5), torch.randn(STEPS, 3), torch.randn(5)),
    "Mamba": lambda: (cell := torch_cells.Mamba(16, 16), torch.randn(STEPS, 2, 16), cell.first_state(2)),
    "Kalman": lambda: applied(applied_cells.Kalman(4)),
    "attention, in place": lambda: applied(applied_cells.SpeechDecoder(16, 7), 3),
    "whole numbers": lambda: (
        Cell(with_tokens, table=nn.Embedding(5, 6)),
        {"token": torch.randint(5, (STEPS, 2)), "gain": torch.randn(STEPS, 2, 1)},
        (torch.randn(2, 6), torch.tensor([7, 8])),
    ),
}


def first_row(tensor, has_rows):
    return (tensor[:, 0] if has_rows else tensor).detach().reshape(STEPS, -1).numpy()


@pytest.mark.parametrize("name", CASES)
def test_a_cell_gives_what_its_loop_does(name, tmp_path):
    cell, xs, *others = CASES[name]()
    untouched, has_rows = copy.deepcopy(others), name != "no rows"
    tnn.torch.export_c(cell, tmp_path / "cell", tree_map(lambda x: x[0], xs), *others)
    torch.testing.assert_close(others, untouched)
    inputs = [np.concatenate([first_row(x, has_rows)] * 2) for x in tree_leaves(xs)]
    found = Compiled(tmp_path / "cell")(inputs, [0, 0, STEPS - 2, -1, STEPS])
    expected = [first_row(y, has_rows) for y in tree_leaves(plain_loop(cell, xs, *others)[0])]
    expected = [np.concatenate([y, y]).astype(np.float32 if y.dtype.kind == "f" else np.int32) for y in expected]
    assert_same(dict(enumerate(found)), dict(enumerate(expected)))


def test_state_in_attributes(tmp_path):
    cell, xs = applied(applied_cells.Spiking(5))
    with pytest.raises(tnn.TNNError, match=r"first step changes its state, from float to tensor.*Start it"):
        tnn.torch.export_c(cell, tmp_path / "cell", xs[0])
    cell.potential = torch.full((1, 5), 0.5)
    tnn.torch.export_c(cell, tmp_path / "cell", xs[0], weights="int8")
    (found,) = Compiled(tmp_path / "cell")([xs[:, 0].numpy()], [STEPS])
    assert found.any() and found.tolist() == [cell(x)[0].tolist() for x in xs]


def test_what_is_refused(tmp_path):
    x = torch.zeros(2, 3)
    for cell, message in (nn.LSTM(3, 3), "does one step"), (lambda x, h: h + x.lgamma(), "no operator"):
        with pytest.raises(tnn.TNNError, match=message):
            tnn.torch.export_c(cell, tmp_path / "cell", x, x)
    with pytest.raises(tnn.TNNError, match="float64"):
        tnn.torch.export_c(nn.GRUCell(3, 3).double(), tmp_path / "cell", x.double())
    assert not list(tmp_path.iterdir())

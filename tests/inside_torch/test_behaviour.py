"""A fused cell behaves as a PyTorch module should."""

import copy
import dataclasses
import functools
import gc
import io
import os
import subprocess
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compare import assert_close
from plain_loop import Cell, assert_like_the_loop, leaves, plain_loop, results_and_gradients
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tnn.torch
from tnn._engine import Frame
from tnn._plan import Planner
from tnn.torch._translation.compiled import Compiled

TAU = 0.5


class Leaky(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.linear, self.drop = nn.Linear(3 + 4, 4), nn.Dropout(rate)
        self.keep = nn.Parameter(torch.randn(4))

    def forward(self, x, h):
        return self.keep.sigmoid() * h + self.drop(self.linear(torch.cat([x, h], 1)).tanh())


def arguments(steps=5, rows=2):
    return torch.randn(steps, rows, 3), torch.randn(rows, 4)


def pair(cell=None, backend="numpy"):
    """A fused cell, and the plain loop over a copy."""
    cell = cell or Leaky()
    return tnn.torch.fuse(cell, backend=backend), Cell(
        lambda s, *own: plain_loop(s.cell, *own), cell=copy.deepcopy(cell)
    )


def assert_same_story(story, backend="numpy", cell=None):
    """`story` does something with a model, and returns tensors."""
    found = []
    for model in pair(cell, backend):
        torch.manual_seed(1)
        tensors = [*story(model), *(p.grad for p in model.parameters()), *model.parameters()]
        found.append({n: tensor.detach().numpy() for n, tensor in enumerate(tensors) if tensor is not None})
    assert_close(*found, floor=1e-2)


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    return calls


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_many_passes_forward_and_back_in_any_order(backend):
    def story(model):
        (xs, first), losses = leaves(arguments(9)), []
        h = first
        for part in xs.split(3):
            ys, h = model(part, h)
            losses.append(ys.mul_(2).square().sum())
        with torch.no_grad():
            yield model(*arguments(3))[0]
        losses[1].backward(retain_graph=True)
        yield xs.grad.clone()
        h.sum().backward(retain_graph=True)
        sum(losses).backward()
        yield from (xs.grad, first.grad)
        with pytest.raises(RuntimeError, match="a second time"):
            losses[0].backward()

    assert_same_story(story, backend)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_call_without_gradients_and_then_training(mode):
    def story(model):
        with mode():
            ys, h = model(*arguments())
        assert not (ys.requires_grad or h.requires_grad)
        model(*arguments())[0].sum().backward()
        return ys, h

    assert_same_story(story)


def test_freezing_and_unfreezing():
    def story(model):
        keep, weight, bias = model.parameters()
        for frozen in [weight, keep], [weight, keep, bias], []:
            model.requires_grad_().zero_grad()
            for parameter in frozen:
                parameter.requires_grad_(False)
            xs, h = leaves(arguments())
            model(xs, h)[0].square().sum().backward()
            yield from (xs.grad, h.grad, keep.grad, weight.grad, bias.grad)

    assert_same_story(story)


def test_parameters_that_the_loss_does_not_reach_get_no_gradient():
    def step(self, x, h):
        h = self.cell(x, h)
        return (self.first(h), self.second(h), self.detached(h).detach()), h

    def story(model):
        model(*arguments())[0][0].sum().backward()
        assert sum(parameter.grad is None for parameter in model.parameters()) == 6
        return ()

    heads = {name: nn.Linear(4, 2) for name in ("first", "second", "detached", "unused")}
    assert_same_story(story, cell=Cell(step, cell=Leaky(), **heads))


def test_a_parameter_that_only_an_unused_state_reaches_gets_no_gradient():
    def story(model):
        model(torch.randn(5, 2, 4), torch.randn(2, 4))[0].sum().backward()
        return ()

    cell = Cell(lambda s, x, h: (s.out(x), s.own(h + x)), out=nn.Linear(4, 2), own=nn.Linear(4, 4))
    assert_same_story(story, cell=cell)


@pytest.mark.parametrize("backend", ["numpy", "native", "opencl"])
def test_stale_weights_are_never_used(backend):
    def through_data(model):
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)

    def through_numpy(model):
        list(model.parameters())[1].detach().numpy()[-1, -1] += 1

    def loading(model, **options):
        model.load_state_dict({key: torch.randn_like(value) for key, value in model.state_dict().items()}, **options)

    def story(model):
        changes = [through_data, through_numpy, lambda own: torch.optim.Adam(own.parameters(), 0.1, fused=True).step()]
        for change in *changes, loading, functools.partial(loading, assign=True), through_data:
            model(*arguments())[0].square().mean().backward()
            change(model)
            yield model(*arguments())[0]
        others = {name: torch.randn_like(own).requires_grad_() for name, own in model.named_parameters()}
        total = torch.func.functional_call(model, others, arguments())[1].sum() + model(*arguments())[1].sum()
        total.backward()
        yield from (own.grad for own in others.values())

    assert_same_story(story, backend)


def test_a_parameters_hook_sees_each_real_gradient_once():
    def story(model):
        seen = []
        next(model.parameters()).register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.1, 0.1))
        model(*arguments())[0].sum().backward()
        return seen

    assert_same_story(story)


def test_a_step_between_forward_and_backward_is_an_error_as_in_pytorch():
    fused, _ = pair()
    ys, _ = fused(*arguments())
    with torch.no_grad():
        fused.linear.weight += 1
    with pytest.raises(RuntimeError, match="modified"):
        ys.sum().backward()


def test_it_shows_the_cells_own_parameters_even_inside_a_model():
    cell = Leaky()
    model, plain = nn.Sequential(tnn.torch.fuse(cell)), nn.Sequential(Leaky())
    assert [*map(id, model.parameters())] == [*map(id, cell.parameters())]
    assert list(model.state_dict()) == list(plain.state_dict())
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(cell.state_dict(), plain[0].state_dict())
    model.eval()
    assert not (cell.training or cell.drop.training or model[0].training)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_masks_again(reentrant):
    fused, given, found = pair(Leaky(0.5))[0], arguments(), []

    def twice(xs, h):
        return fused(xs, fused(xs, h)[1].tanh())[0]

    for run in functools.partial(checkpoint, twice, use_reentrant=reentrant), twice:
        torch.manual_seed(1)
        fused.zero_grad()
        own = leaves(given)
        run(*own).square().sum().backward()
        found.append({n: tensor.grad.numpy() for n, tensor in enumerate([*own, *fused.parameters()])})
    assert_close(*found)


def test_saved_tensors_that_a_hook_moves_elsewhere():
    fused, given, found = pair(Leaky(0.5))[0], leaves(arguments()), []
    for pack in torch.Tensor.detach, torch.clone:
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            results = fused(*given)
        found.append(results_and_gradients(results, fused, given))
    assert_close(*found)


def test_changing_sizes_build_once_and_plan_a_few_times(monkeypatch):
    builds, plans = counted(monkeypatch, Compiled, "__init__"), counted(monkeypatch, Planner, "__init__")
    cell, fused = Leaky(), None
    for steps, rows in *np.random.default_rng(0).integers(1, 33, (40, 2)).tolist(), (1, 1), (40, 1):
        fused = assert_like_the_loop(cell, *arguments(steps, rows), fused=fused)
    assert len(builds) == 1 and len(plans) <= 8


def test_a_frame_lives_as_long_as_its_graph(monkeypatch):
    fused, frames, forward = pair()[0], weakref.WeakSet(), Frame.forward
    fused(*arguments())
    monkeypatch.setattr(Frame, "forward", lambda frame, views: frames.add(frame) or forward(frame, views))
    gc.disable()
    try:
        losses = [fused(*arguments())[0].sum() for _ in range(3)]
        assert len(frames) == 3
        losses[0].backward()
        losses[1].backward(retain_graph=True)
        assert len(frames) == 2
        del losses
        with torch.no_grad():
            kept = [fused(*arguments())]
        kept.append(checkpoint(fused, *arguments(), use_reentrant=False))
        assert not frames
    finally:
        gc.enable()


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_model_of_its_own(duplicate):
    cell = Leaky()
    fused, plain = assert_like_the_loop(cell, *arguments(), reverse=True), copy.deepcopy(cell)
    twin = duplicate(fused)
    cell.linear.reset_parameters()
    assert_like_the_loop(plain, *arguments(), fused=twin, reverse=True)
    twin.load_state_dict(cell.state_dict(), assign=True)
    assert_like_the_loop(cell, *arguments(), fused=twin, reverse=True)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_loader_with_workers_after_the_device_is_open():
    def story(model):
        model(*arguments())
        for xs in torch.utils.data.DataLoader(torch.randn(10, 2, 3), 5, num_workers=2, timeout=60):
            model(xs, torch.zeros(2, 4))[0].sum().backward()
        return ()

    assert_same_story(story, "native")


def test_inside_a_compiled_model():
    def story(model):
        compiled = torch.compile(lambda xs, h: model(xs.sin(), h)[0].cos(), backend="aot_eager")
        run = compiled if hasattr(model, "batch_first") else compiled.__wrapped__
        for steps in 5, 3:
            xs, h = leaves(arguments(steps))
            run(xs, h).sum().backward()
            yield xs.grad

    assert_same_story(story)


def test_dropout_follows_the_mode_and_pytorchs_seed():
    (fused, plain), given = pair(Leaky(0.5)), arguments()

    def run(seed):
        torch.manual_seed(seed)
        return fused(*given)[0]

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))
    assert not torch.equal(fused(*given)[0], fused(*given)[0])
    fused.eval()
    before = torch.get_rng_state()
    torch.testing.assert_close(fused(*given), plain.eval()(*given))
    assert torch.equal(before, torch.get_rng_state())
    fused.drop.train()
    assert not torch.equal(run(1), run(2))


def test_batch_first():
    cell, (xs, h), lengths = nn.GRUCell(3, 4), arguments(), torch.tensor([2, 5])
    ys, last = tnn.torch.fuse(cell, batch_first=True, backend="numpy")(xs.transpose(0, 1), lengths=lengths)
    assert ys.is_contiguous()
    torch.testing.assert_close((ys.transpose(0, 1), last), plain_loop(cell, xs, 0 * h, lengths=[2, 5]))


def test_threads_share_a_module_while_another_draws_numbers():
    (fused, plain), stop = pair(), threading.Event()
    calls = [leaves(arguments(3 + n % 4, 2 + n % 3)) for n in range(24)]

    def draw():
        while not stop.wait(0.001):
            np.random.rand()

    with ThreadPoolExecutor(4) as pool:
        pool.submit(draw)
        try:
            found = list(pool.map(lambda own: results_and_gradients(fused(*own), fused, own), calls))
        finally:
            stop.set()
    for own, results in zip(calls, found, strict=True):
        assert_close(results, results_and_gradients(plain(*own), plain.cell, own), floor=1e-2)


class Scaled(torch.autograd.Function):
    scale = 2.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.scale


class Settings:
    tau = 0.5


@dataclasses.dataclass(slots=True)
class Schedule:
    tau: float

    def __call__(self):
        return self.tau


def test_a_number_is_seen_to_change_wherever_it_is_kept(monkeypatch):
    config, deep, closed = types.ModuleType("config"), types.SimpleNamespace(tau=0.5), [0.5]
    config.tau = 0.5

    def step(self, x, h):
        numbers = self.tau + self.options["tau"] + self.nested.a.b.c.tau + self.schedule() + float(self.array[-1])
        numbers += TAU + Settings.tau + config.tau + closed[0] + ("on" in self.flags)
        return self.activation(self.scaled(h)[:, self.order] * self.gain + x * numbers / 9)

    nested = functools.reduce(lambda inner, name: types.SimpleNamespace(**{name: inner}), "cba", deep)
    cell = Cell(step, tau=0.5, options={"tau": 0.5}, nested=nested, schedule=Schedule(0.5), array=np.ones(2000))
    cell.flags, cell.scaled, cell.activation = {"off"}, Scaled.apply, torch.tanh
    cell.order, cell.gain = torch.tensor([2, 0, 1]), torch.ones(3)
    given, builds = (torch.randn(3, 2, 3), torch.randn(2, 3)), counted(monkeypatch, Compiled, "__init__")
    fused = assert_like_the_loop(cell, *given, exact=False)
    cell.gain = torch.randn(3)
    assert_like_the_loop(cell, *given, fused=fused, exact=False)
    assert len(builds) == 1
    changes = [
        functools.partial(monkeypatch.setattr, own, "tau", 2.0)
        for own in (fused, deep, cell.schedule, Settings, config)
    ]
    changes += [lambda: cell.options.update(tau=2.0), lambda: cell.array.fill(2), lambda: closed.insert(0, 2.0)]
    changes += [lambda: monkeypatch.setitem(globals(), "TAU", 2.0), lambda: monkeypatch.setattr(Scaled, "scale", 3.0)]
    changes += [lambda: cell.flags.symmetric_difference_update({"on", "off"}), lambda: cell.order.fill_(1)]
    for change in *changes, lambda: setattr(cell, "activation", functional.softsign):
        change()
        assert_like_the_loop(cell, *given, fused=fused, exact=False)


class Options(dict):
    pass


def test_a_number_is_followed_from_far_off_and_one_that_is_not_read_costs_nothing(monkeypatch, tmp_path):
    def imported_late():
        import late_settings

        return late_settings.tau

    late, options, items, array = types.ModuleType("late_settings"), Options(), [1.0] * 2000, np.ones(2**20 + 1)
    monkeypatch.setitem(sys.modules, "late_settings", late)
    ways = [
        (lambda: float(os.environ["TAU"]), lambda tau: monkeypatch.setenv("TAU", str(tau))),
        (lambda: float((tmp_path / "tau").read_text()), lambda tau: (tmp_path / "tau").write_text(str(tau))),
        (lambda: items[-1], functools.partial(items.__setitem__, -1)),
        (lambda: float(array[0]), array.fill),
        (imported_late, functools.partial(setattr, late, "tau")),
        (lambda: options.tau, functools.partial(setattr, options, "tau")),
    ]
    builds = counted(monkeypatch, Compiled, "__init__")
    for read, write in ways:
        cell, fused = Cell(lambda self, x, h, read=read: ((h + x) / read()).tanh(), options=options), None
        for options.calls, tau in enumerate([1.0, 0.3]):
            write(tau)
            fused = assert_like_the_loop(cell, torch.randn(4, 2, 3), torch.randn(2, 3), fused=fused, exact=False)
    assert len(builds) == len(ways)


def test_builds_are_kept_and_too_many_are_reported(monkeypatch):
    fused = tnn.torch.fuse(Cell(lambda s, x, h: h + x[:, s.column, None], column=0), backend="numpy")
    builds, xs = counted(monkeypatch, Compiled, "__init__"), torch.arange(24.0).repeat(2, 2, 1)
    with pytest.warns(UserWarning, match="built this cell 24 times"):
        for fused.column in [*range(24)] * 2:
            assert fused(xs, torch.zeros(2, 1))[1].tolist() == [[2 * fused.column]] * 2
    assert len(builds) == 24


def test_a_hook_that_computes_is_part_of_the_cell_even_if_it_comes_late():
    cell = Leaky()
    fused = assert_like_the_loop(cell, *arguments())
    cell.linear.register_forward_hook(lambda module, given, result: result.sin())
    assert_like_the_loop(cell, *arguments(), fused=fused)


@pytest.mark.parametrize(
    "change", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.orthogonal]
)
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weights_that_are_worked_out(change):
    cell, fused = Leaky(), None
    change(cell.linear)
    for _ in range(2):
        fused = assert_like_the_loop(cell, *arguments(), fused=fused, exact=False)


@pytest.mark.parametrize("way", ["float64", "meta", "autocast"])
def test_elsewhere_it_runs_the_plain_loop_and_warns_once(way):
    move = {"float64": lambda own: own.double(), "meta": lambda own: own.to("meta"), "autocast": lambda own: own}[way]
    cell, given = move(Leaky()), [*map(move, arguments())]
    fused = tnn.torch.fuse(cell, reverse=True, backend="numpy")
    with (
        pytest.warns(UserWarning, match=f"runs the plain loop.*{way}") as warned,
        torch.autocast("cpu", enabled=way == "autocast"),
    ):
        for lengths in None, [5, 2]:
            found, expected = fused(*given, lengths=lengths), plain_loop(cell, *given, lengths=lengths, reverse=True)
            torch.testing.assert_close(found, expected)
    assert len(warned) == 1


def test_an_older_pytorch_gets_a_clear_error():
    script = "import torch; torch.__version__ = torch.torch_version.TorchVersion('2.7.1'); import tnn.torch"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "TNNError: tnn.torch needs PyTorch 2.8 or later, but this is 2.7.1" in said


def test_tnn_alone_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, tnn, tnn.lm; assert 'torch' not in sys.modules"], check=True)


def test_it_follows_pytorchs_threads_unless_it_is_given_some(monkeypatch):
    def threads(fused):
        ys = fused(torch.ones(3, 2, 4))[0]
        torch.set_num_threads(2)  # Before the backward pass.
        ys.sum().backward()
        [compiled] = fused._loop.builds.compiled.values()
        return compiled.runner.model.runtime.cores

    cell, before, found = nn.GRUCell(4, 4), torch.get_num_threads(), []
    following, fixed = (tnn.torch.fuse(cell, backend="native", threads=count) for count in (None, 5))
    monkeypatch.delenv("TNN_THREADS", raising=False)
    try:
        for count in 3, 1:
            torch.set_num_threads(count)
            found += threads(following), threads(fixed)
        monkeypatch.setenv("TNN_THREADS", "4")
        found += threads(following), threads(fixed)
    finally:
        torch.set_num_threads(before)
    assert found == [3, 5, 1, 5, 4, 5]

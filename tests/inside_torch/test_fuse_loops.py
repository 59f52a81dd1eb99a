"""The result of `fuse_loops` is the model that it was, in all that PyTorch and Python do with one."""

import copy
import functools
import importlib
import io
import linecache
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from plain_loop import assert_same, steps_in_kernels
from plain_model import assert_like_the_plain, outcome
from torch import nn
from torch.utils.checkpoint import checkpoint

import tnn.torch

STEPS = 12


def fuse_loops(model=None, **options):
    return tnn.torch.fuse_loops(model, backend="numpy", **options)


def x():
    return torch.randn(STEPS, 3, 4)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


class Base(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(rate)

    def step(self, h):
        return self.linear(h).tanh()


class Model(Base):
    __scale = 0.5

    def step(self, h):
        raise NotImplementedError

    @doubled
    @torch.enable_grad()
    def __scan(self, x, *, first=0.1):
        """It has private names, decorators and a default."""
        __h, outs = torch.full_like(x[0], first), []
        for t in range(len(x)):
            __h = super().step(__h) * self.__scale + self.drop(x[t])
            outs.append(__h)
        return torch.stack(outs)

    def forward(self, x):
        return self.__scan(x)

    def last(self, x):
        return self(x)[-1]


def test_the_original_and_its_class_are_left_as_they_were():
    model, before = nn.Sequential(Model(), nn.Sequential(nn.ReLU(), Model())), dict(vars(Model))
    fused, counts, warned = assert_like_the_plain(model, x())
    assert (counts, warned) == ([STEPS - 3] * 2, []) and dict(vars(Model)) == before
    with steps_in_kernels() as counts:
        model(x())
    assert not counts
    assert [*map(id, fused.parameters())] == [*map(id, model.parameters())]
    assert list(fused.state_dict()) == list(model.state_dict())
    (record,) = tnn.torch.report(fused)
    assert (record.file, record.fused, record.reason) == (__file__, True, "")
    assert "for t in" in linecache.getline(__file__, record.line)
    assert str(tnn.torch.report(fused)) == f"{__file__}, line {record.line}: fused"


def test_other_methods_and_decorators():
    class Decorated(Model):
        @fuse_loops(strict=True)
        def forward(self, x):
            return super().forward(x)

    model, given = Decorated(), x()
    with steps_in_kernels() as counts:
        torch.testing.assert_close(model(given), Model.forward(model, given))
        fuse_loops(Model()).last(given)
    assert len(counts) == 2 and tnn.torch.report(model)[0].fused


def test_hooks_run_as_often_as_they_did():
    model, seen = nn.Sequential(Model()), []
    model[0].register_forward_hook(lambda module, given, result: seen.append(1) or result.sin())
    model[0].linear.register_forward_pre_hook(lambda module, given: given[0] * 2)
    fused, counts, _ = assert_like_the_plain(model, x())
    assert counts and seen == [1, 1]
    model[0].linear.register_forward_hook(lambda module, given, result: seen.append(result.sum().item()))
    _, counts, (warning,) = assert_like_the_plain(model, x(), fused=fused)
    assert not counts and len(seen) == 4 + 2 * STEPS and "take it as a number" in warning


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_pytorchs_recurrent_modules(kind):
    class Own(kind):
        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(x, [5, STEPS, 1], enforce_sorted=False)
            one_step = super().forward(x[:1])[0]
            return one_step, super().forward(packed)[0].data

    model = nn.utils.parametrizations.weight_norm(Own(4, 5, 2, bidirectional=True), "weight_hh_l0")
    fused, given = fuse_loops(model), [x()]
    with steps_in_kernels() as counts:
        assert_same(outcome(fused, model, given)[0], outcome(model, model, given)[0])
    assert counts == [STEPS] * 4 and [record.fused for record in tnn.torch.report(fused)] == [False, True]


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_model_of_its_own(duplicate):
    fused, other, given = assert_like_the_plain(Model(), x())[0], Model(), x()
    twin = duplicate(fused)
    twin.load_state_dict(other.state_dict())
    with steps_in_kernels() as counts:
        torch.testing.assert_close(twin(given), other(given))
    assert counts and not torch.allclose(fused(given), other(given))


def test_modes_and_dtypes():
    model, given = Model(0.5), x()
    fused = fuse_loops(model)
    assert not torch.equal(fused(given), fused(given))
    torch.testing.assert_close(fused.eval()(given), model(given))
    with pytest.warns(UserWarning, match="float64"):
        torch.testing.assert_close(fused.to(torch.float64)(given.double()), model(given.double()))
    with steps_in_kernels() as counts, torch.inference_mode():
        torch.testing.assert_close(fused.float()(given), model(given))
    assert counts and tnn.torch.report(fused)[0].fused


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "differently",
    [
        lambda model, x: torch.vmap(model)(x[None])[0],
        lambda model, x: torch.func.vjp(model, x)[0],
        lambda model, x: torch.func.jvp(model, (x,), (x,))[0],
        lambda model, x: torch.jit.trace(lambda x: model(x), x, check_trace=False)(x),
    ],
)
def test_a_call_in_another_mode_leaves_later_ones_fused(differently):
    model, given = Model().requires_grad_(False), x()
    fused = fuse_loops(model)
    with pytest.warns(UserWarning, match="cannot run under"):
        torch.testing.assert_close(differently(fused, given), model(given))
    assert assert_like_the_plain(model, given, fused=fused)[1:] == ([STEPS - 3], [])


def test_a_loop_that_copes_with_a_failed_check_says_so():
    def model(xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            try:
                h = h + torch.linalg.cholesky(x.diag_embed())[:, 0]
            except torch.linalg.LinAlgError:
                h = -h
        return h

    good = torch.rand(20, 3, 2) + 0.1
    bad = good.clone()
    bad[9, 2, 1] = -1
    fused, _, [warning] = assert_like_the_plain(model, bad)
    assert "went on although at step 9 of row 2" in warning
    assert "step 9 of row 2" in tnn.torch.report(fused)[0].reason
    assert assert_like_the_plain(model, good, fused=fused)[1:] == ([17], [])


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Unfusable(Model):
    def forward(self, x):
        h = x[0]
        for row in x:
            h = self.linear(h).lgamma().tanh() + self.drop(row)
        return h


@pytest.mark.filterwarnings("ignore:tnn.torch.fuse_loops")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [Model, Unfusable])
@pytest.mark.parametrize("is_within", [False, True])
def test_checkpointing_from_the_first_call_on(reentrant, kind, is_within):
    inner, given, found = kind(0.5), x(), []
    checkpointed = (
        fuse_loops(Checkpointed(inner, reentrant)) if is_within else Checkpointed(fuse_loops(inner), reentrant)
    )
    for model in checkpointed, checkpointed, fuse_loops(inner):
        torch.manual_seed(1)
        inner.zero_grad()
        own = given.clone().requires_grad_()
        model(own).square().sum().backward()
        found.append([own.grad, inner.linear.weight.grad])
    torch.testing.assert_close(found[:2], [found[2]] * 2)
    assert tnn.torch.report(checkpointed)[0].fused == (kind is Model)


def _one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(0)
    model, given = Model(), torch.randn(2, 2, STEPS, 3, 4)
    plain, parallel = copy.deepcopy(model), nn.parallel.DistributedDataParallel(fuse_loops(model))
    for both in given:
        parallel(both[rank]).sum().backward()
        (sum(plain(own).sum() for own in both) / 2).backward()
    torch.testing.assert_close(model.linear.weight.grad, plain.linear.weight.grad, rtol=1e-4, atol=1e-4)
    assert tnn.torch.report(parallel)[0].fused
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_one_rank, (tmp_path,), 2)


def test_threads_share_a_model():
    model, calls = Model(), [[torch.randn(6 + n % 4, 2 + n % 3, 4)] for n in range(12)]
    fused = fuse_loops(model)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda given: fused(*given), calls))
    torch.testing.assert_close(found, [model(*given) for given in calls])


@pytest.mark.parametrize("step", [0, 1, 7, STEPS - 1])
@pytest.mark.parametrize("way", ["raise", "assert", "index"])
def test_an_exception_comes_from_the_users_line_at_its_step(step, way):
    def function(x, tokens, outs):
        h = x[0]
        for t in range(len(x)):
            if way == "raise" and t == step:
                raise IndexError("too far")
            if way == "assert" and (tokens[t] > 0).any():
                raise IndexError("too high")
            h = h.tanh() + x[t] + x[0][0][tokens[t], None]
            outs.append(h)

    tokens, found = (torch.arange(STEPS)[:, None] == step).expand(-1, 3) * 9, []
    for run in function, fuse_loops(function):
        with pytest.raises(IndexError) as error:
            run(torch.ones(STEPS, 3, 4), tokens, outs := [])
        last = [own for own in traceback.extract_tb(error.tb) if own.filename == __file__][-1]
        found.append((last.lineno, last.name, len(outs)))
    assert found[0] == found[1]


SOURCE = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        h = torch.zeros_like(x[0])
        for row in x:
            h = torch.tanh(h + row)
        return h
"""


def test_a_class_from_a_notebook(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
    scope = {"torch": torch, "__name__": "__main__"}
    exec(compile(SOURCE.replace("import torch", ""), "<cell 1>", "exec"), scope)
    assert assert_like_the_plain(scope["Net"](), x())[1:] == ([STEPS - 3], [])


@pytest.mark.parametrize("edit", [("h + row", "h - row"), ("import", "\n\nimport"), (":\n", ":(\n"), None])
def test_source_that_has_changed_or_gone(edit, tmp_path, monkeypatch):
    (path := tmp_path / f"{tmp_path.name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module(path.stem).Net()
    path.write_text(SOURCE.replace(*edit)) if edit else path.unlink()
    _, counts, (warning,) = assert_like_the_plain(model, x())
    assert not counts and "cannot read its source, or the file has changed" in warning


def test_the_gradient_of_one_steps_output_is_refused():
    def function(x):
        outs = [x[0]]
        for row in x:
            outs.append(outs[-1].tanh() + row)
        return outs

    outs = fuse_loops(function)(x().requires_grad_())
    for ask in lambda own: torch.autograd.grad(outs[-1].sum(), own), lambda own: own.retain_grad():
        with pytest.raises(tnn.TNNError, match="gradient through the later steps"):
            ask(outs[5])
    torch.testing.assert_close(saved_and_loaded(outs), outs)


def test_what_is_no_model():
    for bad in 7, Model, fuse_loops(Model()):
        with pytest.raises(tnn.TNNError, match="takes a module or a function"):
            fuse_loops(bad)
    with pytest.raises(tnn.TNNError, match="takes what fuse_loops returned"):
        tnn.torch.report(Model())
    assert "No loop has been met" in str(tnn.torch.report(fuse_loops(Model())))

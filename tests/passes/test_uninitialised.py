import contextlib

import pytest
import torch
from support import INNERS, compiled, fault_of, source_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import guarded
from guarded.passes import fill_uninitialised

EMPTIES = {
    "empty": lambda x: torch.empty(x.shape, dtype=x.dtype),
    "empty_like": torch.empty_like,
    "empty_strided": lambda x: torch.empty_strided(x.shape, (1, 2), dtype=x.dtype),
    "new_empty": lambda x: x.new_empty(x.shape),
    "new_empty_strided": lambda x: x.new_empty_strided(x.shape, (1, 2)),
}


@pytest.mark.parametrize("empty", EMPTIES.values(), ids=EMPTIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64])
def test_each_kind_is_filled(empty, dtype):
    x = torch.ones(2, 3, dtype=dtype)
    nan, zero = (
        fill_uninitialised(make_fx(lambda x: empty(x))(x), value).graph_module(x)
        for value in ("nan", "zero")
    )
    assert nan.isnan().all()
    assert not zero.any()
    assert (nan.dtype, nan.stride()) == (dtype, empty(x).stride())


def test_other_tensors_are_left_alone():
    gm = make_fx(lambda x: (torch.zeros_like(x), torch.empty(2, dtype=torch.long)))(torch.ones(2))
    code = gm.code
    assert not fill_uninitialised(gm).modified
    assert gm.code == code
    unknown = fill_uninitialised(torch.fx.symbolic_trace(lambda x: x.new_empty(2))).graph_module
    assert unknown(torch.ones(2, dtype=torch.long)).dtype is torch.long
    assert unknown(torch.ones(2)).isnan().all()


def test_it_is_safe_to_apply_twice_and_the_last_value_holds():
    gm = torch.fx.symbolic_trace(lambda x: torch.empty_like(x))
    assert fill_uninitialised(gm).modified
    assert not fill_uninitialised(gm).modified
    assert fill_uninitialised(gm, "zero").modified
    assert len(gm.graph.nodes) == 4
    assert not gm(torch.ones(2)).any()


def test_bad_input():
    with pytest.raises(ValueError, match="'nan', 'zero'"):
        fill_uninitialised(torch.fx.symbolic_trace(torch.nn.ReLU()), 0)
    with pytest.raises(TypeError, match="trace it first"):
        fill_uninitialised(torch.nn.ReLU())


class Leaky(nn.Module):
    """Leaves the last row of its scratch memory unwritten, unless `rows` is 3."""

    def __init__(self, rows):
        super().__init__()
        self.rows, self.linear = rows, nn.Linear(4, 4)

    def forward(self, x):
        scratch = torch.empty(3, 4)
        scratch[: self.rows] = self.linear(x)[: self.rows]
        return scratch.square().sum()


class Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dummy):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Tied(nn.Module):
    """Its dummies only hold the autograd graph together. One crosses a graph break."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.dummy = torch.full((1,), torch.nan, requires_grad=True)

    def forward(self, x):
        early = torch.empty(1)
        y = Tie.apply(self.linear(x), self.dummy)
        torch._dynamo.graph_break()
        return Tie.apply(Tie.apply(y, early), torch.empty(1)).square().sum()


class Poison(TorchDispatchMode):
    """Makes eager `empty` return the worst bytes that it can."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_garbage = op is torch.ops.aten.empty.memory_format and result.is_floating_point()
        return result.fill_(torch.nan) if is_garbage else result


@pytest.mark.parametrize("inner", INNERS)
def test_nan_blames_the_empty_line_on_every_step(inner):
    model = compiled(nn.Sequential(Leaky(rows=2)), inner, uninitialised="nan")
    for _ in range(2):
        fault = fault_of(lambda: model(torch.ones(3, 4)).backward())
        assert (fault.op, fault.module, fault.phase, fault.exact) == ("empty", "0", "forward", True)
        assert source_of(fault) == "scratch = torch.empty(3, 4)"
        assert "uninitialised" in str(fault)


def test_without_replay_the_empty_line_is_the_first_suspect():
    model = compiled(Leaky(rows=2), uninitialised="nan", replay_bytes=0)
    fault = fault_of(lambda: model(torch.ones(3, 4)).backward())
    assert source_of(fault) == "scratch = torch.empty(3, 4)"


@pytest.mark.parametrize(("value", "rows"), [("zero", 2), ("nan", 3)])
def test_zero_and_memory_that_is_written_whole_stay_quiet(value, rows):
    model, x = Leaky(rows), torch.ones(3, 4)
    with Poison():
        loss = compiled(model, uninitialised=value)(x)
    loss.backward()
    guarded.check()
    torch.testing.assert_close(loss, model.linear(x)[:rows].square().sum())


def test_by_default_nothing_is_filled_and_garbage_that_matters_is_still_blamed(tmp_path):
    model = compiled(Leaky(rows=2), dump_dir=tmp_path)
    with Poison():
        loss = model(torch.ones(3, 4))
    assert fault_of(loss.backward).op == "empty"
    assert not any("fill" in path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize("level", ["standard", "ops"])
@pytest.mark.parametrize("value", [None, "nan"])
def test_a_dummy_never_alarms(level, value):
    model = Tied()
    with Poison() if value is None else contextlib.nullcontext():
        loss = compiled(model, level=level, uninitialised=value)(torch.ones(3, 4))
    loss.backward()
    guarded.check()
    assert model.linear.weight.grad.isfinite().all()


def test_a_dummy_never_alarms_in_eager_code():
    model = Tied()
    with guarded.detect_anomaly(uninitialised="nan"):
        model(torch.ones(3, 4)).backward()
    assert model.linear.weight.grad.isfinite().all()


def test_a_traced_graph():
    program = torch.export.export(Leaky(rows=2), (torch.ones(3, 4),))
    fault = fault_of(lambda: guarded.instrument(program, uninitialised="nan")(torch.ones(3, 4)))
    assert (fault.op, source_of(fault)) == ("empty", "scratch = torch.empty(3, 4)")
    assert guarded.instrument(program, uninitialised="zero")(torch.ones(3, 4)).isfinite()

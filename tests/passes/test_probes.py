import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from guarded.passes import add_probes

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
TRACERS = {
    "symbolic": lambda function, *_: torch.fx.symbolic_trace(function),
    "real": lambda function, *args: make_fx(function)(*args),
    "dynamic": lambda function, *args: make_fx(function, tracing_mode="symbolic")(*args),
}


def fired(gm, *args):
    """The readings that are not finite, by node."""
    verdict = gm(*args)[-1]
    readings = zip(gm.meta["guarded_probes"], verdict.tolist(), strict=True)
    return {n: "nan" if math.isnan(r) else "inf" for n, r in readings if not math.isfinite(r)}


def probed(function, *args, level="standard", tracer="real"):
    return add_probes(TRACERS[tracer](function, *args), level).graph_module


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_fires_and_stays_quiet(dtype, tracer):
    x = torch.ones(3, 5, dtype=dtype)
    gm = probed(lambda x: x.neg(), x, level="ends", tracer=tracer)
    assert fired(gm, x * torch.finfo(dtype).max) == {}  # a sum of these would overflow
    for value, kind in ((math.inf, "inf"), (-math.inf, "inf"), (math.nan, "nan")):
        x[2, 4] = value
        assert fired(gm, x) == {"neg": kind}
        assert fired(gm, x[:2]) == {}


def test_the_imaginary_part_counts_and_opposite_infinities_are_no_nan():
    gm = probed(lambda x: x.conj(), torch.ones(2, dtype=torch.complex64), level="ends")
    assert set(fired(gm, torch.tensor([1, complex(0, math.nan)])).values()) == {"nan"}
    assert set(fired(gm, torch.tensor([math.inf, -math.inf + 0j])).values()) == {"inf"}


@pytest.mark.parametrize("tracer", TRACERS)
def test_empty_and_integer_tensors_stay_quiet(tracer):
    def function(x):
        return x.log(), x.long() + 1

    gm = probed(function, torch.ones(4, 3), level="ops", tracer=tracer)
    assert fired(gm, torch.ones(0, 3)) == {}
    assert fired(probed(function, torch.ones(0, 3), tracer=tracer), torch.ones(0, 3)) == {}
    assert fired(gm, torch.zeros(9, 3)) == {"log": "inf"}


@pytest.mark.parametrize(
    ("level", "expected"),
    [("ends", set()), ("standard", {"exp"}), ("ops", {"exp", "mul"})],
)
def test_levels(level, expected):
    gm = probed(lambda x: (x.exp() * 2).tanh(), torch.ones(2), level=level)
    assert fired(gm, torch.full((2,), 100.0)).keys() == expected


def test_a_value_is_read_before_it_is_overwritten_and_a_result_after():
    def function(x):
        y = x.log()
        y.clamp_(min=-1)
        z = x.sin()
        z.div_(0)
        return y + 1, z

    gm = probed(function, torch.ones(2), tracer="symbolic")
    assert fired(gm, torch.tensor([0.0, 1.0])) == {"log": "inf", "sin": "nan", "div_": "nan"}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        self.total.add_(x)
        return (x + self.mask).softmax(0).nan_to_num()


@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda m: torch.export.export(m, (torch.ones(2),)).module()]
)
def test_an_updated_buffer_fires_and_a_stored_mask_stays_quiet(trace):
    gm = add_probes(trace(Counter()), "ends").graph_module
    assert fired(gm, torch.full((2,), 3e38)) == {}
    assert fired(gm, torch.full((2,), 3e38)) == {"add_": "inf"}


def test_the_reading_of_a_gradient_is_its_norm():
    gm = probed(torch.func.grad(lambda w: w.square().sum()), torch.ones(2), level="ends")
    gradient, verdict = gm(torch.tensor([1.5, 2.0]))
    assert gradient.tolist() == [3, 4]
    assert verdict.tolist() == pytest.approx([6.25, 5])  # the loss, and the norm


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        (lambda x: x + 1, lambda y, verdict: (y, verdict)),
        (lambda x: (x + 1, x + 1), lambda y, verdict: (y, y, verdict)),
        (lambda x: {"y": x + 1}, lambda y, verdict: ({"y": y}, verdict)),
    ],
)
@pytest.mark.parametrize("tracer", ["symbolic", "real"])
def test_the_verdict_comes_last(function, layout, tracer):
    results = probed(function, torch.ones(2), level="ends", tracer=tracer)(torch.ones(2))
    assert set(results[-1].tolist()) == {2}
    torch.testing.assert_close(results, layout(torch.full((2,), 2.0), results[-1]))


def test_it_is_safe_to_apply_twice():
    gm = torch.fx.symbolic_trace(lambda x: x.log())
    assert add_probes(gm).modified
    code = gm.code
    assert not add_probes(gm, "ops").modified
    assert gm.code == code


def test_the_result_compiles_whole_and_reads_nothing():
    gm = probed(lambda x: x.log().tanh(), tracer="symbolic")
    compiled = torch.compile(gm, backend="aot_eager", fullgraph=True, dynamic=True)
    assert compiled(torch.zeros(3))[-1].isinf().any()
    assert gm(torch.zeros(3, device="meta"))[-1].is_meta  # a read of a meta tensor is an error


def test_bad_input_changes_nothing():
    gm = torch.fx.symbolic_trace(lambda x: x.log())
    with pytest.raises(ValueError, match="level must be one of"):
        add_probes(gm, "all")
    with pytest.raises(TypeError, match=r"use guarded\.instrument"):
        add_probes(gm, [torch.ones(2)])
    with pytest.raises(TypeError, match="trace it first"):
        add_probes(nn.Linear(2, 2))
    assert len(gm.graph.nodes) == 3

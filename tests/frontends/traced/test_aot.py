import functools

import pytest
import torch
from functorch.compile import (
    aot_function,
    aot_module,
    make_boxed_func,
    min_cut_rematerialization_partition,
    nop,
)
from support import fault_of
from torch import nn

import guarded


def distance(weight, points):
    return (weight * points).sqrt().sum()


def points(value):
    return torch.tensor([1.0, value, 3.0])


COMPILERS = {
    "itself": guarded.instrument,
    "with options": functools.partial(guarded.instrument, level="ops"),
    "called by another": lambda gm, _: make_boxed_func(guarded.instrument(gm)),
}


@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
@pytest.mark.parametrize("partition", [{}, {"partition_fn": min_cut_rematerialization_partition}])
def test_aot_function(compiler, partition):
    function = aot_function(distance, fw_compiler=compiler, bw_compiler=compiler, **partition)
    weight = torch.ones(3, requires_grad=True)
    function(weight, points(4)).backward()
    torch.testing.assert_close(weight.grad, points(4).sqrt() / 2)
    guarded.check()
    for value, phase in ((-1, "forward"), (0, "backward")):
        fault = fault_of(lambda: function(weight, points(value)).backward())  # noqa: B023
        assert (fault.phase, fault.op, fault.exact) == (phase, "sqrt", True)
    fault = fault_of(lambda: function(weight, points(torch.nan)).backward())
    assert (fault.phase, fault.tensor) == ("input", "points")


def test_without_gradients_only_a_nan_is_a_fault():
    function = aot_function(torch.log, guarded.instrument)
    assert function(points(0)).isinf().any()
    with pytest.raises(guarded.NonFiniteError, match="`log`"):
        function(points(-1))


def test_aot_module_names_parameters_and_judges_buffers():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    compiled, x = aot_module(model, guarded.instrument), torch.randn(4, 3)
    compiled(x).square().mean().backward()
    guarded.check()
    model[0].bias.data[1] = torch.nan
    fault = fault_of(lambda: compiled(x))
    assert (fault.phase, fault.tensor) == ("parameter", "0.bias")
    assert "the buffer 1.running_" in str(fault)


def test_a_guarded_backward_needs_a_guarded_forward():
    function = aot_function(distance, fw_compiler=nop, bw_compiler=guarded.instrument)
    with pytest.raises(RuntimeError, match="use guarded for both"):
        function(torch.ones(3, requires_grad=True), points(2)).backward()


def test_uninitialised_memory():
    compiler = functools.partial(guarded.instrument, uninitialised="nan")
    function = aot_function(lambda x: x + torch.empty_like(x), compiler)
    assert fault_of(lambda: function(points(1))).op == "empty"

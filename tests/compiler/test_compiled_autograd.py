import pytest
import torch
from support import compiled, fault_of

import guarded


def loss(weight, scale):
    return (weight * scale).sqrt().sum()


def test_a_compiled_step_runs_and_its_forward_is_guarded():
    weight = torch.nn.Parameter(torch.ones(3))

    def step(scale):
        weight.grad = None
        value = loss(weight, scale)
        value.backward()
        return value

    with torch._dynamo.config.patch(compiled_autograd=True):
        function = compiled(step)
        with pytest.warns(RuntimeWarning, match="compiled autograd"):
            function(torch.full((3,), 4.0))
        assert torch.equal(weight.grad, torch.ones(3))
        with pytest.warns(RuntimeWarning, match="compiled autograd"):
            fault = fault_of(lambda: function(-torch.ones(3)))
    assert (fault.phase, fault.op) == ("forward", "sqrt")


def test_under_another_compiler_it_warns_and_protect_still_skips():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = guarded.protect(torch.optim.SGD([weight], lr=1.0))
    value = compiled(loss)(weight, torch.zeros(3))
    taken_over = torch._dynamo.compiled_autograd._enable(lambda gm: gm)
    with pytest.warns(RuntimeWarning, match="no gradient is probed"), taken_over:
        value.backward()
    optimizer.step()
    assert torch.equal(weight, torch.ones(3))
    assert optimizer.stats.skipped == 1

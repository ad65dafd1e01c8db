import pytest
import torch
from support import INNERS, compiled, fault_of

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


class Root(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, scale):
        return loss(self.weight, scale)


@pytest.mark.filterwarnings("ignore:guarded. compiled autograd")
@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("protected", [False, True])
def test_a_bad_gradient_is_found_once(inner, whole_step, protected):
    model, found = Root(), []
    backend = guarded.backend(inner=inner, on_fault=found.append)
    guarded.register(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = guarded.protect(optimizer) if protected else optimizer
    with torch._dynamo.config.patch(compiled_autograd=whole_step):
        forward = torch.compile(model, backend=backend)

        def in_two_parts(scale):
            value = forward(scale)
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
                value.backward()

        whole = torch.compile(lambda scale: model(scale).backward(), backend=backend)
        for scale in (1.0, 1.0, 0.0, 1.0):
            optimizer.zero_grad()
            (whole if whole_step else in_two_parts)(torch.full((3,), scale))
            if protected:
                optimizer.step()
    guarded.check()
    [fault] = [*found, optimizer.last_fault] if protected else found
    assert (fault.phase, fault.kind, fault.step, fault.exact) == ("backward", "nan", 2, False)
    assert dict(fault.details)["reached"] == "the gradient of weight"
    assert model.weight.isfinite().all()


def test_under_another_compiler_it_warns_and_protect_still_skips():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = guarded.protect(torch.optim.SGD([weight], lr=1.0))
    value = compiled(loss)(weight, torch.zeros(3))
    taken_over = torch._dynamo.compiled_autograd._enable(lambda gm: gm)
    with pytest.warns(RuntimeWarning, match="no operator or line"), taken_over:
        value.backward()
    optimizer.step()
    assert torch.equal(weight, torch.ones(3))
    assert optimizer.stats.skipped == 1

import math
import weakref

import pytest
import torch
from support import compiled, fault_of, logged_by, source_of
from torch import nn

import guarded
from guarded.testing import held_back


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize(
    ("value", "kind"), [(math.nan, "nan"), (math.inf, "inf"), (-math.inf, "inf")]
)
def test_says_whether_it_was_nan_or_inf_and_never_waits(value, kind, shape):
    with held_back(5) as clock:
        assert guarded.probe_loss(torch.full(shape, 3e38)).shape == ()
        guarded.probe_loss(torch.full(shape, value))
        guarded.probe_loss(1e300)
        assert clock.waits == 0
        assert fault_of(lambda: None).kind == kind
        guarded.check()


def test_an_eager_loop_hears_of_it_at_the_next_loss():
    guarded.probe_loss(math.nan)
    with pytest.raises(guarded.NonFiniteError):
        guarded.probe_loss(1.0)


def test_blame_goes_back_into_the_compiled_model():
    def model(x):
        return x.log()

    x = torch.tensor([0.0, 1.0], requires_grad=True)
    loss = guarded.probe_loss(compiled(model)(x).sum())
    fault = fault_of(loss.backward)
    assert (fault.phase, fault.op, source_of(fault)) == ("forward", "log", "return x.log()")
    guarded.check()


def test_a_loss_without_a_backward_skips_nobody(caplog):
    model = nn.Linear(2, 1)
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    forward(torch.ones(2)).backward()
    with torch.no_grad():
        assert "Inf" in logged_by(lambda: guarded.probe_loss(forward(torch.ones(2)) / 0), caplog)
    assert "Inf" in logged_by(lambda: guarded.probe_loss(forward(torch.ones(2)) / 0), caplog)
    optimizer.step()
    assert optimizer.stats.skipped == 0


def test_evaluation_with_gradients_on_keeps_no_graph_alive():
    model = nn.Linear(2, 1)
    forward = compiled(model)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    result = forward(torch.ones(3, 2))
    node = weakref.ref(result.grad_fn)
    guarded.probe_loss(result.sum())
    del result
    forward(torch.ones(3, 2))
    assert node() is None
    assert optimizer.stats.steps == 0


def test_an_eager_loss_belongs_to_the_optimizer_of_its_parameters():
    weights = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizers = [guarded.protect(torch.optim.SGD([weight])) for weight in weights]
    for weight, offset in zip(weights, (0, math.inf), strict=True):
        guarded.probe_loss(weight + offset).backward()
    for optimizer in optimizers:
        optimizer.step()
    guarded.check()
    assert [optimizer.stats.skipped for optimizer in optimizers] == [0, 1]


def test_a_detached_loss_is_left_to_an_optimizer_only_within_its_step(caplog):
    model = nn.Linear(2, 1)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    assert "NaN" in logged_by(lambda: guarded.probe_loss(math.nan), caplog)
    compiled(model)(torch.ones(2)).backward()
    guarded.probe_loss(math.inf)
    optimizer.step()
    assert (optimizer.stats.skipped, optimizer.last_fault.kind) == (1, "inf")


@pytest.mark.parametrize("terms", [1, 2])
def test_probed_terms_of_an_eager_loss_are_no_micro_batches(terms):
    weight = nn.Parameter(torch.ones(()))
    optimizer = guarded.protect(torch.optim.SGD([weight], lr=0.0))
    for size in (1.0, 3.0):
        probed = [guarded.probe_loss(size * weight) for _ in range(terms)]
        guarded.probe_loss(sum(probed) + 10).backward()
    optimizer.step()
    assert optimizer.metrics()["loss"] == 2 * terms + 10

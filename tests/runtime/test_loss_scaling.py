import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded
from guarded.records.history import PATIENCE
from guarded.runtime import core


class Half(nn.Module):
    def __init__(self, dtype=torch.float16):
        super().__init__()
        self.dtype, self.layer = dtype, nn.Linear(4, 4)

    def forward(self, x, weight):
        with torch.autocast("cpu", dtype=self.dtype):
            y = self.layer(x)
        return torch.sqrt(y.float().square().mean() * weight)


def step(model, weight=1.0, scale=1.0):
    model.zero_grad()
    (model(torch.ones(2, 4), torch.tensor(weight)) * scale).backward()


@pytest.fixture
def scaler():
    """One that is in use somewhere, and that never lowers its scale."""
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    yield scaler
    core.runtime.scalers.clear()


def test_float16_alone_is_no_sign_of_a_scaler(delivery):
    core.runtime.scalers.clear()
    torch.amp.GradScaler("cpu", enabled=False).scale(torch.ones(()))
    fault = fault_of(lambda: step(compiled(Half()), weight=0.0))
    assert (fault.phase, fault.op, fault.step) == ("backward", "sqrt", 0)


def test_a_protected_step_in_float16_is_reported_unless_a_scaler_steps_it(delivery, scaler):
    model = Half()
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    step(compiled(model), weight=0.0)
    optimizer.step()
    guarded.check()
    assert optimizer.last_fault.op == "sqrt"


def test_the_steps_that_a_scaler_leaves_out_are_counted(delivery):
    model = compiled(Half())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)

    def train():
        for weight in (1.0, 1.0, 1.0, -1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2, 4), torch.tensor(weight))).backward()
            scaler.step(optimizer)
            scaler.update()

    fault = fault_of(train)
    assert scaler.get_scale() < 2.0**22
    assert (fault.step, fault.microbatch) == (3, 0)


def test_a_scaler_cures_overflow_with_no_alarm(delivery):
    model = compiled(Half())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for _ in range(12):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2, 4), torch.tensor(1.0))).backward()
        scaler.step(optimizer)
        scaler.update()
    guarded.check()
    assert scaler.get_scale() < 2.0**20


def test_bad_gradients_become_a_fault_when_they_outlast_the_scaler(delivery, scaler):
    model = compiled(Half())
    for _ in range(PATIENCE):
        step(model, weight=0.0)
    guarded.check()
    fault = fault_of(lambda: step(model, weight=0.0))
    assert (fault.phase, fault.op, fault.step) == ("backward", "sqrt", PATIENCE)


def test_a_good_step_starts_the_count_again(delivery, scaler):
    faults = []
    model = compiled(Half(), on_fault=faults.append)
    for weight in ([0.0] * PATIENCE + [1.0]) * 2:
        step(model, weight)
    guarded.check()
    assert faults == []


def test_micro_batches_count_as_one_step(delivery, scaler):
    faults = []
    model = compiled(Half(), on_fault=faults.append)
    for _ in range(PATIENCE):
        model.zero_grad()
        for _ in range(3):
            model(torch.ones(2, 4), torch.tensor(0.0)).backward()
    guarded.check()
    assert faults == []
    step(model, weight=0.0)
    guarded.check()
    assert len(faults) == 1


def test_a_forward_fault_is_a_fault_at_once(delivery, scaler):
    fault = fault_of(lambda: step(compiled(Half()), weight=-1.0))
    assert (fault.phase, fault.step) == ("forward", 0)


def test_a_forward_fault_under_an_eager_loss_is_a_fault_at_once(delivery, scaler):
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    function = compiled(lambda x: (x * weight).exp())
    fault = fault_of(lambda: function(torch.full((2,), 20.0).half()).sum().backward())
    assert (fault.phase, fault.op) == ("forward", "exp")


@pytest.mark.parametrize(
    ("dtype", "setting", "excused"),
    [
        (torch.float16, False, False),
        (torch.bfloat16, None, False),
        (torch.bfloat16, True, True),
    ],
)
def test_the_option_overrides_what_the_dtype_suggests(delivery, scaler, dtype, setting, excused):
    faults = []
    step(compiled(Half(dtype), loss_scaling=setting, on_fault=faults.append), weight=0.0)
    guarded.check()
    assert len(faults) == (0 if excused else 1)


def test_two_models_that_share_a_graph_have_a_count_each(delivery, scaler):
    faults = []
    backend = guarded.backend(inner="aot_eager", on_fault=faults.append)
    sick, well = (torch.compile(Half(), backend=backend) for _ in range(2))
    for _ in range(PATIENCE + 1):
        step(sick, weight=0.0)
        step(well)
    guarded.check()
    assert [(fault.op, fault.step) for fault in faults] == [("sqrt", 2 * PATIENCE)]


def test_reset_starts_the_count_again(delivery, scaler):
    model = compiled(Half())
    for _ in range(2):
        for _ in range(PATIENCE):
            step(model, weight=0.0)
        guarded.check()
        guarded.reset()
    for _ in range(PATIENCE):
        step(model, weight=0.0)
    assert fault_of(lambda: step(model, weight=0.0)).step == PATIENCE

"""Once `check()` has returned, weights and state are finite. A skip restores buffers too."""

import copy
import math
import pickle

import pytest
import torch
from support import compiled, fault_of
from torch import nn

import guarded

pytestmark = [
    pytest.mark.filterwarnings("ignore:guarded.protect"),
    pytest.mark.usefixtures("delivery"),
]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "cure"),
    [
        (torch.optim.AdamW, torch.float16, {}, "eps of 1e-08 is 0 in float16"),
        (torch.optim.RMSprop, torch.float16, {}, "eps of 1e-08 is 0 in float16"),
        (torch.optim.Adam, torch.float32, {"eps": 0.0}, "eps above 0"),
    ],
)
def test_an_update_that_divides_0_by_0_is_taken_back_and_named(kind, dtype, options, cure):
    table, seen = nn.Embedding(3, 2).to(dtype), []
    before = table.weight.detach().clone()
    optimizer = guarded.protect(kind(table.parameters(), **options), 1.0, model=table)
    optimizer.register_step_post_hook(lambda *_: seen.append(table.weight.clone()))
    table(torch.tensor([1])).sum().backward()
    fault = fault_of(optimizer.step)
    assert (fault.phase, fault.tensor, fault.op, fault.step) == (
        "optimizer",
        "weight",
        kind.__name__,
        0,
    )
    assert cure in str(fault)
    assert_same(table.weight.detach(), before)
    assert (seen, dict(optimizer.state), optimizer.stats.skipped) == ([], {}, 1)
    guarded.check()


def test_float16_weights_whose_update_stays_finite_train_as_they_would():
    ours, theirs = (nn.Parameter(torch.ones(3, dtype=torch.float16)) for _ in range(2))
    optimizers = guarded.protect(torch.optim.Adam([ours])), torch.optim.Adam([theirs])
    for _ in range(3):
        ours.grad, theirs.grad = torch.ones_like(ours), torch.ones_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    guarded.check()
    assert_same(ours, theirs)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_gradient_whose_square_would_overflow_is_skipped_unless_it_is_clipped(kind, max_norm):
    weight = nn.Parameter(torch.ones(2))
    optimizer = guarded.protect(kind([("w", weight)]), max_norm)
    for value in (1.0, 1e25, 1.0):
        weight.grad = torch.full((2,), value)
        optimizer.step()
    guarded.check()
    assert optimizer.stats.skipped == (max_norm is None)
    if max_norm is None:
        fault = optimizer.last_fault
        assert (fault.phase, fault.tensor, fault.step) == ("optimizer", "w", 1)
        assert "max_norm=" in str(fault)


@pytest.mark.parametrize(
    ("make", "reached"),
    [
        (lambda w: torch.optim.SGD(w, lr=100.0), "the weight"),
        (lambda w: torch.optim.Adam(w, eps=1e-3), "the state `exp_avg_sq`"),
    ],
)
def test_check_finds_an_overflow_that_nothing_announced_and_keeps_finding_it(make, reached):
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = guarded.protect(make([("w", weight)]))
    weight.grad = torch.full_like(weight, 6e4)
    optimizer.step()
    for _ in range(2):
        fault = fault_of(lambda: None)
        assert (fault.phase, fault.tensor, dict(fault.details)["reached"]) == (
            "optimizer",
            "w",
            reached,
        )


@pytest.mark.parametrize("how", ["loaded", "through .data"])
def test_a_weight_that_was_set_non_finite_is_not_put_down_to_the_optimizer(how):
    model = nn.Linear(2, 1)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    model(torch.ones(2)).backward()
    optimizer.step()
    if how == "loaded":
        model.load_state_dict({**model.state_dict(), "bias": torch.tensor([math.inf])})
    else:
        model.bias.data.fill_(math.nan)
    fault = fault_of(lambda: None)
    assert (fault.phase, fault.tensor) == ("parameter", "bias")


def test_a_mask_inside_a_weight_is_no_fault():
    bias = nn.Parameter(torch.tensor([0.0, 1.0, -math.inf]))
    optimizer = guarded.protect(torch.optim.Adam([bias]))
    guarded.check()
    for _ in range(2):
        optimizer.zero_grad()
        bias.softmax(0)[0].backward()
        optimizer.step()
    guarded.check()
    assert (optimizer.stats.skipped, bias[2].item()) == (0, -math.inf)


def test_a_loss_scale_that_only_falls_stops_the_run_with_clean_weights():
    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
    optimizer = guarded.protect(torch.optim.AdamW([("w", weight)]), 1.0, scaler=scaler)

    def train():
        for step in range(400):
            optimizer.zero_grad()
            scaler.scale((weight * (math.nan if step % 2 else 1)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    fault = fault_of(train)
    assert (fault.phase, fault.tensor) == ("optimizer", "w")
    assert "the loss scale has fallen" in str(fault)
    assert weight.isfinite().all()


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        y = self.norm(self.layer(x))
        self.average.lerp_(y.detach()[0], 0.1)
        return y.square().mean()


def test_buffers_that_a_guarded_graph_updates_are_taken_back_without_model():
    model = Averages()
    forward, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters()))
    for scales in ([1.0], [1.0, math.nan], [1.0], [math.nan, 1.0]):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        for scale in scales:
            forward(torch.randn(8, 4) * scale).backward()
        optimizer.step()
        if len(scales) == 2:
            assert_same(model.state_dict(), before)
    guarded.check()
    assert (optimizer.stats.skipped, model.norm.num_batches_tracked) == (2, 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("how", ["eager", "guarded", "other compiler"])
def test_a_skip_goes_back_to_statistics_that_were_loaded_since_the_last_step(how, training):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.BatchNorm1d(4))
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    compile = {"eager": lambda m: m, "guarded": compiled}.get(how)
    forward = compile(model) if compile else torch.compile(model, backend="aot_eager")
    forward(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    model[0].load_state_dict({k: torch.ones_like(v) * 7 for k, v in model[0].state_dict().items()})
    model[0].train(training)
    before = copy.deepcopy(model.state_dict())
    optimizer.zero_grad()
    forward(torch.full((8, 4), math.nan)).sum().backward()
    optimizer.step()
    guarded.check()
    assert_same(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_whose_statistics_are_kept_can_still_be_scripted_exported_and_pickled():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    exported = torch.export.export(model, (x,)).module()
    for other in (torch.jit.script(model), exported, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(x), model(x))
    assert optimizer.stats.steps == 0


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_skip_leaves_tied_weights_as_they_were():
    first, second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.empty(3))
    second.data = first.data
    optimizer = guarded.protect(torch.optim.RMSprop([first, first, second]))
    for value in (1.0, math.nan):
        before = first.detach().clone()
        first.grad, second.grad = torch.full((3,), value), torch.ones(3)
        optimizer.step()
    assert_same(first.detach(), before)


def test_a_step_does_not_disturb_a_backward_that_is_still_to_come():
    maker, critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
    both = nn.ModuleList([maker, critic])
    optimizer = guarded.protect(torch.optim.SGD(critic.parameters()), model=both)
    fake = maker(torch.randn(8, 4))
    critic(fake.detach()).sum().backward()
    optimizer.step()
    critic(fake).square().sum().backward()
    assert maker[0].weight.grad.isfinite().all()


def test_training_goes_on_after_the_weights_change_their_dtype():
    model = nn.Linear(64, 1, bias=False)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters(), 1.0))
    for dtype in (torch.float32, torch.bfloat16):
        before = model.to(dtype).weight.detach().clone()
        model.weight.grad = torch.ones_like(before)
        optimizer.step()
        assert_same(model.weight.detach(), before - 1)


def test_a_weight_with_a_mask_in_it_is_kept_from_the_fused_kernel():
    bias = nn.Parameter(torch.tensor([0.0, -math.inf]))
    optimizer = guarded.protect(torch.optim.AdamW([bias]))
    bias.grad = torch.ones(2)
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert not any("_fused_adamw_" in event.key for event in profile.key_averages())

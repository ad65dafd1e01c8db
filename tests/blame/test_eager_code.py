"""Faults that are born outside the graphs."""

import logging
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import compiled, fault_of, source_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import guarded

BACKEND = guarded.backend(inner="aot_eager")
GOOD, BAD = torch.ones(2, 4), torch.zeros(2, 4)
ACCUMULATION = 2


class Scale(nn.Module):
    def __init__(self, hazard):
        super().__init__()
        self.hazard, self.calls = hazard, 0
        self.register_buffer("seen", torch.zeros(()))

    @torch.compiler.disable
    def forward(self, h):
        self.calls += 1
        self.seen += random.random() + torch.rand(())
        return self.hazard(h)


def divide(h):
    size = h.abs().sum(1, keepdim=True)
    return h / size


def root(h):
    return h.abs().sqrt()


class Net(nn.Module):
    def __init__(self, hazard=divide, wrap=lambda module, h: module(h), loss=True):
        super().__init__()
        self.first, self.scale = nn.Linear(4, 4, bias=False), Scale(hazard)
        self.last, self.wrap, self.loss = nn.Linear(4, 4), wrap, loss

    def forward(self, x):
        h = self.last(self.wrap(self.scale, self.first(x)))
        return h.square().mean() if self.loss else h


def whole(model, **options):
    return compiled(model, **options)


def by_layers(model, **options):
    model.first, model.last = compiled(model.first, **options), compiled(model.last, **options)
    return model


def as_function(model, **options):
    return compiled(lambda x: model(x) * 2, **options)


def rows(fault, label):
    return [text for name, text in fault.details if name == label]


def train(call, x):
    call(x).mean().backward()


HAZARDS = pytest.mark.parametrize(
    ("hazard", "op", "source"),
    [(divide, "div", "return h / size"), (root, "sqrt", "return h.abs().sqrt()")],
)


@HAZARDS
@pytest.mark.parametrize("prepare", [whole, by_layers, as_function])
@pytest.mark.parametrize("loss", [True, False])
def test_one_bad_batch_is_blamed_exactly(hazard, op, source, prepare, loss, delivery):
    call = prepare(Net(hazard, loss=loss))
    train(call, GOOD)
    fault = fault_of(lambda: train(call, BAD))
    assert (fault.phase, fault.op, fault.module, fault.exact) == ("outside", op, "scale", True)
    assert source_of(fault) == source
    assert f"born in `{op}`" in str(fault)


@HAZARDS
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_changes_no_blame(hazard, op, source, reentrant):
    model = Net(hazard, lambda module, h: checkpoint(module, h, use_reentrant=reentrant))
    fault = fault_of(lambda: train(by_layers(model), BAD))
    assert (fault.op, fault.module, source_of(fault)) == (op, "scale", source)


def test_without_gradients(delivery):
    with torch.inference_mode():
        fault = fault_of(lambda: whole(Net(loss=False))(BAD))
    assert (fault.phase, fault.op, fault.module, fault.exact) == ("outside", "div", "scale", True)


def test_the_operands_are_shown_unless_random_numbers_went_before():
    def quiet(x):
        return torch.compiler.disable(divide)(x * 2).sum()

    fault = fault_of(lambda: compiled(quiet)(BAD))
    assert rows(fault, "inputs") == [
        "h: float32[2, 4], min 0, max 0, 8 zeros",
        "size: float32[2, 1], min 0, max 0, 2 zeros",
    ]
    assert rows(fault_of(lambda: train(whole(Net()), BAD)), "inputs") == []


@pytest.mark.parametrize("hazard", [divide, root])
def test_the_second_run_leaves_no_trace(hazard):
    def outcome(rerun):
        torch.manual_seed(0)
        random.seed(0)
        model, faults = Net(hazard), []
        model.first = nn.Sequential(model.first, nn.BatchNorm1d(4))
        train(whole(model, rerun=rerun, on_fault=faults.append), BAD)
        state = [*model.buffers(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return faults[0].exact, (model.scale.calls, random.random(), [str(v) for v in state])

    (exact, state), (guessed, untouched) = outcome(True), outcome(False)
    assert (exact, guessed) == (True, False)
    assert state == untouched


def test_the_second_run_starts_no_collective(tmp_path):
    def reduced(h):
        dist.all_reduce(count := torch.ones(()))
        counts.append(count)
        return divide(h)

    counts = []
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fault = fault_of(lambda: train(whole(Net(reduced)), BAD))
        assert (len(counts), fault.phase, fault.exact) == (1, "outside", False)
        wrapped = nn.parallel.DistributedDataParallel(whole(Net()))
        assert fault_of(lambda: train(wrapped, BAD)).exact
        wrapped.zero_grad()
        train(wrapped, GOOD)
    finally:
        dist.destroy_process_group()


def test_a_batch_that_was_overwritten_is_not_run_again():
    batch, call = BAD.clone(), whole(Net())
    with guarded.testing.held_back(1000):
        train(call, batch)
        batch.fill_(1)
        assert not fault_of(lambda: None).exact


@pytest.mark.parametrize("rerun", [True, False])
@pytest.mark.parametrize("layer", ["first", "last"])
def test_a_bad_weight_of_an_eager_layer_is_named(layer, rerun):
    model = Net(torch.tanh)
    other = "last" if layer == "first" else "first"
    setattr(model, other, compiled(getattr(model, other), rerun=rerun))
    getattr(model, layer).weight.data[0, 0] = torch.nan
    fault = fault_of(lambda: train(model, GOOD))
    assert (fault.phase, fault.tensor, fault.module) == ("parameter", f"{layer}.weight", layer)


def test_a_buffer_that_the_bad_batch_spoilt_is_not_taken_for_the_cause():
    def centre(h):
        model.scale.seen.add_(divide(h.detach()).mean())
        return h - model.scale.seen

    model = Net(centre)
    assert fault_of(lambda: train(whole(model), BAD)).op == "div"


def test_a_gradient_that_no_probe_sees_is_blamed_under_protect(delivery):
    class Gated(Net):
        def forward(self, x):
            return self.last(x).sum() + root(self.first(x)).sum()

    model = Gated()
    model.last = compiled(model.last)
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    train(model, BAD)
    optimizer.step()
    guarded.check()
    assert (optimizer.last_fault.op, optimizer.last_fault.exact) == ("sqrt", True)


def ratio_loss(now, old):
    ratio = (now - old).exp()
    kept = ratio.clamp(0.8, 1.2) + (now.abs() + 1).log()
    return kept.sum() / kept.numel()


def preference_loss(now, old):
    chance = torch.sigmoid(now + old)
    return -chance.log().mean()


LOSSES = pytest.mark.parametrize(
    ("loss", "op", "source"),
    [
        (ratio_loss, "exp", "ratio = (now - old).exp()"),
        (preference_loss, "log", "return -chance.log().mean()"),
    ],
)


@LOSSES
def test_a_probed_loss_outside_the_model(loss, op, source, delivery):
    policy = compiled(nn.Linear(4, 4))

    def step(old):
        guarded.probe_loss(loss(policy(GOOD), old)).backward()
        guarded.check()

    step(0.0)
    fault = fault_of(lambda: step(-200.0))
    assert (fault.phase, fault.op, source_of(fault), fault.exact) == ("outside", op, source, False)


def test_a_loss_in_the_loop_is_read_from_its_variables():
    out = compiled(nn.Linear(4, 4, bias=False))(BAD)
    weights = out.exp()
    distance = out.square().sum().sqrt()
    loss = weights.mean() + distance
    fault = fault_of(loss.backward)
    assert (fault.op, source_of(fault)) == ("sqrt", "distance = out.square().sum().sqrt()")


def normalised(now, rewards):
    advantage = (rewards - rewards.mean()) / rewards.std()
    return (now * advantage).sum()


@pytest.mark.parametrize(
    ("loss", "bad", "op", "source"),
    [
        (normalised, GOOD, "div", "advantage = (rewards - rewards.mean()) / rewards.std()"),
        (ratio_loss, GOOD * -200, "exp", "ratio = (now - old).exp()"),
    ],
)
def test_code_whose_step_is_gone_is_watched_for_a_while(loss, bad, op, source, caplog):
    model = nn.Linear(4, 4)
    policy, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters()))
    faults, frames = [], torch._dynamo.utils.counters["stats"]
    caplog.set_level(logging.ERROR)
    with guarded.testing.held_back(1) as clock:
        for step in range(16):
            optimizer.zero_grad()
            loss(policy(GOOD), bad if step in (1, 5) else torch.randn(2, 4)).backward()
            optimizer.step()
            clock.tick()
            faults.append(optimizer.last_fault)
            graphs = frames["unique_graphs"] if step == 0 else graphs  # noqa: F821
    first, second = dict.fromkeys(filter(None, faults))
    assert (first.step, first.phase, first.exact) == (1, "outside", False)
    assert "watched in the next" in str(first)
    assert (second.step, second.phase, second.op, source_of(second)) == (5, "outside", op, source)
    assert frames["unique_graphs"] == graphs
    assert not torch.overrides.has_torch_function((GOOD,))


def test_a_loss_with_no_telling_node_gets_the_line_of_its_first_bad_variable():
    scores = compiled(nn.Linear(4, 4))(GOOD)
    masked = scores.masked_fill(torch.eye(2, 4, dtype=torch.bool), -torch.inf).detach().clamp(max=0)
    advantage = (GOOD - GOOD.mean()) / GOOD.std()
    loss = (scores * advantage).sum() + masked.max()
    fault = fault_of(loss.backward)
    assert (fault.phase, fault.exact) == ("outside", False)
    assert source_of(fault) == "advantage = (GOOD - GOOD.mean()) / GOOD.std()"


def test_a_late_verdict_gets_the_line_of_the_loss():
    model = nn.Linear(4, 4)
    policy, optimizer = compiled(model), guarded.protect(torch.optim.SGD(model.parameters()))
    with guarded.testing.held_back(1) as clock:
        for step in range(4):
            optimizer.zero_grad()
            loss = normalised(policy(GOOD), GOOD if step == 1 else torch.randn(2, 4))
            guarded.probe_loss(loss).backward()
            optimizer.step()
            clock.tick()
    assert source_of(optimizer.last_fault).startswith("loss = normalised(")


@torch.no_grad()
def sample(model, latents, variances):
    for variance in variances:
        noise = model(latents)
        latents = (latents - noise) / torch.tensor(variance).sqrt()
    return latents


@pytest.mark.parametrize(("variance", "op"), [(-1.0, "sqrt"), (0.0, "div")])
def test_a_sampler_gets_its_line_and_in_the_next_run_its_operator(variance, op):
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.bias, 10)  # so that a division by 0 leaves only -inf, like a mask
    model = compiled(layer)
    first, second = (fault_of(lambda: sample(model, GOOD, [1.0, variance, 1.0])) for _ in range(2))
    for fault in (first, second):
        assert (fault.phase, source_of(fault)[:27]) == ("outside", "latents = (latents - noise)")
    assert (first.op, first.exact, second.op, second.exact) == (None, False, op, True)


def test_what_a_sampler_was_given_is_an_input():
    fault = fault_of(lambda: sample(compiled(nn.Linear(4, 4)), GOOD * torch.nan, [1.0, 1.0]))
    assert fault.phase == "input"


@torch.no_grad()
def test_bad_data_that_joins_a_loop_is_an_input():
    model, state = compiled(nn.Linear(4, 4)), GOOD

    def stream(state):
        for frame in (GOOD, GOOD * torch.nan):
            joined = state + frame
            state = model(joined)

    assert fault_of(lambda: stream(state)).phase == "input"


def test_a_graph_keeps_its_fault_when_only_an_eager_backward_shows_it():
    @torch.compiler.disable
    def first_row(h):
        return checkpoint(lambda h: h / h.norm(dim=1, keepdim=True), h, use_reentrant=True)[0]

    class Model(nn.Linear):
        def forward(self, x):
            logged = (x * self.weight[0].abs()).log()
            return first_row(logged).mean()

    fault = fault_of(lambda: compiled(Model(4, 1))(torch.cat([GOOD, BAD])).backward())
    assert (fault.phase, fault.op) == ("forward", "log")


@HAZARDS
def test_its_file_replays(hazard, op, source, tmp_path):
    fault_of(lambda: train(whole(Net(hazard), fault_dir=tmp_path), BAD))
    saved = guarded.load_fault(next(tmp_path.iterdir()))
    assert saved.replay().op == op
    assert not any(value.any() for value in saved.inputs().values())


@pytest.mark.parametrize("as_buffer", [False, True])
def test_bad_state_of_a_loss_module_is_named(as_buffer):
    bad = torch.tensor([1.0, torch.nan])
    criterion = nn.CrossEntropyLoss(bad) if as_buffer else nn.PReLU(1, torch.nan)
    scores = -compiled(nn.Linear(4, 2))(GOOD).abs()
    loss = criterion(scores, torch.tensor([0, 1])) if as_buffer else criterion(scores).sum()
    fault = fault_of(loss.backward)
    assert (fault.phase, fault.tensor, fault.exact) == ("parameter", "weight", False)


def test_a_bad_weight_before_the_model_is_named_without_gradients_too():
    table = nn.Embedding.from_pretrained(torch.full((2, 4), torch.nan))
    with torch.no_grad():
        fault = fault_of(lambda: compiled(nn.Linear(4, 1))(table(torch.tensor([1]))))
    assert "`weight` in Embedding is not finite" in str(fault)


def test_a_gradient_penalty_that_no_probe_sees_is_watched_once_it_repeats():
    critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    nn.init.zeros_(critic[2].weight)
    call, optimizer = compiled(critic), guarded.protect(torch.optim.SGD(critic.parameters()))
    for _ in range(4):
        optimizer.zero_grad()
        mixed = GOOD.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        lengths = slopes.square().sum(1).sqrt()
        (call(GOOD).mean() + lengths.mean()).backward()
        optimizer.step()
    assert source_of(optimizer.last_fault) == "lengths = slopes.square().sum(1).sqrt()"


def test_a_schedule_that_counts_calls_is_set_back_for_the_second_run():
    def anneal(h):
        return divide(h * torch.tensor(2.5 - model.scale.calls).log())

    call = whole(model := Net(anneal))
    train(call, GOOD)
    fault = fault_of(lambda: train(call, BAD))
    assert (fault.op, fault.exact, model.scale.calls) == ("div", False, 2)


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_that_a_module_holds_is_put_back(make):
    model, twin = Net(lambda h: divide(h * model.scale.stream.random())), make(0)
    model.scale.stream = make(0)
    fault = fault_of(lambda: train(whole(model), BAD))
    assert (fault.op, fault.exact, rows(fault, "inputs")) == ("div", False, [])
    assert model.scale.stream.random() == [twin.random(), twin.random()][1]


def advantage_loss(logits, is_bad):
    reward = torch.tensor([1.0, 1.0 + (not is_bad)])
    advantage = (reward - reward.mean()) / reward.std()  # at fault
    chosen = logits.log_softmax(-1)[:, 0]
    return -((chosen - chosen.detach()).exp() * advantage).mean()


def preference_loss(logits, is_bad):
    chosen = logits.log_softmax(-1)
    margin = chosen[:, 0] - chosen[:, 1] - 5000.0 * is_bad
    return -torch.log(torch.sigmoid(margin)).mean()  # at fault


def masked_loss(logits, is_bad):
    mask = torch.tensor([[1.0], [float(not is_bad)]])
    mean = ((logits * mask).sum(-1) / mask.sum(-1)).mean()  # at fault
    return mean + logits.square().mean() / 3 + logits.sum() / ACCUMULATION


@pytest.mark.parametrize("loss_of", [advantage_loss, preference_loss, masked_loss])
def test_one_bad_batch_in_a_loss_of_the_users_loop_has_its_line_first(loss_of):
    faults = []
    policy = compiled(nn.Linear(4, 3), on_fault=faults.append)
    for is_bad in (False, True):
        loss = loss_of(policy(GOOD), is_bad)
        loss.backward()
    assert source_of(faults[0]).endswith("# at fault")


def test_a_bad_weight_of_an_eager_teacher_is_named():
    student, teacher = compiled(nn.Linear(4, 3)), nn.Linear(4, 3)
    with torch.no_grad():
        teacher.weight[0, 0] = torch.nan
        target = teacher(GOOD)
    fault = fault_of(lambda: (student(GOOD) - target).square().mean().backward())
    assert (fault.phase, fault.tensor) == ("parameter", "weight")


def test_an_index_that_wraps_around_costs_no_line():
    def in_turn(h):
        model.scale.turn = (model.scale.turn + 1) % 2 + [0, 0][model.scale.turn]
        return divide(h)

    model = Net(in_turn)
    model.scale.turn = 0
    assert source_of(fault_of(lambda: train(whole(model), BAD))) == "return h / size"

"""Faults that are born outside the graphs."""

import concurrent.futures
import math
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


class Scale(nn.Module):
    counts = True

    def __init__(self, hazard):
        super().__init__()
        self.hazard, self.calls = hazard, 0
        self.register_buffer("seen", torch.zeros(()))

    @torch.compiler.disable
    def forward(self, h):
        self.calls += self.counts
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


def without_a_counter(hazard):
    model = Net(hazard)
    model.scale.counts = False  # or its call would be tried with two counts
    return model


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
        "operand 1: float32[2, 4], min 0, max 0, 8 zeros",
        "operand 2: float32[2, 1], min 0, max 0, 2 zeros",
    ]
    assert rows(fault_of(lambda: train(whole(Net()), BAD)), "inputs") == []


@pytest.mark.parametrize("hazard", [divide, root])
def test_the_second_run_leaves_tensors_and_attributes_as_they_were(hazard):
    def outcome(rerun):
        torch.manual_seed(0)
        random.seed(0)
        model, faults = Net(hazard), []
        model.first = nn.Sequential(model.first, nn.BatchNorm1d(4))
        train(whole(model, rerun=rerun, on_fault=faults.append), BAD)
        state = [*model.buffers(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return faults[0].exact, (model.scale.calls, [str(v) for v in state])

    (exact, state), (unplaced, untouched) = outcome(True), outcome(False)
    assert (exact, unplaced) == (True, False)
    assert state == untouched


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, 2),
        ({"rerun": False}, 1),
        ({"on_fault": "warn"}, 1),
        ({"on_fault": "warn", "rerun": True}, 2),
    ],
)
def test_code_runs_again_only_before_a_raise_or_on_request(options, runs, recwarn):
    def counted(h):
        next(items)
        return divide(h)

    items, call = iter(range(9)), whole(without_a_counter(counted), **options)
    if "on_fault" in options:
        train(call, BAD)
        report = str(recwarn.pop(RuntimeWarning).message)
    else:
        report = str(fault_of(lambda: train(call, BAD)))
    assert next(items) == runs
    assert ("ran the call again" in report) == ("source" in report) == (runs == 2)


def test_a_protected_run_makes_each_call_once(delivery):
    def counted(h):
        next(items)
        return divide(h)

    items, model = iter(range(9)), Net(counted)
    call, optimizer = whole(model), guarded.protect(torch.optim.SGD(model.parameters()))
    for batch in (GOOD, BAD, GOOD):
        optimizer.zero_grad()
        train(call, batch)
        optimizer.step()
    guarded.check()
    assert (next(items), optimizer.stats.skipped, optimizer.last_fault.line) == (3, 1, None)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_no_other_thread_draws_a_number_twice(draw):
    def beside_a_loader(h):
        drawn.append(loader.submit(draw).result())
        return divide(h)

    drawn, call = [], whole(without_a_counter(beside_a_loader), rerun=True, on_fault=lambda _: None)
    with concurrent.futures.ThreadPoolExecutor(1) as loader:
        for batch in (GOOD, BAD, GOOD, GOOD):
            train(call, batch)
    assert len(set(drawn)) == len(drawn) == 5


@pytest.mark.parametrize(
    "keep", [lambda h: torch.rand(h.shape) > 0.5, lambda h: nn.functional.dropout(h * 0 + 1)]
)
def test_the_second_run_draws_the_numbers_of_the_first(keep):
    @torch.compiler.disable
    def masked_mean(h):
        masks.append(keep(h.detach()))
        return h / masks[-1]

    masks = []
    fault_of(lambda: compiled(lambda x: masked_mean(x * 2).sum())(torch.zeros(64)))
    assert torch.equal(*masks)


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
    model.last = compiled(model.last, rerun=True)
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


@pytest.mark.parametrize(("loss", "op"), [(ratio_loss, "exp"), (preference_loss, "log")])
def test_the_nodes_of_a_probed_loss_give_its_operator_and_no_line(loss, op, delivery):
    policy = compiled(nn.Linear(4, 4))

    def step(old):
        guarded.probe_loss(loss(policy(GOOD), old)).backward()
        guarded.check()

    step(0.0)
    fault = fault_of(lambda: step(-200.0))
    assert (fault.phase, fault.op, fault.line, fault.exact) == ("outside", op, None, False)


@pytest.mark.parametrize("probe", [guarded.probe_loss, lambda loss: loss])
def test_a_first_report_names_nothing_that_the_nodes_do_not_show(probe, delivery):
    scores = compiled(nn.Linear(4, 4))(GOOD)
    advantage = (GOOD - GOOD.mean()) / GOOD.std()  # leaves no node
    loss = (scores.exp() * advantage).sum() + (scores.abs() ** 1.5).sum() / 3
    fault = fault_of(lambda: probe(loss).backward())
    assert (fault.phase, fault.op, fault.module, fault.exact) == ("outside", None, None, False)
    assert (fault.file, fault.line, fault.suspects, rows(fault, "why")) == (None, None, (), [])
    assert "guarded.detect_anomaly()" in str(fault)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.head = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 1)

    @torch.compiler.disable
    def last_state(self, frames):
        return self.read(frames)[0][:, -1]

    def forward(self, frames, labels):
        error = self.head(self.last_state(frames)) - labels.nan_to_num()
        return error.square().mean()


@pytest.mark.parametrize("rerun", [None, False])
def test_a_nan_in_the_data_of_an_eager_layer_is_an_input(rerun, delivery):
    frames, labels, faults = torch.ones(3, 2, 4), torch.full((3, 1), torch.nan), []
    frames[1, 0, 2] = torch.nan
    whole(Recurrent(), rerun=rerun, on_fault=faults.append)(frames, labels).backward()
    guarded.check()
    assert (faults[0].phase, faults[0].tensor, faults[0].line) == ("input", "frames", None)
    assert "ran the call again" not in str(faults[0])


def test_labels_that_only_a_graph_takes_are_not_blamed_for_eager_code():
    class Labelled(Net):
        def forward(self, x, labels):
            h = self.scale(self.first(x))
            return (h - labels.nan_to_num()).sum()

    call = whole(Labelled(), rerun=False)
    assert fault_of(lambda: call(BAD, GOOD * torch.nan).backward()).phase == "outside"


@pytest.mark.filterwarnings("ignore:guarded. a compiled function ran eagerly")
def test_a_nan_in_the_data_of_a_model_with_no_graph_is_an_input(delivery):
    model, frames = nn.GRU(4, 4), torch.ones(3, 2, 4)
    call, optimizer = whole(model), guarded.protect(torch.optim.SGD(model.parameters()))
    for batch in (frames, frames * torch.nan, frames):
        optimizer.zero_grad()
        guarded.probe_loss(call(batch)[0].sum()).backward()
        optimizer.step()
    guarded.check()
    assert (optimizer.last_fault.step, optimizer.last_fault.phase) == (1, "input")


@torch.no_grad()
def sample(model, latents, variances):
    for variance in variances:
        noise = model(latents)
        latents = (latents - noise) / torch.tensor(variance).sqrt()
    return latents


@pytest.mark.parametrize(("variance", "op"), [(-1.0, "sqrt"), (0.0, "div")])
def test_a_sampler_gets_its_operator_and_line_in_the_next_run(variance, op, delivery):
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.bias, 10)  # so that a division by 0 leaves only -inf, like a mask
    model = compiled(layer)
    first, second = (fault_of(lambda: sample(model, GOOD, [1.0, variance, 1.0])) for _ in range(2))
    assert first.phase == "input"
    assert (second.phase, second.op, second.exact) == ("outside", op, True)
    assert source_of(second).startswith("latents = (latents - noise)")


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

    assert [fault_of(lambda: stream(state)).phase for _ in range(2)] == ["input", "input"]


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


def test_a_bad_weight_behind_a_probed_loss_is_named():
    criterion = nn.PReLU(1, torch.nan)
    loss = criterion(-compiled(nn.Linear(4, 2))(GOOD).abs()).sum()
    fault = fault_of(lambda: guarded.probe_loss(loss).backward())
    assert (fault.phase, fault.tensor) == ("parameter", "a tensor of shape [1]")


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


def test_an_index_that_wraps_around_costs_no_line():
    def in_turn(h):
        model.scale.turn = (model.scale.turn + 1) % 2 + [0, 0][model.scale.turn]
        return divide(h)

    model = Net(in_turn)
    model.scale.turn = 0
    assert source_of(fault_of(lambda: train(whole(model), BAD))) == "return h / size"


def test_a_schedule_that_counts_calls_is_set_back_for_the_second_run():
    def anneal(h):
        return divide(h * torch.tensor(2.5 - model.scale.calls).log())

    call = whole(model := Net(anneal))
    train(call, GOOD)
    fault = fault_of(lambda: train(call, BAD))
    assert (fault.op, fault.exact, model.scale.calls) == ("div", False, 2)


def test_an_inf_is_not_blamed_on_a_nan_in_another_registered_model():
    guarded.register(other := nn.Linear(2, 2))
    other.bias.data.fill_(math.nan)
    model = compiled(nn.Linear(2, 1), rerun=False)
    fault = fault_of(lambda: guarded.probe_loss(model(torch.ones(2)).sum() + math.inf).backward())
    assert (fault.kind, fault.tensor) == ("inf", "loss")

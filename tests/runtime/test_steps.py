"""Without `protect`, too, a fault has the step and the micro-batch of the user's loop."""

import gc

import pytest
import torch
from support import compiled
from torch import nn

import guarded


def numbers(bad, *, make=torch.optim.AdamW, to_none=True, whole=False):
    model, faults = nn.Linear(4, 1), []
    optimizer = make(model.parameters(), lr=0.1)

    def loss(x):
        return model(x).square().mean()

    def step(x):
        loss(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    forward, step = (compiled(f, on_fault=faults.append) for f in (loss, step))
    for number in range(5):
        batches = {k: torch.full((2, 4), torch.nan if (number, k) == bad else 1.0) for k in "e012"}
        with torch.no_grad():
            forward(batches["e"])
        for micro in "0" if whole else "012":
            step(batches[micro]) if whole else forward(batches[micro]).backward()
        if not whole:
            optimizer.step()
            optimizer.zero_grad(set_to_none=to_none)
    guarded.check()
    return faults[0].step, faults[0].microbatch


@pytest.mark.parametrize(
    ("bad", "wanted"), [((3, "2"), (3, 2)), ((0, "1"), (0, 1)), ((2, "e"), (2, 0))]
)
@pytest.mark.parametrize("to_none", [True, False])
def test_with_accumulation_and_evaluation(bad, wanted, to_none, delivery):
    assert numbers(bad, to_none=to_none) == wanted


@pytest.mark.parametrize("to_none", [True, False])
def test_with_a_fused_optimizer_and_a_frozen_heap(to_none):
    def make(parameters, lr):
        optimizer = torch.optim.AdamW(parameters, lr, fused=True)
        gc.freeze()
        return optimizer

    try:
        assert numbers((3, "1"), make=make, to_none=to_none) == (3, 1)
    finally:
        gc.unfreeze()


def test_with_a_compiled_optimizer():
    def make(parameters, lr):
        optimizer = torch.optim.SGD(parameters, lr)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    assert numbers((3, "1"), make=make) == (3, 1)


def test_each_of_two_optimizers_has_its_own_count(delivery):
    faults, maker, critic = [], nn.Linear(4, 4), nn.Linear(4, 1)
    of_maker, of_critic = (torch.optim.SGD(m.parameters()) for m in (maker, critic))
    make, judge = (compiled(m, on_fault=faults.append) for m in (maker, critic))
    for step in range(8):
        of_critic.zero_grad()
        judge(torch.full((2, 4), torch.nan if step == 7 else 1.0)).mean().backward()
        of_critic.step()
        if step % 3 == 0:
            of_maker.zero_grad()
            judge(make(torch.ones(2, 4))).mean().backward()
            of_maker.step()
    guarded.check()
    assert (faults[0].step, faults[0].microbatch) == (7, 0)


@pytest.mark.parametrize("protected", [False, True])
def test_with_a_whole_step_in_one_function(protected):
    if protected:
        model = nn.Linear(4, 1)
        optimizer = guarded.protect(torch.optim.SGD(model.parameters()))

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = compiled(step)
        for number in range(5):
            step(torch.full((2, 4), torch.nan if number == 3 else 1.0))
        assert (optimizer.last_fault.step, optimizer.last_fault.microbatch) == (3, 0)
    else:
        assert numbers((3, "0"), make=torch.optim.SGD, whole=True) == (3, 0)


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("after", [0, 3])
def test_an_evaluation_goes_on_counting_after_a_resume(before, after, delivery):
    model, faults = nn.Linear(4, 1), []
    optimizer = guarded.protect(torch.optim.SGD(model.parameters()))
    forward = compiled(model, on_fault=faults.append)

    def train(steps):
        for _ in range(steps):
            forward(torch.ones(2, 4)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(before)
    state = optimizer.state_dict()
    optimizer.load_state_dict({**state, "guarded": {**state["guarded"], "steps": 100}})
    train(after)
    with torch.no_grad():
        forward(torch.ones(2, 4))
        forward(torch.full((2, 4), torch.nan))
    train(1)
    guarded.check()
    assert [fault.step for fault in faults] == [100 + after]


def test_a_teacher_has_the_numbers_of_its_student(delivery):
    faults, student = [], nn.Linear(4, 1)
    teacher, forward = (compiled(m, on_fault=faults.append) for m in (nn.Linear(4, 1), student))
    optimizer = torch.optim.AdamW(student.parameters())
    for step in range(4):
        for microbatch in range(2):
            with torch.no_grad():
                teacher(torch.full((2, 4), torch.nan if (step, microbatch) == (3, 1) else 1.0))
            forward(torch.ones(2, 4)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    guarded.check()
    assert [(fault.step, fault.microbatch) for fault in faults] == [(3, 1)]


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("bad", [(2,), (1, 2), (3,)])
def test_a_protected_step_counts_though_it_leaves_no_trace(bad, make, to_none, delivery):
    """Neither a fused kernel nor a skip marks the weights, and the gradients are cleared late."""
    faults, student = [], nn.Linear(4, 1)
    teacher, forward = compiled(nn.Linear(4, 1), on_fault=faults.append), compiled(student)
    optimizer = guarded.protect(make(student.parameters()))
    for step in range(4):
        x = torch.full((2, 4), torch.nan if step in bad else 1.0)
        with torch.no_grad():
            target = teacher(x)
        optimizer.zero_grad(set_to_none=to_none)
        (forward(x) - target).square().mean().backward()
        optimizer.step()
    guarded.check()
    assert [(fault.step, fault.microbatch) for fault in faults] == [(step, 0) for step in bad]
    assert optimizer.stats.skipped == len(bad)


def test_a_registered_model_that_has_resumed_lends_its_count_to_no_other():
    guarded.register(other := nn.Linear(1, 1))
    optimizer = guarded.protect(torch.optim.SGD(other.parameters()))
    state = optimizer.state_dict()
    optimizer.load_state_dict({**state, "guarded": {**state["guarded"], "steps": 100}})
    assert numbers((3, "1")) == (3, 1)


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def test_a_step_that_calls_its_parents_counts_once(delivery):
    torch.optim.AdamW(nn.Linear(1, 1).parameters())  # now torch runs its hooks around both
    assert numbers((3, "2"), make=Subclass) == (3, 2)


def test_a_frozen_block_is_part_of_its_micro_batch(delivery):
    faults, blocks = [], [nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)]
    model = nn.Sequential(*(compiled(block, on_fault=faults.append) for block in blocks))
    optimizer = torch.optim.SGD(blocks[1].parameters())
    for value in (1.0, 1.0, torch.nan):
        model(torch.full((2, 4), value)).sum().backward()
    optimizer.step()
    guarded.check()
    assert (faults[0].step, faults[0].microbatch) == (0, 2)

"""The loop for accelerate in docs/trainers.md, run as it stands."""

import pytest
import torch
from support import code_of

import guarded

accelerate = pytest.importorskip("accelerate")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_the_documented_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    loop = {"__name__": "loop"}
    exec(code_of("trainers.md", __file__), loop)

    torch.manual_seed(0)
    torch.randn(32, 5)
    reference = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(reference.parameters())
    for rows in loop["rows"].split(4):
        if rows.isfinite().all():
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(reference(rows[:, :4]), rows[:, 4:]).backward()
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            optimizer.step()
    torch.testing.assert_close(loop["model"].state_dict(), reference.state_dict())

    fault = loop["protected"].last_fault
    assert (fault.phase, fault.step, fault.microbatch) == ("input", 3, 0)
    board = events.EventAccumulator(str(tmp_path / "runs" / "demo")).Reload()
    assert [event.value for event in board.Scalars("skipped")] == [0] * 3 + [1] * 5

    accelerator, model = type(loop["accelerator"])(), torch.nn.Linear(4, 1)
    protected = guarded.protect(torch.optim.AdamW(model.parameters()))
    accelerator.prepare(model, protected)
    accelerator.load_state("checkpoint")
    assert (protected.stats.steps, protected.stats.skipped) == (8, 1)


@pytest.mark.parametrize("protects_first", [True, False])
def test_it_may_be_protected_before_or_after_prepare(protects_first):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    if protects_first:
        protected = guarded.protect(optimizer, 1.0)
        model, optimizer = accelerator.prepare(model, protected)
    else:
        model, optimizer = accelerator.prepare(model, optimizer)
        protected = optimizer = guarded.protect(optimizer, 1.0)
    for x in ([30.0, 0.0], [0.0, 40.0], [torch.nan, 0.0], [1.0, 1.0]):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.tensor(x)).sum())
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.weight.data, torch.tensor([[-0.6, -0.8]]))
    assert (protected.stats.steps, optimizer.state_dict()["guarded"]["skipped"]) == (2, 1)

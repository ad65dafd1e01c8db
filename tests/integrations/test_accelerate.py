"""The loop of docs/accelerate.md, run as it stands."""

import re
from pathlib import Path

import pytest
import torch

import guarded

pytest.importorskip("accelerate")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

PAGE = Path(__file__).parents[2] / "docs" / "accelerate.md"


def test_the_documented_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    loop = {"__name__": "loop"}
    exec(code, loop)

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
    assert [event.value for event in board.Scalars("skipped_steps")] == [0] * 3 + [1] * 5

    accelerator, model = type(loop["accelerator"])(), torch.nn.Linear(4, 1)
    protected = guarded.protect(torch.optim.AdamW(model.parameters()))
    accelerator.prepare(model, protected)
    accelerator.load_state("checkpoint")
    assert (protected.stats.steps, protected.stats.skipped) == (8, 1)

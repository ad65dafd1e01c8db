"""What release 0.1.0 wrote still opens.

Its model took three steps on `batch()`, of which the second was NaN and was skipped.
"""

import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import fault_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import guarded

FOLDER = Path(__file__).parent / "0.1.0"


def batch():
    return torch.arange(8.0).view(4, 2)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    return model, guarded.protect(torch.optim.AdamW(model.parameters(), 0.1), 1.0, model=model)


def assert_resumes(model, optimizer, counts=(5, 2)):
    """It goes on as it would have from the plain state, and still skips."""
    saved = torch.load(FOLDER / "state.pt")
    twin = build()[0]
    twin.load_state_dict(saved["model"])
    bare = torch.optim.AdamW(twin.parameters())
    bare.load_state_dict(saved["optimizer"])
    for scale in (math.nan, 1.0):
        optimizer.zero_grad()
        model(batch() * scale).square().sum().backward()
        optimizer.step()
    guarded.check()
    twin(batch()).square().sum().backward()
    nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    bare.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert (optimizer.stats.steps, optimizer.stats.skipped) == counts


def test_pickled_objects():
    saved = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert (saved["stats"].steps, saved["stats"].skipped) == (3, 1)
    assert saved["backend"] == guarded.backend(
        inner="aot_eager", level="ops", ignore="teacher", on_fault="raise"
    )
    assert_resumes(saved["model"], saved["optimizer"])
    with torch.no_grad(), pytest.warns(RuntimeWarning, match=r"the model itself \(Linear\)"):
        saved["model"][2](batch() * math.nan)  # it was watched with on_fault="warn"
    assert (
        fault_of(lambda: torch.compile(torch.log, backend=saved["backend"])(-batch())).op == "log"
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_that_was_saved_whole_runs_and_loses_its_hooks_when_it_is_protected():
    model = pickle.loads((FOLDER / "model.pickle").read_bytes())
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(torch.jit.script(model)(batch()), model(batch()))
    guarded.protect(torch.optim.SGD(model.parameters()), model=model)
    assert b"guarded" not in pickle.dumps(model)


def test_a_history_of_spikes():
    """It was saved after 43 steps with a norm of 1."""
    optimizer = pickle.loads((FOLDER / "spikes.pickle").read_bytes())
    (weight,) = optimizer.param_groups[0]["params"]
    for norm in (50.0, *[1.0] * 20, 50.0):
        weight.grad = torch.tensor([norm])
        optimizer.step()
    assert (optimizer.stats.steps, optimizer.stats.skipped) == (65, 2)


def test_a_state_dict():
    model, optimizer = build()
    saved = torch.load(FOLDER / "state.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_resumes(model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("whole", [False, True])
def test_a_distributed_checkpoint(whole):
    model, optimizer = build()
    weights, state = get_state_dict(model, optimizer)
    wanted = {"model": weights, "optimizer": state, "whole": optimizer.state_dict()}
    dcp.load(wanted, checkpoint_id=FOLDER / "distributed")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    if whole:
        optimizer.load_state_dict(wanted["whole"])
    assert_resumes(model, optimizer, (5, 2) if whole else (4, 1))


def test_a_pickled_error():
    error = pickle.loads((FOLDER / "error.pickle").read_bytes())
    assert (error.fault.phase, error.fault.op) == ("backward", "sqrt")
    assert "born in the backward pass of `sqrt`" in str(error)
    assert error.fault.to_dict()["exact"]


@pytest.mark.parametrize("name", ["behind_eager_code", "eager_loss"])
def test_a_fault_file_replays_to_the_report_that_it_holds(name):
    saved = guarded.load_fault(FOLDER / f"{name}.guarded")
    assert saved.fault.op == "sqrt"
    assert saved.replay() == saved.fault

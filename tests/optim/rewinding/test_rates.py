"""The lowered learning rate: hidden from the user's groups, and carried through checkpoints."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from rewound import Run, assert_same
from torch.distributed.checkpoint import state_dict as helpers

import guarded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("steps_in_a_hook", [False, True])
def test_the_factor_multiplies_whatever_a_scheduler_sets(late, kind, steps_in_a_hook):
    runs = [late(make=lambda weights, rate=rate: kind(weights, rate)) for rate in (2**-5, 2**-7)]
    runs[0].optimizer.rate_factor = 0.25
    for run in runs:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        if steps_in_a_hook:
            run.bare.register_step_post_hook(lambda *_, step=scheduler.step: step())
        run.steps(4, None if steps_in_a_hook else scheduler.step)
    assert_same(runs[0].state(), runs[1].state())
    assert runs[0].bare.param_groups[0]["lr"] == 2**-9


def test_a_rate_that_has_risen_is_held_and_is_free_again_when_it_falls(late):
    run = late().steps(80)
    run.bare.param_groups[0]["lr"] = 20.0
    run.steps(100)
    assert run.optimizer.rate_factor == pytest.approx(0.001)
    assert run.level() < 0.15
    run.bare.param_groups[0]["lr"] = 0.01
    assert run.optimizer.rate_factor == 1


@pytest.fixture
def lowered(late):
    run = late().steps(60).spoil().until_a_rewind().steps(6).spoil().until_a_rewind().steps(6)
    assert (run.optimizer.stats.rewinds, run.optimizer.rate_factor) == (2, 0.25)
    return run


def by_torch_save(source, target, folder):
    torch.save(source.optimizer.state_dict(), file := io.BytesIO())
    target.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_distributed_checkpoint(source, target, folder):
    target.steps(1)
    dcp.save({"optimizer": source.optimizer}, checkpoint_id=folder)
    dcp.load({"optimizer": target.optimizer}, checkpoint_id=folder)


def by_its_helpers(source, target, folder):
    saved, state = (
        helpers.get_optimizer_state_dict(r.model, r.optimizer) for r in (source, target)
    )
    dcp.save({"optimizer": saved}, checkpoint_id=folder)
    dcp.load({"optimizer": state}, checkpoint_id=folder)
    helpers.set_optimizer_state_dict(target.model, target.optimizer, state)


WAYS = [by_torch_save, by_distributed_checkpoint, by_its_helpers]


@pytest.mark.parametrize("resume", WAYS)
def test_the_factor_survives_a_resume(lowered, late, resume, tmp_path):
    resume(lowered, resumed := late(), tmp_path)
    assert (resumed.optimizer.stats.rewinds, resumed.optimizer.rate_factor) == (2, 0.25)
    assert resumed.bare.param_groups[0].keys() == late().bare.param_groups[0].keys()


@pytest.mark.parametrize("resume", WAYS)
def test_a_checkpoint_from_a_run_without_rewind_loads(lowered, late, resume, tmp_path):
    plain = late(rewind=False).steps(3)
    for index, target in enumerate((late(), lowered)):
        resume(plain, target, tmp_path / str(index))
        assert_same(target.state()[1], plain.state()[1])
        assert target.optimizer.rate_factor == 1


def test_the_counts_of_the_first_release_load():
    counts = json.loads((Path(__file__).parents[1] / "state_v1.json").read_text())["guarded"]
    run = Run()
    run.optimizer.load_state_dict({**run.bare.state_dict(), "guarded": counts})
    assert (run.optimizer.stats.steps, run.optimizer.stats.rewinds) == (counts["steps"], 0)


def test_a_copy_keeps_the_factor(lowered):
    assert copy.deepcopy(lowered.optimizer).rate_factor == 0.25


def test_a_resume_without_rewind_says_that_the_rate_is_full_again(lowered, late):
    with pytest.warns(RuntimeWarning, match="full rate"):
        by_torch_save(lowered, late(rewind=False), None)


def test_a_damaged_factor_is_refused_before_anything_is_loaded(lowered, late):
    state, target = lowered.optimizer.state_dict(), late()
    state["param_groups"][0]["guarded_rewinds"] = [2, -1.0, 1.0]
    with pytest.raises(ValueError, match="damaged"):
        target.optimizer.load_state_dict(state)
    assert not target.bare.state


def test_the_factor_can_be_set_only_to_what_makes_sense(late):
    with pytest.raises(ValueError, match="above 0"):
        late().optimizer.rate_factor = 0
    with pytest.raises(ValueError, match="only with rewind"):
        late(rewind=False).optimizer.rate_factor = 0.5
    guarded.check()

"""What sets a rewind off, what its test decides, and when a run is given up."""

import json
import math
import pickle
import re

import pytest
import torch
from rewound import Run, assert_same, headlines
from support import compiled

import guarded
from guarded.files.runlog.writing import flush_all
from guarded.testing import held_back


def steps_in(headline):
    return [int(number) for number in re.findall(r"step (\d+)", headline)]


@pytest.mark.parametrize("lag", [None, 2])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [(Run.flip, "the loss has diverged"), (Run.spoil, "a weight or its optimizer state")],
)
def test_damaged_weights_go_back_bit_for_bit_and_are_tested(damage, reason, lag, caplog):
    with held_back(lag) if lag else torch.enable_grad() as clock:
        run = damage(Run(clock and clock.tick).steps(80))
        addresses = [p.data_ptr() for p in run.model.parameters()]
        run.steps(60)
        guarded.check()
    [headline] = headlines(caplog)
    step, to = steps_in(headline)
    assert reason in headline
    assert 61 <= to <= 80 < step <= 100
    for tested in range(step, step + 5):
        assert_same(run.history[tested], run.history[to])
    assert not torch.equal(run.history[step + 5][0]["head.bias"], run.history[to][0]["head.bias"])
    assert [p.data_ptr() for p in run.model.parameters()] == addresses
    assert run.level() < 0.2
    assert (run.optimizer.stats.rewinds, run.optimizer.stats.steps) == (1, 140)
    assert run.optimizer.metrics()["rate_factor"] == 1
    assert "moved    `head`: its weight_norm" in caplog.text.partition("Rewound")[2]


def test_a_compiled_model_goes_on_without_a_recompile(late):
    run = late(wrap=lambda model: compiled(model, "inductor")).steps(60).flip()
    with torch.compiler.set_stance("fail_on_recompile"):
        run.steps(50)
    assert (run.optimizer.stats.rewinds, run.level() < 0.2) == (1, True)


def test_a_healthy_run_keeps_its_bits_and_never_waits(late, clock, caplog):
    plain, run = late(rewind=False).steps(150), late().steps(1)
    waits = clock.waits
    run.steps(149)
    assert clock.waits == waits
    guarded.check()
    assert_same(run.state(), plain.state())
    assert (run.optimizer.stats.rewinds, caplog.messages) == (0, [])


def test_new_data_costs_only_the_test(late, caplog):
    run = late().steps(80)
    run.shift = 5.0
    run.steps(120)
    back, forward = headlines(caplog)
    (left, _), (undone,) = steps_in(back), steps_in(forward)
    assert "the data has changed" in forward
    assert undone - left <= 6
    plain = late(rewind=False).steps(80)
    plain.shift = 5.0
    assert_same(run.history[undone], plain.steps(left - 80).state())
    assert (run.optimizer.rate_factor, run.optimizer.stats.skipped) == (1, 0)
    run.flip().steps(40)  # the guard is still on, and does not return to the old data's weights
    assert steps_in(headlines(caplog)[2])[1] > undone
    assert run.level() < 0.3


def test_a_loss_that_keeps_changing_spends_few_steps_on_tests(late):
    run = late()
    run.keeps_history = False
    for turn in range(12):
        run.shift = 4.0 * turn
        run.steps(60)
    assert 0 < 4 * run.optimizer.stats.rewinds <= 0.02 * 720


@pytest.mark.parametrize(("bad", "max_skips"), [(5, 10), (15, None)])
def test_bad_batches_are_only_skipped(late, bad, max_skips):
    runs = [late(rewind=rewind, max_skips=max_skips) for rewind in (False, guarded.Rewind(10))]
    for run in runs:
        run.steps(40).scale = math.nan
        run.steps(bad).scale = 1.0
        run.steps(10)
    assert_same(*(run.state() for run in runs))
    assert runs[1].optimizer.stats.rewinds == 0


def test_data_that_stays_bad_ends_the_run_as_without_rewind(late):
    run = late(wrap=compiled).steps(40)
    run.scale = math.nan
    with pytest.raises(guarded.NonFiniteError, match="11 bad steps in a row"):
        run.steps(20)
    assert run.optimizer.stats.rewinds == 0


@pytest.mark.parametrize("max_skips", [0, 10, None])
def test_finite_weights_on_which_steps_keep_failing_go_back(late, max_skips, caplog):
    run = late(wrap=compiled, max_skips=max_skips).steps(60)
    run.weight().fill_(1e30)
    run.steps(50)
    guarded.check()
    [headline] = headlines(caplog)
    assert "steps keep failing" in headline
    assert run.level() < 0.2


def test_failures_that_the_old_weights_share_are_the_datas(late, caplog):
    run = late().steps(40)
    before = run.state()
    run.model.head.bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(guarded.NonFiniteError, match="bad steps in a row"):
        run.steps(60)
    assert [line.split()[0] for line in headlines(caplog)] == ["Rewound", "Undid"]
    assert_same(run.state(), before)


def test_a_nan_in_a_weight_that_no_batch_reads_is_found(late):
    spare = torch.nn.Parameter(torch.ones(3))
    run = late(make=lambda weights: torch.optim.Adam([*weights, spare], 0.02)).steps(40)
    spare.data[0] = math.nan
    run.steps(20)
    assert (run.optimizer.stats.rewinds, spare.tolist()) == (1, [1, 1, 1])


def test_a_mask_in_a_weight_sets_nothing_off(late):
    mask = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    run = late(make=lambda weights: torch.optim.Adam([*weights, mask], 0.02)).steps(60)
    assert run.optimizer.stats.rewinds == 0
    run.spoil().steps(10)
    assert run.optimizer.stats.rewinds == 1


def test_an_incident_that_comes_back_goes_further_back_at_a_lower_rate(late, caplog):
    run = late().steps(100).flip().until_a_rewind().steps(8).flip().until_a_rewind().steps(30)
    (_, first), (_, second) = map(steps_in, headlines(caplog))
    assert second < first
    assert run.optimizer.metrics()["rate_factor"] == 0.25
    assert run.optimizer.metrics()["lr"] == run.bare.param_groups[0]["lr"] == 0.02


def test_incidents_far_apart_keep_the_rate_and_use_up_no_attempts(late):
    run = late(rewind=guarded.Rewind(every=10, attempts=1))
    for _ in range(3):
        run.steps(80).spoil()
    run.steps(10)
    assert (run.optimizer.stats.rewinds, run.optimizer.rate_factor) == (3, 1)


def test_a_run_is_given_up_with_its_last_good_state(late, tmp_path):
    extra, path = torch.zeros(2), tmp_path / "new" / "good.pt"
    options = guarded.Rewind(every=10, also=[extra], attempts=2, path=path)
    run = late(rewind=options, run_log=tmp_path / "run.jsonl").steps(80, lambda: extra.add_(1))
    with pytest.raises(guarded.NonFiniteError, match="after 2 rewinds") as caught:
        run.steps(100, run.spoil)
    guarded.check()  # as a handler would, before it saves
    saved = torch.load(path)
    assert str(path) in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert_same(run.state(), run.history[saved["step"]])
    assert_same(saved["model"], run.state()[0])
    assert_same(saved["also"], [extra])
    assert extra[0] == saved["step"] - 1

    resumed = late()
    resumed.model.load_state_dict(saved["model"])
    resumed.optimizer.load_state_dict(saved["optimizer"])
    assert_same(resumed.state(), run.state())
    flush_all()
    records = list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()))
    rewinds = [record["rewind"] for record in records if record["type"] == "rewind"]
    assert [(r["action"], r["reason"], r["modules"][0]) for r in rewinds] == [
        (action, "weight", "head") for action in ("back", "back", "give_up")
    ]


def test_a_path_that_has_gone_does_not_hide_the_error(late, tmp_path):
    run = late(rewind=guarded.Rewind(10, attempts=0, path=tmp_path / "gone" / "good.pt")).steps(60)
    (tmp_path / "gone").rmdir()
    with pytest.raises(guarded.NonFiniteError, match=r"(?s)has diverged.*could not be written"):
        run.flip().steps(30)
    assert run.weight().abs().max() < 10


def test_the_log_marks_the_test_steps_and_does_not_call_them_skipped(late, tmp_path):
    run = late(run_log=tmp_path / "run.jsonl").steps(60).flip().steps(40)
    guarded.check()
    flush_all()
    records = list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()))
    [rewind] = [record["rewind"] for record in records if record["type"] == "rewind"]
    steps = [record for record in records if record["type"] == "step"]
    assert [s["step"] for s in steps if s.get("test")] == [rewind["step"] + n for n in range(4)]
    assert not any(step["skipped"] for step in steps)
    assert run.optimizer.stats.skipped == 0
    assert run.optimizer.device_stats.rewinds.tolist() == 1


@pytest.mark.parametrize("lag", [2, 1000])
@pytest.mark.parametrize(("damage", "steps"), [(Run.spoil, 0), (Run.spoil, 1), (Run.flip, 4)])
def test_check_leaves_good_weights_to_save(lag, damage, steps, caplog):
    with held_back(lag) as clock:
        run = damage(Run(clock.tick).steps(80)).steps(steps)
        guarded.check()
        guarded.check()
        [headline] = headlines(caplog)
        assert_same(run.state(), run.history[steps_in(headline)[1]])
        run.steps(60)
        guarded.check()
    assert (run.optimizer.stats.rewinds, run.level() < 0.2) == (1, True)


def test_check_between_a_backward_and_its_step_lets_no_stale_gradient_in(late):
    run = late().steps(60).flip().steps(5)
    run.optimizer.zero_grad()
    guarded.probe_loss(run.model(*run.batch())).backward()
    with torch.inference_mode():
        guarded.check()
    good = run.state()
    run.optimizer.step()
    assert_same(run.state(), good)
    assert run.steps(40).level() < 0.2


def test_with_nothing_to_go_back_to_the_run_ends_as_without_rewind(late):
    with pytest.raises(guarded.NonFiniteError, match="11 bad steps"):
        late().steps(2).spoil().steps(20)


def test_on_fault_raise_still_raises_and_the_weights_are_good_afterwards(late):
    run = late(on_fault="raise").steps(60).spoil()
    with pytest.raises(guarded.NonFiniteError):
        run.steps(5)
    assert run.weight().isfinite().all()


def test_without_a_loss_it_says_once_what_is_left():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = guarded.protect(torch.optim.SGD([weight]), rewind=True)
    with pytest.warns(RuntimeWarning, match="only failing steps") as caught:  # noqa: PT031
        for step in range(60):
            weight.data[0] *= math.nan if step == 40 else 1
            weight.grad = weight.detach().clone()
            optimizer.step()
    assert (len(caught), optimizer.stats.rewinds) == (1, 1)

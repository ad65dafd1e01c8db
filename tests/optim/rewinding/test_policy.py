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
    assert 60 <= to <= 80 < step <= 100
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
    assert "the old weights do no better" in forward
    assert undone - left <= 6
    plain = late(rewind=False).steps(80)
    plain.shift = 5.0
    assert_same(run.history[undone], plain.steps(left - 80).state())
    assert (run.optimizer.rate_factor, run.optimizer.stats.skipped) == (1, 0)
    run.flip().steps(40)  # the guard is still on, and does not return to the old data's weights
    assert steps_in(headlines(caplog)[2])[1] > undone
    assert run.level() < 0.3


@pytest.mark.parametrize("length", range(12, 22))
def test_hard_batches_that_end_around_the_test_take_nothing_back(late, length, caplog):
    run = late(make=lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9)).steps(150)
    run.noise = 1.0
    run.steps(length).noise = 0.3
    run.steps(30)
    assert [line.split()[0] for line in headlines(caplog)] in ([], ["Rewound", "Undid"])


def test_a_burst_of_failures_that_ends_in_the_test_takes_nothing_back(late, caplog):
    run = late(max_skips=None).steps(150)
    before = run.state()
    handle = run.model.head.bias.register_hook(lambda gradient: gradient * math.nan)
    run.steps(13)
    handle.remove()
    run.steps(30)
    assert steps_in(headlines(caplog)[1]) == [175]
    assert_same(run.history[175], before)


@pytest.mark.parametrize("checks", [False, True])
def test_damage_that_moves_no_norm_is_cross_checked_and_no_check_saves_it(late, checks, caplog):
    run = late(make=lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9)).steps(150)
    run.bare.param_groups[0]["lr"] = 1e-4
    run.weight().neg_()
    run.until_a_rewind()
    good = run.state()
    assert run.steps(7).losses[-1] > 1
    guarded.check() if checks else run.steps(5)
    assert_same(run.state(), good)
    assert (run.steps(20).level() < 0.2, len(headlines(caplog))) == (True, 1)


def test_check_after_a_few_hard_batches_changes_nothing(late):
    run = late().steps(150)
    run.noise = 3.0
    before = run.steps(5).state()
    guarded.check()
    assert_same(run.state(), before)


def test_weights_that_the_user_loads_stay_whatever_their_loss(late):
    run = late().steps(150)
    run.bare.param_groups[0]["lr"] = 1e-4
    run.model.load_state_dict(run.history[0][0])
    assert run.steps(40).optimizer.stats.rewinds == 0
    assert run.spoil().steps(24).level() > 0.5


def test_a_load_that_leaves_the_loss_alone_leaves_the_guard_on(late):
    run = late()
    run.steps(80, lambda: run.model.load_state_dict(run.model.state_dict()))
    assert run.steps(6).flip().steps(30).optimizer.stats.rewinds == 1


def test_a_loss_that_is_maximised_may_rise():
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = guarded.protect(torch.optim.SGD([weight], 0.01, maximize=True), rewind=True)
    for _ in range(100):
        optimizer.zero_grad()
        guarded.probe_loss(weight + 1).backward()
        optimizer.step()
    assert (optimizer.alerts, optimizer.stats.rewinds) == ([], 0)


def test_an_error_that_a_saving_thread_has_swallowed_comes_again(late):
    run = late(rewind=guarded.Rewind(10, attempts=0)).steps(30).spoil()
    for action in (guarded.check, lambda: run.steps(1)):
        with pytest.raises(guarded.NonFiniteError, match="Gave up"):
            action()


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
@pytest.mark.parametrize(("damage", "steps"), [(Run.spoil, 0), (Run.spoil, 1), (Run.flip, 1)])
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
        late().spoil().steps(20)


def test_a_rate_that_is_too_high_from_the_first_step_is_lowered(late, caplog):
    run = late(make=lambda weights: torch.optim.Adam(weights, 4.0), max_norm=None).steps(300)
    assert [alert.measure for alert in run.optimizer.alerts][:1] == ["loss"]
    assert steps_in(headlines(caplog)[0])[1] == 0
    assert (run.optimizer.rate_factor < 0.1, run.level() < 0.5) == (True, True)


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
